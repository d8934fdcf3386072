"""Deployed sites joining, failing and coming back. test_deploy.py does it with real processes."""

import json
import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Context, RecordDict

import fedltf
from client_app import app as client
from fedltf.runtimes.inprocess import InProcessGrid
from fedltf_core.settings.resolve import resolve_settings, resumed_settings
from fedltf_core.storage.reviews import Review, append_reviews
from server_app.launch import Launch, run_method
from server_app.records.run_folder import RunFolder
from server_app.transport import reply_poller
from tests.support.backbones import transformers_model
from tests.support.image_files import make_ct_classes, save_dicom, save_tiff
from tests.support.runs import TINY, metrics_of, same_weights, summary_of, weights_of
from tests.support.user_data import (
    QUICK,
    make_classes,
    make_copied_classes,
    make_sites,
    pictures,
    read_csv,
    rows_for,
    save,
    write_table,
)

pytestmark = pytest.mark.slow

NAMES = ("north", "south", "west")


class Nodes(InProcessGrid):
    """The real ClientApp behind several node configs. `before` may upset a message's delivery."""

    def __init__(self, root):
        super().__init__(client.app)
        self.root, self.before, self._one_at_a_time = (
            root,
            lambda site, group: None,
            threading.Lock(),
        )
        self.configs = {
            number: {
                "site": name,
                "data-path": str(root / "images" / name),
                "work-dir": str(root / name),
            }
            for number, name in enumerate(NAMES, start=10)
        }

    def get_nodes(self):
        return [SimpleNamespace(node_id=number, name=f"key-{number}") for number in self.configs]

    def _reply_to(self, message):
        config = self.configs[message.metadata.dst_node_id]
        self.before(config["site"], message.metadata.group_id)
        with self._one_at_a_time:
            return self._app(message, Context(1, 2, config, RecordDict(), {}))

    def train(self, *overrides):
        settings = resolve_settings(
            [*QUICK, "output_dir=run", "federation.join_timeout=30", *overrides],
            base_dir=self.root,
            deployed=True,
        )
        run_method(self, Launch(settings, NAMES))
        return settings.output_dir

    def resume(self, *overrides):
        folder = self.root / "run"
        run_method(
            self, Launch(resumed_settings(RunFolder(folder).read_settings(), overrides, folder))
        )
        return folder


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(reply_poller, "_PATIENCE_SECONDS", 60)  # Keeps the sites in order.
    make_sites(tmp_path / "images", NAMES, count=8)
    return Nodes(tmp_path)


def simulated(nodes, *overrides):
    data = (
        "data=sites",
        f"data.path={nodes.root / 'images'}",
        f"output_dir={nodes.root / 'simulated'}",
    )
    return fedltf.run(*QUICK, *data, *overrides)


def test_own_folders_give_the_simulations_run_and_each_site_keeps_its_results(nodes, tmp_path):
    (tmp_path / "images/south/bag").rename(tmp_path / "images/south/Bag")
    save(tmp_path / "images/west/_unlabelled/scan.png", pictures("bag")[99])
    table = write_table(tmp_path / "north.csv", rows_for(tmp_path / "images/north"))
    nodes.configs[10]["labels"] = str(table)

    folder, expected = nodes.train(), simulated(nodes)

    assert same_weights(weights_of(folder), weights_of(expected.folder))
    for key in ("classes", "sites", "holdout_agreement"):
        assert summary_of(folder)[key] == expected.summary[key]
    assert not (folder / "sites").exists()
    (results,) = (tmp_path / "west/runs").iterdir()
    assert same_weights(weights_of(results), weights_of(folder))
    assert len(read_csv(results / "suspects.csv")) == 25
    log = (tmp_path / "west/sent.jsonl").read_text()
    assert [json.loads(line)["task"] for line in log.splitlines()] == [
        *("hello", "prepare", "byol", "byol", "calibrate", "probe", "probe", "holdout"),
        *("alone", "training_agreement", "finetune", "finetune", "holdout"),
        *("training_agreement", "close"),
    ]
    assert "scan" not in log
    alone = next(line for line in map(json.loads, log.splitlines()) if line["task"] == "alone")
    assert alone["arrays"].keys() == {"statistics/scored", "statistics/correct"}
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

    monkeypatch.setattr(client, "code_fingerprint", lambda: "other")
    with pytest.raises(fedltf.RunError, match="north runs other code"):
        nodes.train()
    assert not (tmp_path / "run").exists()


def test_a_stalled_upload_stops_the_run_at_its_deadline_and_never_counts(nodes, monkeypatch):
    monkeypatch.setattr(reply_poller, "_PATIENCE_SECONDS", 0.2)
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
    folder = nodes.train("pretrain.reset_target=true")

    expected = simulated(nodes, "pretrain.reset_target=true")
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
    assert None not in [site["estimated_noise_rate"] for site in summary_of(folder)["sites"]]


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
    assert sum(west["ridge_sums"]["statistics/labels"]["values"]) == 22
    assert set(north["ridge_sums"]["statistics/labels"]["values"]) <= {0, 8}
    assert south.keys() == {"hello", "prepare", "holdout", "close"}
    assert not any(map(any, south["holdout"]["statistics/agreement"]["values"]))
    assert summary_of(folder)["sites"][1]["estimated_noise_rate"] is None


def test_a_site_reads_its_table_by_its_own_columns_and_marks(nodes, tmp_path):
    rows = [
        {"scan": row["path"], "finding": row["label"], "side": n % 2, "patient_id": f"P{n // 2}"}
        for n, row in enumerate(rows_for(tmp_path / "images/north"))
    ]
    rows[0]["finding"], rows[1]["finding"], rows[2]["finding"] = "-1", "?", "bag|boot"
    nodes.configs[10] |= {
        "labels": str(write_table(tmp_path / "north.csv", rows)),
        "data.columns.label": "finding",
        "data.unlabelled": "?",
    }
    job = ("method=fedavg", "train.rounds=1")
    with pytest.raises(fedltf.DataError, match=r"several labels in one cell: 'bag\|boot'"):
        nodes.train(*job, "output_dir=refused")

    summary = summary_of(nodes.train(*job, "data.unlabelled=-1,bag|boot"))

    assert summary["classes"] == ["bag", "boot", "trouser"]
    (results,) = (tmp_path / "north/runs").iterdir()
    assert [row["given_label"] for row in read_csv(results / "suspects.csv")].count("") == 3
    assert "Warning: The column 'patient_id'" in (results / "notes.txt").read_text()
    assert "P1" not in (tmp_path / "north/sent.jsonl").read_text()


def test_a_minimum_that_is_no_number_is_named(nodes):
    nodes.configs[10]["min-images"] = "five"
    with pytest.raises(fedltf.FedLTFError, match=r"north.*min-images=five"):
        nodes.train()


def test_sites_share_a_window_and_a_range_and_no_header_value_leaves(nodes, tmp_path, monkeypatch):
    images, replies, honest = tmp_path / "images", [], nodes._reply_to
    make_ct_classes(images / "north", 1, 30, PatientID="SECRET1", PatientName="SECRET^NAME")
    cut = save_dicom(images / "north/bag/cut", pictures("bag")[40], PatientID="SECRET2")
    cut.write_bytes(cut.read_bytes()[:-99])
    for site, number, most in (("south", 41, 20.123), ("west", 42, 40.456)):
        colour = np.dstack([pictures("bag")[number] / 255 * most] * 3)  # A window is for grey.
        save_tiff(images / site / "bag/a.tif", colour, photometric="rgb")
    monkeypatch.setattr(
        nodes, "_reply_to", lambda sent: replies.append(honest(sent)) or replies[-1]
    )
    job = "method=fedavg", "data.window=-472,256", "data.channels=1"

    folder, expected = nodes.train(*job), simulated(nodes, *job)

    assert same_weights(weights_of(folder), weights_of(expected.folder))
    assert RunFolder(folder).read_settings().data.float_range == (0, 41)
    said = str([each.content.config_records for each in replies])
    assert "float_range" in said
    assert not any(value in said for value in ("SECRET", "20.1", "40.4"))
    assert not any(b"SECRET" in file.read_bytes() for file in folder.rglob("*") if file.is_file())


def test_sites_resize_with_the_filter_of_the_pretrained_backbone(nodes, tmp_path):
    transformers_model("ViT", tmp_path / "backbone")
    job = ("method=fedltf_plus", "finetune.rounds=0", "data.image_size=48")
    job += ("model=pretrained", f"model.name={tmp_path / 'backbone'}")

    assert same_weights(weights_of(nodes.train(*job)), weights_of(simulated(nodes, *job).folder))
    decoded = [file.name for file in (tmp_path / "north").rglob("*.uint8")]
    assert decoded == ["1x48-stretch-0-bicubic-decoder2.uint8"]


def review_at(nodes, number, *reviews):
    file = nodes.root / f"{nodes.configs[number]['site']}-reviews.csv"
    nodes.configs[number]["reviews"] = str(file)
    append_reviews(file, reviews)


def test_sites_apply_their_own_reviews_and_send_only_counts_of_enough_images(nodes, tmp_path):
    pooled = tmp_path / "pooled.csv"
    for number, name, checked in ((10, "north", 4), (11, "south", 3), (12, "west", 2)):
        reviews = [
            Review(f"bag/scan{8 * (number - 10) + n}.png", "boot" if n else "bag", "", "spot_check")
            for n in range(checked)
        ]
        reviews += [Review(f"boot/scan{8 * (number - 10) + 1}.png", "trouser")]
        review_at(nodes, number, *reviews)
        append_reviews(pooled, [replace(each, path=f"{name}/{each.path}") for each in reviews])
    review_at(nodes, 10, Review("bag/scan-gone.png", "bag"))
    nodes.configs[12]["min-images"] = 3

    folder = nodes.train("method=fedavg")

    expected = simulated(nodes, "method=fedavg", f"data.reviews={pooled}")
    assert same_weights(weights_of(folder), weights_of(expected.folder))
    summary, found = summary_of(folder), summary_of(folder)["spot_check"]
    assert [(s["reviewed"], s["spot_checked"]) for s in summary["sites"]] == [
        (5, 4),
        (4, 3),
        (3, 0),
    ]
    assert (found["sites"], found["images"]) == (["north", "south"], 7)
    assert found["noise_rate"] == round(5 / 7, 4)
    assert "west: its spot check is left out" in " ".join(summary["warnings"])
    assert "scan-gone" in next(tmp_path.glob("north/runs/*/problems.csv")).read_text()
    for file in (*folder.glob("*.*"), *tmp_path.glob("*/sent.jsonl")):
        assert b"bag/scan" not in file.read_bytes()
    with pytest.raises(fedltf.SettingsError, match="never leave a deployed site"):
        nodes.train(f"data.reviews={pooled}")


@pytest.mark.parametrize("began_with", [[], [Review("bag/scan0.png", "boot")]])
def test_reviews_made_during_a_run_reach_neither_it_nor_its_resume(nodes, began_with):
    review_at(nodes, 10, *began_with)
    expected, north = nodes.train("method=fedavg", "output_dir=whole"), nodes.configs[10]
    nodes.before = lambda site, group: (
        (site, group) == ("west", "train-1") and nodes.configs.pop(10)
    )
    with pytest.raises(fedltf.RunError, match="north: it is not connected"):
        nodes.train("method=fedavg", "federation.join_timeout=0.1")
    nodes.configs[10] = north
    review_at(nodes, 10, Review("bag/scan1.png", "boot"), Review("bag/scan2.png", "", "exclude"))

    assert same_weights(weights_of(nodes.resume()), weights_of(expected))
