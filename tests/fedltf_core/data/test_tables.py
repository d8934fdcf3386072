"""Label tables as people save them."""

import csv
import gzip
import io
import unicodedata
import zipfile

import openpyxl
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from fedltf_core.data.user_data.table.reader import list_table
from fedltf_core.errors import DataError
from fedltf_core.names import class_key
from fedltf_core.storage.spreadsheet import as_text
from fedltf_core.tables import table
from tests.support.runs import settings_for
from tests.support.user_data import check, make_classes, problems, refusal, rows_for, write_table

ROWS = [
    ("a/é, 1.png", "café"),
    ("a/b/2.png", "None"),
    ("3;.png", "NA"),
    ("4.png", ""),
    ("5.png", "7"),
]


def text(rows=ROWS, header=("path", "label"), delimiter=",", ending="\n", **options):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator=ending, **options).writerows(
        [header, *rows]
    )
    return stream.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


SHEET = [
    ["Our labels"],
    [],
    [None, "Path", "Label"],
    *([None, *row] for row in ROWS[:4]),
    [],
    [None, "5.png", 7.0],
]
SAVED = {
    "plain": text().encode(),
    "tabs": text(delimiter="\t").encode(),
    "semicolons": f"sep=;\n{text(delimiter=';')}".encode(),
    "bom": text().encode("utf-8-sig"),
    "utf-16": text(delimiter="\t", ending="\r\n").encode("utf-16"),
    "utf-16-be": text().encode("utf-16-be"),
    "cp1252": text(delimiter=";", ending="\r\n").encode("cp1252"),
    "old mac": text(ending="\r", quoting=csv.QUOTE_ALL).encode(),
    "gzip": gzip.compress(text().encode()),
    "blank rows": text(ending="\n\n,\n").encode(),
    "title": f'Labels, 5" prints\n\n{text()}'.encode(),
    "header case": text(header=(" PATH", "Label ")).encode(),
    "extra columns": text(
        [(1, label, "x\ny", path) for path, label in ROWS], ("", "label", "note", "path")
    ).encode(),
    "backslashes": text(
        [(".\\" + path.replace("/", "\\"), label) for path, label in ROWS]
    ).encode(),
    "padding": text([(f" {path} ", f" {label} ") for path, label in ROWS]).encode(),
    "other spelling": text(
        [(unicodedata.normalize("NFD", p).upper(), label) for p, label in ROWS]
    ).encode(),
    "header twice": (text(ROWS[:2]) + text(ROWS[2:])).encode(),
    "xlsx": workbook([["Notes"]], SHEET),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    for path, _ in ROWS:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()
    return folder


@pytest.fixture(scope="module")
def listed(root):
    settings = settings_for("data=table", f"data.labels={root / 'labels'}").data

    def read(content):
        (root / "labels").write_bytes(content)
        return list_table(settings, root / ".cache")

    return read


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(listed, form):
    listing = listed(SAVED[form])
    assert [(entry.path, entry.label) for entry in listing.entries] == ROWS
    assert listing.problems == []


def test_absolute_paths_inside_the_root_are_read_and_others_are_not(listed, root):
    rows = [(root / "4.png", "a"), ("../x.png", "a"), (__file__, "a"), ("no.png", "a"), ("", "a")]
    listing = listed(text(rows).encode())

    assert [entry.path for entry in listing.entries] == ["4.png"]
    causes = ["line 3 of the table: the file is outside", "outside", "no such file", "is blank"]
    assert all(c in p.problem for c, p in zip(causes, listing.problems, strict=True))


def test_a_file_listed_twice_counts_once_and_loses_a_disputed_label(listed):
    listing = listed(
        text([("4.png", "a"), ("4.png", "A"), ("5.png", "a"), ("5.png", "b")]).encode()
    )
    assert [(e.path, e.label.lower()) for e in listing.entries] == [("4.png", "a"), ("5.png", "")]
    assert "lines 4, 5 of the table label it 'a' and 'b'" in listing.problems[1].problem


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "It is empty"),
        (b"file,class\nfour,a\n", "'file' (four), 'class' (a)"),
        (b"path,label\n", "no rows"),
        (b"path,label,Label\n4.png,a,b\n", "two columns named label"),
        (b"path,label\n4.png,a\n5.png,cat, big\n", "line 3, has 3 cells"),
        (b'path,label\n4.png,"a\n5.png,b\n', "line 2, has a line break"),
        (b'path,label,note\n4.png,a,"5 inch\n5.png,b,\n', "line 2, has a line break"),
        (b'path,label,note\n4.png,a,"5 inch\n', "never closed"),
        (b'path,label,note\n4.png,a,"\n5.png,b,"\n', "line 2, has a line break"),
        (bytes(range(256)), "is not text, nor a table"),
        (b"path,label,split\n4.png,a,tset\n", "Did you mean test?"),
        (b"path,label,site\n4.png,a,north\n5.png,a,\n", "line 3, names no site"),
        (SAVED["gzip"][:-9], "is damaged"),
        (SAVED["xlsx"][:-99], "cannot be read as an xlsx"),
        (workbook(SHEET, SHEET), "several sheets"),
        (b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_table_is_refused_with_the_cause(listed, content, message):
    with pytest.raises(DataError) as error:
        listed(content)
    assert message in str(error.value)


def test_a_table_beyond_the_limits_is_refused_however_it_is_packed(listed, monkeypatch):
    monkeypatch.setattr(table, "MAX_TABLE_BYTES", 50_000)
    monkeypatch.setattr(table, "MAX_TABLE_ROWS", 10)
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(60_000))
    for content in (
        bytes(60_000),
        gzip.compress(bytes(60_000)),
        packed.getvalue(),
        text(ROWS * 40).encode(),
    ):
        with pytest.raises(DataError, match="beyond the limit"):
            listed(content)


@given(st.sampled_from(sorted(SAVED)), st.integers(0, 6000), st.binary(max_size=8))
def test_a_damaged_table_is_read_or_refused_but_never_crashes(listed, form, position, damage):
    content = SAVED[form]
    position %= len(content)
    try:
        outcome = listed(content[:position] + damage + content[position + 2 :])
    except DataError as error:
        outcome = str(error)
    assert "labels" in outcome if isinstance(outcome, str) else outcome.entries or outcome.problems


@given(
    st.text(st.characters(categories=("L", "N", "P", "S")), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_label_survives_any_separator_and_encoding(listed, label, delimiter, encoding):
    assume(class_key(label))
    (entry,) = listed(
        text([("4.png", as_text(label))], delimiter=delimiter).encode(encoding)
    ).entries
    assert entry.label == label


def test_an_encoding_other_than_unicode_is_printed_and_can_be_named(listed, root):
    assert listed(SAVED["utf-16"]).notes == []
    assert listed(SAVED["cp1252"]).notes[0].startswith("labels is read as cp1252.")
    (root / "labels").write_bytes(text([("4.png", "кошка")]).encode("cp1251"))
    data = ("data=table", f"data.labels={root / 'labels'}")

    listing = list_table(settings_for(*data, "data.encoding=cp1251").data, root / ".cache")

    assert listing.entries[0].label == "кошка"
    assert "not text in utf-8" in refusal("check", *data, "data.encoding=utf-8")
    assert "a name that Python knows" in refusal("check", *data, "data.encoding=hex")


def test_sites_splits_and_groups_come_from_their_columns(tmp_path):
    rows = rows_for(make_classes(tmp_path))
    for number, row in enumerate(rows):
        split = {0: "Test", 1: "val", 15: "test"}.get(number, "")
        row |= {
            "site": ["north", "North ", "south"][number % 3],
            "split": split,
            "group": number // 4,
        }
    data = ("data=table", f"data.labels={write_table(tmp_path / 'labels.csv', rows)}")

    found = check(*data)

    assert problems(found).keys() == {rows[number]["path"] for number in (2, 3, 12, 13, 14)}
    assert [(s["name"], s["images"]) for s in found["sites"]] == [("north", 22), ("south", 12)]
    assert found["test"]["images"] == 2
    assert "site column" in refusal("check", *data, "partition.sites=2")
