"""Each format gives back the rows that were saved in it."""

import io
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedltf_core.errors import DataError
from fedltf_core.storage.spreadsheet import as_path, as_text, csv_text
from fedltf_core.tables import read_table
from fedltf_core.tables.table import Hints
from tests.support.tables import labels_of, listing_of, touch
from tests.support.user_data import check, noise

HINTS = Hints(names_image=lambda cell: cell.endswith(".png"))


def saved(write):
    write(content := io.BytesIO())
    return content.getvalue()


def parquet(columns, features=None):
    metadata = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    return saved(lambda file: pq.write_table(pa.table(columns, metadata=metadata), file))


def npz(**arrays):
    return saved(lambda file: np.savez_compressed(file, **arrays))


def png(pixels):
    return saved(lambda file: Image.fromarray(pixels).save(file, "PNG"))


def task(path, *answers, **more):
    annotations = [
        {
            "completed_by": n,
            "result": [{"from_name": "kind", "value": {"choices": [label]}}],
            **more,
        }
        for n, label in enumerate(answers)
    ]
    return {"data": {"image": path}, "annotations": annotations}


def objects(rows):
    return [{"path": path, "label": label} for path, label in rows]


WRITERS = {
    "our own csv": lambda rows: csv_text(["path", "label"], [(p, as_text(y)) for p, y in rows]),
    "list": lambda rows: "".join(f"{path} {as_text(label)}\r\n" for path, label in rows),
    "json": lambda rows: json.dumps(objects(rows), indent=1),
    "json lines": lambda rows: "\n".join(json.dumps(r, ensure_ascii=False) for r in objects(rows)),
    "json pairs": lambda rows: json.dumps({"version": 1, "labels": rows}),
    "json by path": lambda rows: json.dumps(dict(rows)),
    "json columns": lambda rows: json.dumps(
        {name: dict(enumerate(row[name] for row in objects(rows))) for name in ("path", "label")}
    ),
    "label studio": lambda rows: json.dumps([task(*row) for row in rows]),
    "parquet": lambda rows: parquet({"path": [p for p, _ in rows], "label": [y for _, y in rows]}),
}
WORDS = st.text(st.characters(categories=("L", "N", "Sm", "Pd")), min_size=1, max_size=5)
NAMES = st.lists(WORDS, min_size=1, max_size=2).map(" ".join)
ROWS = st.dictionaries(NAMES.map("{}.png".format), NAMES, min_size=1, max_size=4)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("formats") / "table"

    def table_of(content):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(file, hints=HINTS)

    return table_of


@pytest.mark.parametrize("form", WRITERS)
@given(rows=ROWS)
def test_rows_come_back_as_they_were_saved(read, form, rows):
    table = read(WRITERS[form](list(rows.items())))
    assert {cells[0]: cells[1] for _, cells in table.rows} == rows


@given(st.text("'=+-@1.a", min_size=1, max_size=4))
def test_our_own_guard_is_taken_off_again(read, text):
    ((_, cells),) = read(csv_text(["path", "label"], [[as_path(text), as_text(text)]])).rows
    assert cells[0] in (text, f"./{text}")
    assert cells[1] == text


SAMPLES = {form: write([("1.png", "oak"), ("2.png", "elm")]) for form, write in WRITERS.items()} | {
    "npz": npz(x_train=noise((2, 4, 4)), y_train=np.arange(2)),
    "parquet with images": parquet({"image": [png(noise((4, 4)))], "label": [1]}),
}


@pytest.mark.parametrize("form", SAMPLES)
@given(position=st.integers(0, 2000), damage=st.binary(max_size=4) | st.sampled_from([b"[]", b"7"]))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(read, form, position, damage):
    content = SAMPLES[form] if isinstance(SAMPLES[form], bytes) else SAMPLES[form].encode()
    position %= len(content)
    try:
        table = read(content[:position] + damage + content[position + len(damage) :])
        counts = [len(list(images())) for images in table.images.values()]
    except DataError as error:
        table, message = None, str(error)
    if table is None:
        assert "table" in message
    else:
        assert {len(cells) for _, cells in table.rows} <= {len(table.header)}
        assert set(counts) <= {len(table.rows)}


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=4),
    st.sampled_from([(5, 4), (5, 4, 1), (5, 4, 3)]),
    st.sampled_from(["flat", "column", "one-hot"]),
)
def test_an_archive_gives_back_its_pixels_and_labels(read, labels, shape, form):
    pixels, flat = noise((len(labels), *shape)), np.array(labels)
    stored = {"flat": flat, "column": flat[:, None], "one-hot": np.eye(6)[flat]}[form]

    table = read(npz(val_images=pixels, val_labels=stored))

    assert [cells[1:] for _, cells in table.rows] == [[str(label), "val"] for label in labels]
    found = [np.asarray(Image.open(io.BytesIO(each))) for each in table.images["path"]()]
    assert np.array_equal(np.reshape(found, pixels.shape), pixels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npz(images=noise((2, 8, 8, 8)), labels=np.arange(2)), "Volumes are not read"),
        (npz(images=noise((2, 8, 8)), labels=np.arange(3)), "one label for each image"),
        (npz(images=noise((1, 8, 8)), labels=np.array([{}])), "arrays of numbers"),
        (npz(weights=np.arange(2)), "has the arrays weights"),
        ('{"images": [{"id": 1}], "annotations": [{"id": 1}]}', "several lists of rows"),
        ('[{"path": "1.png"', "not valid JSON"),
        (json.dumps([task("1.png")]), "no class for a whole image"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_label_studio_gives_the_majority_without_cancelled_annotations(tmp_path):
    tasks = [task("1.png", "a", "b", "b"), task("2.png", "a", was_cancelled=True), task("3.png")]
    listing = listing_of(touch(tmp_path, "1.png", "2.png", "3.png"), json.dumps(tasks))
    assert labels_of(listing) == {"1.png": "b", "2.png": "", "3.png": ""}


def test_merged_cells_carry_their_value(tmp_path):
    sheet = (book := openpyxl.Workbook()).active
    for row in (["Our trees"], ["file", "tree"], [1, "oak"], [2], [3], [4, "elm"]):
        sheet.append(row)
    sheet.merge_cells("A1:B1")
    sheet.merge_cells("B3:B4")

    listing = listing_of(touch(tmp_path, *(f"{n}.png" for n in range(5))), saved(book.save))

    assert labels_of(listing) == {"1.png": "oak", "2.png": "oak", "3.png": "", "4.png": "elm"}


def test_parquet_shards_are_one_data_set_with_named_classes(tmp_path):
    (tmp_path / "data").mkdir()
    features = {"label": {"names": ["oak", "elm"], "_type": "ClassLabel"}}
    shards = {"train-0-of-2": [0, 1, -1], "train-1-of-2": [1, 1, 0], "test-0-of-1": [0, 1]}
    for shard, (name, labels) in enumerate(shards.items()):
        pictures = [png(noise((9, 9, 3), 10 * shard + n)) for n in range(len(labels))]
        images = [{"bytes": each, "path": "same.png"} for each in pictures]
        content = parquet({"image": images, "label": labels}, features)
        (tmp_path / f"data/{name}.parquet").write_bytes(content)

    found = check("data=folder", f"data.path={tmp_path}")

    (site,) = found["sites"]
    assert (site["per_class"], site["unlabelled"]) == ({"elm": 3, "oak": 2}, 1)
    assert found["test"]["per_class"] == {"elm": 1, "oak": 1}
    assert len(list(tmp_path.rglob("*"))) == 4


def test_an_archive_stands_for_a_folder(tmp_path):
    sizes = {"train": 6, "val": 2, "test": 3}
    arrays = {f"{name}_images": noise((n, 9, 9), n) for name, n in sizes.items()}
    arrays |= {f"{name}_labels": np.arange(n)[:, None] % 2 for name, n in sizes.items()}
    (tmp_path / "set.npz").write_bytes(npz(**arrays))

    found = check("data=folder", f"data.path={tmp_path / 'set.npz'}")

    assert (found["sites"][0]["per_class"], found["test"]["images"]) == ({"0": 3, "1": 3}, 3)
