"""The probe for several findings: one with two classes for each, side by side.

They share their folds, the features' moments and every sum over the sites. An array that belongs
to one finding travels under its number, as `3.gradient`.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from queue import SimpleQueue
from threading import Thread
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fedltf_core.probe.fit import USUAL_PENALTY, Options, Probe, fit_probe
from fedltf_core.probe.labels import FOLDS, SiteLabels, deal_groups
from fedltf_core.probe.site import Estimate, ProbeSite, Question, Sums, feature_moments

Shapes = Mapping[str, tuple[int, ...]]
AskArrays = Callable[[str, Sums, Shapes], Sums]
T = TypeVar("T")

_SHARED = ("features", "products")


def fit_findings(ask: AskArrays, options: Options) -> list[Probe]:
    """Fit `options.classes` findings. Each fit runs in a thread, and waits there for its sums."""
    # Two classes cannot tell penalties apart. A rare finding is served by its threshold.
    ridge, balance = options.ridge or USUAL_PENALTY, options.balance is True
    own = replace(options, classes=2, ridge=ridge, balance=balance, even_mistakes=True)
    asked: SimpleQueue[tuple[int, _Request | Probe | BaseException]] = SimpleQueue()

    def wait_for(number: int, name: str, question: Question | None, shapes: Shapes) -> Sums:
        asked.put((number, request := _Request(name, question, shapes, Future())))
        return request.answer.result()

    def fit(number: int) -> None:
        try:
            asked.put((number, fit_probe(partial(wait_for, number), own)))
        except BaseException as error:
            asked.put((number, error))

    waiting, probes = dict[int, _Request](), dict[int, Probe]()
    for number in range(options.classes):
        Thread(target=fit, args=[number], daemon=True).start()
    try:
        while len(probes) < options.classes:
            match asked.get():
                case number, Probe() as probe:
                    probes[number] = probe
                case number, _Request() as request:
                    waiting[number] = request
                case _, BaseException() as error:
                    raise error
            if waiting and len(waiting) + len(probes) == options.classes:
                for number, sums in _ask_together(ask, waiting).items():
                    waiting.pop(number).answer.set_result(sums)
    finally:
        for request in waiting.values():
            request.answer.cancel()
    return [probes[number] for number in range(options.classes)]


class _Request(NamedTuple):
    name: str
    question: Question | None
    shapes: Shapes
    answer: Future[Sums]


def _ask_together(ask: AskArrays, waiting: Mapping[int, _Request]) -> dict[int, Sums]:
    """Answer the first finding's request, and all like it, with one sum."""
    name = waiting[min(waiting)].name
    alike = {number: each for number, each in sorted(waiting.items()) if each.name == name}
    sent = _numbered({n: vars(each.question) for n, each in alike.items() if each.question})
    shapes = _numbered({number: each.shapes for number, each in alike.items()})
    sums = ask(name, sent, shapes | ({"images": ()} if name == "moments" else {}))
    answers = _by_number(sums)
    for own in answers.values() if name == "moments" else ():
        # The images that have this finding assessed are taken to be spread as all are.
        share = own["labels"].sum() / sums["images"].clamp_min(1)
        own |= {key: share * sums[key] for key in _SHARED}
    return answers


def _numbered(by_number: Mapping[int, Mapping[str, T]]) -> dict[str, T]:
    return {
        key if key in _SHARED else f"{number}.{key}": value
        for number, arrays in by_number.items()
        for key, value in arrays.items()
    }


def _by_number(arrays: Sums) -> dict[int, Sums]:
    by_number: dict[int, Sums] = {}
    for key, values in arrays.items():
        number, _, name = key.rpartition(".")
        if number:
            by_number.setdefault(int(number), {})[name] = values
    return by_number


@dataclass
class FindingsSite:
    """A `ProbeSite` for each finding. It keeps `min_images` by itself, even under secure sums."""

    features: Tensor
    labels: SiteLabels
    by_finding: Sequence[SiteLabels]
    lots: Tensor
    trained: int
    min_images: int = 1
    shared: Sequence[int] = ()
    learn_noise: bool = True
    own_noise: bool = True
    estimate: Estimate | None = None

    def answer_arrays(self, name: str, sent: Sums) -> Sums:
        sites = self._sites()
        if name == "moments":
            of_labels = _numbered({n: site.label_moments() for n, site in enumerate(sites)})
            images = {"images": torch.tensor(len(self.rows))}
            return feature_moments(self.features, self.rows) | images | of_labels
        sums = {n: sites[n].answer_arrays(name, own) for n, own in _by_number(sent).items()}
        if name == "noise":
            self.estimate = Estimate.stacked([site.estimate for site in sites if site.estimate])
        return _numbered(sums)

    def cells(self) -> Tensor:
        return torch.cat([site.cells() for site in self._sites()], dim=1)

    @cached_property
    def folds(self) -> Tensor:
        """They are even in each finding. An image without any counts as a kind of its own."""
        before = torch.stack([each.votes[:, 0] for each in self.by_finding], dim=1)
        answers = before.where(before >= 0, self._answers)[: self.trained]
        kinds = torch.cat([answers == 1, answers.amax(dim=1, keepdim=True) == 0], dim=1)
        rows, numbers = kinds.nonzero().T
        groups, least = self.labels.groups, self.min_images
        return deal_groups(groups, rows, numbers, self.lots, least, None, self.shared)

    @cached_property
    def rows(self) -> Tensor:
        return self._summed.any(dim=1).nonzero()[:, 0]

    @cached_property
    def _answers(self) -> Tensor:
        return torch.stack([each.given for each in self.by_finding], dim=1)

    @cached_property
    def _summed(self) -> Tensor:
        """Mark the answers that are in the sums, shape (images, findings)."""
        summed = torch.zeros_like(self._answers, dtype=torch.bool)
        for fold in range(FOLDS):
            rows = (self.folds[: self.trained] == fold).nonzero()[:, 0]
            summed[rows] = _without_small_sums(self._answers[rows], self.min_images) >= 0
        return summed

    def _sites(self) -> list[ProbeSite]:
        known = self.estimate.by_question() if self.estimate else []
        return [
            ProbeSite(
                self.features,
                labels,
                self.folds,
                self.trained,
                classes=2,
                min_images=self.min_images,
                learn_noise=self.learn_noise,
                own_noise=self.own_noise,
                estimate=known[number] if known else None,
                summed=self._summed[:, number].nonzero()[:, 0],
            )
            for number, labels in enumerate(self.by_finding)
        ]


def _without_small_sums(answers: Tensor, least: int) -> Tensor:
    """Withhold answers of one fold, shape (images, findings), until no sum rests on a few images.

    Each finding gives the features' sum over the images with it, and over those without it. These
    can be added and subtracted, so two findings that differ in one image would give it away. An
    image's leverage is the largest share that it has in any such combination.
    """
    answers = answers.clone()
    while least > 1 and len(rows := (answers >= 0).any(dim=1).nonzero()[:, 0]):
        marks = one_hot(answers[rows] + 1, 3)  # Not assessed, absent, present.
        is_small = ((sizes := marks.sum(dim=0)) > 0) & (sizes < least)
        if (rare := is_small[:, 1:].any(dim=1)).any():
            answers[:, rare] = -1
            continue
        design = pad(marks.flatten(1), (0, 1), value=1).double()
        leverage = (design @ torch.linalg.pinv(design.T @ design, hermitian=True) * design).sum(1)
        stands_out = (marks[:, :, 0] * is_small[:, 0]).any(dim=1) | (leverage * least > 2 + 1e-6)
        if not stands_out.any():
            break
        answers[rows[stands_out]] = -1
    return answers
