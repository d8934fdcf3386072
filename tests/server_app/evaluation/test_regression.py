"""A last phase that makes the model worse is found from given labels, and named."""

import pytest

import fedltf
from client_app.tasks import TASKS
from server_app.assessment import find_regression
from tests.support.runs import same_weights, weights_of
from tests.support.user_data import QUICK, make_classes

# The decay outweighs the loss, so the steps wipe out what the probe has learnt.
RUINOUS = ("finetune.lr=30", "finetune.weight_decay=1e6", "finetune.max_batches=1")


def counts(images, correct):
    return [images, images, correct]


@pytest.mark.parametrize(
    ("labels", "images", "before", "after", "found"),
    [
        ("held-out", [100, 100], [80, 80], [50, 50], (80, 50, False)),
        ("held-out", [100, 100], [80, 80], [77, 77], None),
        ("held-out", [5, 5], [4, 4], [3, 2], None),  # Too few to tell.
        ("held-out", [970, 30], [900, 27], [970, 0], (91.39, 50, True)),  # The rare class is lost.
        ("held-out", [970, 30], [970, 0], [870, 27], None),  # It is gained, at a price.
        ("held-out", [297, 3], [277, 0], [0, 3], (92.33, 1, False)),  # At too high a price.
        ("training", [500, 500], [450, 450], [380, 380], None),  # Wrong labels are unlearnt.
        ("training", [500, 500], [450, 450], [250, 250], (90, 50, False)),
    ],
)
def test_only_a_clear_fall_counts(labels, images, before, after, found):
    agreements = {labels: {"probe": counts(images, before), "finetune": counts(images, after)}}
    fall = find_regression(agreements, "finetune")
    assert (fall and (fall.better_agreement, fall.agreement, fall.balanced)) == found


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    make_classes(root / "train", count=60)
    make_classes(root / "test", count=20, start=100)
    data = ("data=folder", f"data.path={root}", "data.image_size=12", "partition.sites=1")
    return (*QUICK, "method=fedltf_plus", *data)


def test_the_last_round_stays_the_result_with_the_cause_and_the_better_model(job, tmp_path):
    summary, folder = fedltf.run(*job, *RUINOUS, f"output_dir={tmp_path}")

    probe, finetune = summary["phases"][1:]
    assert summary["test_accuracy"] == finetune["test_accuracy"] < probe["test_accuracy"] - 30
    assert "finetune.lr=30" in summary["warnings"][0]
    assert "checkpoints/probe.safetensors" in summary["warnings"][0]
    assert "longer training" not in " ".join(summary["warnings"])
    assert same_weights(weights_of(folder), weights_of(folder, "checkpoints/finetune.safetensors"))


def test_the_probe_is_handed_over_on_held_out_labels_even_across_a_resume(
    job, tmp_path, monkeypatch
):
    overrides = (*job, *RUINOUS, "keep_better_phase=true")
    straight = fedltf.run(*overrides, f"output_dir={tmp_path / 'straight'}")
    honest = TASKS["corrected"]

    def stopping(job):
        if job.order.round == 2:
            raise KeyboardInterrupt
        return honest(job)

    with monkeypatch.context() as patch:
        patch.setitem(TASKS, "corrected", stopping)
        with pytest.raises(KeyboardInterrupt):
            fedltf.run(*overrides, f"output_dir={tmp_path / 'stopped'}")
    resumed = fedltf.resume(tmp_path / "stopped")

    for summary, folder in (straight, resumed):
        assert summary["sites"][0]["held_out"] == 18
        assert summary["regression"]["labels"] == "held-out"
        assert summary["test_accuracy"] == summary["phases"][1]["test_accuracy"] > 90
        assert summary["holdout_agreement"] == summary["phases"][1]["holdout_agreement"]
        assert same_weights(weights_of(folder), weights_of(folder, "checkpoints/probe.safetensors"))


def test_sound_fine_tuning_is_kept(job, tmp_path):
    summary, folder = fedltf.run(*job, "keep_better_phase=true", f"output_dir={tmp_path}")

    assert (summary["regression"], summary["warnings"]) == (None, [])
    assert same_weights(weights_of(folder), weights_of(folder, "checkpoints/finetune.safetensors"))


def test_a_phase_that_diverges_hands_over_the_probe_or_names_it(job, tmp_path):
    diverging = (*job, "finetune.optimizer=sgd", "finetune.lr=1e30")
    summary, folder = fedltf.run(
        *diverging, "keep_better_phase=true", f"output_dir={tmp_path / 'a'}"
    )
    with pytest.raises(
        fedltf.RunError, match=r"diverged.*checkpoints/probe\.safetensors"
    ) as caught:
        fedltf.run(*diverging, f"output_dir={tmp_path / 'b'}")

    assert same_weights(weights_of(folder), weights_of(folder, "checkpoints/probe.safetensors"))
    assert summary["test_accuracy"] == summary["phases"][1]["test_accuracy"]
    assert summary["warnings"][0].startswith(
        "finetune diverged. So the result is the model of probe"
    )
    assert not hasattr(caught.value, "__notes__")  # A resume would only diverge again.
