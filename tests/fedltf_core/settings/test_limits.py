import pytest

from fedltf_core.errors import SettingsError
from tests.support.runs import settings_for


@pytest.mark.parametrize(
    "overrides",
    [
        "probe.rounds",
        "method=fedcorr preprocess.rounds",
        "pretrain.local_epochs",
        "pretrain.hidden_width",
        "ssl=moco_v1 ssl.key_width",
        "partition.sites",
        "runtime=ray ray.workers",
        "finetune.batch_size",
    ],
)
def test_a_huge_count_is_refused(overrides):
    *others, key = overrides.split()
    with pytest.raises(SettingsError, match=f"{key}=10000000000 is not allowed. It can be at most"):
        settings_for(*others, f"{key}={10**10}")


def test_the_limit_itself_is_allowed():
    assert settings_for("probe.rounds=100000").phases["probe"].rounds == 100_000
