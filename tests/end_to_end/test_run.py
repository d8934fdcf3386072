"""Whole runs in this process: what they leave, and what they may depend on."""

import dataclasses
import math

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import fedltf
from client_app.site import sources
from fedltf_core.data import checks
from fedltf_core.data.shares import split_among_sites
from fedltf_core.data.sources import load_dataset
from server_app.planning import preflight
from tests.support.runs import (
    BIN,
    EIGHT_PX,
    FULL_SIZE,
    NO_REPORT,
    TINY,
    command,
    metrics_of,
    same_weights,
    summary_of,
    weights_of,
)

pytestmark = pytest.mark.slow


def test_the_run_folder_is_complete(finished):
    summary, folder = finished

    files = {
        path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file()
    }
    assert files == {
        *("config.yaml", "metrics.jsonl", "summary.json", "model.safetensors"),
        *("diagnostics.json", "checkpoints/pretrain.json"),
        *(f"checkpoints/{phase}.safetensors" for phase in ("pretrain", "probe", "finetune")),
        *(
            f"sites/site-0{index}/{name}"
            for index in range(4)
            for name in ("site.json", "suspects.csv", "suspects.html", "report.html")
        ),
        *(f"sites/site-0{index}/predictions.safetensors" for index in range(4)),
    }
    assert summary == summary_of(folder)
    assert (summary["format_version"], summary["status"]) == (1, "completed")
    site = summary["sites"][0]
    assert (site["name"], site["images"], site["noise_rate"]) == ("site-00", 60, 0.5)
    low, high = site["estimated_noise_range"]
    assert low <= site["noise_rate"] <= high < 1
    config = yaml.safe_load((folder / "config.yaml").read_text())
    assert (config["format_version"], config["probe"]["rounds"]) == (3, 2)


def test_the_headline_is_the_last_round_and_the_best_is_apart(finished):
    summary, folder = finished
    rounds = metrics_of(folder)

    assert [(line["phase"], line["round"]) for line in rounds] == [
        (phase, number) for phase in ("pretrain", "probe", "finetune") for number in (1, 2)
    ]
    assert all(len(line["sites"]) == 4 and math.isfinite(line["loss"]) for line in rounds)
    assert summary["test_accuracy"] == rounds[-1]["test_accuracy"]
    assert summary["phases"][2]["best_test_accuracy"] == max(
        r["test_accuracy"] for r in rounds[-2:]
    )
    assert summary["phases"][0]["test_accuracy"] is None
    assert summary["phases"][0]["neighbour_accuracy"] > 30


def test_each_stage_changes_only_its_part(finished):
    stages = [
        weights_of(finished.folder, f"checkpoints/{p}.safetensors")
        for p in ("pretrain", "probe", "finetune")
    ]

    def changed(before, after):
        return {name for name in before if not torch.equal(before[name], after[name])}

    assert changed(stages[0], stages[1]) == {"head.weight", "head.bias"}
    assert changed(stages[1], stages[2]) == stages[2].keys()
    assert same_weights(stages[2], weights_of(finished.folder))


def test_only_the_linear_layer_travels_in_the_probe(finished):
    probe = finished.summary["phases"][1]
    layer, encoder = 4 * (2048 * 10 + 10), 4 * 101_968
    assert probe["bytes_up"] == pytest.approx(2 * 4 * layer, rel=0.02)
    # Each site also gets the encoder, once.
    assert probe["bytes_down"] == pytest.approx(2 * 4 * layer + 4 * encoder, rel=0.02)


def test_the_same_seed_gives_the_same_weights_and_leaves_global_randomness_alone(finished, train):
    torch.manual_seed(123)
    before = torch.get_rng_state()

    assert same_weights(weights_of(train(FULL_SIZE).folder), weights_of(finished.folder))
    assert torch.equal(torch.get_rng_state(), before)
    assert not same_weights(
        weights_of(train(FULL_SIZE, "seed=1").folder), weights_of(finished.folder)
    )


@pytest.mark.parametrize("method", ["fedltf", "fedavg"])
def test_true_labels_and_the_test_set_change_no_weight(train, monkeypatch, method):
    job = ["method=fedavg", "train.local_epochs=25"] if method == "fedavg" else []
    job.append(EIGHT_PX)
    honest = train(*job)

    def with_other_truth(dataset, settings, only=None, reviews=None):
        return {
            name: dataclasses.replace(share, true_labels=(share.true_labels + 1) % 10)
            for name, share in split_among_sites(load_dataset(settings.data), settings).items()
        }

    def with_other_labels(settings):
        dataset = load_dataset(settings)
        train_split = dataclasses.replace(dataset.train, labels=(dataset.train.labels + 1) % 10)
        test = dataclasses.replace(
            dataset.test,
            images=255 - dataset.test.images[np.arange(100)],
            labels=np.roll(dataset.test.labels, 1),
        )
        return dataclasses.replace(dataset, train=train_split, test=test)

    for module in (sources, checks):
        monkeypatch.setattr(module, "split_among_sites", with_other_truth)
    for module in (sources, preflight):
        monkeypatch.setattr(module, "load_dataset", with_other_labels)
    altered = train(*job)

    assert altered.summary["sites"] != honest.summary["sites"]
    assert altered.summary["test_accuracy"] != honest.summary["test_accuracy"]
    assert same_weights(weights_of(altered.folder), weights_of(honest.folder))


def test_stage_one_never_sees_a_label(finished, train):
    clean = train(FULL_SIZE, "noise=none").folder
    stage_one = "checkpoints/pretrain.safetensors"
    assert same_weights(weights_of(clean, stage_one), weights_of(finished.folder, stage_one))
    assert not same_weights(weights_of(clean), weights_of(finished.folder))


@pytest.mark.parametrize("override", ["method=fedltf_stage2", "finetune.rounds=0"])
def test_stopping_after_the_probe_gives_the_teacher(finished, train, override):
    result = train(FULL_SIZE, override)
    teacher = weights_of(finished.folder, "checkpoints/probe.safetensors")
    assert same_weights(weights_of(result.folder), teacher)
    assert result.summary["test_accuracy"] == finished.summary["phases"][1]["test_accuracy"]


def test_zero_rounds_of_stage_one_leave_a_random_encoder_with_real_statistics(finished, train):
    folder = train("pretrain.rounds=0").folder
    encoder, trained = (
        weights_of(f, "checkpoints/pretrain.safetensors") for f in (folder, finished.folder)
    )

    assert [line["phase"] for line in metrics_of(folder)] == ["probe"] * 2 + ["finetune"] * 2
    assert (encoder["backbone.1.weight"] == 1).all()
    assert not (trained["backbone.1.weight"] == 1).all()
    assert encoder["backbone.1.running_mean"].abs().min() > 0


def test_a_site_first_sampled_in_mid_phase_is_sent_what_it_lacks(train):
    result = train(FULL_SIZE, "federation.fraction=0.25", "probe.rounds=6", "finetune.rounds=6")

    assert result.summary["warnings"] == []
    for phase in ("probe", "finetune"):
        sampled = [line["sites"] for line in metrics_of(result.folder) if line["phase"] == phase]
        assert all(len(sites) == 1 for sites in sampled)
        assert any(sites != sampled[0] for sites in sampled)


FEW = (
    EIGHT_PX,
    "precision=fp32",
    "data.train_images=40",
    "data.test_images=10",
    "partition.sites=2",
)


@pytest.fixture(scope="module")
def in_fp32(tmp_path_factory):
    return weights_of(
        fedltf.run(*TINY, *FEW, f"output_dir={tmp_path_factory.mktemp('fp32')}").folder
    )


@pytest.mark.parametrize(
    "override",
    [
        "pretrain.reset_target=true",
        "precision=bf16",
        "partition=dirichlet",
        "finetune.optimizer=sgd",
        "model=lenet5",
        "pretrain.local_epochs=2",
        "pretrain.target_momentum=1",
    ],
)
def test_an_option_trains_and_changes_the_result(train, in_fp32, override):
    plain, other = in_fp32, weights_of(train(*FEW, override).folder)
    assert all(tensor.isfinite().all() for tensor in other.values())
    assert not same_weights(plain, other)


@pytest.mark.parametrize("method", ["fedltf", "fedavg"])
def test_a_short_run_learns(tmp_path, method):
    sizes = ("data.train_images=2000", "data.test_images=500")
    longer = ["train.rounds=4"] if method == "fedavg" else []
    result = fedltf.run(
        "preset=smoke", NO_REPORT, f"method={method}", *sizes, *longer, f"output_dir={tmp_path}"
    )
    assert result.summary["test_accuracy"] > 50


def test_one_step_of_each_phase_at_the_papers_settings(tmp_path):
    one_step = [
        f"{p}.{key}=1"
        for p in ("pretrain", "probe", "finetune")
        for key in ("rounds", "local_epochs", "max_batches")
    ]
    data = ("data=sample", "data.train_images=128", "data.test_images=20", "partition.sites=1")

    result = fedltf.run(
        "preset=paper", NO_REPORT, "data.image_size=12", *data, *one_step, f"output_dir={tmp_path}"
    )

    assert [line["phase"] for line in metrics_of(tmp_path)] == ["pretrain", "probe", "finetune"]
    assert all(tensor.isfinite().all() for tensor in weights_of(tmp_path).values())
    Image.new("L", (28, 28)).save(tmp_path / "black.png")
    labelled = command(BIN / "fedltf", "predict", ".", "black.png", cwd=tmp_path)
    header = "path,label,confidence,unfamiliar,problem"
    assert labelled.stdout.startswith(f"{header}\nblack.png,"), labelled.stderr
    assert result.summary["phases"][0]["bytes_up"] > 4 * 38_000_000  # ResNet-18 and both heads.


def test_a_collapse_of_stage_one_is_warned_of(finished, train):
    crushed = (
        "pretrain.optimizer=sgd",
        "pretrain.momentum=0",
        "pretrain.lr=0.5",
        "pretrain.weight_decay=2",
    )
    warnings = train("pretrain.max_batches=20", "pretrain.local_epochs=5", *crushed).summary[
        "warnings"
    ]

    collapse, consequence = warnings
    assert "Stage 1 collapsed" in collapse
    assert "never predicts" in consequence
    assert finished.summary["warnings"] == []
