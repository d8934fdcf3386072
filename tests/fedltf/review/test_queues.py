"""What the page is told to show, and what its decisions leave on disk."""

import pytest

from fedltf.review.decisions import EXCLUDED, UNDECIDED, Decisions
from fedltf.review.queues import SpotCheckQueue, SuspectQueue, View
from fedltf.review.spot_check import draw_spot_check
from fedltf_core.errors import DataError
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
        ({"passed": [1, 2], "first": [0, 99]}, [0, 4, 3]),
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
    assert rows(queue, reviewed=True) == [2, 0, 1]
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
    assert {row: review.label for row, review in reopened.by_row.items()} == {0: "boot", 4: "boot"}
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
    decisions.decide({row: BAG if row < 9 else BOOT for row in range(1, 10)}, "spot_check")
    decisions.decide({10: EXCLUDED}, "spot_check")
    before = {"cards": [{"row": 0}], "skipped": 0, "total": 11, "done": 10, "result": []}
    assert queue.show(View()) == before
    assert "lacks 1 of its 11" in queue.summary()[0]

    decisions.decide({0: BAG}, "spot_check")

    # Wilson's intervals for 8 and for 1 of 10.
    assert queue.show(View())["result"] == [
        "The model's accuracy is 80.0% (8 of 10 images; 95% interval 49.0% to 94.3%).",
        "The share of wrong labels, before any review, is 10.0% (1 of 10 images; 95% interval "
        "1.8% to 40.4%).",
        "Excluded images, which count in neither figure: 1.",
    ]
    assert rows(opened(tmp_path, images)[1], reviewed=True) == []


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
