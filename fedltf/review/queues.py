"""What the page shows next: the suspects, or the images of a spot check."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from itertools import islice
from typing import Annotated, Any, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt

from fedltf.review.decisions import EXCLUDED, UNDECIDED, Decisions
from fedltf.review.order import Goal, review_order
from fedltf.review.results import Results
from fedltf.review.spot_check import draw_spot_check, score_spot_check, spot_check_text
from fedltf_core.errors import DataError
from fedltf_core.events import printable
from fedltf_core.probe.suspects import FLAGGED_ABOVE
from fedltf_core.storage.reviews import TIME_FORMAT, Kind

MOST_CARDS = 200
_EXAMPLES = 4
# Going on is hardly worth it once so few of so many decisions have changed anything.
_RECENT, _FEW_FINDS = 30, 2

Rows = NDArray[np.int64]
Json = dict[str, Any]


class View(BaseModel):
    """What one tab asks to see. The server remembers nothing of a tab.

    Attributes:
        label: Only the images that are labelled as this class, or look like it.
        reviewed: Show the images that have a decision, newest first, and not those without.
        passed: Rows to leave out, since the tab has skipped them.
        first: Rows to put in front, since their decision was just undone.
    """

    goal: Goal = "labels"
    site: NonNegativeInt | None = None
    label: NonNegativeInt | None = None
    reviewed: bool = False
    passed: list[int] = []
    first: list[int] = []
    count: Annotated[int, Field(ge=1, le=MOST_CARDS)] = 1


class Queue(Protocol):
    """`rows` are the images that it may show, and `kind` is that of its reviews."""

    kind: Kind
    rows: range | frozenset[int]
    sites: list[str]

    def show(self, view: View) -> Json: ...

    def summary(self) -> list[str]: ...


class SuspectQueue:
    """Every image, in the order of a goal."""

    kind: Kind = "suspect"

    def __init__(self, results: Results, decisions: Decisions) -> None:
        self._images = images = results.predictions
        self._decisions, self._votes = decisions, results.votes
        self._since = datetime.fromtimestamp(results.finished, UTC).strftime(TIME_FORMAT)
        self.rows: range | frozenset[int] = range(len(images))
        self.sites = sorted(set(images.sites))
        numbers = {site: number for number, site in enumerate(self.sites)}
        self._site = np.array([numbers[site] for site in images.sites])
        self._order = cache(lambda goal: np.array(review_order(images, goal), np.int64))
        self._flagged = images.scores > FLAGGED_ABOVE
        # Where the label is not in doubt, the class to offer is the likeliest other one.
        other = np.where(images.predicted != images.given, images.predicted, images.runner_up)
        self._suggested = np.where(images.suggested != images.given, images.suggested, other)
        sure = np.flatnonzero((images.given == images.predicted) & ~self._flagged)
        self._sure = sure[np.argsort(-images.gaps[sure], kind="stable")]
        self._sure_classes = images.given[self._sure]

    def show(self, view: View) -> Json:
        labels, wanted = self._decisions.labels, self._wanted(view)
        order = self._order(view.goal)
        order = order[wanted[order]]
        done = labels[order] != UNDECIDED
        if view.reviewed:
            # A spot check's answer must not change once its label and prediction have been seen.
            waiting = np.fromiter(reversed(self._decisions.by_row), np.int64)
            listed = np.zeros(len(labels), bool)
            listed[self._order("labels")] = True  # One of each set of copies.
            waiting = waiting[(wanted & listed & ~self._decisions.spot_checked)[waiting]]
        else:
            waiting = order[~done]
        rows, skipped = _front(waiting, view, self.rows)
        cards = [self._card(row) for row in rows]
        classes = {card[key] for card in cards for key in ("given", "suggested")} - {None}
        return {
            "cards": cards,
            "examples": {number: self._examples(number) for number in classes},
            "skipped": skipped,
            "total": len(order),
            **self._counts(order),
            "flagged": int(self._flagged[order].sum()),
            "flagged_done": int((self._flagged[order] & done).sum()),
            "advice": "" if view.reviewed else self._advice(wanted),
        }

    def summary(self) -> list[str]:
        counts = self._counts(self._order("labels"))
        text = "Images reviewed: {done:,}. Relabelled: {relabelled:,}. Excluded: {excluded:,}."
        return [text.format(**counts)]

    def _wanted(self, view: View) -> NDArray[np.bool_]:
        wanted = np.ones(len(self._images), bool)
        if view.site is not None:
            wanted &= self._site == view.site
        if view.label is not None:
            wanted &= (self._images.given == view.label) | (self._images.suggested == view.label)
        return wanted

    def _counts(self, rows: Rows) -> dict[str, int]:
        labels = self._decisions.labels[rows]
        return {
            "done": int((labels != UNDECIDED).sum()),
            "relabelled": int(((labels >= 0) & (labels != self._images.given[rows])).sum()),
            "excluded": int((labels == EXCLUDED).sum()),
        }

    def _card(self, row: int) -> Json:
        images, decided = self._images, int(self._decisions.labels[row])
        return {
            "row": row,
            "path": printable(images.paths[row]),
            "site": printable(images.sites[row]),
            "given": int(images.given[row]) if images.given[row] >= 0 else None,
            "suggested": int(self._suggested[row]),
            "score": float(np.nan_to_num(images.scores[row])),
            "flagged": bool(self._flagged[row]),
            "votes": printable(self._votes[row]),
            "decided": None if decided == UNDECIDED else decided,
        }

    def _examples(self, number: int) -> list[int]:
        """Return those that the model is surest of, then those that a person put in the class.

        There is one to spare, since an image is not shown as an example beside itself.
        """
        labels, sure = self._decisions.labels, self._sure[self._sure_classes == number]
        standing = sure[(labels[sure] == UNDECIDED) | (labels[sure] == number)]
        rows = [*standing[: _EXAMPLES + 1], *np.flatnonzero(labels == number)[: _EXAMPLES + 1]]
        return [int(row) for row in dict.fromkeys(rows)][: _EXAMPLES + 1]

    def _advice(self, wanted: NDArray[np.bool_]) -> str:
        recent = list(islice(self._recent_finds(wanted), _RECENT))
        if len(recent) < _RECENT or (finds := sum(recent)) > _FEW_FINDS:
            return ""
        return (
            f"{f'Only {finds}' if finds else 'None'} of your last {_RECENT} decisions changed "
            "anything. Going on is unlikely to be worth it: stop here, and train again."
        )

    def _recent_finds(self, wanted: NDArray[np.bool_]) -> Iterator[bool]:
        """Yield, newest first, whether each decision since the run ended changed a label."""
        for row, review in reversed(self._decisions.by_row.items()):
            if review.time < self._since:
                return
            if wanted[row] and review.kind == self.kind:
                label = self._decisions.labels[row]
                yield bool(label == EXCLUDED or label != self._images.given[row])


class SpotCheckQueue:
    """Unseen images at random. Nothing that it returns tells of a label or a prediction."""

    kind: Kind = "spot_check"

    def __init__(self, results: Results, decisions: Decisions, count: int) -> None:
        self._images, self._decisions = results.predictions, decisions
        self._drawn = np.array(draw_spot_check(self._images, count), np.int64)
        if not len(self._drawn):
            raise DataError(
                "This run held no image out of training, so a spot check would flatter the model. "
                "It has a test set, or data.holdout=0. Train on your own images with data.holdout "
                "above 0, and with no test set or keep_better_phase=true."
            )
        self.rows: range | frozenset[int] = frozenset(self._drawn.tolist())
        self.sites: list[str] = []

    @property
    def unanswered(self) -> Rows:
        return self._drawn[~self._decisions.spot_checked[self._drawn]]

    def show(self, view: View) -> Json:
        waiting = self.unanswered
        rows, skipped = _front(waiting, view, self.rows)
        return {
            "cards": [{"row": row} for row in rows],
            "skipped": skipped,
            "total": len(self._drawn),
            "done": len(self._drawn) - len(waiting),
            # Only at the end: a running figure would give each prediction away.
            "result": [] if len(waiting) else self.summary(),
        }

    def summary(self) -> list[str]:
        if left := len(self.unanswered):
            # Those left may be the hard ones, so a figure without them could be too good.
            return [
                f"The spot check still lacks {left:,} of its {len(self._drawn):,} answers. Run the "
                "same command to go on; the result comes with the last."
            ]
        return spot_check_text(score_spot_check(self._images, self._decisions.by_row))


def _front(waiting: Rows, view: View, allowed: range | frozenset[int]) -> tuple[list[int], int]:
    """Return the rows to show, and how many of those that wait were skipped."""
    passed = np.isin(waiting, [row for row in view.passed if row in allowed])
    rows = [
        *(row for row in view.first if row in allowed),
        *waiting[~passed][: view.count].tolist(),
    ]
    return list(dict.fromkeys(rows))[: view.count], int(passed.sum())
