"""A reading is taken only if it explains the data. Every command that is offered must work."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from client_app.site.node import Node
from client_app.site.sources import survey_of
from fedltf.cli.common import with_a_reading
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.data.user_data.survey import survey_data
from fedltf_core.errors import DataError, SettingsError
from fedltf_core.settings.resolve import resolve_settings, resumed_settings
from tests.support.private_runs import PRIVATE
from tests.support.user_data import check, cli, noise, problems, refusal, save

TREES = ("ash", "elm", "oak")
N = range(30)
EVEN = dict.fromkeys(TREES, 10)
FAST = ("data.look_alikes=false", "data.near_duplicates=false")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDLTF_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def make(tmp_path):
    def write(images, **tables):
        """Each is a form for a row `n` of the class `y`, or a list of lines. `__` is a slash."""
        for form in images.split():
            for n in N:
                save(tmp_path / "set" / filled(form, n), noise((8, 8, 3), seed=n + len(form)))
        for name, lines in tables.items():
            stem, suffix = name.replace("__", "/").rsplit("_", 1)
            (file := tmp_path / "set" / f"{stem}.{suffix}").parent.mkdir(exist_ok=True)
            file.write_text("\n".join(lines) + "\n")

    return write


def filled(form, n):
    split, part = ("train", "test")[n >= 24], int(n < 24)
    return form.format(n=n, y=TREES[n % 3], k=n % 3, half=n % 2, p=n % 15, split=split, part=part)


def rows(form, *above, numbers=N):
    return [*above, *(filled(form, n) for n in numbers)]


def counts(*arguments):
    """Return the training images by class, those without a label, and the test images."""
    found = check(*arguments, *FAST)
    sites = found["sites"]
    classes = {name: sum(site["per_class"][name] for site in sites) for name in found["classes"]}
    return classes, sum(site["unlabelled"] for site in sites), found["test"]["images"]


def offered(*arguments):
    """Run each command that a refusal offers, and return the counts that they give."""
    lines = refusal("check", *arguments).splitlines()
    commands = [shlex.split(line)[2:] for line in lines if line.startswith("    fedltf check")]
    return [counts(*command) for command in commands]


def resolved(*overrides):
    return resolve_settings(overrides, base_dir=Path.cwd())


def groups(*overrides):
    data = resolved(*overrides).data
    return len({e.group for e in survey_data(data, ImageCache(data.path.parent / "cache")).train})


SPLIT = dict.fromkeys(TREES, 8), 0, 6
WHOLE = EVEN, 0, 0


@pytest.mark.parametrize(
    ("images", "tables", "arguments", "first"),
    [
        ("{n}.png", {"a_csv": rows("{n},{y},{part}", "file,label,is_train")}, "set", SPLIT),
        ("{n}.png", {"a_csv": rows("{n},{y},main {split}ing", "file,label,Usage")}, "set", SPLIT),
        ("{n}.png", {"a_csv": rows("{n},{y},{part}", "file,label,split")}, "set/a.csv", SPLIT),
        (
            "{n}.png",
            {"a_csv": rows("{n}.png,{y}", "id,label"), "split_csv": rows("{n}.png,{part}", "id,x")},
            "set/a.csv",
            SPLIT,
        ),
        (
            "{n}.png",
            {"a_csv": rows("{n},{y},{part}", "file,label,approved")},
            "set",
            (SPLIT[0], 6, 0),
        ),
        (
            "{n}.png",
            {
                "a_csv": [
                    *rows("{n},{y},fine", "f,label,qc", numbers=N[3:]),
                    *rows("{n},elm,Rejected", numbers=N[:3]),
                ]
            },
            "set",
            (dict.fromkeys(TREES, 9), 3, 0),
        ),
        ("{n}.png", {"a_csv": rows("{n},{y},{half}", "file,Group,Sex")}, "set", WHOLE),
        ("{n}.png", {"a_txt": rows("{n}.png  {y}  {half}")}, "set/a.txt", WHOLE),
        ("{y}_{n}.png", {}, "set", WHOLE),
        ("scans_{split}/{y}/{n}.png", {}, "set", SPLIT),
        (
            "{split}/{n}.png",
            {"a_csv": rows("{split}/{n}.png,{y}", "path,label")},
            "set/a.csv",
            SPLIT,
        ),
        (
            "{y}/x{n}.png",
            {"s_json": [json.dumps({"train": rows("x{n}")[:24], "test": rows("x{n}")[24:]})]},
            "set",
            SPLIT,
        ),
        ("{y}/x{n}.png", {"bad_txt": rows("x{n}.png")[:3]}, "set", (dict.fromkeys(TREES, 9), 0, 0)),
        (
            "{split}/{y}/x{n}.png",
            {
                "train_csv": rows("x{n},{y},{half}", "path,label,approved", numbers=N[:24]),
                "test_csv": rows("x{n},{y},1", "path,label,approved", numbers=N[24:]),
            },
            "set",
            (dict.fromkeys(TREES, 4), 12, 6),
        ),
        ("{split}1/{y}.{n}.png", {}, "set", SPLIT),
        ("{y}/{split}/{n}.png", {}, "set", SPLIT),
        ("images/{y}/{n}.png", {}, "set", WHOLE),
        ("{y}/{n}.png", {"test_txt": rows("{y}/{n}", numbers=N[24:])}, "set", SPLIT),
        ("{half}/{n}.png", {"a_csv": rows("{n},{y}", "file,kind")}, "set", WHOLE),
        ("p{p}/{n}.png", {"a_csv": rows("p{p},{y}", "who,kind", numbers=N[:15])}, "set", WHOLE),
        (
            "images/x{n}.jpg annotations/masks/x{n}.png",
            {"annotations__all_txt": rows("x{n} {y}", "#A list", "#made in the spring")},
            "set",
            WHOLE,
        ),
        (
            "photos/x{n}.jpg lists/trimaps/x{n}.png",
            {"lists__all_txt": rows("x{n} {y}")},
            "set/lists/all.txt",
            WHOLE,
        ),
        (
            "images/{y}/x{n}.png",
            {
                "images_txt": rows("{n} {y}/x{n}.png"),
                "numbers_txt": rows("{n} {k}"),
                "names_txt": rows("{n} {y}", numbers=N[:3]),
                "split_txt": rows("{n} {part}"),
            },
            "set",
            SPLIT,
        ),
    ],
    ids=range(23),
)
def test_what_is_unexplained_stops_and_the_first_offer_is_right(
    make, images, tables, arguments, first
):
    make(images, **tables)
    assert offered(*arguments.split())[0] == first


@pytest.mark.parametrize(
    ("images", "tables", "arguments", "expected"),
    [
        (
            "{y}/{n}.png",
            {
                "README_txt": ["Trees, such as oak/2.png.", "Ask for more"],
                "lenses_csv": ["lens,year", "wide,2020", "long,2021"],
                "counts_csv": ["class,count", "ash,10", "elm,10", "oak,11"],
                "all_csv": rows("{n},{k},{half}", "file,class_id,camera"),
                "oak__boxes_txt": rows("{n}.png\t{half}\t7{half}", numbers=N[2::3]),
            },
            "set",
            WHOLE,
        ),
        ("{y}/{n}.ppm", {}, "set", WHOLE),
        ("train_{y}/{n}.png", {}, "set", ({f"train_{y}": 10 for y in TREES}, 0, 0)),
        (
            "{p}/{half}.png",
            {"a_csv": rows("{p},{y}", "who,kind", numbers=N[:15])},
            "set/a.csv",
            WHOLE,
        ),
        ("x{n}.png", {"a_csv": rows("x{n},{y},{n}", "sha256,kind,size")}, "set", WHOLE),
        (
            "x{n}.png",
            {"a_csv": rows("x{n},{y}", "#By Ann, 2020", "#file,kind", "#x")},
            "set",
            WHOLE,
        ),
        ("x{n}.png", {"a_txt": rows("x{n} {y}", "#the whole list", "#of trees")}, "set", WHOLE),
        (
            "x{n}.png",
            {
                "a_json": [
                    json.dumps({y: rows("x{n}", numbers=N[k::3]) for k, y in enumerate(TREES)})
                ]
            },
            "set",
            WHOLE,
        ),
        (
            "x{n}.png",
            {"a_txt": [each.replace("oak", "red oak") for each in rows("x{n} {y}")]},
            "set",
            ({"ash": 10, "elm": 10, "red oak": 10}, 0, 0),
        ),
        (
            "{split}/p{n}/a/1.png",
            {
                "train_csv": rows("v1/train/p{n}/a/1.png,{y},{half}", "P,A,B", numbers=N[:24]),
                "test_csv": rows("v1/test/p{n}/a/1.png,{y},{half}", "P,A,B", numbers=N[24:]),
            },
            "set data.columns.label=A",
            SPLIT,
        ),
        (
            "x{n}.png",
            {"a_csv": [each.replace("elm", "") for each in rows("x{n},{y}", "path,label")]},
            "set data.blank_label=elm",
            WHOLE,
        ),
        ("{y}/{n}.png {y}/old/{n}.jpg", {}, "set data.exclude=old", WHOLE),
        (
            "{y}/{split}{n}.png",
            {"a_csv": rows("{split}{n},{y}", "path,label")},
            "set/a.csv data.exclude=test*",
            (SPLIT[0], 0, 0),
        ),
    ],
    ids=range(13),
)
def test_what_is_explained_is_read_with_no_question(make, images, tables, arguments, expected):
    make(images, **tables)
    assert counts(*arguments.split()) == expected


def test_of_two_files_for_each_id_either_can_be_taken(make):
    make("a/x{n}.png b/x{n}.jpg", t_csv=rows("x{n},{y}", "id,label"))

    text = refusal("check", "set/t.csv")

    assert "as a/x0.png, b/x0.jpg do" in text
    assert "the first is a/x0.png\n    fedltf check set/t.csv 'data.exclude=b/*'" in text
    assert "the first is b/x0.jpg\n    fedltf check set/t.csv 'data.exclude=a/*'" in text


@pytest.mark.parametrize(
    ("images", "table", "override", "expected"),
    [
        ("{y}/kind/{p}/zoom{n}/1.png", None, "seed=0", 15),
        ("{y}/kind/{p}/zoom{n}/1.png", None, "data.group_pattern=none", 1),
        ("{y}/{half}/{n}.png", None, "data.classes=ash,elm,oak", 1),  # Too few for the folds.
        ("{y}/{n}.png", None, "seed=0", 1),
        ("{y}/Patient{p}_{n}.png", None, "seed=0", 15),
        ("{y}/{n}-{half}.png", None, "data.group_pattern=-(.)", 2),
        ("part{p}/{n}.png", rows("{n},{half}", "id,label"), "seed=0", 1),  # Each has both classes.
        ("{n}.png", rows("{n},{y},{p},{n}", "id,label,seq_id,study_id"), "seed=0", 15),
        ("{n}.png", rows("{n},{y},{p}", "id,label,seq_id"), "data.columns.group=none", 1),
    ],
)
def test_groups_are_found_in_paths_and_columns(make, images, table, override, expected):
    make(images, **({"a_csv": table} if table else {}))
    source = ("data=table", "data.labels=set/a.csv") if table else ("data=folder", "data.path=set")
    assert groups(*source, override) == expected


def test_a_sites_class_folder_is_no_group(make):
    make("site{p}/{y}/{n}.png")
    assert groups("data=sites", "data.path=set") == 1


def test_a_folder_of_outlines_is_asked_about_whatever_its_name(make, tmp_path):
    make("{y}/photos/{n}.png")
    for n in N:
        save(tmp_path / "set" / filled("{y}/edges/{n}.png", n), np.tri(8, dtype=np.uint8))

    assert offered("set", "data=folder")[0] == WHOLE


def test_a_private_run_that_would_train_on_the_test_set_is_refused(make):
    make(
        "{n}.png",
        a_csv=rows("{n}.png,{y}", "path,label"),
        split_csv=rows("{n}.png,{split}", "id,x"),
    )
    named = (
        "data.classes=ash,elm,oak",
        "data.channels=3",
        "data.image_size=8",
        "model=wavelet_cnn",
    )

    assert counts("set/a.csv") == SPLIT
    assert "gives 6 images another" in refusal("train", "set/a.csv", "privacy.epsilon=3", *named)


def test_a_patient_on_both_sides_of_the_split_is_asked_about(make):
    make("{split}/{y}/patient{p}_{n}.png")
    assert [sum(each[0].values()) for each in offered("set")] == [18, 24]


def test_a_black_and_white_file_with_a_photographs_stem_is_its_mask(make, tmp_path):
    make("{y}/{n}.jpg")
    for n in N:  # The last is a second photograph.
        pixels = noise((8, 8)) if n == 29 else np.tri(8, dtype=np.uint8) * (1, 255)[n % 2]
        save(tmp_path / "set" / filled("{y}/{n}.png", n), pixels)

    assert counts("set") == (EVEN | {"oak": 11}, 0, 0)
    assert "29 files are left out as masks" in check("set", *FAST)["notes"][0]


def test_a_link_to_itself_and_very_deep_folders_are_listed(make, tmp_path):
    make("{y}/{n}.png")
    for folder in ("set", "set/oak"):
        (tmp_path / folder / "self").symlink_to("self")
    (tmp_path / "set/oak" / "/".join("d" * 70)).mkdir(parents=True)

    found = problems(check("set", *FAST))

    assert found.keys() == {"self", "oak/self", "oak/" + "/".join("d" * 64)}


def test_on_a_terminal_the_user_picks_a_reading(make, monkeypatch):
    make("{n}.png", a_csv=rows("{n},{half},{y}", "file,wet,kind"))
    for stream in (sys.stdin, sys.stderr):
        monkeypatch.setattr(type(stream), "isatty", lambda _: True)
    monkeypatch.setattr("typer.prompt", lambda *_, **__: 2)
    taken = []

    def act(overrides):
        groups(*overrides)
        taken.extend(overrides)

    with_a_reading(["run"], ["data=table", "data.labels=set/a.csv"], act)

    assert taken == ["data=table", "data.labels=set/a.csv", "data.columns.label=kind"]


def test_a_dry_run_prints_the_reading_and_a_page_shows_it(make, tmp_path):
    make("site{half}/{y}/{n}.png")
    (tmp_path / "set/site0/oak").rename(tmp_path / "set/site0/<b>oak")

    printed = cli("train", "set", "--dry-run", "model=small_cnn", *FAST).stdout
    check("set", "--page", "seen.html", *FAST)

    assert "Found 30 training images of <b>oak, ash, elm, oak, at site0, site1" in printed
    assert "Method   fedltf_plus" in printed
    assert not (tmp_path / "runs").exists()
    page = (tmp_path / "seen.html").read_text()
    assert (page.count("<img"), page.count("<h2>"), "&lt;b&gt;oak (5)" in page) == (30, 2, True)
    assert "ends in .html" in refusal("check", "set", "--page", "labels.csv")


def test_a_run_that_has_begun_is_not_asked_again(make, tmp_path):
    make("{y}/{n}.png", test_txt=rows("{y}/{n}", numbers=N[24:]))
    settings, cache = resolved("data=folder", "data.path=set"), ImageCache(tmp_path / "cache")

    with pytest.raises(DataError, match=r"data\.test=set/test\.txt"):
        survey_data(settings.data, cache)
    assert (
        len(survey_data(resumed_settings(settings, [], tmp_path / "run").data, cache).train) == 30
    )


def test_a_private_run_takes_the_patterns_and_guesses_no_group(make):
    make("patient{p}/{y}-{n}.png skip/{y}-{n}.png")
    named = (*PRIVATE, "data.classes=ash,elm,oak", "data=folder", "data.path=set")
    named += ("data.label_pattern=/(...)-", "data.exclude=skip")

    assert counts(*named) == WHOLE
    assert (groups(*named), groups(*named, "data.group_pattern=(.*)/")) == (1, 15)


def test_a_site_takes_the_patterns_only_from_its_own_file(make, tmp_path):
    make("{y}_{n}.png")
    config = {"site": "north", "data-path": "set", "work-dir": "work"}
    pattern = {"data.label_pattern": "(...)_", "data.exclude": "oak_2.png"}
    order = resolved("data=folder", "data.path=set", *map("=".join, pattern.items())).data

    with pytest.raises(DataError, match=r"site\.toml:\s+1\. 30 images .*\s+data\.label_pattern = "):
        survey_of(Node.from_config(config))
    assert survey_of(Node.from_config(config | pattern)).labels == EVEN | {"oak": 9}
    taken = Node.from_config(config).data_settings(order)
    assert (taken.label_pattern, taken.exclude) == (None, None)
    with pytest.raises(SettingsError, match=r"site's own site\.toml"):
        resolve_settings(["data.exclude=a.png"], base_dir=tmp_path, deployed=True)
