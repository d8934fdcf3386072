"""COCO, CVAT, and the workbooks and Parquet files that other programs write."""

import io
import json
import re
import zipfile
from contextlib import suppress
from xml.sax.saxutils import quoteattr

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from fedltf_core.errors import DataError
from fedltf_core.tables import read_table, table
from tests.support.tables import labels_of, listing_of, touch

LABELS = {"0.png": "oak", "1.png": "elm", "2.png": "oak"}
NAMES = st.lists(
    st.from_regex(r"[a-zé<&][a-z<>&\"']{0,5}x", fullmatch=True), min_size=3, max_size=3
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return touch(tmp_path_factory.mktemp("exports"), *LABELS)


def coco(labels, **changes):
    names = sorted(set(labels.values()))
    marks = [
        {"image_id": 7 * n, "category_id": names.index(y)} for n, y in enumerate(labels.values())
    ]
    content = {
        "images": [{"id": 7 * n, "file_name": path} for n, path in enumerate(labels)],
        "annotations": 2 * marks[::-1],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names)],
    }
    return json.dumps(content | changes)


def cvat(labels, start=""):
    images = (f'<image name="{p}"><tag label={quoteattr(y)}/></image>' for p, y in labels.items())
    return f'<?xml version="1.0"?>{start}<annotations>{"".join(images)}</annotations>'


def workbook(change=lambda part: part, **cells):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in [("path", "label", "note"), *LABELS.items()]:
        book.active.append(row)
    for cell, value in cells.items():
        book.active[cell] = value
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(content, "w") as target:
        for name in source.namelist():
            target.writestr(name, change(source.read(name)))
    return content.getvalue()


def strict(part):
    usual = rb"http://schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006/"
    part = re.sub(usual, rb"http://purl.oclc.org/ooxml/\1/", part)
    return part.replace(b"<workbook ", b'<workbook conformance="strict" ')


@given(NAMES, st.sampled_from([coco, cvat]))
def test_an_export_gives_each_image_its_label(root, names, export):
    labels = dict(zip(LABELS, names, strict=True))
    assert labels_of(listing_of(root, export(labels))) == labels


@given(st.sampled_from([coco, cvat]), st.integers(0, 600), st.text('{}[]<>/"&:,a0', max_size=3))
def test_a_damaged_export_is_refused_or_names_only_its_images(root, export, position, damage):
    content = export(LABELS)
    position %= len(content)
    with suppress(DataError):
        listing = listing_of(root, content[:position] + damage + content[position + 1 :])
        assert labels_of(listing).keys() <= LABELS.keys()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (coco(LABELS, categories=[]), "no category"),
        (coco(LABELS, images=[{"id": 0}, {"id": 0}]), "the same id"),
        (cvat(LABELS, '<!DOCTYPE a [<!ENTITY x SYSTEM "0.png">]>'), "never expanded"),
        (cvat(LABELS).replace("tag", "box"), "XML without a tag"),
        (workbook(B3="=B2"), "line 3, has a formula whose value is not stored"),
        (
            workbook(
                lambda part: part.replace(b"<sst ", b"<!DOCTYPE a><sst ").replace(
                    b"<worksheet ", b"<!DOCTYPE a><worksheet "
                )
            ),
            "never expanded",
        ),
    ],
    ids=range(6),
)
def test_an_export_that_cannot_be_trusted_is_refused_with_the_cause(root, content, cause):
    with pytest.raises(DataError, match=cause):
        listing_of(root, content)


@pytest.mark.parametrize("export", [coco, cvat])
def test_an_export_has_the_limits_of_any_table(root, monkeypatch, export):
    monkeypatch.setattr(table, "MAX_TABLE_ROWS", 2)
    with pytest.raises(DataError, match="beyond the limit"):
        listing_of(root, export(LABELS))


@pytest.mark.parametrize(
    "content",
    [
        workbook(strict),
        workbook(lambda part: part.replace(b"</fills>", b"<fill/></fills>")),
        workbook(C2="=1+1"),
    ],
    ids=["strict", "empty fill", "formula in a note"],
)
def test_a_workbook_of_another_program_is_read(root, content):
    assert labels_of(listing_of(root, content)) == LABELS


def test_text_in_a_binary_column_is_text(tmp_path):
    columns = {"path": [b"0.png", b"1.png"], "label": ["é".encode(), None]}
    parquet.write_table(pa.table(columns), file := tmp_path / "labels.parquet")

    found = read_table(file)

    assert (found.rows, found.images) == ([(1, ["0.png", "é"]), (2, ["1.png", ""])], {})
