"""A deployment chooses, trains and scores as `fedltf train` does on the same images."""

import json
import shutil
import stat

import pytest

import fedltf
from client_app.tasks import TASKS
from fedltf_core.settings.choices import Given
from fedltf_core.wire.protocol import Consent, DataSurvey
from server_app.planning import backbone
from server_app.planning.deployed import _refuse_stray_classes, chosen_settings, proposed_settings
from tests.support.nodes import NAMES, Deployed
from tests.support.runs import EIGHT_PX, summary_of, weights_of
from tests.support.user_data import QUICK, make_classes, read_csv

pytestmark = pytest.mark.slow

PROBE = (EIGHT_PX, "model=lenet5", "pretrain.rounds=0", "finetune.rounds=0")
FEDAVG = (EIGHT_PX, "method=fedavg", "model=lenet5", "train.rounds=1")
DINO, RESNET50, RESNET18 = (each.name for each in backbone.BACKBONES)


def test_a_class_that_is_rare_at_every_site_is_learnt_and_one_that_is_rare_in_all_is_named(images):
    for position, (name, count) in enumerate(zip(NAMES, (4, 4, 3), strict=True)):
        shutil.rmtree(images / name / "boot")
        make_classes(images / name, count, start=10 * position, kinds=["boot"])
    make_classes(images / "north", 3, start=90, kinds=["bag"], names=["hat"])
    deployed, totals = Deployed(images.parent), []
    honest = TASKS["ridge_moments"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TASKS, "ridge_moments", lambda job: totals.append(honest(job)) or totals[-1])
        summary = summary_of(deployed.train(*PROBE, "data.look_alikes=false"))

    cells = sum(report.statistics["labels"] for report in totals)
    assert cells.sum(axis=0).tolist() == [24, 11, 0, 24]
    assert cells[cells > 0].min() >= 5
    scored = {each["name"]: each["images"] for each in summary["per_class"]}
    assert scored == {"bag": 24, "boot": 11, "hat": 0, "trouser": 24}
    assert "minimum of 5 images of boot (4), hat (3)" in deployed.questions()["north"]
    (file,) = deployed.folder.glob("sites/*/work/runs/*/not-trained-on.csv")
    assert [row["path"] for row in read_csv(file)] == [f"hat/scan{n}.png" for n in (90, 91, 92)]
    assert file.name in file.with_name("report.html").read_text()


def test_with_enough_of_each_class_the_model_is_the_pilots(images):
    for position, name in enumerate(NAMES):
        make_classes(images / name, 12, start=30 + 12 * position)

    folder = Deployed(images.parent).train(*PROBE)

    pilot = fedltf.train(images, *QUICK[1:], *PROBE, f"output_dir={images.parent / 'pilot'}")
    for ours, theirs in zip(
        summary_of(folder)["per_class"], pilot.summary["per_class"], strict=True
    ):
        from_coarser_bins = ("auroc", "average_precision")
        assert ours == theirs | {x: pytest.approx(theirs[x], abs=0.01) for x in from_coarser_bins}
    ours, theirs = (weights_of(each)["head.weight"] for each in (folder, pilot.folder))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_a_small_site_leaves_the_run_its_held_out_score(deployed, images):
    for name in NAMES[:2]:
        make_classes(images / name, 12, start=30 + 12 * NAMES.index(name))

    summary = summary_of(deployed.train(*FEDAVG, "data.holdout=0.25"))

    held = sum(site["held_out"] for site in summary["sites"])
    assert sum(each["images"] for each in summary["per_class"]) == held


@pytest.mark.parametrize(
    ("sites", "chosen"),
    [
        ([(10_000, "cpu")] * 3, DINO),
        ([(30_000, "cpu"), (10, "cuda")], RESNET50),
        ([(30_000, "cuda"), (10, "cpu")], DINO),
        ([(100_000, "cpu"), (10, "cpu")], RESNET18),
    ],
)
def test_the_slowest_site_decides_the_backbone(tmp_path, monkeypatch, sites, chosen):
    monkeypatch.setattr(backbone, "is_cached", lambda *_: True)
    given = Given({}, tmp_path, tmp_path)
    consents = {
        str(n): Consent(memory=1, device=(device, False), holdings=DataSurvey(images=images))
        for n, (images, device) in enumerate(sites)
    }

    settings = chosen_settings(given, proposed_settings(given), consents)

    assert (settings.method, settings.model.name) == ("fedltf_plus", chosen)
    assert (settings.backbone_is_frozen, settings.privacy.secure_aggregation) == (True, True)
    assert settings.federation.patience == 86400


def test_a_dry_run_asks_no_one_and_shows_the_sizes_once_the_sites_have_said_yes(deployed, capsys):
    folder = deployed.train(*FEDAVG, dry_run=True)
    assert "depends on the images of north, south, west" in capsys.readouterr().out
    assert not deployed.questions()
    assert "holdings" not in json.dumps(deployed.sent("north"))

    deployed.train(*FEDAVG)
    capsys.readouterr()
    deployed.train(*FEDAVG, dry_run=True)
    assert "72 training images" in capsys.readouterr().out
    assert not folder.exists()


def test_a_misspelt_class_stops_the_run_whether_or_not_the_classes_are_named(deployed, images):
    (images / "south/trouser").rename(images / "south/trowser")

    with pytest.raises(fedltf.DataError, match=r"'trowser' is only at south.* 'trouser'") as stop:
        deployed.train(*FEDAVG)
    with pytest.raises(fedltf.DataError, match=r"^south: .* perhaps meant for trouser") as named:
        deployed.train(*FEDAVG, "data.classes=bag,boot,trouser")

    assert "trowser" not in str(named.value)
    assert "prepare" not in {line["task"] for line in deployed.sent("north")}
    offered = str(stop.value).rpartition(" ")[2]
    assert len(summary_of(deployed.train(*FEDAVG, offered))["classes"]) == 4


@pytest.mark.parametrize(
    ("sites", "stray"),
    [
        ("dog,elephant dog,elephant dog,elefant", "'elefant' is only at 2"),
        ("dog,elephant dog,elefant", "'elefant' is only at 1"),
        ("dog,cat dog,cat dog,dogs,cat", "'dogs' is only at 2"),
        ("dog,cat dog,cat hund,cat", "'hund' is only at 2, and is probably 'dog'"),
        ("a,tumour a,tumour a,tumor a,tumor", "'tumor' is only at 2, 3"),
        ("dog,cat dog,cat dog,cat,bird", None),
        ("dog,cat dog cat", None),
        ("dog,cat bird,fish ant,bee", None),
        ("normal,x normal,x normal,abnormal,x", None),
        ("grade1,grade2 grade1,grade2 grade1,grade2,grade3", None),
        ("type_a,type_b type_a,type_b,type_c", None),
    ],
)
def test_only_a_likely_second_name_for_a_class_is_refused(sites, stray):
    own = [each.split(",") for each in sites.split()]
    classes = sorted({name for each in own for name in each})
    present = {str(n): {name: name in each for name in classes} for n, each in enumerate(own)}
    if stray is None:
        assert _refuse_stray_classes(present, classes, share_a_list=True) is None
    else:
        with pytest.raises(fedltf.DataError, match=stray):
            _refuse_stray_classes(present, classes, share_a_list=True)


def test_a_clear_run_with_min_sites_goes_on_without_a_site_whose_data_is_unreadable(
    deployed, images
):
    deployed.edit("secure-aggregation = true", "secure-aggregation = false")
    for file in images.glob("south/*/*.png"):
        file.write_bytes(b"")

    folder = deployed.train(*FEDAVG, "privacy.secure_aggregation=false", "federation.min_sites=2")

    assert [site["name"] for site in summary_of(folder)["sites"]] == ["north", "west"]
    assert list(deployed.questions()) == list(NAMES)


def test_no_other_account_can_read_a_file_that_has_pixels_or_names(deployed, images, monkeypatch):
    root = images.parent
    (root / "open/work/runs").mkdir(parents=True)
    (root / "open/cache/images").mkdir(parents=True)
    (root / "open/run").mkdir()
    (root / "open/run/notes of mine.txt").touch(0o600)
    deployed.configs[10]["work-dir"] = str(root / "open/work")
    monkeypatch.setenv("FEDLTF_CACHE", str(root / "open/cache"))
    (images / "north/bag/broken.png").write_bytes(b"")

    deployed.train(*PROBE)
    fedltf.train(images, *QUICK[1:], *PROBE, f"output_dir={root / 'open/run'}")

    def is_open(path):
        return path == root or (path.stat().st_mode & stat.S_IROTH and is_open(path.parent))

    files = [each for each in (root / "open").rglob("*") if each.is_file()]
    assert {"suspects.html", "problems.csv", "sent.jsonl", "index.sqlite"} < {x.name for x in files}
    assert {each.name for each in files if is_open(each)} == {"metrics.jsonl", ".lock"}
    assert is_open(root / "open/run")  # It has other uses, so it is left as it was.
