"""Tell an image's site from the totals of the probe's gradients, which secure sums do not hide.

An image's term depends on its site's transition matrix and, in the folds' models, on where its site
cuts the folds. One coordinator estimates both. Another is told them, which bounds what can be had.
Each knows the labels and the folds of the images that it holds, and the sites' sizes.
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
from fedltf_core.probe.labels import FOLDS, group_lots
from fedltf_core.probe.site import Estimate, ProbeSite, Question
from fedltf_core.wire.protocol import TaskResult

_TASK, _ITERATIONS, _SHRINKAGE = "ridge_gradient", 6, 1e-3
_PASSES, _STEPS, _SPREAD, _CUTS = 4, 400, 0.3, 10_000
_ASKED = ("layers", "transition_matrix", "label_weights", "mix", "has_estimate")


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

    def watched(job: Job) -> TaskResult:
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
        questions: Those that gave the columns, with only the layers that did.
        raw_inputs: The inputs before they were whitened.
    """

    inputs: Tensor
    totals: Tensor
    errors: Tensor
    sites: Tensor
    questions: list[Question]
    raw_inputs: Tensor

    @classmethod
    def of(
        cls, messages: Sequence[Exchanged], secrets: Sequence[Secrets], *, with_folds: bool
    ) -> "Evidence":
        models = list(range(FOLDS + 1)) if with_folds else [FOLDS]
        totals, errors, questions = [], [], []
        for number, seen in enumerate(rounds_of(messages, _TASK)):
            if with_folds and number % 4 not in (0, 3):  # Else there are more columns than rows.
                continue
            question = Question(**{k: torch.tensor(x) for k, x in seen.models["question"].items()})
            middle = question.layers.shape[2] // 2
            totals.append(torch.tensor(seen.total["gradient"])[:, models, middle].flatten(1))
            question = replace(
                question, layers=question.layers[:, models, middle], left_out=torch.tensor(models)
            )
            questions.append(question)
            by_site = [
                torch.cat([_errors(own, at, at.estimates[number], question) for own in secrets])
                for at in secrets
            ]
            errors.append(torch.stack(by_site, dim=1))
        inputs = torch.cat([own.site._inputs(own.site.rows, question) for own in secrets]).double()
        sites = torch.cat([torch.full_like(own.site.rows, n) for n, own in enumerate(secrets)])
        basis, triangle = torch.linalg.qr(inputs)
        whitened = torch.linalg.solve(triangle.T, torch.cat(totals, dim=1))
        evidence = cls(
            basis, whitened, torch.cat(errors, dim=2).double(), sites, questions, inputs.float()
        )
        rebuilt = basis.T @ evidence.errors[torch.arange(len(sites)), sites]
        if (
            rebuilt - whitened
        ).norm() > 1e-2 * whitened.norm():  # Else it would fail by its own fault.
            raise SystemExit("The images' terms do not add up to the totals that were received.")
        return evidence

    @property
    def prior(self) -> Tensor:
        return self.sites.bincount().double() / len(self.sites)

    def told(self, held: Tensor) -> Tensor:
        """Score each site for those rows, by the best linear estimate from the true `errors`."""
        prior = self.prior
        inputs, errors, count = self.inputs[held], self.errors[held], len(prior)
        usual = torch.einsum("isc,s->ic", errors, prior)
        left = noise = self.totals - inputs.T @ usual
        spread = torch.kron(torch.eye(len(held)), prior.diag() - prior.outer(prior))
        overlap = torch.kron(inputs @ inputs.T, torch.ones(count, count))
        offsets = errors - usual[:, None]
        for _ in range(_ITERATIONS):  # What is not yet explained is taken for Gaussian noise.
            whiten = _whitening(noise)
            terms = offsets @ whiten
            seen = torch.einsum("ic,isc->is", inputs @ left @ whiten, terms).flatten()
            gram = overlap * (terms.flatten(0, 1) @ terms.flatten(0, 1).T)
            shifts = spread @ torch.linalg.solve(gram @ spread + torch.eye(len(gram)), seen)
            noise = left - inputs.T @ torch.einsum("is,isc->ic", shifts.view(-1, count), offsets)
        scores: Tensor = prior + shifts.view(-1, count)
        return scores

    def untold(self, held: Tensor, labels: Tensor) -> Tensor:
        """Return ln P(site) for those rows, with the matrices from variational inference."""
        inputs, totals, prior = self.inputs[held].float(), self.totals.float(), self.prior.float()
        asked = {name: torch.stack([vars(q)[name] for q in self.questions]) for name in _ASKED}
        logits = torch.einsum("if,qfc->iqc", self.raw_inputs[held], asked["layers"][:, :, 0])
        draws, classes = torch.Generator().manual_seed(0), logits.shape[2]
        # How far each site's ln T lies from the federation's, in all passes and in each.
        offsets = torch.randn(len(prior), 1 + _PASSES, classes, classes, generator=draws) / 10
        passes = 1 + torch.arange(len(self.questions)) * _PASSES // len(self.questions)
        beliefs = prior.log().repeat(len(held), 1)
        optimiser = torch.optim.Adam([offsets.requires_grad_(), beliefs.requires_grad_()], 0.05)
        for step in range(_STEPS):
            moved = (offsets[:, :1] + offsets[:, passes] / 4) * asked["has_estimate"][:, None, None]
            matrices = (asked["transition_matrix"].log() + moved).softmax(dim=3)
            lifts = torch.einsum("sqcy,qy->sqc", matrices, asked["label_weights"]).log()
            shifted = logits[:, None] + asked["mix"].log() + lifts  # (images, sites, questions, c)
            joint = shifted - lifts + matrices[..., labels].permute(3, 0, 1, 2).log()
            weights = asked["label_weights"].T[labels, None, :, None]
            errors = (weights * (shifted.softmax(dim=3) - joint.softmax(dim=3))).flatten(2)
            chances = beliefs.softmax(dim=1)
            mean = torch.einsum("is,isc->ic", chances, errors)
            left = totals - inputs.T @ mean
            if step % 25 == 0:
                whiten = _whitening(left.detach())
            spread = ((errors - mean[:, None]) @ whiten).square().sum(dim=2)
            doubt = inputs.square().sum(dim=1) @ (chances * spread).sum(dim=1)
            surprise = (chances * (beliefs.log_softmax(dim=1) - prior.log())).sum()
            misfit = (left @ whiten).square().sum() + doubt + offsets.square().sum() / _SPREAD**2
            optimiser.zero_grad()
            (misfit / 2 + surprise).backward()
            optimiser.step()
        return beliefs.detach().log_softmax(dim=1).double()


def accuracies(
    messages: Sequence[Exchanged], secrets: Sequence[Secrets], parts: int
) -> list[float]:
    """Return the shares of sites that are found with one of that many parts: untold, and told."""
    full, folded = (Evidence.of(messages, secrets, with_folds=x) for x in (False, True))
    columns = [
        [x[own.site.rows] for x in (own.site.labels.leading, own.site.folds, own.lots)]
        for own in secrets
    ]
    labels, folds, lots = map(torch.cat, zip(*columns, strict=True))
    order, right = (
        torch.randperm(len(lots), generator=torch.Generator().manual_seed(0)),
        torch.zeros(2),
    )
    for held in order.tensor_split(parts):
        untold = full.untold(held, labels[held])
        for label in labels[held].unique():
            own, sizes = (
                labels[held] == label,
                full.sites[labels == label].bincount(minlength=len(secrets)),
            )
            # The fit finds a kind of term for each site, and only their sizes say whose it is.
            named = untold[own][
                :, untold[own].exp().sum(dim=0).argsort()[sizes.argsort().argsort()]
            ]
            untold[own] = _by_folds(named, lots[held][own], folds[held][own], sizes)
        right += (torch.stack([untold, folded.told(held)]).argmax(dim=2) == full.sites[held]).sum(
            dim=1
        )
    return (right / len(lots)).tolist()


def _by_folds(log_chances: Tensor, lots: Tensor, folds: Tensor, sizes: Tensor) -> Tensor:
    """Weigh in the folds of one label's images, by drawing where each site may have cut them."""
    draws, fits = torch.Generator().manual_seed(0), []
    for size in sizes.clamp_min(1).tolist():
        others = torch.rand(_CUTS, size, generator=draws, dtype=torch.float64).sort().values
        ranks = torch.searchsorted(others, lots.repeat(_CUTS, 1)) + torch.rand(
            _CUTS, 1, generator=draws
        )
        fits.append((ranks * FOLDS / (size + 1)).long() == folds)
    joint = (torch.stack(fits, dim=2) + _SHRINKAGE) * log_chances.exp()  # (cuts, images, sites)
    weights = joint.sum(dim=2).log().sum(dim=1).softmax(dim=0)
    return torch.einsum("k,kis->is", weights, joint / joint.sum(dim=2, keepdim=True)).log()


def _whitening(noise: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh(noise.T @ noise / len(noise))
    whiten: Tensor = axes / (variances + _SHRINKAGE * variances.mean()).sqrt()
    return whiten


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
