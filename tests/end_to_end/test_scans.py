"""DICOM and float images, from training to every command that takes the model."""

import json

import numpy as np
import pytest

import fedltf
from fedltf_core.storage.model_file import read_model
from tests.support.image_files import make_ct_classes, save_tiff
from tests.support.runs import ROOT, same_weights, weights_of
from tests.support.user_data import (
    KINDS,
    QUICK,
    cli,
    make_classes,
    pictures,
    read_csv,
    rows_for,
    write_table,
)

pytestmark = pytest.mark.slow

LUNGS = "data.window=-472,256"  # From -600 to -345 HU, which is where the pictures lie.
JOB = (*QUICK, "method=fedavg", "data=folder", "data.holdout=0", "partition.sites=2")


def make_float_classes(root, count=14, start=0):
    for kind in KINDS:
        for number in range(start, start + count):
            kelvin = 290 + pictures(kind)[number] / 255 * 20
            save_tiff(root / kind / f"scan{number}.tif", kelvin, byteorder=">", compression="lzw")
    return root


def outputs(model, images, out):
    """What `predict`, `audit` and `evaluate` say, without the files' names."""
    data = "data=folder", f"data.path={images / 'train'}"
    # The folds follow a hash of each file, unless it has a group.
    rows = [
        row | {"group": row["path"].partition(".")[0]}
        for row in rows_for(images / "train", "scan*")
    ]
    table = "data=table", f"data.labels={write_table(images / 'train/labels.csv', rows)}"
    predicted = cli("predict", model, images / "test", "--probabilities").stdout.splitlines()
    assert cli("audit", model, *table, "--out", out).exit_code == 0
    scored = json.loads(cli("evaluate", model, *data, f"data.test={images}/test", "--json").stdout)
    assert len(predicted) == 1 + 12
    return (
        [line.partition(",")[2] for line in predicted],
        [{**row, "path": ""} for row in read_csv(out)],
        scored["test_accuracy"],
    )


@pytest.mark.parametrize(
    ("make", "named", "stored"),
    [
        (make_ct_classes, [LUNGS], ((-472, 256), None)),
        (make_float_classes, [], (None, (290, 310))),
    ],
    ids=["dicom", "floats"],
)
def test_scans_train_and_predict_as_the_pictures_in_them_do(tmp_path, make, named, stored):
    found = {}
    for name, write, extra in (("png", make_classes, []), ("scans", make, named)):
        write(tmp_path / name / "train")
        write(tmp_path / name / "test", 4, 50)
        data = f"data.path={tmp_path / name / 'train'}", f"output_dir={tmp_path / name / 'run'}"
        model = fedltf.run(*JOB, *data, *extra, quiet=True).folder / "model.safetensors"
        found[name] = outputs(model, tmp_path / name, tmp_path / f"{name}.csv")

    spec = read_model(model)[1]
    assert (spec.window, spec.float_range) == stored
    assert same_weights(weights_of(tmp_path / "png/run"), weights_of(tmp_path / "scans/run"))
    assert found["scans"] == found["png"]


def test_a_stored_model_keeps_its_window_and_its_range(tmp_path):
    model = fedltf.load_model(ROOT / "tests/stored/v2/windowed")
    expected = model.predict_proba([pictures(kind)[50] for kind in KINDS])

    scans = sorted(make_ct_classes(tmp_path / "ct", 1, 50).glob("*/*"))
    colour = [np.dstack([290 + pictures(kind)[50] / 255 * 20] * 3) for kind in KINDS]

    assert model.predict(scans) == list(KINDS)
    assert np.allclose(model.predict_proba(scans), expected)
    assert np.allclose(model.predict_proba(colour), expected)
