"""Deployed sites joining, failing and coming back. test_deploy.py does it with real processes."""

import json
import shutil
import threading

import numpy as np
import pytest

import fedltf
from client_app import app
from server_app.transport import delivery
from tests.support.nodes import NAMES, simulated
from tests.support.runs import EIGHT_PX, TINY, metrics_of, same_weights, summary_of, weights_of
from tests.support.user_data import (
    make_classes,
    make_copied_classes,
    pictures,
    read_csv,
    rows_for,
    save,
    write_table,
)

pytestmark = pytest.mark.slow


def test_own_folders_give_the_simulations_run_and_each_site_keeps_its_results(nodes, tmp_path):
    (tmp_path / "images/south/bag").rename(tmp_path / "images/south/Bag")
    save(tmp_path / "images/west/_unlabelled/scan.png", pictures("bag")[99])
    table = write_table(tmp_path / "north.csv", rows_for(tmp_path / "images/north"))
    nodes.configs[10]["labels"] = str(table)

    folder, expected = nodes.train(EIGHT_PX), simulated(nodes, EIGHT_PX)

    assert same_weights(weights_of(folder), weights_of(expected.folder))
    for key in ("classes", "sites", "holdout_agreement"):
        assert summary_of(folder)[key] == expected.summary[key]
    assert not (folder / "sites").exists()
    (results,) = (tmp_path / "west/runs").iterdir()
    assert same_weights(weights_of(results), weights_of(folder))
    assert len(read_csv(results / "suspects.csv")) == 25
    log = (tmp_path / "west/sent.jsonl").read_text()
    assert [json.loads(line)["task"] for line in log.splitlines()] == [
        *("hello", "proposal", "prepare", "byol", "byol", "calibrate", "probe", "probe", "holdout"),
        *("alone", "training_agreement", "finetune", "finetune", "holdout"),
        *("training_agreement", "curves", "close"),
    ]
    assert "scan" not in log
    alone = next(line for line in map(json.loads, log.splitlines()) if line["task"] == "alone")
    assert alone["arrays"].keys() == {
        "statistics/scored",
        "statistics/correct",
        "statistics/groups",
    }
    assert "% alone." in (results / "report.html").read_text()


def test_a_site_keeps_its_copies_together_and_holds_out_what_a_simulation_does(nodes, tmp_path):
    for position, name in enumerate(NAMES):
        make_copied_classes(tmp_path / "images" / name, 4, start=30 + 4 * position)
    job = "method=fedavg", "data.holdout=0.3"

    folder, expected = nodes.train(*job), simulated(nodes, *job)

    assert same_weights(weights_of(folder), weights_of(expected.folder))
    (results,) = (tmp_path / "west/runs").iterdir()
    problems = [row["problem"] for row in read_csv(results / "problems.csv")]
    assert [text.startswith("near-duplicate of") for text in problems] == [True] * 24


def test_each_site_takes_its_share_of_a_public_data_set(nodes, tmp_path):
    folder = nodes.train(*TINY, "data=sample", "method=fedavg")

    assert [(s["name"], s["images"], s["noise_rate"]) for s in summary_of(folder)["sites"]] == [
        (name, 80, 0.5) for name in NAMES
    ]
    shares = [read_csv(file) for file in tmp_path.glob("*/runs/*/suspects.csv")]
    assert len({row["path"] for share in shares for row in share}) == 240


def test_sites_that_cannot_take_part_are_refused_by_name(nodes, tmp_path, monkeypatch):
    nodes.configs[11]["site"] = "North"
    with pytest.raises(
        fedltf.SettingsError, match="Two nodes call themselves North: key-10 and key-11"
    ):
        nodes.train()

    nodes.configs[11] |= {"site": "south", "data-path": str(tmp_path / "secret name")}
    with pytest.raises(fedltf.DataError, match=r"^south: its data cannot be used") as error:
        nodes.train()
    assert "secret" not in str(error.value)
    assert "secret name" in (tmp_path / "south/errors.log").read_text()

    del nodes.configs[11]
    with pytest.raises(fedltf.RunError, match="south did not join within"):
        nodes.train("federation.join_timeout=0.1")

    monkeypatch.setattr(app, "code_fingerprint", lambda: "other")
    with pytest.raises(fedltf.RunError, match="north runs other code"):
        nodes.train()
    assert not (tmp_path / "run").exists()


def test_a_stalled_upload_stops_the_run_at_its_deadline_and_never_counts(nodes, monkeypatch):
    monkeypatch.setattr(delivery, "_PATIENCE_SECONDS", 0.2)
    expected, thaw = simulated(nodes, "method=fedavg"), threading.Event()
    nodes.before = lambda site, group: (site, group) == ("north", "train-2") and thaw.wait(60)

    with pytest.raises(
        fedltf.RunError, match=r"Only 2 of the 3 .* round 2/2\. north: no reply within 4 s"
    ):
        nodes.train("method=fedavg", "federation.round_timeout=4")

    thaw.set()
    folder = nodes.resume("federation.round_timeout=60")
    assert same_weights(weights_of(folder), weights_of(expected.folder))
    assert "north: no reply" in summary_of(folder)["resumes"][0]


@pytest.mark.parametrize("last", ["pretrain-1", "probe-1", "finetune-1"])
def test_a_site_comes_back_as_another_node_with_an_empty_folder(nodes, tmp_path, last):
    def replaced(site, group):
        if (site, group) == ("west", last):
            nodes.configs[99] = nodes.configs.pop(10)
            shutil.rmtree(tmp_path / "north")

    nodes.before = replaced
    folder = nodes.train(EIGHT_PX, "pretrain.reset_target=true")

    expected = simulated(nodes, EIGHT_PX, "pretrain.reset_target=true")
    assert same_weights(weights_of(folder), weights_of(expected.folder))
    assert summary_of(folder)["counted_share"] == 1


def test_a_newcomer_with_a_members_name_does_not_disturb_a_run(nodes):
    nodes.before = lambda site, group: group and nodes.configs.update({50: nodes.configs[10]})
    assert summary_of(nodes.train("method=fedavg"))["counted_share"] == 1


def test_a_site_that_missed_the_end_gets_the_model_though_others_have_moved_on(nodes, tmp_path):
    north = nodes.configs[10]
    nodes.before = lambda site, group: (
        (site, group) == ("west", "train-2") and nodes.configs.pop(10)
    )
    with pytest.raises(fedltf.RunError, match="taking the model"):
        nodes.train("method=fedavg", "data.holdout=0", "federation.join_timeout=0.1")
    (tmp_path / "images/south/bag/scan8.png").unlink()
    nodes.configs[10] = north

    folder = nodes.resume()

    assert len(list(tmp_path.glob("*/runs/*/model.safetensors"))) == 3
    assert None not in [site["estimated_noise_range"] for site in summary_of(folder)["sites"]]


def test_files_are_frozen_for_the_run_and_a_lost_site_can_be_done_without(
    nodes, tmp_path, monkeypatch
):
    def upset(site, group):
        if (site, group) == ("west", "train-1"):
            make_classes(tmp_path / "images/south", 1, start=90)
        if (site, group) == ("west", "train-2"):
            del nodes.configs[10]

    nodes.before = upset
    with pytest.raises(fedltf.RunError, match=r"round 3/3\. north: it is not connected"):
        nodes.train("method=fedavg", "train.rounds=3", "federation.join_timeout=0.1")
    with pytest.raises(fedltf.DataError, match="south: its data has changed"):
        nodes.resume("federation.min_sites=2")
    assert "added: bag/scan90.png" in next(tmp_path.glob("south/runs/*/errors.log")).read_text()
    for file in tmp_path.glob("images/south/*/scan90.png"):
        file.unlink()

    folder = nodes.resume("federation.min_sites=2")

    assert [len(line["sites"]) for line in metrics_of(folder)] == [3, 3, 2]
    assert summary_of(folder)["counted_share"] == pytest.approx(8 / 9)
    assert [site["rounds_missed"] for site in summary_of(folder)["sites"]] == [1, 0, 0]


def test_fedltf_plus_is_the_simulations_and_a_site_may_set_a_higher_minimum(nodes, tmp_path):
    job = ("method=fedltf_plus", "data.image_size=8")
    expected = simulated(nodes, *job)
    assert same_weights(weights_of(nodes.train(*job)), weights_of(expected.folder))

    nodes.configs[10]["min-images"], nodes.configs[11]["min-images"] = "8", 30
    for name in NAMES:
        (tmp_path / name / "sent.jsonl").unlink()
    folder = nodes.train(*job, "federation.min_images=1", "output_dir=stricter")

    north, south, west = (
        {line["task"]: line["arrays"] for line in map(json.loads, log.read_text().splitlines())}
        for log in (tmp_path / name / "sent.jsonl" for name in NAMES)
    )
    held_out = summary_of(folder)["sites"][2]["held_out"]
    assert np.sum(west["ridge_moments"]["statistics/labels"]["values"]) == 24 - held_out
    assert set(np.ravel(north["ridge_moments"]["statistics/labels"]["values"])) <= {0, 8}
    assert south.keys() == {"hello", "proposal", "prepare", "holdout", "curves", "close"}
    assert not np.any(south["curves"]["statistics/confusion"]["values"])
    assert not any(map(any, south["holdout"]["statistics/agreement"]["values"]))
    assert summary_of(folder)["sites"][1]["estimated_noise_rate"] is None
