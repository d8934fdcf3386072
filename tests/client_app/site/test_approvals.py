"""When a site asks its operator, what it shows, and what it demands whatever the answer."""

import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedltf
from client_app.site.approvals import Approvals
from client_app.site.questions import _changed_groups
from fedltf_core.privacy.releases import cost_for, epsilon_at
from fedltf_core.storage.model_file import read_spec
from fedltf_core.storage.reviews import Review, append_reviews
from tests.support.nodes import NAMES, Deployed
from tests.support.private_runs import NAMED
from tests.support.runs import EIGHT_PX, summary_of
from tests.support.user_data import cli, make_classes, rows_for, write_table

pytestmark = pytest.mark.slow

FEDAVG = (EIGHT_PX, "method=fedavg", "model=lenet5", "train.rounds=1", "data.holdout=0")
PRIVATE = ("model=lenet5", *NAMED, "privacy.epsilon=2")
CLEAR = "privacy.secure_aggregation=false"


def test_the_first_run_asks_once_with_one_code_and_nothing_of_the_images_leaves_before(deployed):
    before = []
    deployed.before = lambda site, _: (
        Approvals(deployed.sites[site].path / "records").waiting()
        and before.append(deployed.sent(site))
    )

    assert summary_of(deployed.train(*FEDAVG))["privacy"]["secure_aggregation"]

    asked = deployed.questions()
    codes = {re.search(r"Code (\S+)", text)[1] for text in asked.values()}
    assert (list(asked), codes) == (list(NAMES), {deployed.status("west")["privacy"]["code"]})
    for words in ("masked: the network's weights", "whether it took part", "privacy.epsilon=3"):
        assert words in asked["north"]
    assert "one image" not in asked["north"]
    assert len(before) == 3
    for (hello,) in before:
        told = json.loads(hello["text"]["hello"]["more"])
        assert told.keys() == {"version", "installed", "site", "key"}
    deployed.train(*FEDAVG, "seed=1")
    assert not deployed.questions()


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.rounds=2", "method"),
        ("model=small_cnn", "backbone"),
        ("data.holdout=0.25", "holdout"),
        ("data.classes=bag,boot,trouser,hat", "classes (hat)"),
        ("federation.min_images=6", "protection"),
        ("data.look_alikes=false", "reading"),
        ("data.fit=crop", "reading"),
    ],
)
def test_a_run_with_other_terms_asks_again(deployed, override, named):
    deployed.train(*FEDAVG)
    deployed.questions()
    deployed.answers["west"] = False

    with pytest.raises(fedltf.SettingsError, match=r"west: .* its operator declined"):
        deployed.train(*FEDAVG, override)

    why = deployed.questions()["west"].partition("Method")[0]
    assert re.search(f"differs from the last that you approved in its .*{re.escape(named)}", why)


def test_a_new_key_gives_another_code_and_a_new_class_is_asked_about_everywhere(deployed, images):
    deployed.train(*FEDAVG)
    first = deployed.questions()["north"]

    shutil.rmtree(deployed.sites["west"].path / "records")  # As if the coordinator had its own key.
    deployed.train(*FEDAVG)
    second = deployed.questions()["north"]
    assert "peers or their keys (west)" in second
    assert re.search(r"Code \S+", first)[0] not in second

    make_classes(images / "south", 6, start=90, kinds=["bag"], names=["hat"])
    deployed.train(*FEDAVG)
    asked = deployed.questions()
    assert "classes (hat)" in asked["north"]
    assert "other sites add: bag, boot, hat, trouser" in asked["south"]


def test_a_few_changed_images_are_asked_about_and_a_real_review_is_not(deployed, images):
    deployed.train(*FEDAVG)
    deployed.questions()

    make_classes(images / "north", 2, start=90, kinds=["bag"])
    deployed.answers["north"] = False
    with pytest.raises(fedltf.RunError, match=r"north: .* its operator declined"):
        deployed.train(*FEDAVG)
    assert "Only 2 of this site's images" in deployed.questions().pop("north")
    assert deployed.sent("north")[-1]["refused"]

    make_classes(images / "north", 8, start=92, kinds=["bag"])
    deployed.train(*FEDAVG)
    reviews = [Review(f"bag/scan{number}.png", "boot") for number in range(6)]
    append_reviews(deployed.sites["north"].path / "reviews.csv", reviews)
    assert summary_of(deployed.train(*FEDAVG))["reviewed"] == 6
    assert not deployed.questions()

    (images / "north/boot/scan0.png").unlink()
    deployed.answers.clear()
    deployed.train(*FEDAVG)
    assert list(deployed.questions()) == ["north"]


@given(st.integers(1, 9), st.integers(0, 9), st.integers(0, 9))
def test_neither_new_labels_nor_unlabelled_images_nor_new_names_hide_a_new_group(
    size, relabelled, unlabelled
):
    before = [(n, n // 2, 1, 1) for n in range(20)]
    now = [(n, 50 + group, 1 + (n < relabelled), 1) for n, group, _, _ in before]
    now += [(100 + n, 100 + n, 3, 0) for n in range(unlabelled)]

    assert _changed_groups(before, [*now, *((200 + n, 200, 1, 1) for n in range(size))]) == 1
    assert _changed_groups(before, now) == ((relabelled + 1) // 2 or unlabelled)


def test_with_ask_one_yes_serves_one_run_and_a_trial_asks_nothing(deployed, images):
    deployed.edit('"on-change"', '"ask"', "north")
    deployed.train(*FEDAVG)
    deployed.questions()
    deployed.train(*FEDAVG)
    assert list(deployed.questions()) == ["north"]

    shutil.rmtree(deployed.folder)
    trial = Deployed(images.parent, "--trial")
    assert summary_of(trial.train(*FEDAVG, "output_dir=trial"))["privacy"]["secure_aggregation"]
    assert not trial.questions()


def test_one_no_ends_the_wait_for_the_others_and_their_questions_go_with_the_run(deployed):
    deployed.answers |= {"north": None, "west": False}
    with pytest.raises(fedltf.SettingsError, match="its operator declined"):
        deployed.train(*FEDAVG)
    assert deployed.status("north")["awaiting_approval"] == 1
    (file,) = (approvals := Approvals(deployed.sites["north"].path / "records")).waiting()

    deployed.workers["north"].drop_jobs(-1)
    deployed.workers["north"]._thread.shutdown()

    assert "No run waits" in cli("deploy", "approve", deployed.sites["north"].path).stdout
    assert not approvals.answer(file, yes=True)
    assert not approvals.all()


def test_two_sites_and_a_minimum_of_one_are_told_what_that_means(images):
    deployed = Deployed(images.parent, names=NAMES[:2])
    deployed.edit("min-images = 5", "min-images = 1", "south")

    assert summary_of(deployed.train(*FEDAVG))["privacy"]["secure_aggregation"]

    asked = deployed.questions()
    assert "each can work out the other's part" in asked["north"]
    assert ["can rest on one image" in asked[name] for name in NAMES[:2]] == [False, True]


def test_clear_sums_need_a_line_at_each_site_and_a_tightened_policy_holds_at_once(deployed):
    line = "`secure-aggregation = true` in its site.toml to `secure-aggregation = false`"
    for needs_them in ("method=fedcorr", "aggregator=median"):
        with pytest.raises(fedltf.SettingsError, match=line):
            deployed.train("method=fedavg", "model=lenet5", needs_them)
    for overrides in ("federation.min_sites=2", CLEAR):
        with pytest.raises(fedltf.SettingsError, match=line):
            deployed.train(*FEDAVG, overrides)
    assert not deployed.questions()

    deployed.edit("secure-aggregation = true", "secure-aggregation = false")
    assert not summary_of(deployed.train(*FEDAVG, CLEAR))["privacy"]["secure_aggregation"]
    assert "reads this site's own part" in deployed.questions()["west"]

    deployed.edit("secure-aggregation = false", "secure-aggregation = true", "west")
    with pytest.raises(fedltf.SettingsError, match=r"^west: .* only in secure sums"):
        deployed.train(*FEDAVG, CLEAR)
    deployed.edit("secure-aggregation = true", "secure-aggregation = ture", "west")
    with pytest.raises(fedltf.SettingsError, match=r"^west: .* its site.toml has a fault"):
        deployed.train(*FEDAVG, CLEAR)


def test_a_site_refuses_fewer_peers_than_it_demands_before_anyone_is_asked(deployed):
    deployed.edit("min-peers = 3", "min-peers = 4", "north")
    with pytest.raises(fedltf.SettingsError, match="at least 4 sites"):
        deployed.train(*FEDAVG)
    assert "north" not in deployed.questions()


def test_named_classes_hide_who_has_which_and_a_run_keeps_its_minimum(deployed, images):
    shutil.rmtree(images / "north/bag")
    deployed.before = lambda site, group: (
        (site, group) == ("north", "train-2")
        and deployed.edit("min-images = 5", "min-images = 9", "north")
    )

    with pytest.raises(fedltf.RunError, match=r"north: .* began there with another min-images"):
        deployed.train(*FEDAVG, "train.rounds=2", "data.classes=bag,boot,trouser")

    told = json.loads(deployed.sent("north")[1]["text"]["Consent"]["json"])["holdings"]["labels"]
    assert told == {"bag": 0, "boot": 0, "trouser": 0}


def test_the_budget_holds_over_all_runs_and_an_emptied_work_folder(deployed, capsys):
    deployed.edit("# max-epsilon = 10.0", "max-epsilon = 3.0", "north")
    with pytest.raises(fedltf.SettingsError, match=r"Set privacy\.epsilon"):
        deployed.train(*FEDAVG)

    deployed.train(*PRIVATE)
    asked = deployed.questions()["north"]
    assert "would rise from 0 to 2, at delta 1e-05. Its limit is 3." in asked
    assert "privacy.epsilon=2 is too small for about 72 labelled images" in asked
    said = capsys.readouterr().out
    assert said.index("is too small unless the sites have") < said.index("Method ")

    shutil.rmtree(deployed.sites["north"].work_dir)
    deployed.train(*PRIVATE)
    assert list(deployed.questions()) == ["south", "west"]  # They have set no limit.
    both = epsilon_at(2 * cost_for(2, 1e-5), 1e-5)
    assert deployed.status("north")["privacy"]["epsilon_spent"] == pytest.approx(both)

    with pytest.raises(fedltf.SettingsError, match="past its max-epsilon of 3"):
        deployed.train(*PRIVATE)
    shown = cli("deploy", "status", deployed.sites["north"].path).stdout
    assert f"epsilon {both:.4g} of 3" in shown


@pytest.mark.parametrize(("grouped", "unit"), [(NAMES, "group"), (NAMES[:1], "image")])
def test_epsilon_is_for_a_group_if_every_site_names_groups(deployed, images, grouped, unit):
    for config in (each for each in deployed.configs.values() if each["site"] in grouped):
        rows = rows_for(images / config["site"])
        rows = [row | {"group": f"P{n // 4}"} for n, row in enumerate(rows)]
        config["labels"] = str(write_table(images.parent / f"{config['site']}.csv", rows))

    folder = deployed.train(*PRIVATE)

    stated = read_spec(folder).privacy
    assert (stated.unit, summary_of(folder)["privacy"]["unit"]) == (unit, unit)
    account = (deployed.sites["north"].path / "records/privacy/account.json").read_text()
    for text in (stated.promise, account, deployed.questions()["north"]):
        assert "A patient at two sites spends twice" in text
    assert deployed.status("north")["privacy"]["unit"] == "group"
    tasks = {line["task"] for line in deployed.sent("north")}
    assert tasks == {
        *("hello", "proposal", "sum_keys", "prepare", "unmask", "close"),
        *("private_centre", "private_sums", "private_votes"),
    }
