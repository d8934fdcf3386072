import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from fedltf_core.errors import DataError
from fedltf_core.events import listening
from fedltf_core.names import clean_name
from fedltf_core.storage.reviews import (
    Review,
    append_reviews,
    match_reviews,
    read_reviews,
    write_reviews,
)

TIME = "2026-01-02T03:04:05Z"
CAT = Review("cat/1.png", "cat", "keep", "suspect", "d1", TIME)
DOG = Review('cat/"2",\n.png', "dög", "relabel", "spot_check", "d2", TIME)
TYPED = [Review("cat/1.png", "dög"), Review("cat/2.png", "cat")]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "reviews.csv"


def test_the_file_has_the_documented_columns_and_no_formula(file):
    append_reviews(file, [CAT])
    append_reviews(file, [Review("=a.png", "@b", "relabel", time=TIME)])

    assert file.read_text().splitlines() == [
        "path,label,decision,kind,digest,time",
        f"cat/1.png,cat,keep,suspect,d1,{TIME}",
        f"./=a.png,'@b,relabel,suspect,,{TIME}",
    ]


@given(
    path=st.text(st.sampled_from("a é'\"=,;#\n\r\t\x01\udce9\\"), max_size=6),
    label=st.text("a é'\"=-1,;#\n", min_size=1, max_size=6).map(clean_name).filter(bool),
)
def test_a_review_finds_its_image_again_whatever_the_names(tmp_path_factory, path, label):
    file, path = tmp_path_factory.getbasetemp() / "any.csv", f"{path}.png"
    write_reviews(file, [Review(path, label, "keep", digest="d1", time=TIME)])

    matches = match_reviews(read_reviews(file), ["other.png", path], ["d0", "d1"])

    assert {row: review.label for row, review in matches.by_row.items()} == {1: label}


@pytest.mark.parametrize(
    "content",
    [
        "path,label\ncat/1.png,dög\ncat/2.png,cat".encode(),
        "Checked;;\r\n\r\nLabel;Path;Note\r\ndög ;cat/1.png;\r\ncat;cat/2.png;\r\n;;ok\r\n".encode(
            "cp1252"
        ),
        "path\tlabel\ncat/1.png\tdög\ncat/2.png\tcat\n".encode("utf-16"),
    ],
)
def test_a_typed_file_needs_only_a_path_and_a_label(file, content):
    file.write_bytes(content)
    assert read_reviews(file) == TYPED


def test_a_workbook_is_read_too(tmp_path):
    book = Workbook()
    for row in (["path", "label"], ["cat/1.png", "dög"], ["cat/2.png", "cat"]):
        book.active.append(row)
    book.save(tmp_path / "reviews.xlsx")

    assert read_reviews(tmp_path / "reviews.xlsx") == TYPED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,given_label\na.png,cat\n", "has no column label"),
        ("path,label,label\na.png,cat,dog\n", "two columns named label"),
        ("path,label\n,cat\n", "line 2, has no path"),
        ("path,label,decision\na.png,cat,kep\n", "line 2.*Did you mean keep"),
        ("path,label,decision\na.png,,relabel\n", "says relabel but has no label"),
    ],
)
def test_a_fault_is_named(file, text, message):
    file.write_text(text)
    with pytest.raises(DataError, match=message):
        read_reviews(file)


def test_a_write_that_was_cut_at_any_byte_costs_only_its_own_row(file):
    write_reviews(file, [CAT])
    start = file.stat().st_size
    append_reviews(file, [DOG])
    whole, said = file.read_bytes(), []

    for end in range(start, whole.rindex(b",") + 1):
        file.write_bytes(whole[:end])
        with listening(said.append):
            assert read_reviews(file) == [CAT]
    append_reviews(file, [DOG])

    assert "cut short" in said[0].text
    assert read_reviews(file) == [CAT, DOG]


def test_adding_to_a_spreadsheets_file_keeps_its_rows_and_a_copy(file):
    file.write_bytes(typed := "path;label;note\r\ncat/1.png;dög;blurred".encode("cp1252"))

    append_reviews(file, [DOG])

    assert read_reviews(file) == [TYPED[0], DOG]
    assert file.with_name("reviews-before-1.csv").read_bytes() == typed


def test_writers_at_the_same_time_lose_no_row(file):
    reviews = [Review(f"{number}.png", "cat") for number in range(8)]
    threads = [threading.Thread(target=append_reviews, args=(file, [each])) for each in reviews]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert sorted(read_reviews(file), key=str) == reviews


def test_a_review_follows_content_through_a_rename_and_covers_its_copies():
    paths, digests = ["cat/1.png", "dog/9.png", "dog/copy.png"], ["new", "d1", "d1"]
    assert match_reviews([CAT], paths, digests).by_row == {1: CAT, 2: CAT}


def test_the_last_row_wins_and_a_blank_one_takes_the_others_back():
    typed, undo = Review(".\\CAT\\1.png", "dog"), Review("b.png", "", digest="d2")

    matches = match_reviews(
        [CAT, DOG, typed, undo, lost := Review("gone.png", "cat")],
        ["cat/1.png", "b.png"],
        ["d1", "d2"],
    )

    assert (matches.by_row, matches.unmatched, matches.changed) == ({0: typed}, [lost], [])


def test_a_file_with_new_content_keeps_its_review_and_is_reported():
    matches = match_reviews([CAT], ["cat/1.png"], ["edited"])
    assert (matches.by_row, matches.changed) == ({0: CAT}, [CAT])
