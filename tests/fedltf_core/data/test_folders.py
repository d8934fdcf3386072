"""Trees of class folders: what is read, what is reported, and what is refused."""

import os
import shutil
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedltf_core.names import class_key, merge_class_names
from fedltf_core.settings.blocks import split_names
from tests.support.runs import BIN, command, settings_for
from tests.support.user_data import (
    QUICK,
    check,
    cli,
    make_classes,
    make_sites,
    pictures,
    problems,
    refusal,
    save,
)

DICOM = bytes(128) + b"DICM" + bytes(64)


def totals(found):
    return {name: sum(s["per_class"][name] for s in found["sites"]) for name in found["classes"]}


def test_nested_folders_and_odd_names_are_read_and_clutter_is_not(tmp_path, monkeypatch):
    root = make_classes(tmp_path / "my é=photos", names=("None", "NA", "a b"))
    for number, kind in enumerate(("None", "NA")):
        save(root / kind / "2023" / "deep" / "=é x.JPG", pictures("bag")[100 + number])
        save(root / kind / "2024" / "no-suffix", pictures("bag")[200 + number], format="PNG")
    for junk in ("__MACOSX/NA/._a.png", ".git/a.png", "NA/.DS_Store", "NA/Thumbs.db", "NA/a.txt"):
        (root / junk).parent.mkdir(parents=True, exist_ok=True)
        (root / junk).write_bytes(b"junk")
    shutil.copy(root / "NA/scan0.png", root / "NA/scan0.png_original")
    (root / "NA" / "loop").symlink_to(root)
    monkeypatch.chdir(tmp_path)

    found = check("data=folder", "data.path=./my é=photos")

    assert totals(found) == {"a b": 14, "NA": 16, "None": 16}
    assert found["problems"] == []
    assert len(found["sites"]) == 4  # 46 images cannot fill the preset's ten.


def test_spellings_merge_across_sites_and_the_test_set(tmp_path):
    decomposed = unicodedata.normalize("NFD", "Café")
    make_classes(tmp_path / "sites/north", 14, 0, names=("Café", "boot", "only here"))
    make_classes(tmp_path / "sites/south", 10, 20, ("bag", "boot"), (decomposed, " BOOT "))
    make_classes(tmp_path / "test", 2, 40, names=("café", "Boot", "ghost"))
    data = ("data=sites", f"data.path={tmp_path / 'sites'}", f"data.test={tmp_path / 'test'}")

    found, printed = check(*data), cli("check", *data).stdout

    assert totals(found) == {"boot": 24, "Café": 24, "ghost": 0, "only here": 14}
    assert found["test"]["per_class"] == {"boot": 2, "Café": 2, "ghost": 2, "only here": 0}
    assert "Merged ' BOOT ', 'Boot', 'boot' into the class 'boot'" in printed
    assert "Only one site has the class only here (north)" in printed
    assert "No site has the test class ghost" in printed


def test_a_name_that_the_terminal_cannot_show_is_spelt_out(tmp_path):
    make_classes(tmp_path, 1, names=("café", "a\x1b[2J", "b"))
    result = command(
        BIN / "fedltf",
        "check",
        "data=folder",
        "data.path=.",
        cwd=tmp_path,
        PYTHONIOENCODING="ascii",
    )
    assert all(name in result.stdout for name in (r"caf\xe9", r"a\x1b[2J")), result.stderr


def test_data_classes_fixes_the_list_and_refuses_others(tmp_path):
    data = ("data=folder", f"data.path={make_classes(tmp_path)}")

    found = check(*data, "data.classes=[trouser, BAG, boot, 'hat, red']")

    assert found["classes"] == ["trouser", "BAG", "boot", "hat, red"]
    assert problems(found) == {"hat, red": "empty class: no site has an image of it"}
    assert "data.classes lacks: trouser" in refusal("check", *data, "data.classes=bag,boot")


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=6), st.randoms())
def test_the_class_list_ignores_order_padding_and_unicode_form(names, random):
    others = [f" {unicodedata.normalize('NFD', name)}\t" for name in names]
    random.shuffle(others)

    plain = merge_class_names(dict.fromkeys(names, 1))
    mixed = merge_class_names(dict.fromkeys(names, 1), others)

    assert mixed.names == plain.names
    assert {class_key(name) for name in others} == mixed.numbers().keys()


@given(st.lists(st.from_regex(r"[a-zé=][a-z, ]*[a-z]", fullmatch=True), min_size=2, unique=True))
def test_a_quoted_list_of_names_is_read_back(names):
    assert split_names(f"[{', '.join(map(repr, names))}]") == names


@pytest.mark.parametrize(
    ("folders", "data", "message"),
    [
        (
            ["north/cat", "north/dog", "south/cat", "south/dog"],
            "folder",
            "check data.path=. data=sites",
        ),
        (["site1/cat", "site2/dog"], "folder", "check data.path=. data=sites"),
        (["a/case", "a/control", "b/case", "b/control"], "folder", "check data.path=. data=sites"),
        (["cat", "dog", "test/cat"], "folder", "data=folder data.test=test"),
        (["training_set/cat", "training_set/dog", "test_set/cat"], "sites", "=. data=folder\n"),
        (["all/a/cat", "all/a/dog", "all/b/cat", "all/b/dog"], "sites", "data=sites data.path=all"),
        (["train", "test"], "folder", "splits, not classes"),
        (["train/cat", "test/cat", "more/cat"], "folder", "splits, not classes"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], "folder", "=^([^/]+)/"),
        (["train/cat", "train/dog", "test/cat"], "sites", "=. data=folder\n"),
        (["cat", "dog"], "sites", "=. data=folder\n"),
        (["north/train/cat", "north/train/dog", "north/test/cat"], "sites", "=([^/]+)/[^/]+$"),
        (["."], "folder", "no class folders"),
        (["cat"], "folder", "only the class cat"),
    ],
)
def test_a_misread_tree_is_refused_with_what_fits(tmp_path, monkeypatch, folders, data, message):
    for number, folder in enumerate(folders):
        save(tmp_path / folder / "a.png", pictures("bag")[number])
    monkeypatch.chdir(tmp_path)
    assert message in refusal("check", f"data={data}", "data.path=.")


@pytest.mark.parametrize(
    ("folders", "classes", "extra"),
    [
        (["training_set/a", "training_set/b", "test_set/a"], ["a", "b"], ()),
        (["train", "car"], ["car", "train"], ()),
        (["cat/2023", "cat/batch 2", "dog/2023", "dog/batch 2"], ["cat", "dog"], ()),
        (["a/x", "a/y", "b/x", "b/y"], ["a", "b"], ("data.classes=a,b",)),
    ],
)
def test_a_tree_that_only_resembles_those_is_read(tmp_path, folders, classes, extra):
    for number, folder in enumerate(folders):
        save(tmp_path / folder / "a.png", pictures("bag")[number])
    assert check("data=folder", f"data.path={tmp_path}", *extra)["classes"] == classes


def test_val_is_the_test_set_only_without_test(tmp_path):
    make_classes(tmp_path / "Train")
    make_classes(tmp_path / "val", 2, 20)
    data = ("data=folder", f"data.path={tmp_path}")
    assert check(*data)["test"]["images"] == 6

    make_classes(tmp_path / "test", 3, 30)
    for found in (check(*data), check(*data, f"data.test={tmp_path / 'test'}")):
        assert (found["test"]["images"], sum(totals(found).values())) == (9, 42)
        assert "The 6 val images are not used" in found["notes"][0]
        assert found["problems"] == []


def test_each_problem_is_named_by_its_path(tmp_path):
    root = make_sites(tmp_path / "sites", count=20)
    make_classes(root / "tiny", 1, 50)
    make_classes(root / "gold", 2, 60)
    (root / "north/hat").mkdir()
    (root / "north/bag/cut.png").write_bytes((root / "north/bag/scan0.png").read_bytes()[:200])
    (root / "north/bag/empty.jpg").touch()
    (root / "north/bag/chest.dcm").write_bytes(DICOM)
    (root / "north/bag/IM0001").write_bytes(DICOM)
    (root / "north/bag/gone.png").symlink_to("nowhere")
    os.mkfifo(root / "north/bag/pipe.png")
    save(root / "south/boot/again.bmp", pictures("bag")[1])
    shutil.copy(root / "gold/bag/scan60.png", root / "south/bag/leak.png")
    save(root / "south/loose.png", pictures("bag")[70])

    found = problems(check("data=sites", f"data.path={root}", f"data.test={root / 'gold'}"))

    expected = {
        "north/hat": "empty class",
        "north/bag/cut.png": "truncated",
        "north/bag/empty.jpg": "unreadable",
        "north/bag/chest.dcm": "a damaged DICOM file",
        "north/bag/IM0001": "a damaged DICOM file",
        "north/bag/gone.png": "No such file",
        "north/bag/pipe.png": "not a regular file",
        "north/bag/scan1.png": "duplicate of south/boot/again.bmp",
        "south/boot/again.bmp": "duplicate of north/bag/scan1.png",
        "south/bag/leak.png": "duplicate of the test image gold/bag/scan60.png",
        "gold/bag/scan60.png": "near-duplicate of the training image south/bag/leak.png",
        "south/loose.png": "in no class folder",
        "tiny": "tiny site",
    }
    assert found.keys() == expected.keys()
    assert [path for path, text in expected.items() if text not in found[path]] == []


def test_a_run_skips_a_few_unreadable_files_and_stops_at_more(tmp_path):
    root = make_classes(tmp_path / "images")
    run = ("run", *QUICK, "method=fedavg", "data=folder", f"data.path={root}")
    for name in "ab":
        (root / "bag" / f"{name}.png").write_text("no image")

    result = cli(*run, f"output_dir={tmp_path / 'few'}")

    assert result.exit_code == 0
    assert "bag/a.png (unreadable" in result.stderr
    assert "bag/b.png" in (tmp_path / "few/problems.csv").read_text()

    (root / "bag" / "c.png").write_text("no image")
    assert "3 of 45 images are missing" in refusal(*run, f"output_dir={tmp_path / 'many'}")
    assert not (tmp_path / "many").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data=folder", "needs data.path"),
        ("data=table data.path=images", "needs data.labels"),
        ("data=folder data.path=absent", "does not exist"),
        ("data=folder data.path=images/bag/scan0.png", "is a file"),
        ("data=folder data.path=.", "never written to"),
        ("data=folder data.path=images noise.rate=0.2", "needs one of noise=andc, noise=asym"),
        ("data=folder data.path=images noise=asymmetric", "no class map"),
        ("data=folder data.path=images data.test=images", "data.path itself"),
        ("data=folder data.path=images data.test=images/bag", "no class folders"),
        ("data=folder data.path=images data.classes=a,a", "different names"),
        ("data=folder data.path=images data.channels=2", "1 or 3"),
        ("data=folder data.path=images partition.sites=5", "4 or fewer"),
        ("data=sites data.path=images partition=dirichlet", "not yet at sites"),
        ("data=cifar10n data.label_set=worse", "Did you mean worst?"),
    ],
)
def test_bad_data_settings_are_refused(tmp_path, monkeypatch, overrides, message):
    make_classes(tmp_path / "images")
    monkeypatch.chdir(tmp_path)
    assert message in refusal("run", *overrides.split())


@pytest.mark.parametrize(
    "data", ["folder", "sites", "table", "cifar10n", "cifar100n", "clothing1m"]
)
@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_real_labels_get_synthetic_noise_only_when_asked(data, preset):
    given = (
        f"data={data}",
        f"preset={preset}",
        f"data.{'labels' if data == 'table' else 'path'}=x",
    )
    assert settings_for(*given).noise.type == "none"
    assert settings_for("noise=symmetric", *given).noise.rate == 0.5
