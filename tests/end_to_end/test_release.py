"""What a released model does: thresholds, unfamiliar images, each site's model, and its report."""

import csv
import io
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import fedltf
from fedltf.cli import app
from fedltf.saved_model.predict import parse_sensitivities
from fedltf_core.data.public.sample import read_sample
from fedltf_core.storage.model_file import SITE_LAYER_FILE, read_calibration
from tests.support.user_data import QUICK, make_classes, noise, rows_for, save, write_table

pytestmark = pytest.mark.slow

PLUS = (*QUICK, "method=fedltf_plus", "federation.min_images=1", "data.image_size=16")
FROZEN = (*PLUS, "finetune.rounds=0")
CLASSES = {"coat": 4, "shirt": 6}  # Hard to tell apart.
SITES = ("north", "south", "west")


def garments(name):
    train = read_sample().train
    return train.images[train.labels == CLASSES[name], 0]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """West calls the two classes by each other's names. Each site has test images of its own."""
    root, rows = tmp_path_factory.mktemp("garments"), []
    for name, other in zip(CLASSES, reversed(CLASSES), strict=True):
        for number, pixels in enumerate(garments(name)[:390]):
            site, split = SITES[(0, 0, 1, 1, 2)[number % 5]], "train" if number < 300 else "test"
            file = save(root / f"{name}-{number}.png", pixels).name
            label = other if site == "west" else name
            rows.append({"path": file, "label": label, "site": site, "split": split})
    return root, rows


def on(data, name, keep):
    table = write_table(data[0] / f"{name}.csv", list(filter(keep, data[1])))
    return "data=table", f"data.labels={table}"


@pytest.fixture(scope="module")
def agreeing(data, tmp_path_factory):
    table = on(data, "agreeing", lambda row: row["site"] != "west" and row["split"] == "train")
    folder = tmp_path_factory.mktemp("agreeing")
    return fedltf.run(*FROZEN, *table, "report.draw=true", f"output_dir={folder}")


@pytest.fixture(scope="module")
def differing(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("differing")
    return fedltf.run(*FROZEN, *on(data, "all", bool), "report.draw=true", f"output_dir={folder}")


def predict(*arguments):
    result = CliRunner().invoke(app, ["predict", *map(str, arguments)])
    return result, list(csv.DictReader(io.StringIO(result.stdout)))


def test_a_threshold_finds_its_share_of_new_images(agreeing):
    model, shirts = fedltf.load_model(agreeing.folder), list(garments("shirt")[300:])

    def share(**options):
        return np.mean(np.array(model.predict(shirts, answer_all=True, **options)) == "shirt")

    assert share(sensitivity={"shirt": 0.97}) == pytest.approx(0.97, abs=0.03)
    assert share(sensitivity={"shirt": 0.5}) == pytest.approx(0.5, abs=0.1)
    assert 0.65 < share() < 0.94
    assert all(0.8 < each["auroc"] < 0.99 for each in agreeing.summary["per_class"])


def test_the_onnx_file_has_the_thresholds(agreeing, tmp_path):
    onnx, model = pytest.importorskip("onnx"), fedltf.load_model(agreeing.folder)

    options = ["--format", "onnx", "--out", str(tmp_path / "m.onnx")]
    CliRunner().invoke(app, ["export", str(agreeing.folder), *options])

    said = {x.key: json.loads(x.value) for x in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert said["thresholds"]["shirt"]["0.95"] == model.threshold("shirt", 0.95)
    assert said["even_classes"] is model.even_classes is not None


@pytest.mark.parametrize(
    ("option", "cause"),
    [("shirt", "not a class and a share"), ("shirt=95", "between 0 and 1"), ("shir=0.9", "shirt")],
)
def test_a_bad_sensitivity_is_refused_with_its_cause(agreeing, data, option, cause):
    result, rows = predict(agreeing.folder, data[0] / "coat-0.png", "--sensitivity", option)

    assert (result.exit_code, rows) == (2, [])
    assert cause in result.stderr


def test_a_class_name_may_hold_an_equals_sign():
    assert parse_sensitivities(["a=b=0.9", "c=.5"]) == {"a=b": 0.9, "c": 0.5}


def test_an_unfamiliar_image_gets_no_label_unless_it_raises_an_alarm(agreeing, tmp_path):
    save(tmp_path / "a.png", garments("coat")[400])
    save(tmp_path / "b.png", 255 * (noise((7, 7), 0) > 128).astype(np.uint8))
    model = fedltf.load_model(agreeing.folder)
    guess = model.predict(tmp_path, answer_all=True)[1]

    result, rows = predict(agreeing.folder, tmp_path)

    assert [(bool(x["label"]), x["unfamiliar"]) for x in rows] == [(True, "false"), (False, "true")]
    assert "1 of 2 images are unfamiliar" in result.stderr.splitlines()[-1]
    assert model.predict(tmp_path) == [rows[0]["label"], None]
    for options in (["--answer-all"], ["--sensitivity", f"{guess}=0.99"]):
        row = predict(agreeing.folder, tmp_path, *options)[1][1]
        assert (row["label"], row["unfamiliar"]) == (guess, "true")


def test_predict_goes_on_past_a_damaged_file(agreeing, tmp_path):
    for name in "ac":
        save(tmp_path / f"{name}.png", garments("coat")[400])
    (tmp_path / "b.png").write_bytes((tmp_path / "a.png").read_bytes()[:60])

    result, rows = predict(agreeing.folder, tmp_path, "--probabilities")

    assert result.exit_code == 1
    assert [bool(row["problem"]) for row in rows] == [False, True, False]
    assert (rows[1]["label"], rows[1]["probability_coat"]) == ("", "")
    assert rows[2] | {"path": ""} == rows[0] | {"path": ""}


def test_each_site_is_scored_on_its_own_test_images_and_may_keep_its_own_layer(differing, data):
    sites = {site["name"]: site for site in differing.summary["sites"]}
    west = [row for row in data[1] if (row["site"], row["split"]) == ("west", "test")]

    def accuracy(model):
        said = fedltf.load_model(model).predict(
            [data[0] / x["path"] for x in west], answer_all=True
        )
        return 100 * np.mean([label == row["label"] for label, row in zip(said, west, strict=True)])

    assert sites["west"]["compared_images"] == sites["west"]["test_images"] == len(west)
    assert sites["west"]["federated"] == pytest.approx(accuracy(differing.folder), abs=0.01)
    assert sites["west"]["federated"] < 40 < 70 < sites["west"]["alone"]
    assert accuracy(differing.folder / "sites/west") > 70
    assert sites["west"]["as_new_site"] < 35
    assert not (differing.folder / SITE_LAYER_FILE).exists()


def test_a_site_that_lacks_a_class_keeps_the_shared_model(data, tmp_path):
    table = on(data, "lacking", lambda x: (x["site"], x["label"]) != ("west", "coat"))

    folder = fedltf.run(*FROZEN, *table, f"output_dir={tmp_path}").folder

    assert not (folder / "sites/west" / SITE_LAYER_FILE).exists()
    assert fedltf.load_model(folder / "sites/west").threshold("coat", 0.9) > 0


def test_secure_sums_give_the_same_calibration_and_leave_no_site_out(differing, data, tmp_path):
    secure = "privacy.secure_aggregation=true"

    summary, folder = fedltf.run(*FROZEN, *on(data, "all", bool), secure, f"output_dir={tmp_path}")

    ours, clear = read_calibration(folder), read_calibration(differing.folder)
    assert ours.axes.limits.tolist() == clear.axes.limits.tolist()
    assert ours.curves.auroc(0) == pytest.approx(clear.curves.auroc(0), abs=0.002)
    assert [site["as_new_site"] for site in summary["sites"]] == [None] * 3


def test_fine_tuning_is_calibrated_on_its_final_network_and_across_a_resume(
    data, tmp_path, monkeypatch
):
    job = (*PLUS, *on(data, "all", bool), "finetune.rounds=1", "data.holdout=0.2")
    whole = fedltf.run(*job, f"output_dir={tmp_path / 'whole'}")
    with monkeypatch.context() as patch:
        patch.setattr("server_app.runner.close_sites", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fedltf.run(*job, f"output_dir={tmp_path / 'cut'}")

    resumed = read_calibration(fedltf.resume(tmp_path / "cut").folder).arrays()

    calibration = read_calibration(whole.folder)
    assert all(np.array_equal(x, resumed[key]) for key, x in calibration.arrays().items())
    held_out = sum(site["held_out"] for site in whole.summary["sites"])
    assert calibration.curves.counts[0].sum() == pytest.approx(held_out) != 0
    labels = fedltf.load_model(whole.folder).predict(list(garments("coat")[400:]))
    assert labels.count(None) <= 0.05 * len(labels)


def test_the_report_is_a_model_card_whose_pages_are_joined(agreeing, differing):
    pages = {file: file.read_text() for file in differing.folder.rglob("*.html")}
    report, own = pages[differing.folder / "report.html"], agreeing.folder / "report.html"

    for file, page in pages.items():
        links = re.findall(r'<a href="([^"]+)"', page)
        assert links
        assert all((file.parent / link).is_file() for link in links)
        assert "`" not in page
    assert "<img" in pages[differing.folder / "sites/north/report.html"]
    assert not re.search(r"<img|(coat|shirt)-\d+\.png", report)
    assert report.index(f"fedltf review {differing.folder}") < report.index("<h2>")
    assert not re.search(r"\d\.\d+%", report[report.index("<h1>") : report.index("<h2>")])
    for text in ("Real alarms", "a simulation on one machine", differing.summary["date"]):
        assert text in report
    assert 'aria-label="Confusion"' in own.read_text()
    assert not (agreeing.folder / "checkpoints/finetune.safetensors").exists()


def test_a_warning_is_printed_once_and_reported_without_its_files(tmp_path, capsys):
    root = make_classes(tmp_path / "images")
    shutil.copy(root / "bag/scan1.png", root / "boot/copy.png")
    data = ("data=folder", f"data.path={root}", "report.draw=true")

    folder = fedltf.run(*FROZEN, *data, f"output_dir={tmp_path / 'run'}").folder

    assert "".join(capsys.readouterr()).count("The data has problems") == 1
    report = (folder / "report.html").read_text()
    assert "The data has problems" in report
    assert "copy.png" not in report
    assert "which has another label: bag" in (folder / "problems.csv").read_text()


def test_train_takes_a_data_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(make_classes(tmp_path / "images"))
    frame = pd.DataFrame(rows_for(tmp_path / "images"))
    frame["label"] = frame["label"].map({"bag": 1, "boot": 2})  # The trousers are missing values.

    summary, _ = fedltf.train(frame, *QUICK, "model=wavelet_cnn", f"output_dir={tmp_path / 'run'}")

    assert (summary["classes"], summary["sites"][0]["images"]) == (["1", "2"], 42)
