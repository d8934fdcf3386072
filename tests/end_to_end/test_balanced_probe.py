"""probe.balance in whole runs. tests/fedltf_core/probe/test_fit.py has the arithmetic."""

import pytest

import fedltf
from client_app.tasks import TASKS
from tests.support.runs import EIGHT_PX, same_weights, settings_for, weights_of
from tests.support.user_data import QUICK, all_suspects, make_classes, pictures, save

pytestmark = pytest.mark.slow

PLUS, PROBE_ONLY = "method=fedltf_plus", "finetune.rounds=0"


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Two sites, each with 100 trousers, 100 boots and one bag."""
    root = tmp_path_factory.mktemp("uneven")
    for number, name in enumerate(("north", "south")):
        make_classes(root / name, 100, 100 * number, kinds=["trouser", "boot"])
        make_classes(root / name, 1, number, kinds=["bag"])
    data = ("data=sites", f"data.path={root}", "data.holdout=0", "data.image_size=16")
    return (*QUICK, PLUS, *data, "federation.min_images=1")


def found(model, kind):
    """Of 100 new pictures of that kind."""
    return fedltf.load_model(model).predict(pictures(kind)[500:]).count(kind)


def test_a_rare_class_is_learnt_by_the_probe_and_kept_by_fine_tuning(uneven, tmp_path):
    summary, folder = fedltf.run(*uneven, "finetune.max_batches=null", f"output_dir={tmp_path}/a")

    probe = folder / "checkpoints/probe.safetensors"
    for model in (probe, folder):
        assert min(found(model, kind) for kind in ("trouser", "boot", "bag")) >= 85
    flagged = [row["given_label"] for row in all_suspects(folder) if row["flagged"] == "true"]
    assert "bag" not in flagged
    assert not any("withheld" in warning for warning in summary["warnings"])


def test_auto_leaves_even_classes_as_they_are_without_it(train):
    even = (PLUS, PROBE_ONLY, "data.train_images=3000", "data.image_size=16", "noise=none")
    auto, off, on = (
        weights_of(train(*even, f"probe.balance={value}").folder)
        for value in ("auto", "false", "true")
    )

    assert settings_for(PLUS).phases["probe"].balance == "auto"
    assert same_weights(auto, off)
    assert not same_weights(auto, on)


def test_auto_finds_a_rare_class_whose_count_wrong_labels_have_filled(tmp_path):
    root = make_classes(tmp_path / "images", 150, kinds=["trouser", "boot"])
    make_classes(root, 10, kinds=["bag"])
    for kind in ("trouser", "boot"):
        for number in range(150, 185):  # That makes 80 labels, against a mean of 127.
            save(root / "bag" / f"{kind}-{number}.png", pictures(kind)[number])
    run = (*QUICK, PLUS, PROBE_ONLY, "data=folder", f"data.path={root}", "data.holdout=0", EIGHT_PX)

    auto, on = (
        fedltf.run(*run, f"probe.balance={value}", f"output_dir={tmp_path / value}").folder
        for value in ("auto", "true")
    )

    assert weights_of(auto)["head.weight"] == pytest.approx(weights_of(on)["head.weight"], abs=1e-3)
    assert found(auto, "bag") >= 70


@pytest.mark.parametrize("call", [1, 3])
def test_a_stop_within_the_probe_changes_no_weight(uneven, tmp_path, monkeypatch, call):
    run, task = (*uneven, "finetune.rounds=1"), "ridge_noise"
    straight, honest, calls = fedltf.run(*run, f"output_dir={tmp_path}/a"), TASKS[task], []

    def stopping(job):
        calls.append(report := honest(job))
        if len(calls) == 2 * call:
            raise KeyboardInterrupt
        return report

    monkeypatch.setitem(TASKS, task, stopping)
    with pytest.raises(KeyboardInterrupt):
        fedltf.run(*run, f"output_dir={tmp_path}/b")

    assert same_weights(
        weights_of(fedltf.resume(tmp_path / "b").folder), weights_of(straight.folder)
    )


def test_without_learning_the_noise_the_probe_is_still_balanced(uneven, tmp_path):
    _, folder = fedltf.run(*uneven, "probe.learn_noise=false", f"output_dir={tmp_path}")

    assert found(folder, "bag") >= 85
