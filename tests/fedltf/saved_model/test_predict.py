import csv
import io
import json

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file
from typer.testing import CliRunner

import fedltf
from fedltf.cli import app
from fedltf_core.data.sources import load_dataset
from fedltf_core.images.decoding import decode
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.storage.spreadsheet import as_text, csv_text
from tests.support.runs import FEW, settings_for, weights_of
from tests.support.user_data import refusal, save

TEST = load_dataset(settings_for(*FEW).data).test
SHIRT = TEST.images[0, 0]


def predict(*arguments):
    return CliRunner().invoke(app, ["predict", *map(str, arguments)])


def altered_model(finished, path, **metadata):
    with safe_open(finished.folder / "model.safetensors", "pt") as file:
        save_file(weights_of(finished.folder), path, {**file.metadata(), **metadata})
    return path


def test_the_saved_model_scores_what_the_run_reported(finished):
    model = fedltf.load_model(finished.folder)

    labels = model.predict(TEST.images)

    right = sum(
        label == model.classes[truth] for label, truth in zip(labels, TEST.labels, strict=True)
    )
    assert right == finished.summary["test_accuracy"]  # Out of 100 images.
    logits = model.module(torch.tensor(TEST.images) / 255)
    assert [model.classes[index] for index in logits.argmax(dim=1)] == labels


def test_every_form_of_one_image_gets_the_same_answer(finished, tmp_path):
    model = fedltf.load_model(str(finished.folder / "model.safetensors"))
    Image.fromarray(SHIRT).save(tmp_path / "a.png")
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(SHIRT), SHIRT / 255]
    forms += [SHIRT[None], SHIRT[:, :, None], np.dstack([SHIRT] * 3), torch.tensor(SHIRT)]

    expected = model.predict_proba([SHIRT])
    for form in forms:
        assert np.array_equal(model.predict_proba(form), expected)
        assert np.array_equal(model.predict_proba([form]), expected)
    assert model.predict([]) == []


@pytest.mark.parametrize("array", [np.zeros(5), np.full((4, 4), 7.0), np.zeros((2, 2, 2, 2, 2))])
def test_an_array_that_is_no_image_is_refused(finished, array):
    with pytest.raises(fedltf.DataError, match="is not an image"):
        fedltf.load_model(finished.folder).predict(array)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *(
            (f"{mode}.png", Image.fromarray(SHIRT).convert(mode))
            for mode in ("RGB", "RGBA", "LA", "P")
        ),
        ("cmyk.tiff", Image.fromarray(SHIRT).convert("CMYK")),
        ("deep.png", Image.fromarray(SHIRT.astype(np.uint16) * 257)),
        ("deep.tiff", Image.fromarray(SHIRT.astype(np.uint16) * 257)),
        ("float.tiff", Image.fromarray(SHIRT.astype(np.float32) / 255)),
        ("plain.bmp", Image.fromarray(SHIRT)),
    ],
)
def test_an_image_reads_the_same_however_it_was_saved(tmp_path, name, image):
    image.save(tmp_path / name)
    assert np.array_equal(decode(tmp_path / name, Preprocessing(1, 28))[0], SHIRT)


def test_a_turned_photograph_is_put_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(SHIRT)).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(decode(tmp_path / "turned.png", Preprocessing(1, 28))[0], SHIRT)


@given(
    arrays(np.uint8, st.tuples(st.integers(1, 40), st.integers(4, 40), st.just(3))),
    st.sampled_from([1, 3]),
)
def test_any_size_decodes_to_the_models_shape(array, channels):
    assert decode(Image.fromarray(array), Preprocessing(channels, 8)).shape == (channels, 8, 8)


def test_the_command_labels_files_and_folders_and_ignores_clutter(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = ["=1+1.png", "shop/a, é.PNG", "shop/deep/b.jpg"]
    for name in [*images, "shop/.hidden/c.png", "shop/__MACOSX/d.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(SHIRT).resize((50, 70)).save(name)
    (tmp_path / "shop/Thumbs.db").write_text("")

    printed = predict(finished.folder, "=1+1.png", "shop")
    predict(finished.folder, "=1+1.png", "shop", "--out", "new/labels.csv")

    rows = list(csv.DictReader(io.StringIO(printed.stdout)))
    assert list(rows[0]) == ["path", "label", "confidence", "unfamiliar", "problem"]
    assert [row["path"] for row in rows] == ["./=1+1.png", *images[1:]]
    assert [row["label"] for row in rows] == fedltf.load_model(finished.folder).predict(images)
    assert (tmp_path / "new/labels.csv").read_text() == printed.stdout


@example("x\r=1+1")
@given(st.text(st.characters(exclude_characters="\0", codec="utf-8")))
def test_a_cell_stays_text(cell):
    text = csv_text(["a", "b"], [[as_text(f"={cell}"), cell]])
    assert list(csv.reader(io.StringIO(text, newline=""))) == [["a", "b"], [f"'={cell}", cell]]


def test_bad_models_and_images_exit_2_with_the_remedy(finished, tmp_path):
    good = tmp_path / "good.png"
    Image.fromarray(SHIRT).save(good)
    (tmp_path / "cut.png").write_bytes(good.read_bytes()[:100])
    (tmp_path / "cut.safetensors").write_bytes(
        (finished.folder / "model.safetensors").read_bytes()[:-9]
    )
    save_file({"w": torch.zeros(1)}, tmp_path / "foreign.safetensors")
    (tmp_path / "empty").mkdir()

    for arguments, message in [
        ((tmp_path / "absent", good), "does not exist"),
        (("x" * 300, good), "too long"),
        ((finished.folder, "x" * 300), "too long"),
        ((tmp_path / "empty", good), "holds no model.safetensors"),
        ((tmp_path / "cut.safetensors", good), "is damaged"),
        ((tmp_path / "foreign.safetensors", good), "not written by FedLTF"),
        ((altered_model(finished, tmp_path / "new", format_version="99"), good), "Upgrade FedLTF"),
        ((altered_model(finished, tmp_path / "odd", classes=json.dumps(["a"])), good), "can build"),
        ((finished.folder, tmp_path / "absent.png"), "does not exist"),
        ((finished.folder, tmp_path / "empty"), "holds no"),
        ((finished.folder, good, "--out", good), "Name a .csv file"),
        ((finished.folder, good, "--out", tmp_path / "empty"), "cannot be written"),
    ]:
        result = predict(*arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert message in result.stderr


@pytest.fixture
def photographs(tmp_path):
    return [save(tmp_path / f"{n}.png", image[0]) for n, image in enumerate(TEST.images[:6])]


def test_each_class_gets_a_column_of_probabilities_whatever_its_name(
    finished, tmp_path, photographs
):
    names = ["path", "label", "confidence", "=1+1", "a, b", *"vwxyz"]
    model = altered_model(finished, tmp_path / "m.safetensors", classes=json.dumps(names))

    header, *rows = csv.reader(io.StringIO(predict(model, *photographs, "--probabilities").stdout))

    assert header[:-2] == [
        "path",
        "label",
        "confidence",
        *(f"probability_{name}" for name in names),
    ]
    expected = fedltf.load_model(model).predict_proba(photographs)
    assert np.array([row[3:-2] for row in rows], float) == pytest.approx(expected, abs=6e-5)


def test_a_label_is_blank_below_the_minimum_confidence_and_kept_at_it(finished, photographs):
    plain = list(csv.DictReader(io.StringIO(predict(finished.folder, *photographs).stdout)))
    minimum = sorted(row["confidence"] for row in plain)[2]

    result = predict(finished.folder, *photographs, "--min-confidence", minimum)

    assert list(csv.DictReader(io.StringIO(result.stdout))) == [
        row | {"label": ""} if row["confidence"] < minimum else row for row in plain
    ]
    assert "Left 2 of 6 labels blank" in result.stderr


@pytest.mark.parametrize("minimum", ["-0.1", "80", "nan"])
def test_a_minimum_confidence_that_is_no_probability_is_refused(finished, photographs, minimum):
    message = refusal("predict", finished.folder, *photographs, "--min-confidence", minimum)
    assert "from 0 to 1" in message
