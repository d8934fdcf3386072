"""What the page shows next: the suspects, or the images of a spot check."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache, lru_cache
from itertools import islice
from typing import Annotated, Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt

from fedltf.review.decisions import EXCLUDED, UNDECIDED, Decisions, Labels
from fedltf.review.results import Goal, Results, review_order
from fedltf.review.spot_check import draw_spot_check, score_spot_check
from fedltf_core.errors import DataError
from fedltf_core.events import printable
from fedltf_core.names import name_key
from fedltf_core.probe.suspects import FLAGGED_ABOVE
from fedltf_core.storage.reviews import TIME_FORMAT, Kind
from server_app.records.sentences import spot_check_sentences

MOST_CARDS = 200
_EXAMPLES, _MOST_IN_GROUP, _FETCHED_EARLY = 4, 47, 2
# Going on is hardly worth it once so few of so many decisions have changed anything.
_RECENT, _FEW_FINDS = 30, 2

Rows = NDArray[np.int64]
Mask = NDArray[np.bool_]
Json = dict[str, Any]


class View(BaseModel):
    """What one tab asks to see. The server remembers nothing of a tab.

    A page is found from an image, and not by its number, since decisions shorten the list.

    Attributes:
        label: Only the images that are labelled as this class or look like it, or were put in it.
        show: The images without a decision, or those with one, newest first.
        search: A part of the path.
        rows: Those that the page begins with, whatever has been decided of them.
        after, before: The page is the next after this row, or the last before it; -1 is the end.
    """

    goal: Goal = "labels"
    site: NonNegativeInt | None = None
    label: NonNegativeInt | None = None
    show: Literal["waiting", "reviewed", "kept", "relabelled", "excluded"] = "waiting"
    search: str = ""
    rows: list[int] = []
    after: int | None = None
    before: int | None = None
    count: Annotated[int, Field(ge=1, le=MOST_CARDS)] = 1


class Queue(Protocol):
    """The images that the page shows, in order.

    `rows` are the images that it may show, and `kind` is that of its reviews.
    """

    kind: Kind
    rows: range | frozenset[int]
    sites: list[str]

    def show(self, view: View) -> Json: ...

    def decide(self, labels: Labels) -> str: ...

    def summary(self) -> list[str]: ...


class SuspectQueue:
    """Every image, or every finding of every image, in the order of a goal."""

    kind: Kind = "suspect"

    def __init__(self, results: Results, decisions: Decisions) -> None:
        self._images = images = results.predictions.by_question()
        self._target = results.predictions.target
        self._decisions, self._votes = decisions, results.votes
        self._since = datetime.fromtimestamp(results.finished, UTC).strftime(TIME_FORMAT)
        self.rows: range | frozenset[int] = range(len(images))
        self.sites = sorted(set(images.sites) - {""})
        numbers = {site: number for number, site in enumerate(self.sites)}
        self._site = np.array([numbers.get(site, -1) for site in images.sites])
        self._order = cache(lambda goal: np.array(review_order(images, goal), np.int64))
        self._places = cache(lambda goal: _places(self._order(goal), len(images)))
        self._is_first = np.arange(len(images)) % self._target.questions == 0
        self._distinct = self._places("labels") >= 0  # One of each set of copies.
        names = cache(lambda: [name_key(path) for path in images.paths])
        self._named = lru_cache(1)(lambda part: np.array([part in name for name in names()]))
        self._flagged = images.scores > FLAGGED_ABOVE
        # Where the label is not in doubt, the class to offer is the likeliest other one.
        other = np.where(images.predicted != images.given, images.predicted, images.runner_up)
        self._suggested = np.where(self._flagged | (images.given < 0), images.suggested, other)
        sure = np.flatnonzero((images.given == images.predicted) & ~self._flagged)
        self._sure = sure[np.argsort(-images.gaps[sure], kind="stable")]
        self._sure_classes = images.given[self._sure]

    def show(self, view: View) -> Json:
        places, wanted, decided = self._places(view.goal), self._wanted(view), self._decided()
        if view.show == "waiting":
            wanted &= places >= 0
            listed = (order := self._order(view.goal))[(wanted & ~decided["reviewed"])[order]]
        else:
            listed = np.flatnonzero(wanted & decided[view.show] & ~self._locked())
            listed = listed[np.argsort((places := -self._decisions.ages)[listed])]
        rows, later, position = _page(listed, places, view, self.rows)
        cards, coming = [self._card(row) for row in rows], np.append(np.array(rows, int), later)
        ahead = [self._card(row) for row in later[: max(view.count, _FETCHED_EARLY)].tolist()]
        classes = {card[key] for card in cards + ahead for key in ("given", "suggested")} - {None}
        return {
            "cards": cards,
            "ahead": ahead,
            "examples": {number: self._examples(number) for number in classes},
            **position,
            "total": int(wanted.sum()),
            **{name: int((wanted & mask).sum()) for name, mask in decided.items()},
            "flagged": int((wanted & self._flagged).sum()),
            "flagged_done": int((wanted & self._flagged & decided["reviewed"]).sum()),
            "advice": self._advice(wanted, coming) if view.show == "waiting" else "",
        }

    def decide(self, labels: Labels) -> str:
        if self._locked()[list(labels)].any():
            raise DataError("A spot check has answered this image meanwhile. Skip it.")
        return self._decisions.decide(labels, self.kind)

    def summary(self) -> list[str]:
        counts = {
            name: (mask & self._wanted(View())).sum() for name, mask in self._decided().items()
        }
        text = "Images reviewed: {reviewed:,}. Relabelled: {relabelled:,}. Excluded: {excluded:,}."
        return [text.format(**counts)]

    def _locked(self) -> Mask:
        """A spot check's answer must not change once its label and prediction have been seen."""
        return self._decisions.blind & (self._decisions.labels >= 0)

    def _decided(self) -> dict[str, Mask]:
        labels, given = self._decisions.labels, self._images.given
        return {
            "reviewed": labels != UNDECIDED,
            "kept": (labels >= 0) & (labels == given),
            "relabelled": (labels >= 0) & (labels != given),
            "excluded": labels == EXCLUDED,
        }

    def _wanted(self, view: View) -> Mask:
        # An image that is excluded counts once, and not for each finding.
        wanted: Mask = self._distinct & (self._is_first | (self._decisions.labels != EXCLUDED))
        if view.site is not None:
            wanted &= self._site == view.site
        if part := name_key(view.search):
            wanted &= self._named(part)
        if view.label is not None:
            given, labels = self._images.given, self._decisions.labels
            if view.show == "waiting":
                wanted &= (given == view.label) | (self._images.suggested == view.label)
            else:
                wanted &= np.where(labels >= 0, labels, given) == view.label
        return wanted

    def _card(self, row: int) -> Json:
        images, image = self._images, row // self._target.questions
        findings = (
            () if self._target.exclusive else range(len(images))[self._decisions.rows_of(image)]
        )
        others = np.flatnonzero((images.groups == images.groups[row]) & self._distinct)
        others = others[(others != row) & ~self._locked()[others]]
        others = others[np.argsort(self._decisions.labels[others] != UNDECIDED, kind="stable")]
        return self._member(row) | {
            "site": printable(images.sites[row]),
            "suggested": int(self._suggested[row]) if self._suggested[row] >= 0 else None,
            # It is 0 where the run did not judge the label, as when it had been reviewed.
            "score": float(np.nan_to_num(images.scores[row])) or None,
            "flagged": bool(self._flagged[row]),
            "votes": printable(self._votes[image]),
            "findings": [
                self._member(each) | {"flagged": bool(self._flagged[each])} for each in findings
            ],
            "group": [self._member(other) for other in others[:_MOST_IN_GROUP].tolist()],
            "group_size": len(others) + 1,
        }

    def _member(self, row: int) -> Json:
        given, decided = int(self._images.given[row]), int(self._decisions.labels[row])
        return {
            "row": row,
            "path": printable(self._images.paths[row]),
            "given": given if given >= 0 else None,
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

    def _advice(self, wanted: Mask, coming: Rows) -> str:
        """The last decisions speak only for images like them: of their sites, and no likelier."""
        recent = list(islice(self._recent(wanted), _RECENT))
        labels, scores = self._decisions.labels, self._images.scores
        finds = int(((labels == EXCLUDED) | (labels != self._images.given))[recent].sum())
        if len(recent) < _RECENT or finds > _FEW_FINDS:
            return ""
        untouched = self._flagged & self._distinct & (labels == UNDECIDED)
        unlike = ~np.isin(self._site, self._site[recent]) | (scores > np.median(scores[recent]))
        if (untouched & unlike)[coming].any():
            return ""
        said = f"{f'Only {finds}' if finds else 'None'} of your last {_RECENT} decisions changed"
        if elsewhere := int((untouched & ~wanted).sum()):
            return (
                f"{said} anything. Flagged images that your filters hide are still untouched "
                f"({elsewhere:,}), so go on with those."
            )
        return f"{said} anything. Going on is unlikely to be worth it: stop here, and train again."

    def _recent(self, wanted: Mask) -> Iterator[int]:
        """Yield, newest first, the rows that were decided since the run ended."""
        for image, review in reversed(self._decisions.by_image.items()):
            if review.time < self._since:
                return
            if review.kind == self.kind:
                rows = self._decisions.rows_of(image)
                yield from rows.start + np.flatnonzero(
                    wanted[rows] & (self._decisions.labels[rows] != UNDECIDED)
                )


class SpotCheckQueue:
    """Unseen images at random. Nothing that it returns tells of a label or a prediction."""

    kind: Kind = "spot_check"

    def __init__(self, results: Results, decisions: Decisions, count: int) -> None:
        self._images, self._decisions = results.predictions, decisions
        self._all_sites = results.all_sites
        if not (drawn := draw_spot_check(self._images, count)):
            raise DataError(
                "This run held no image out of training, so a spot check would flatter the model. "
                "It has a test set, or data.holdout=0. Train on your own images with data.holdout "
                "above 0, and with no test set or keep_better_phase=true."
            )
        self._drawn = np.array([decisions.rows_of(image).start for image in drawn])
        self._places = _places(self._drawn, len(decisions.labels))
        self.rows: range | frozenset[int] = frozenset(self._drawn.tolist())
        self.sites: list[str] = []

    @property
    def unanswered(self) -> Mask:
        """An earlier exclusion stands, so that image is not asked about."""
        answered: Mask = self._decisions.blind | (self._decisions.labels == EXCLUDED)
        return (self._places >= 0) & ~answered

    def show(self, view: View) -> Json:
        waiting = self.unanswered
        view = view.model_copy(
            update={"rows": [r for r in view.rows if r in self.rows and waiting[r]]}
        )
        rows, later, position = _page(
            self._drawn[waiting[self._drawn]], self._places, view, self.rows
        )
        return {
            "cards": [{"row": row} for row in rows],
            "ahead": [{"row": row} for row in later[:_FETCHED_EARLY].tolist()],
            **position,
            "total": len(self.rows),
            "reviewed": len(self.rows) - int(waiting.sum()),
            # Only at the end: a running figure would give each prediction away.
            "result": [] if waiting.any() else self.summary(),
        }

    def decide(self, labels: Labels) -> str:
        """The last answer makes all of them count, and so an undo of it takes that back."""
        waiting, decisions = self.unanswered, self._decisions
        if not waiting[list(labels)].all():
            raise DataError("This image has been answered or excluded meanwhile. Skip it.")
        if waiting.sum() > len(labels):
            return decisions.decide(labels, "unfinished_check")
        return decisions.decide({**self._uncounted(), **labels}, self.kind)

    def summary(self) -> list[str]:
        if left := self.unanswered.sum():
            return [
                f"The spot check still lacks {left:,} of its {len(self.rows):,} answers. Run the "
                "same command to go on; the result comes with the last."
            ]
        if self._uncounted():  # The answers of a larger check are all that this one needs.
            self.decide({})
        if not (check := score_spot_check(self._images, self._decisions.by_image)):
            return ["Every image of the spot check was excluded, so it says nothing of the model."]
        lines = spot_check_sentences(check, self._all_sites)
        if excluded := (self._decisions.labels[list(self.rows)] == EXCLUDED).sum():
            lines.append(f"Excluded images, which count in neither figure: {excluded:,}.")
        return lines

    def _uncounted(self) -> dict[int, list[int]]:
        decisions = self._decisions
        unfinished = (
            n for n, each in decisions.by_image.items() if each.kind == "unfinished_check"
        )
        return {
            rows.start: [label for label in decisions.labels[rows].tolist() if label != UNDECIDED]
            for rows in map(decisions.rows_of, unfinished)
            if rows.start in self.rows and decisions.blind[rows.start]
        }


def _places(order: Rows, images: int) -> Rows:
    """Return each image's place in the order, shape (images,); -1 if it has none."""
    places = np.full(images, -1)
    places[order] = np.arange(len(order))
    return places


def _page(
    rows: Rows, places: Rows, view: View, allowed: range | frozenset[int]
) -> tuple[list[int], Rows, Json]:
    """Return the page's rows, the `rows` after it, and how many lie before and after it."""
    in_order = places[rows]

    def up_to(row: int, side: Literal["left", "right"]) -> int:
        return int(np.searchsorted(in_order, places[row], side))

    page, start = [row for row in view.rows if row in allowed][: view.count], 0
    if page:
        start = up_to(page[-1], "right")
    elif view.after is not None and view.after in allowed:
        start = up_to(view.after, "right")
    elif view.before is not None:
        end = up_to(view.before, "left") if view.before in allowed else len(rows)
        start = max(0, end - view.count)
    later = rows[start + view.count - len(page) :]
    page += rows[start : start + view.count - len(page)].tolist()
    earlier = up_to(page[0], "left") if page else len(rows)
    return page, later, {"earlier": earlier, "later": len(later), "listed": len(rows)}
