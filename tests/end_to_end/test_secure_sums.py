"""Runs with secure sums give what runs in the clear do."""

import numpy as np
import pytest

import fedltf
from tests.support.runs import EIGHT_PX, metrics_of, weights_of
from tests.support.secure_sums import FEDAVG, SECURE, SMALL
from tests.support.user_data import QUICK, make_classes, make_sites

pytestmark = pytest.mark.slow

PROBE = ("method=fedltf_plus", "model=lenet5", "pretrain.rounds=0")
PROBE_ALONE = ("federation.min_images=1", "finetune.rounds=0")
# Adam and bf16 would each blow one round's rounding up in the next.
FP32 = "precision=fp32"
SGD = tuple(f"{phase}.optimizer=sgd" for phase in ("pretrain", "probe", "finetune"))
SHORT = tuple(f"{phase}.rounds=1" for phase in ("pretrain", "probe", "finetune"))


def assert_alike(secure, clear, tolerance):
    weights = weights_of(secure.folder)
    for name, tensor in weights_of(clear.folder).items():
        if tensor.is_floating_point():
            # The probe's weights reach 100 on features that hardly vary, and round as coarsely.
            # So does its bias, from which their product with the features' mean is taken.
            size = max(1, float(weights["head.weight"].abs().max())) if "head." in name else 1
            np.testing.assert_allclose(
                weights[name], tensor, tolerance, size * tolerance, err_msg=name
            )
    for ours, theirs in zip(metrics_of(secure.folder), metrics_of(clear.folder), strict=True):
        assert ours["sites"] == theirs["sites"]
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=tolerance)


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ((*FEDAVG, "train.rounds=1", "partition=dirichlet"), 2e-7),
        ((*FEDAVG, "aggregator=momentum"), 1e-5),
        ((*SMALL, "method=coteaching", "model=lenet5", "train.rounds=1"), 1e-5),
        ((*SMALL, "method=fedltf", "model=lenet5", "probe.standardise=true", *SGD, *SHORT), 1e-5),
        ((*SMALL, *PROBE, *PROBE_ALONE, "probe.balance=false"), 1e-5),
        ((*SMALL, *PROBE, *PROBE_ALONE, "probe.balance=true"), 1e-5),
    ],
    ids=["mean", "momentum", "two_networks", "fedltf", "ridge", "balanced_ridge"],
)
def test_the_model_is_that_of_the_run_in_the_clear_within_rounding(train, overrides, tolerance):
    assert_alike(train(*overrides, FP32, SECURE), train(*overrides, FP32), tolerance)


def test_a_site_under_the_minimum_counts_in_the_total_and_the_scores_are_the_totals(tmp_path):
    images = make_sites(tmp_path / "images", ("a", "b", "c"), count=20)
    make_classes(images / "tiny", count=1, start=60)
    run = (
        *QUICK,
        EIGHT_PX,
        FP32,
        *PROBE,
        "finetune.rounds=0",
        "data.holdout=0.1",
        "data=sites",
        f"data.path={images}",
    )

    secure, clear = (
        fedltf.run(*run, more, f"output_dir={tmp_path / more[:3]}")
        for more in (SECURE, "federation.min_images=1")
    )

    assert_alike(secure, clear, 1e-5)
    assert metrics_of(secure.folder)[-1]["sites"] == ["a", "b", "c", "tiny"]
    for figure in ("holdout_agreement", "per_class", "counted_share"):
        assert secure.summary[figure] == clear.summary[figure] is not None
    for own in ("alone", "federated", "holdout_agreement", "estimated_noise_range", "reviewed"):
        assert clear.summary["sites"][0][own] is not None
        assert [site[own] for site in secure.summary["sites"]] == [None] * 4
    assert "alone" in (secure.folder / "sites" / "a" / "report.html").read_text()
