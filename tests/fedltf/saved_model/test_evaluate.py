import json

import numpy as np
import pytest
import torch

import fedltf
from fedltf.saved_model.evaluate import balanced_rows, train_centrally
from fedltf.saved_model.evaluation_protocols import PROTOCOLS
from fedltf_core.data.sources import load_dataset
from fedltf_core.storage.model_file import read_model
from tests.support.runs import TINY, settings_for, weights_of
from tests.support.user_data import cli, make_classes, refusal, snapshot

LONGER = {
    "linear": ["probe.rounds=4"],
    "semi": ["finetune.rounds=8"],
    "finetune": ["finetune.rounds=8"],
}


def scores(*arguments):
    result = cli("evaluate", "--json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def all_wrong(tmp_path_factory):
    job = (*TINY, "data.image_size=8", "noise.rate=1")
    return fedltf.run(*job, f"output_dir={tmp_path_factory.mktemp('wrong')}")


def test_a_run_scores_what_it_reported(finished):
    found = scores(finished.folder)
    assert [found[key] for key in ("test_accuracy", "balanced_accuracy")] == [
        finished.summary[key] for key in ("test_accuracy", "balanced_accuracy")
    ]
    assert sum(each["images"] for each in found["per_class"].values()) == 100
    assert f"Test accuracy {found['test_accuracy']:.2f}%" in cli("evaluate", finished.folder).stdout


def test_a_folder_with_some_of_the_classes_scores_as_predict_does(finished, tmp_path):
    root = make_classes(tmp_path, 6, names=["bag", "ankle boot", "Trouser"])
    model, files = finished.folder / "model.safetensors", sorted(root.rglob("*.png"))
    predicted = fedltf.load_model(model).predict(files)
    right = sum(
        file.parent.name.lower() == name.lower()
        for file, name in zip(files, predicted, strict=True)
    )

    for data in ([f"data.test={root}"], ["data=folder", f"data.path={root}"]):
        found = scores(model, *data)
        assert (found["images"], found["test_accuracy"]) == (18, round(100 * right / 18, 2))
        assert found["per_class"]["Coat"]["accuracy"] is None


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_protocol_learns_from_clean_labels_and_leaves_the_run_alone(all_wrong, protocol):
    before = snapshot(all_wrong.folder)
    found = scores(all_wrong.folder, "--protocol", protocol, *LONGER[protocol])

    assert found["test_accuracy"] > 35 > 15 > all_wrong.summary["test_accuracy"]
    assert found["training_images"] == (20 if protocol == "semi" else 240)
    assert snapshot(all_wrong.folder) == before


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_only_the_linear_protocol_leaves_the_encoder_as_it_is(all_wrong, protocol):
    network, settings = read_model(all_wrong.folder)[0], settings_for(*TINY, "data.image_size=8")
    train_centrally(network, load_dataset(settings.data), protocol, settings)
    first = "backbone.0.weight"
    unchanged = torch.equal(network.state_dict()[first], weights_of(all_wrong.folder)[first])
    assert unchanged == (protocol == "linear")


def test_the_tenth_is_balanced_as_far_as_the_classes_allow():
    labels = np.repeat([0, 1, 2], [500, 95, 5])
    rows = balanced_rows(labels, 0.1, np.random.default_rng(0))
    assert (np.bincount(labels[rows]).tolist(), len(set(rows))) == ([20, 20, 5], 45)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--protocol linaer", "Did you mean linear?"),
        ("noise.rate=0.2", "cannot affect"),
        ("probe.lr=1", "cannot affect"),
        ("--protocol linear finetune.lr=1", "cannot affect"),
        ("--protocol semi finetune.beta=2", "has no teacher"),
    ],
)
def test_bad_input_is_refused(finished, arguments, message):
    assert message in refusal("evaluate", finished.folder, *arguments.split())


def test_unknown_classes_and_a_model_without_data_are_refused(finished, tmp_path):
    assert "does not know: boot" in refusal(
        "evaluate", finished.folder, f"data.test={make_classes(tmp_path, 2)}"
    )
    assert "Name the data" in refusal("evaluate", finished.folder / "model.safetensors")
