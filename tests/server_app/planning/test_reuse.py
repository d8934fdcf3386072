"""pretrain.from"""

import json

import pytest

import fedltf
from tests.support.runs import TINY, metrics_of, same_weights, stopped, weights_of
from tests.support.user_data import QUICK, make_sites, pictures, refusal, save

SMALL = (*TINY, "data.image_size=8", "data.train_images=120")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return fedltf.run(*SMALL, f"output_dir={tmp_path_factory.mktemp('source')}").folder


@pytest.mark.parametrize(
    "change", ["noise=instance probe.lr=0.1", "method=finetune_ce", "method=fedknn_pretrain"]
)
@pytest.mark.slow
def test_reuse_gives_the_weights_of_training_afresh_even_across_a_resume(
    source, tmp_path, monkeypatch, change
):
    afresh = fedltf.run(*SMALL, *change.split(), f"output_dir={tmp_path / 'afresh'}")
    folder = stopped(
        tmp_path / "run", monkeypatch, *SMALL, *change.split(), f"pretrain.from={source}", before=2
    )
    summary = fedltf.resume(folder).summary

    assert same_weights(weights_of(folder), weights_of(afresh.folder))
    assert [line["loss"] for line in metrics_of(folder)] == [
        line["loss"] for line in metrics_of(afresh.folder)
    ]
    assert summary["phases"][0]["reused_from"] == str(source)
    assert summary["warnings"] == afresh.summary["warnings"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("data.train_images=121", "the images"),
        ("data.image_size=9", "the images"),
        ("partition=dirichlet", "in the partition."),
        ("partition.sites=3", "in the partition."),
        ("seed=1", "seed (0 there, 1 here)"),
        ("pretrain.augment.flip=0", "pretrain.augment.flip (0.5 there, 0.0 here)"),
        ("ssl=simsiam", "ssl (byol there, simsiam here)"),
        ("aggregator=median", "aggregator (mean there, median here)"),
        ("federation.fraction=0.5", "federation.fraction"),
        ("model=lenet5", "in the model."),
        ("pretrain.from=/nowhere", "is not a run"),
    ],
)
def test_another_stage_1_is_refused_by_what_differs(source, change, named):
    assert named in refusal("run", "--dry-run", *SMALL, f"pretrain.from={source}", change)


def test_a_run_with_no_stage_1_or_with_other_pixels_is_refused(tmp_path, train):
    job = (
        *QUICK,
        "data.image_size=8",
        "data=sites",
        f"data.path={make_sites(tmp_path / 'images')}",
    )
    first = fedltf.run(*job, "method=fedltf_stage2", f"output_dir={tmp_path / 'first'}").folder
    baseline = train("method=fedavg", "model=lenet5").folder
    save(tmp_path / "images/north/bag/scan1.png", pictures("bag")[99])

    assert "the images" in refusal("run", "--dry-run", *job, f"pretrain.from={first}")
    assert "no finished stage 1" in refusal("run", "--dry-run", *job, f"pretrain.from={baseline}")


def test_a_run_that_takes_a_collapsed_stage_1_is_warned_too(train):
    job = ("data.image_size=8", "pretrain.rounds=3")
    source = train(*job).folder
    lines = metrics_of(source)
    for line, spread in zip(lines, (0.5, 0.02, 0.01), strict=False):
        line["spread"] = spread
    (source / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    warnings = train(*job, f"pretrain.from={source}").summary["warnings"]

    (collapse,) = (text for text in warnings if "collapsed" in text)
    assert "in round 2" in collapse
    assert "spread 0.020" in collapse
