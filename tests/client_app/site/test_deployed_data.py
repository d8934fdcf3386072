"""How deployed sites read their own settings, tables and images."""

import numpy as np
import pytest

import fedltf
from server_app.records.run_folder import RunFolder
from tests.support.backbones import transformers_model
from tests.support.image_files import make_ct_classes, save_dicom, save_tiff
from tests.support.nodes import simulated
from tests.support.runs import same_weights, summary_of, weights_of
from tests.support.user_data import (
    pictures,
    read_csv,
    rows_for,
    write_table,
)

pytestmark = pytest.mark.slow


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
    with pytest.raises(fedltf.SettingsError, match="several findings each, and method=fedavg"):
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
    assert decoded == ["1x48-stretch-0-bicubic.uint8"]
