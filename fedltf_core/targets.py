"""What a model predicts of an image: one class, one grade, or any number of findings.

An image's label is one integer whatever the target, so that only this module need know more. The
label answers one or more questions, each by one of its choices. A class or a grade is the one
question "which?", and each finding is a question with the choices absent and present.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedltf_core.metrics import CONFIDENCE_BINS, ClassCounts, confidence_histogram
from fedltf_core.names import ClassKeys, class_key
from fedltf_core.thresholds import Curves, class_log_odds

Predicts = Literal["class", "grade", "findings"]
Numbers = Tensor | NDArray[np.int64] | Sequence[int]

NO_FINDING = "No Finding"
MOST_FINDINGS = 39  # A label has a digit in base 3 for each, within 63 bits.

_NO_FINDING = re.compile(r"no[ _-]?findings?|\[ *\]")
_MARKED = re.compile(r"(.+)=([01])")


@dataclass(frozen=True)
class Target:
    """One class for each image. `logits` have shape (images, classes), and `labels` (images,).

    A negative label is none. `thresholds` are those of `Findings`.
    """

    predicts: ClassVar[Predicts] = "class"
    exclusive: ClassVar[bool] = True

    classes: tuple[str, ...]
    thresholds: tuple[float, ...] | None = None

    @property
    def choices(self) -> tuple[str, ...]:
        """The names of all the questions' choices, in one list."""
        return self.classes

    @property
    def questions(self) -> int:
        return 1

    @property
    def width(self) -> int:
        """How many choices a question has."""
        return len(self.choices) // self.questions

    def number(self, text: str) -> int | None:
        """Return the label that the text spells; None if it names something else."""
        key, numbers = self._numbers
        return numbers.get(key(text))

    def text(self, label: int) -> str:
        return self.classes[label] if label >= 0 else ""

    def alarm_name(self, number: int) -> str:
        """Say what the class's curve finds."""
        return self.classes[number]

    def by_question(self, labels: Numbers) -> Tensor:
        """Return each question's answer, from 0 to `width`, or -1; shape (images, questions)."""
        return torch.as_tensor(labels, dtype=torch.long)[:, None]

    def labels_of(self, answers: Tensor) -> Tensor:
        """Undo `by_question`."""
        return answers[:, 0]

    def chosen(self, labels: Numbers) -> Tensor:
        """Return the answers as numbers into `choices`, or -1; shape (images, questions)."""
        answers = self.by_question(labels)
        return (answers + self.width * torch.arange(self.questions)).where(answers >= 0, -1)

    def only(self, labels: Tensor, kept: Tensor) -> Tensor:
        """Drop the answers that `kept`, of shape (images, questions), does not mark."""
        return self.labels_of(self.by_question(labels).where(kept, -1))

    def merged(self, reviewed: Numbers, given: Numbers) -> NDArray[np.int64]:
        """Take each answer from a review, if that has it."""
        new = self.by_question(reviewed)
        return self.labels_of(new.where(new >= 0, self.by_question(given))).numpy()

    def agreement(self, first: Tensor, second: Tensor) -> Tensor:
        """Return, for each image, the share that agrees of the questions which both answer."""
        one, other = self.by_question(first), self.by_question(second)
        both = (one >= 0) & (other >= 0)
        return (both & (one == other)).sum(dim=1).double() / both.sum(dim=1)

    def has_class(self, labels: Numbers, number: int) -> Tensor:
        return (self.chosen(labels) == self.class_choices[number]).any(dim=1)

    @property
    def class_choices(self) -> list[int]:
        """For each class, the choice that says that an image has it."""
        return list(range(len(self.classes)))

    def per_choice(self, labels: Numbers) -> Tensor:
        """Count the answers, shape (choices,). A true label may be no class, and is left out."""
        chosen, choices = self.chosen(labels), len(self.choices)
        return chosen[chosen >= 0].bincount(minlength=choices)[:choices]

    def per_class(self, labels: Numbers) -> dict[str, int]:
        counts = self.per_choice(labels)[self.class_choices]
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def counts(
        self,
        predicted: Tensor,
        labels: Tensor,
        groups: Tensor | None = None,
        *,
        balanced: bool = False,
    ) -> ClassCounts:
        """Count the answers by choice. With `balanced`, each choice has a weight of 1."""
        given = self.chosen(labels)
        rows = (known := given >= 0).nonzero()[:, 0]
        weights = 1 / given[known].bincount()[given[known]].double() if balanced else None
        # The findings of one image may well be right or wrong together.
        groups = groups[rows] if groups is not None else None if self.exclusive else rows
        return ClassCounts.from_predictions(
            self.chosen(predicted)[known], given[known], len(self.choices), groups, weights
        )

    def question_logits(self, logits: Tensor) -> Tensor:
        """Return shape (images, questions, width). The largest is the model's answer."""
        return logits[:, None]

    def joined(self, by_question: Sequence[Tensor]) -> Tensor:
        """Make logits of each question's, which have their `width` on the last axis."""
        return by_question[0]

    def posterior_of(self, by_question: Sequence[Tensor]) -> Tensor:
        """The same for probabilities."""
        return by_question[0]

    def decide(self, logits: Tensor) -> Tensor:
        return self.labels_of(self.question_logits(logits).argmax(dim=2))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def confidence(self, probabilities: NDArray[np.float32], label: int) -> float:
        """Return how sure the model is of one image's label."""
        return float(probabilities[label])

    def confidences(self, logits: Tensor, labels: Tensor, least: int = 1) -> NDArray[np.float64]:
        return confidence_histogram(logits, labels, least)

    def loss(self, logits: Tensor, labels: Tensor) -> float:
        return torch.nn.functional.cross_entropy(logits, labels).item()

    def with_alarms(self, logits: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor]:
        """Decide by thresholds on the curves, NaN where a class has none. Also mark the alarms."""
        probs = logits.double().softmax(dim=1)  # A threshold may lie very near 1.
        # A class above its threshold wins, and one below it comes last.
        alarms = probs >= thresholds
        return (probs + 2 * alarms - 2 * (probs < thresholds)).argmax(dim=1), alarms.any(dim=1)

    def curves(
        self, logits: Tensor, labels: Tensor, posterior: Tensor | None = None, min_images: int = 1
    ) -> Curves:
        """`posterior` has the shape of `logits`. `Curves.of` explains it, and `min_images`."""
        named = labels[:, None] == torch.arange(len(self.classes))
        return Curves.of(class_log_odds(logits), named.char(), posterior, min_images)

    def kinds(self, labels: Tensor) -> Tensor:
        """Return the class by which an image is judged familiar or not."""
        return labels

    def urgency(
        self, scores: NDArray[np.float32], distances: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        """Rank suspects by their scores, and by their choices' distance from the suggestions."""
        return scores

    @cached_property
    def _numbers(self) -> tuple[ClassKeys, dict[str, int]]:
        key = ClassKeys(self.classes)
        return key, {key(name): number for number, name in enumerate(self.classes)}


class Grades(Target):
    """Classes in order. A grade's curve is that of "this grade or worse"."""

    predicts = "grade"

    def alarm_name(self, number: int) -> str:
        return f"{self.classes[number]} or worse"

    def counts(
        self,
        predicted: Tensor,
        labels: Tensor,
        groups: Tensor | None = None,
        *,
        balanced: bool = False,
    ) -> ClassCounts:
        steps = (predicted - labels)[labels >= 0].abs().double()
        errors = np.array([float(steps.sum()), float(steps.square().sum())])
        return replace(super().counts(predicted, labels, groups, balanced=balanced), errors=errors)

    def with_alarms(self, logits: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor]:
        probs, grades = logits.double().softmax(dim=1), torch.arange(len(self.classes))
        alarms, ruled_out = (f(_or_worse(probs), thresholds) for f in (torch.ge, torch.lt))
        least = (alarms * grades).amax(dim=1, keepdim=True)
        too_high = (ruled_out & (grades > least)).cumsum(dim=1) > 0
        return probs.masked_fill((grades < least) | too_high, -1).argmax(dim=1), alarms.any(dim=1)

    def curves(
        self, logits: Tensor, labels: Tensor, posterior: Tensor | None = None, min_images: int = 1
    ) -> Curves:
        logits = logits.double().nan_to_num(0, 1e4, -1e4)
        milder = logits.logcumsumexp(dim=1).roll(1, dims=1)
        milder[:, 0] = -torch.inf
        scores = logits.flip(1).logcumsumexp(dim=1).flip(1) - milder
        named = labels[:, None] >= torch.arange(len(self.classes))
        members = None if posterior is None else _or_worse(posterior)
        return Curves.of(scores, named.char(), members, min_images)

    def urgency(
        self, scores: NDArray[np.float32], distances: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        return scores * distances.clip(min=1).astype(np.float32)


class Findings(Target):
    """Several findings in one image.

    Each of `classes` is present, absent or not assessed, and has a logit of its own.

    It counts as present from its probability in `thresholds` up.
    """

    predicts = "findings"
    exclusive = False

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(each for name in self.classes for each in (f"no {name}", name))

    @property
    def questions(self) -> int:
        return len(self.classes)

    @property
    def class_choices(self) -> list[int]:
        return list(range(1, 2 * len(self.classes), 2))

    def number(self, text: str) -> int | None:
        marks, others = read_findings(text)
        answers = [others] * len(self.classes)
        for name, mark in marks.items():
            if (number := super().number(name)) is None:
                return None
            answers[number] = mark
        return int(self.labels_of(torch.tensor([answers])))

    def text(self, label: int, *, in_full: bool = False) -> str:
        answers = dict(zip(self.classes, self.by_question([label])[0].tolist(), strict=True))
        marks = {name: mark for name, mark in answers.items() if mark >= 0}
        return findings_text(marks, is_whole=len(marks) == len(answers) and not in_full)

    def by_question(self, labels: Numbers) -> Tensor:
        labels = super().by_question(labels)
        digits = labels // self._powers % 3
        return digits.where((digits < 2) & (labels >= 0), -1)

    def labels_of(self, answers: Tensor) -> Tensor:
        return (answers % 3 * self._powers).sum(dim=1).where((answers >= 0).any(dim=1), -1)

    def question_logits(self, logits: Tensor) -> Tensor:
        return torch.stack([self._thresholds.logit().to(logits).expand_as(logits), logits], dim=2)

    def joined(self, by_question: Sequence[Tensor]) -> Tensor:
        return torch.stack([each[..., 1] - each[..., 0] for each in by_question], dim=-1)

    def posterior_of(self, by_question: Sequence[Tensor]) -> Tensor:
        return torch.stack([each[:, 1] for each in by_question], dim=1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def confidence(self, probabilities: NDArray[np.float32], label: int) -> float:
        """It is that of the least sure answer."""
        is_present = self.by_question([label])[0].numpy() == 1
        return float(np.where(is_present, probabilities, 1 - probabilities).min())

    def confidences(self, logits: Tensor, labels: Tensor, least: int = 1) -> NDArray[np.float64]:
        """None are counted: it is each finding's threshold that trades misses for alarms."""
        return np.zeros((2, CONFIDENCE_BINS))

    def loss(self, logits: Tensor, labels: Tensor) -> float:
        known = (answers := self.by_question(labels)) >= 0
        return torch.nn.functional.softplus(logits * (1 - 2 * answers))[known].mean().item()

    def with_alarms(self, logits: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor]:
        alarms = logits.double().sigmoid() >= thresholds
        usual = self.by_question(self.decide(logits))
        return self.labels_of(usual.where(thresholds.isnan(), alarms.long())), alarms.any(dim=1)

    def curves(
        self, logits: Tensor, labels: Tensor, posterior: Tensor | None = None, min_images: int = 1
    ) -> Curves:
        return Curves.of(logits.nan_to_num(), self.by_question(labels), posterior, min_images)

    def kinds(self, labels: Tensor) -> Tensor:
        return torch.zeros_like(labels)

    @property
    def _powers(self) -> Tensor:
        return 3 ** torch.arange(len(self.classes))

    @property
    def _thresholds(self) -> Tensor:
        return torch.tensor(self.thresholds or [0.5] * len(self.classes), dtype=torch.float64)


_TARGETS = {each.predicts: each for each in (Target, Grades, Findings)}


def target_of(
    predicts: Predicts, classes: Sequence[str], thresholds: tuple[float, ...] | None = None
) -> Target:
    return _TARGETS[predicts](tuple(classes), thresholds)


def findings_text(marks: dict[str, int], *, is_whole: bool) -> str:
    """Write `a|b` if all others are absent, and `a=1|b=0` if the others were not assessed."""
    if is_whole:
        return "|".join(name for name, mark in marks.items() if mark) or NO_FINDING
    return "|".join(f"{name}={mark}" for name, mark in marks.items())


def read_findings(text: str) -> tuple[dict[str, int], int]:
    """Undo `findings_text`: return 1 or 0 by name, and 0 or -1 for the findings not named."""
    names = [name for part in text.split("|") if (name := part.strip())]
    if all(marked := [_MARKED.fullmatch(name) for name in names]):
        return {each[1].strip(): int(each[2]) for each in marked if each}, -1
    return {name: 1 for name in names if not means_no_finding(name)}, 0


def means_no_finding(name: str) -> bool:
    return bool(_NO_FINDING.fullmatch(class_key(name)))


def _or_worse(probabilities: Tensor) -> Tensor:
    return probabilities.flip(1).cumsum(dim=1).flip(1)
