"""What leaves a deployed site in a private run. The orders are a real server's."""

import json
import shutil

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from hypothesis import example, given, settings
from hypothesis import strategies as st

from client_app import app as client
from client_app.site.folder import folder_name
from client_app.tasks import TASKS, close, tasks_of
from fedltf_core import models
from fedltf_core.privacy.account import spent_epsilon
from fedltf_core.privacy.releases import CENTRE, RELEASES, SUMS
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.wire import protocol
from fedltf_core.wire.protocol import ProbeOptions
from tests.support.private_runs import PRIVATE, RecordedNodes, ask, released, set_noise_aside
from tests.support.runs import summary_of
from tests.support.user_data import noise, pictures, read_csv, rows_for, save, write_table


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    nodes = RecordedNodes(tmp_path_factory.mktemp("private"))
    nodes.train(*PRIVATE, "data.holdout=0.3")
    return nodes


@pytest.fixture(scope="module")
def new_site(run, tmp_path_factory):
    """Makes the node config of a site like north, with a copy of its images and no past."""

    def new():
        root = tmp_path_factory.mktemp("site")
        images = shutil.copytree(run.root / "images/north", root / "images")
        paths = {"data-path": images, "work-dir": root / "work", "site-dir": root}
        return root, {"site": "north", **{key: str(path) for key, path in paths.items()}}

    return new


def everything_in(reply):
    """Describe all of a reply by its records, so that a field that is added later is seen too."""
    if reply.has_error():
        return {"error": (reply.error.code, reply.error.reason)}
    arrays = reply.content.array_records
    return {
        f"{group}/{name}": value.numpy() if group in arrays else value
        for group, record in reply.content.items()
        for name, value in record.items()
    }


def all_replies(run, config, tasks):
    (hello, _), (proposal, _) = run.messages["north"][:2]
    shutil.copytree(
        run.root / "north/records",
        f"{config['site-dir']}/records",
        ignore=shutil.ignore_patterns("privacy"),
        dirs_exist_ok=True,
    )
    context = Context(1, 2, config, RecordDict(), {})
    replies = {
        "hello": client.hello(hello, context),
        "proposal": client.answer_proposal(proposal, context),
    }
    replies |= {task: ask(config, order) for task, order in run.orders().items() if task in tasks}
    return {
        (task, k): x for task, reply in replies.items() for k, x in everything_in(reply).items()
    }


def assert_neighbours(ours, theirs, most=1):
    """Only the accounted statistics may differ, and each by at most its sensitivity."""
    accounted = {(task, f"statistics/{name}") for task in RELEASES for name in RELEASES[task]}
    assert accounted <= ours.keys() == theirs.keys()
    for key in ours:
        if key in accounted:
            assert ours[key].shape == theirs[key].shape
            assert np.linalg.norm(ours[key] - theirs[key]) <= most, key
        else:
            assert np.array_equal(ours[key], theirs[key]), key


def test_a_site_sends_its_three_releases_and_otherwise_only_constants(run):
    lines = [json.loads(x) for x in (run.root / "north/sent.jsonl").read_text().splitlines()]
    hello, consent, *others = (line for line in lines if "lacking" not in line["text"])

    assert json.loads(hello["text"]["hello"]["more"]).keys() <= {
        *("site", "key", "version", "installed")
    }
    told = json.loads(consent["text"]["Consent"]["json"])
    assert {key for key, value in told.items() if value} == {"memory", "device"}
    assert [line["task"] for line in others] == ["prepare", *RELEASES, "close"]
    for line in others:
        assert line["text"] == {"report": {"images": 1, "notes": [], "data": ""}}
        assert set(line["arrays"]) == {f"statistics/{n}" for n in RELEASES.get(line["task"], ())}
    assert spent_epsilon(run.root / "north/records", 1e-5) == 2


def test_the_coordinator_learns_no_count_or_score_and_the_site_keeps_its_own(run):
    summary, (results,) = summary_of(run.root / "run"), (run.root / "north/runs").iterdir()

    stated = {"secure_aggregation": False, "epsilon": 2, "delta": 1e-5, "unit": "image"}
    assert summary["privacy"].items() > stated.items()
    for site in summary["sites"]:
        assert {key for key, value in site.items() if value} == {"name"}
        assert site["images"] is site["held_out"] is site["reviewed"] is None
    assert [each[:27] for each in summary["warnings"]] == ["By the sites' noisy counts,"]
    assert len(read_csv(results / "suspects.csv")) == 12
    assert "% alone." in (results / "report.html").read_text()


CONTENTS = {
    "new": lambda file: save(file, pictures("boot")[50], format="png"),
    "copy": lambda file: save(file, pictures("bag")[0], format="png"),
    "near copy": lambda file: save(file, np.maximum(pictures("bag")[1], 1), format="png"),
    "large colour": lambda file: save(file, noise((300, 200, 3)), format="png"),
    "deep": lambda file: save(file, noise((9, 9), dtype=np.uint16, most=65535), format="png"),
    "floats": lambda file: save(file, noise((9, 9), dtype=np.float32) * 1e4, format="tiff"),
    "unreadable": lambda file: file.write_bytes(b"\x89PNG\r\n"),
    "table": lambda file: file.with_suffix(".csv").write_text("path,label\nbag/scan0.png,boot\n"),
}
# Each class has four images, so any of these is its fifth.
FOLDERS = (
    "bag",
    "boot",
    "BAG",
    " bag",
    "bag/2020",
    "shoe",
    "_unlabelled",
    "test/bag",
    "train/boot",
    "",
)
NAMES = ("a.png", "z.png", "lone.png", "SCAN0.png", "scan0.tif")


@pytest.fixture(scope="module")
def replies_with(run, new_site):
    """Gives the replies of a site that has some awkward files already, and perhaps one more."""

    def replies(layout, content=None, folder="", name=""):
        root, config = new_site()
        images = root / "images"
        for number in range(3):  # Left out as masks by the usual reader, once lone.png is there.
            save(images / f"bag/lone_mask{number}.png", pictures("bag")[1])
            deep = noise((9, 9), number, np.uint16, 1023)
            save(images / f"boot/deep{number}.png", deep)
        rows = [{**r, "group": r["path"][-5], "split": ""} for r in rows_for(images)]
        reviews = [{"path": "bag/scan0.png", "label": "boot", "kind": "spot_check"}]
        path = f"{folder}/{name}".lstrip("/")
        if content:
            (images / folder).mkdir(parents=True, exist_ok=True)
            CONTENTS[content](images / path)
            split, _, label = folder.rpartition("/")
            rows.insert(
                0,
                {
                    "path": path,
                    "label": label,
                    "group": name if name == "lone.png" else "2",
                    "split": split,
                },
            )
            kind = "spot_check" if name < "b" else ""
            reviews.append(
                {"path": path, "label": "sock" if name > "y" else "trouser", "kind": kind}
            )
        if layout == "table":
            config["labels"] = str(write_table(root / "labels.csv", rows))
        if layout == "reviewed":
            config["reviews"] = str(write_table(root / "reviews.csv", reviews))
        with pytest.MonkeyPatch.context() as patch:
            set_noise_aside(patch)
            return all_replies(run, {**config, "min-images": 5}, ("prepare", *RELEASES))

    return {layout: replies(layout) for layout in ("folder", "table", "reviewed")}, replies


@pytest.mark.slow
@settings(max_examples=30)
@example(layout="folder", content="copy", folder="boot", name="a.png")
@example(layout="folder", content="deep", folder="shoe", name="a.png")
@example(layout="folder", content="unreadable", folder="BAG", name="a.png")
@example(layout="table", content="new", folder="test/bag", name="a.png")
@example(layout="reviewed", content="near copy", folder="bag", name="a.png")
@example(layout="reviewed", content="copy", folder="bag", name="z.png")
@given(
    layout=st.sampled_from(("folder", "table", "reviewed")),
    content=st.sampled_from(list(CONTENTS)),
    folder=st.sampled_from(FOLDERS),
    name=st.sampled_from(NAMES),
)
def test_any_one_file_moves_each_release_by_at_most_one_and_nothing_else(
    replies_with, layout, content, folder, name
):
    without, replies = replies_with

    assert_neighbours(without[layout], replies(layout, content, folder, name))


def test_a_whole_group_moves_each_release_by_at_most_one_and_nothing_else(run, new_site):
    def replies(added, group="", content="new"):
        root, config = new_site()
        rows = [{**row, "group": row["path"][-5]} for row in rows_for(root / "images")]
        for number in range(added):
            CONTENTS[content](root / "images" / (path := f"boot/added{number}.png"))
            rows.append({"path": path, "label": "boot", "group": group})
        config["labels"] = str(write_table(root / "labels.csv", rows))
        with pytest.MonkeyPatch.context() as patch:
            set_noise_aside(patch)
            return all_replies(run, config, ("prepare", *RELEASES))

    before, counted = replies(0), []
    for group, content in zip("abcd", ["new", "copy"] * 2, strict=True):
        assert_neighbours(before, after := replies(9, group, content))
        counted.append(after["private_centre", "statistics/images"])

    assert max(counted) == before["private_centre", "statistics/images"] + 1  # Or it is held out.


@pytest.mark.parametrize("layout", ["folder", "table"])
def test_a_scan_that_makes_masks_of_other_files_adds_just_itself(replies_with, layout):
    without, replies = replies_with

    more, key = replies(layout, "new", "bag", "lone.png"), (SUMS, "statistics/labels")

    assert (more[key] - without[layout][key]).tolist() == pytest.approx([1, 0, 0], abs=1e-5)
    assert_neighbours(without[layout], more)


@pytest.mark.parametrize("kept", [b"", None], ids=["unreadable", "readable"])
def test_a_site_without_images_answers_as_one_with_a_file(run, new_site, monkeypatch, kept):
    set_noise_aside(monkeypatch)
    sites = []
    for count in (0, 1):
        root, config = new_site()
        files = sorted(root.rglob("*.png"))
        for file in files[count:]:
            file.unlink()
        if count and kept is not None:
            files[0].write_bytes(kept)
        sites.append(all_replies(run, config, run.orders()))
        (results,) = root.glob("work/runs/*")
        assert (results / "model.safetensors").exists()
        assert count or "no training image" in (results / "notes.txt").read_text()

    assert ("close", "report/images") in sites[0]
    assert_neighbours(*sites)


def test_a_failure_to_list_the_suspects_stays_at_the_site(run, new_site, monkeypatch):
    (root, config), orders = new_site(), run.orders()
    monkeypatch.setattr(close, "suspects_of", lambda *_: 1 / 0)

    assert released(ask(config, orders["close"])) == {}
    assert "ZeroDivisionError" in next(root.glob("work/runs/*/errors.log")).read_text()


def test_an_errors_text_stays_at_the_site(run, new_site):
    root, config = new_site()

    reply = ask(config, run.orders()[SUMS], options=ProbeOptions(centre=[0, 0]))

    assert reply.error.reason.endswith("could not do the task; the site's errors.log has the cause")
    assert "size of tensor" in next(root.glob("work/runs/*/errors.log")).read_text()
    assert spent_epsilon(root / "records", 1e-5) == 0


def test_every_other_task_is_refused(run, new_site):
    config, order = new_site()[1], run.orders()[CENTRE]

    for task in (TASKS.keys() | {*tasks_of(None), *tasks_of(RidgeSettings)}) - run.orders().keys():
        reply = ask(config, order, task=task, phase="" if task in tasks_of(None) else "probe")
        assert reply.error.code == protocol.REFUSED, task


def test_the_exact_sums_are_no_task_of_an_ordinary_run(run, new_site):
    assert ask(new_site()[1], run.orders()[CENTRE], {"privacy.epsilon": None}).has_error()


@pytest.mark.parametrize(
    "change",
    [
        {"data.file_by_file": False},
        {"data.classes": ["bag", "boot", "trouser", "shoe"]},
        {"data.white_level": 1023},
        {"finetune.rounds": 1},
        {"noise.type": "instance"},
    ],
)
def test_the_site_checks_the_settings_for_itself(run, new_site, change):
    assert ask(new_site()[1], run.orders()["prepare"], change).error.code == protocol.REFUSED


def test_a_restart_and_a_repeated_order_neither_draw_nor_spend_again(run, new_site):
    (root, config), order = new_site(), run.orders()[SUMS]
    first, spent = released(ask(config, order)), spent_epsilon(root / "records", 1e-5)
    shutil.rmtree(root / "work")

    again = released(ask(config, order, round=7, options=ProbeOptions(centre=[9.0] * 84)))

    assert all(np.array_equal(first[name], again[name]) for name in RELEASES[SUMS])
    assert spent_epsilon(root / "records", 1e-5) == spent
    other_run = released(ask(config, order, run_id="another"))
    assert not np.array_equal(first["by_label"], other_run["by_label"])
    assert spent_epsilon(root / "records", 1e-5) > spent


@pytest.mark.parametrize(
    "change", [{"privacy.epsilon": 50}, {"privacy.epsilon": None}, {"seed": 1}, {"data.holdout": 0}]
)
def test_a_run_that_has_begun_cannot_change_its_terms(run, new_site, change):
    config, orders = new_site()[1], run.orders()
    released(ask(config, orders["prepare"]))

    for task in ("prepare", SUMS):
        assert "Start a new run" in ask(config, orders[task], change).error.reason


def test_a_resume_keeps_its_images_and_never_says_whether_they_have_changed(
    run, new_site, monkeypatch
):
    set_noise_aside(monkeypatch)
    (root, config), orders = new_site(), run.orders()
    released(ask(config, orders["prepare"]))
    images = released(ask(config, orders[CENTRE], run_id="before"))["images"]
    for file in sorted(root.glob("images/*/*.png"))[:6]:
        file.unlink()

    assert released(ask(config, orders["prepare"], data_digest="a guess")) == {}
    assert released(ask(config, orders[CENTRE]))["images"] == images
    shutil.rmtree(root / "work")
    assert released(ask(config, orders["prepare"])) == {}
    assert released(ask(config, orders[SUMS]))["labels"].sum() < images


def test_two_runs_whose_names_give_one_folder_cannot_share_it(run, new_site):
    config, prepare, long_name = new_site()[1], run.orders()["prepare"], "a" * 210
    released(ask(config, prepare, run_id=long_name))
    assert "same folder" in ask(config, prepare, run_id=folder_name(long_name)).error.reason


def test_a_site_computes_its_features_one_image_at_a_time(run, new_site, monkeypatch):
    sizes, lenet5 = [], models.BACKBONES["lenet5"]

    def watched(*shape):
        backbone, features = lenet5(*shape)
        backbone.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        return backbone, features

    monkeypatch.setitem(models.BACKBONES, "lenet5", watched)

    released(ask(new_site()[1], run.orders()[CENTRE]))

    assert set(sizes) == {1}
