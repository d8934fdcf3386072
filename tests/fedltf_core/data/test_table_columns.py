"""Which column of a table holds what, and several raters."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedltf
from fedltf_core.errors import DataError
from tests.support.tables import csv_of, labels_of, listing_of, touch
from tests.support.user_data import QUICK, all_suspects, make_classes, rows_for, write_table

TREES = ("oak", "elm", "ash")
N = range(24)
EXPECTED = {f"{n}.png": TREES[n % 3] for n in N}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return touch(tmp_path_factory.mktemp("columns"), *EXPECTED)


def table(header, row):
    return csv_of(header, *(row(n, TREES[n % 3]) for n in N))


def one_hot(n, on="1", off="0"):
    return [on if kind == n % 3 else off for kind in range(3)]


@pytest.mark.parametrize(
    "content",
    [
        table("code,species", lambda n, y: (n, y)),
        table(
            ",species,file,weight,day", lambda n, y: (n, y, f"{n}.png", n / 7, f"2020-01-{n:02}")
        ),
        table("id,file,kind,kind_number", lambda n, y: (n, f"{n}.png", y, n % 3)),
        table("photo,note,species,camera", lambda n, y: (f"{n}.png", f"note {n}", y, "X1")),
        table("Trees of 2020\nBy:,Ann\n\nphoto,species", lambda n, y: (n, y)),
        table("image,oak,elm,ash,fir", lambda n, y: (n, *one_hot(n, "1.0", "0.0"), 0)),
        table("image,oak,elm,ash", lambda n, y: (n, *one_hot(n, "x", ""))),
        table("image,oak,elm,ash", lambda n, y: (n, *one_hot(n, "1.000e+00", "0E-01"))),
        table("image,choice", lambda n, y: (n, f"['{y}']")),
        table("", lambda n, y: (f"{n}.png", y)),
        table("", lambda n, y: (f"{n}.png {y}",)),
        table("file species", lambda n, y: (f"{n}  {y}",)),
        table("row file species", lambda n, y: (f"r{n} {n}.png {y}",)),
    ],
    ids=lambda content: content.strip()[:30],
)
def test_the_columns_are_inferred_and_printed(root, content):
    listing = listing_of(root, content)

    assert (labels_of(listing), listing.problems, listing.warnings) == (EXPECTED, [], [])
    assert listing.notes[0].startswith("labels.csv gives the images in the column")


def test_classes_that_are_numbers_are_not_taken_for_the_ids_of_files(root):
    by_number = {path: str(TREES.index(label)) for path, label in EXPECTED.items()}
    for content in (
        table("grade,code", lambda n, y: (n % 3, n)),
        table("id,0,1,2", lambda n, y: (n, *one_hot(n))),
    ):
        assert labels_of(listing_of(root, content)) == by_number


@pytest.mark.parametrize(
    ("header", "row", "first", "last"),
    [
        ("code,species", lambda n, y: (n, y), "99,fir", ""),
        ("code,species", lambda n, y: (n, y), "lost,elm", ""),
        ("code,oak,elm,ash", lambda n, y: (n, *one_hot(n)), "lost,1,0,0", ""),
        ("code,oak,elm,ash", lambda n, y: (n, *one_hot(n)), "-,-,-,-", "Total,8,8,8"),
        ("path,label,site", lambda n, y: (n, y, "north"), "", "Total,24,"),
    ],
    ids=range(5),
)
def test_a_first_or_last_row_without_a_file_is_only_a_problem(root, header, row, first, last):
    listing = listing_of(root, table(f"{header}\n{first}", row) + f"\n{last}")

    assert labels_of(listing) == EXPECTED
    without_file = [each.split(",")[0] for each in (first, last) if each]
    assert [problem.path for problem in listing.problems] == without_file


@pytest.mark.parametrize("columns", [{}, {"label": "oak,elm,ash"}])
def test_a_stray_cell_among_one_hot_columns_is_named(root, columns):
    content = table("file,oak,elm,ash", lambda n, y: (n, *one_hot(n, "n/a" if n == 4 else "1")))

    with pytest.raises(DataError, match="line 6, has 'n/a' in the column 'elm'"):
        listing_of(root, content, columns=columns)


@pytest.mark.parametrize(
    ("content", "message", "columns"),
    [
        (
            table("file,tree kind,soil", lambda n, y: (n, y, ("clay", "sand")[n % 2])),
            "'tree kind' (oak, elm, ash), 'soil' (clay, sand)",
            {"label": "Tree Kind"},
        ),
        (
            table("front,back,label", lambda n, y: (n, 23 - n, y)),
            "could name the images: 'front'",
            {"path": "front"},
        ),
        (
            table("file,oak,elm,ash,soil", lambda n, y: (n, *one_hot(n), ("clay", "sand")[n % 2])),
            "'ash' (0, 1), 'soil' (clay, sand)",
            {"label": "oak,elm,ash"},
        ),
        (
            table("file,oak,elm,ash,wet", lambda n, y: (n, *one_hot(n), n % 2)),
            "line 3, has several labels: 'elm', 'wet'",
            {"label": "oak,elm,ash"},
        ),
        (
            table("file,ann,bob,cy", lambda n, y: (n, y, y, "oak" if n else "elm")),
            "If each is a rater",
            {"label": "ann,bob,cy"},
        ),
        (
            table("file,group", lambda n, y: (n, y)),
            "looks like labels",
            {"label": "group"},
        ),
    ],
    ids=range(6),
)
def test_a_doubt_is_refused_with_the_override_that_settles_it(root, content, message, columns):
    with pytest.raises(DataError) as error:
        listing_of(root, content)

    assert message in str(error.value)
    assert labels_of(listing_of(root, content, columns=columns)) == EXPECTED


def test_every_role_can_be_named_or_turned_off(root):
    content = (
        "f,y,ward,who,fold,truth,site\n1,oak,North,P1,val,elm,trunk\n2,elm,North,NA,,#N/A,leaf"
    )
    named = {"path": "f", "label": "y", "group": "who", "split": "fold", "true_label": "truth"}

    entries = listing_of(root, content, columns=named | {"site": "ward"}).entries

    assert [(e.label, e.site, e.group, e.split, e.true_label) for e in entries] == [
        ("oak", "North", "p1", "val", "elm"),
        ("elm", "North", "", "train", ""),
    ]
    assert not listing_of(root, content, columns=named | {"site": "none"}).entries[0].site
    with pytest.raises(DataError, match=r"no column 'wart'.* Did you mean ward\?"):
        listing_of(root, content, columns=named | {"site": "wart"})


def test_a_column_of_patients_that_cuts_across_the_groups_gets_a_warning(root):
    content = table(
        "PatientID,lesion_id,file,dx,set",
        lambda n, y: (f"P{n // 4}", f"L{n // 2}", n, y, ("train", "test")[n > 19]),
    )

    def advice(**columns):
        return [w.split("Add ")[1] for w in listing_of(root, content, columns=columns).warnings]

    assert advice(group="none") == [
        "data.columns.group=PatientID.",
        "data.columns.group=lesion_id.",
    ]
    assert advice(group="lesion_id", split="set") == ["data.columns.group=PatientID."]
    assert advice(group="PatientID", split="set") == []


@given(
    st.lists(
        st.lists(st.sampled_from([*TREES, "", "#N/A"]), min_size=4, max_size=4),
        min_size=1,
        max_size=8,
    )
)
def test_raters_in_rows_and_in_columns_give_the_majority_and_no_label_on_a_tie(root, votes):
    wide = csv_of("path,rater_a,rater_b,rater_c,rater_d", *((n, *v) for n, v in enumerate(votes)))
    rows = ((n, f"r{r}", vote) for n, each in enumerate(votes) for r, vote in enumerate(each))
    expected = {}
    for n, each in enumerate(votes):
        counts = Counter(vote for vote in each if vote in TREES)
        best = [label for label in counts if counts[label] == max(counts.values())]
        expected[f"{n}.png"] = best[0] if len(best) == 1 else ""

    for content in (wide, csv_of("path,worker_id,label", *rows)):
        listing = listing_of(root, content)
        assert (labels_of(listing), listing.problems) == (expected, [])


def test_a_rater_whose_row_is_repeated_has_one_vote(root):
    content = csv_of("path,annotator,label", (1, "a", "oak"), (1, "a", "oak"), (1, "b", "elm"))
    (entry,) = listing_of(root, content).entries
    assert (entry.label, entry.votes) == ("", "oak: 1; elm: 1")


@pytest.mark.slow
def test_the_suspects_show_the_votes(tmp_path):
    rows = [
        {"path": row["path"], "rater1": row["label"], "rater2": row["label"], "rater3": "boot"}
        for row in rows_for(make_classes(tmp_path / "images", 6))
    ]
    rows[0]["rater2"] = "trouser"
    labels = write_table(tmp_path / "images/labels.csv", rows)

    _, folder = fedltf.run(
        *(*QUICK, "method=fedavg", "train.rounds=1", "data=table", f"data.labels={labels}"),
        f"output_dir={tmp_path / 'run'}",
    )

    found = {row["path"]: (row["given_label"], row["votes"]) for row in all_suspects(folder)}
    assert found["bag/scan0.png"] == ("", "bag: 1; trouser: 1; boot: 1")
    assert found["bag/scan1.png"] == ("bag", "bag: 2; boot: 1")
    pages = "".join(page.read_text() for page in folder.glob("sites/*/suspects.html"))
    assert "bag: 1; trouser: 1; boot: 1" in pages
