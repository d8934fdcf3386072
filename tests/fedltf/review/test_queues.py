"""What the page is told to show, and what its decisions leave on disk."""

import pytest

from fedltf.review.decisions import EXCLUDED, UNDECIDED, Decisions
from fedltf.review.queues import SpotCheckQueue, SuspectQueue, View
from fedltf.review.spot_check import draw_spot_check, score_spot_check
from fedltf_core.errors import DataError
from fedltf_core.metrics import wilson_interval
from fedltf_core.storage.reviews import Review, read_reviews, write_reviews
from tests.support.review import predictions_of, results_of

BAG, BOOT, TROUSER = range(3)
# Row 3 has no label, row 4 is held out, and row 5 is a copy of row 1.
IMAGES = predictions_of(
    [BAG, BAG, BOOT, -1, TROUSER, BAG],
    suggested=[BAG, BOOT, BOOT, TROUSER, BAG, BOOT],
    predicted=[BAG, BOOT, BOOT, TROUSER, BAG, BOOT],
    scores=[0.1, 0.9, 0.3, 0, 0.7, 0.9],
    gaps=[3, 4, 1, 2, 0, 4],
    held_out=[False, False, False, False, True, False],
    sites=["north", "north", "south", "south", "south", "north"],
    digests=["a", "b", "c", "d", "e", "b"],
)


def opened(tmp_path, images=IMAGES, spot_check=None):
    results = results_of(images, tmp_path)
    decisions = Decisions(images, results.reviews_file)
    if spot_check:
        return decisions, SpotCheckQueue(results, decisions, spot_check)
    return decisions, SuspectQueue(results, decisions)


def rows(queue, **view):
    return [card["row"] for card in queue.show(View(count=100, **view))["cards"]]


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ({}, [1, 4, 2, 0, 3]),
        ({"goal": "model"}, [2, 3, 0, 1]),
        ({"site": 1}, [4, 2, 3]),
        ({"label": BOOT}, [1, 2]),
        ({"rows": [4, 99]}, [4, 2, 0, 3]),
        ({"after": 2}, [0, 3]),
        ({"search": " 4.PNG"}, [4]),
    ],
)
def test_the_goal_and_the_filters_choose_the_images(tmp_path, view, expected):
    assert rows(opened(tmp_path)[1], **view) == expected


def test_a_decision_covers_the_copies_and_counts_once(tmp_path):
    decisions, queue = opened(tmp_path)

    decisions.decide({1: BOOT, 0: BAG, 2: EXCLUDED}, "suspect")

    assert [(r.path, r.label, r.decision, r.digest) for r in read_reviews(decisions.file)] == [
        ("1.png", "boot", "relabel", "b"),
        ("0.png", "bag", "keep", "a"),
        ("2.png", "", "exclude", "c"),
    ]
    assert decisions.labels.tolist() == [BAG, BOOT, EXCLUDED, UNDECIDED, UNDECIDED, BOOT]
    assert rows(queue) == [4, 3]
    assert rows(queue, show="reviewed") == [2, 0, 1]
    assert queue.summary() == ["Images reviewed: 3. Relabelled: 1. Excluded: 1."]


def test_there_is_always_another_class_to_offer_and_no_doubted_example(tmp_path):
    decisions, queue = opened(tmp_path)
    shown = queue.show(View(count=9))
    assert [(card["given"], card["suggested"]) for card in shown["cards"]] == [
        *[(BAG, BOOT), (TROUSER, BAG), (BOOT, BAG), (BAG, BOOT), (None, TROUSER)]
    ]
    assert shown["examples"] == {BAG: [0], BOOT: [2], TROUSER: []}

    decisions.decide({0: TROUSER}, "suspect")

    assert queue.show(View(count=9))["examples"] == {BAG: [], BOOT: [2], TROUSER: [0]}


def test_undo_brings_back_what_stood_before_but_spares_another_commands_decision(tmp_path):
    (decisions, _), (other, _) = opened(tmp_path), opened(tmp_path)
    other.decide({0: BOOT}, "suspect")
    step = decisions.decide({0: TROUSER, 2: BAG, 4: BAG}, "suspect")
    other.decide({4: BOOT}, "suspect")

    assert decisions.undo(step) == [0, 2]

    reopened, _ = opened(tmp_path)
    assert {row: review.label for row, review in reopened.by_image.items()} == {
        0: "boot",
        4: "boot",
    }
    assert decisions.labels.tolist() == reopened.labels.tolist()


def test_a_decision_that_cannot_be_written_is_not_taken(tmp_path):
    decisions, queue = opened(tmp_path)
    (tmp_path / ".reviews.csv.lock").mkdir()

    with pytest.raises(DataError, match="cannot be written"):
        decisions.decide({1: BOOT}, "suspect")

    assert rows(queue)[0] == 1


def test_the_advice_to_stop_comes_when_two_of_the_last_thirty_were_finds(tmp_path):
    # Decisions from before the run say nothing of its ranking.
    old = [
        Review(f"{row}.png", "bag", "keep", time="1999-01-01T00:00:00Z") for row in range(40, 80)
    ]
    write_reviews(tmp_path / "reviews.csv", old)
    decisions, queue = opened(tmp_path, predictions_of([BAG] * 80))
    assert queue.show(View())["advice"] == ""

    decisions.decide({0: BOOT, 1: BOOT, 2: EXCLUDED} | dict.fromkeys(range(3, 30), BAG), "suspect")
    assert queue.show(View())["advice"] == ""

    decisions.decide({30: BAG}, "suspect")
    assert queue.show(View())["advice"].startswith("Only 2 of your last 30")


def test_a_spot_check_draws_held_out_images_whatever_their_scores():
    held_out = [row % 2 == 0 for row in range(200)]
    images = predictions_of([BAG] * 200, held_out=held_out)
    rescored = predictions_of([BOOT] * 200, held_out=held_out, scores=range(200))

    drawn = draw_spot_check(images, 40)

    assert len(set(drawn)) == 40
    assert all(held_out[row] for row in drawn)
    assert 12 <= sum(row < 100 for row in drawn) <= 28
    assert draw_spot_check(rescored, 60)[:40] == drawn


def test_a_spot_check_tells_nothing_until_its_last_answer_and_then_the_figures(tmp_path):
    images = predictions_of([BAG] * 11, predicted=[BAG] * 7 + [BOOT] * 4, held_out=[True] * 11)
    decisions, queue = opened(tmp_path, images, spot_check=11)
    decisions.decide({0: BAG}, "suspect")  # Made with the label in view, so it is asked again.
    queue.decide({row: BAG if row < 9 else BOOT for row in range(1, 10)} | {10: EXCLUDED})
    before = {"cards": [{"row": 0}], "ahead": [], "total": 11, "reviewed": 10, "result": []}
    assert queue.show(View()) == before | {"earlier": 0, "later": 0, "listed": 1}
    assert score_spot_check(images, decisions.by_image) is None
    assert "lacks 1 of its 11" in queue.summary()[0]

    decisions.undo(queue.decide({0: BOOT}))
    assert score_spot_check(images, decisions.by_image) is None
    queue.decide({0: BAG})

    # Wilson's intervals for 8 and for 1 of 10.
    assert queue.show(View())["result"] == [
        "In the spot check of 10 held-out images, the accuracy is 80% (95% interval 49% to 94%).",
        "Before any review, 10% of their labels were wrong (2% to 40%).",
        "Excluded images, which count in neither figure: 1.",
    ]
    assert rows(opened(tmp_path, images)[1], show="reviewed") == [10]


def test_a_spot_check_needs_held_out_images(tmp_path):
    with pytest.raises(DataError, match="held no image out"):
        opened(tmp_path, predictions_of([BAG]), spot_check=5)


def test_labels_name_the_same_classes_as_in_training(tmp_path):
    images = predictions_of([0, 1, 2, 2], classes=["A", "a", "1"])
    write_reviews(tmp_path / "reviews.csv", [Review("3.png", "1.0")])
    decisions, queue = opened(tmp_path, images)
    decisions.decide({0: 0, 1: 1}, "suspect")
    assert decisions.labels.tolist() == [0, 1, UNDECIDED, 2]
    assert queue.summary() == ["Images reviewed: 3. Relabelled: 0. Excluded: 0."]


def test_the_advice_does_not_stop_a_review_that_has_flagged_images_at_other_sites(tmp_path):
    sites, scores = ["north"] * 40 + ["south"] * 5, [0.9] * 35 + [0.1] * 5 + [0.6] * 5
    _, queue = opened(tmp_path, predictions_of([BAG] * 45, sites=sites, scores=scores))
    queue.decide(dict.fromkeys(range(35), BAG))

    assert "still untouched (5), so go on" in queue.show(View(site=0))["advice"]
    assert queue.show(View())["advice"] == ""

    queue.decide(dict.fromkeys(range(40, 45), BAG))
    assert "stop here" in queue.show(View())["advice"]


def test_a_spot_check_and_a_review_do_not_undo_each_other(tmp_path):
    images = predictions_of([BAG] * 3, held_out=[True] * 3)
    (_, review), (decisions, check) = opened(tmp_path, images), opened(tmp_path, images, 3)
    review.decide({0: EXCLUDED})
    decisions.refresh()
    assert sorted(rows(check)) == [1, 2]
    with pytest.raises(DataError, match="excluded meanwhile"):
        check.decide({0: BAG})

    check.decide({1: BOOT})

    with pytest.raises(DataError, match="spot check has answered"):
        opened(tmp_path, images)[1].decide({1: BAG})
    assert decisions.labels.tolist() == [EXCLUDED, BOOT, UNDECIDED]


def test_a_site_counts_by_its_size_however_many_answers_it_has():
    images = predictions_of(
        [BAG] * 400, sites=["north"] * 100 + ["south"] * 300, unseen=[True] * 400
    )
    answers = dict.fromkeys(range(50), "bag") | dict.fromkeys(range(100, 110), "boot")

    check = score_spot_check(
        images, {row: Review("", name, kind="spot_check") for row, name in answers.items()}
    )

    worth = 400**2 / (100**2 / 50 + 300**2 / 10)
    assert (check.images, check.accuracy, check.noise_rate) == (60, 25, 0.75)
    assert check.interval == wilson_interval(worth / 4, worth)
