"""Tell an image's site from the totals of the probe's gradients, which secure sums do not hide.

An image's term depends on its site's transition matrix and, in the folds' models, on where its site
cuts the folds. The coordinator is given both, and the labels of the images that it holds. A real
one would have to estimate them, so this is more than it knows.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.privacy.recording import Exchanged, rounds_of
from client_app.job import Job
from client_app.tasks import TASKS
from fedltf_core.probe.folds import FOLDS, group_lots
from fedltf_core.probe.site import Estimate, ProbeSite, Question
from fedltf_core.wire.protocol import Report

_TASK, _ITERATIONS, _SHRINKAGE = "ridge_gradient", 6, 1e-3


@dataclass
class Secrets:
    """What one site keeps to itself. `estimates` has one for each gradient that it sent."""

    site: ProbeSite
    lots: Tensor
    estimates: list[Estimate | None] = field(default_factory=list)


@contextmanager
def watching_the_sites() -> Iterator[dict[str, Secrets]]:
    """Yield the secrets by site, which the run inside the block fills in."""
    secrets, honest = dict[str, Secrets](), TASKS[_TASK]

    def watched(job: Job) -> Report:
        site = job.probe_site(job.frozen.features().clone(), is_sent=True)
        lots = group_lots(site.labels.groups, job.data.unit_names)[site.labels.groups]
        site.own_noise = job.order.settings.phases["probe"].model_dump()["weigh_sites"]
        own = secrets.setdefault(job.order.site, Secrets(site, lots))
        own.estimates.append(job.folder.estimate())
        return honest(job)

    with patch.dict(TASKS, {_TASK: watched}):
        yield secrets


@dataclass(frozen=True)
class Evidence:
    """The totals, and what each image would add to them at each site.

    Attributes:
        inputs: The images' features and a 1, whitened by XᵀX; shape (images, features + 1).
        totals: Whitened alike; shape (features + 1, columns).
        errors: An image's term is its inputs times these; shape (images, sites, columns).
        sites: The truth, shape (images,).
    """

    inputs: Tensor
    totals: Tensor
    errors: Tensor
    sites: Tensor

    @classmethod
    def of(
        cls, messages: Sequence[Exchanged], secrets: Sequence[Secrets], *, with_folds: bool
    ) -> "Evidence":
        models = list(range(FOLDS + 1)) if with_folds else [FOLDS]
        totals, errors = [], []
        for number, seen in enumerate(rounds_of(messages, _TASK)):
            if with_folds and number % 4 not in (0, 3):  # Else there are more columns than rows.
                continue
            question = Question(**{k: torch.tensor(x) for k, x in seen.models["question"].items()})
            middle = question.layers.shape[2] // 2
            totals.append(torch.tensor(seen.total["gradient"])[:, models, middle].flatten(1))
            question = replace(
                question, layers=question.layers[:, models, middle], left_out=torch.tensor(models)
            )
            by_site = [
                torch.cat([_errors(own, at, at.estimates[number], question) for own in secrets])
                for at in secrets
            ]
            errors.append(torch.stack(by_site, dim=1))
        inputs = torch.cat([own.site._inputs(own.site.rows, question) for own in secrets]).double()
        sites = torch.cat([torch.full_like(own.site.rows, n) for n, own in enumerate(secrets)])
        basis, triangle = torch.linalg.qr(inputs)
        whitened = torch.linalg.solve(triangle.T, torch.cat(totals, dim=1))
        evidence = cls(basis, whitened, torch.cat(errors, dim=2).double(), sites)
        rebuilt = basis.T @ evidence.errors[torch.arange(len(sites)), sites]
        if (
            rebuilt - whitened
        ).norm() > 1e-2 * whitened.norm():  # Else it would fail by its own fault.
            raise SystemExit("The images' terms do not add up to the totals that were received.")
        return evidence

    def guess(self, held: Tensor) -> Tensor:
        """Return the likeliest site of each of those rows, by the best linear estimate."""
        prior = self.sites.bincount().double() / len(self.sites)
        inputs, errors, count = self.inputs[held], self.errors[held], len(prior)
        usual = torch.einsum("isc,s->ic", errors, prior)
        left = noise = self.totals - inputs.T @ usual
        spread = torch.kron(torch.eye(len(held)), prior.diag() - prior.outer(prior))
        overlap = torch.kron(inputs @ inputs.T, torch.ones(count, count))
        offsets = errors - usual[:, None]
        for _ in range(_ITERATIONS):  # What is not yet explained is taken for Gaussian noise.
            variances, axes = torch.linalg.eigh(noise.T @ noise / len(noise))
            whiten = axes / (variances + _SHRINKAGE * variances.mean()).sqrt()
            terms = offsets @ whiten
            seen = torch.einsum("ic,isc->is", inputs @ left @ whiten, terms).flatten()
            gram = overlap * (terms.flatten(0, 1) @ terms.flatten(0, 1).T)
            shifts = spread @ torch.linalg.solve(gram @ spread + torch.eye(len(gram)), seen)
            noise = left - inputs.T @ torch.einsum("is,isc->ic", shifts.view(-1, count), offsets)
        return (prior + shifts.view(-1, count)).argmax(dim=1)

    def accuracy(self, parts: int) -> float:
        """Return the share of sites that is guessed by one who holds one of that many parts."""
        order = torch.randperm(len(self.sites), generator=torch.Generator().manual_seed(0))
        right = [self.guess(held) == self.sites[held] for held in order.tensor_split(parts)]
        return float(torch.cat(right).double().mean())


def _errors(own: Secrets, at: Secrets, estimate: Estimate | None, question: Question) -> Tensor:
    """Return the errors of one site's images, had they been at another; shape (images, columns)."""
    site = replace(own.site, estimate=estimate)
    rows, weights, evidence, shift = next(site._terms(question, 1))
    # An image would share the fold of the one there with its label and the nearest lot.
    labels, theirs = site.labels.leading[rows], at.site.labels.leading
    gaps = (own.lots[rows, None] - at.lots).abs() + (labels[:, None] != theirs)
    folds = site.folds[rows] if own is at else at.site.folds[gaps.argmin(dim=1)]
    logits = (
        torch.einsum("if,fmc->imc", site._inputs(rows, question), question.layers)
        + shift.T[:, None]
    )
    errors = logits.softmax(dim=2) - (logits + evidence.T[:, None]).softmax(dim=2)
    return (errors * (weights[:, None] * (folds[:, None] != question.left_out))[..., None]).flatten(
        1
    )
