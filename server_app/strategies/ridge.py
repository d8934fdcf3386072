"""Stage 2 of fedltf_plus: fit `fedltf_core.probe` over the sites' sums, all in one round."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fedltf_core.events import Event, emit
from fedltf_core.names import format_names
from fedltf_core.probe.fit import SUMS_IN_A_FIT, Options, Probe, fit_probe
from fedltf_core.probe.noise import has_rare_class
from fedltf_core.probe.site import Question, Sums
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.wire.protocol import Shapes, Statistics
from server_app.rounds.round import Outcome, Outputs, Round
from server_app.strategies.base import PhaseStrategy
from server_app.transport.exchange import FrozenInputs
from server_app.transport.queries import Queries
from server_app.transport.query import Query
from server_app.transport.quorum import by_cause
from server_app.transport.site_registry import Site

_WORK = 2.0  # In supervised epochs. The features take about half of it.
_WITHHELD_WORTH_A_WARNING = 0.1
_LARGEST_SUM = 1e18
_TINY_CLASS_BELOW = 5  # Images.


class _SiteLeftError(Exception):
    """The sums before and after a site leaves do not belong together."""


class RidgeStrategy(PhaseStrategy):
    """A probe that was stopped, or that loses a site, starts again. The features are cached."""

    settings: RidgeSettings
    fits_probe = keeps_held_out_logits = True

    def plan_rounds(self) -> list[Round]:
        title = f"{self.name} round 1/1"
        return [
            Round(
                number=1,
                task="ridge",
                title=title,
                models={},
                outputs=Outputs(),
                work=_WORK,
            )
        ]

    def frozen(self) -> dict[str, nn.Module]:
        return {"encoder": self.federation.network.backbone}

    def run_round(
        self, number: int, queries: Queries, frozen: FrozenInputs, advance: Callable[[float], None]
    ) -> None:
        network, classes = self.federation.network, self.federation.model.classes
        self.asked, self.outcome = self.eligible_sites(), Outcome()
        sums = _SiteSums(self, queries, frozen, advance, list(self.asked))
        keys = self.settings.model_dump(include={"ridge", "balance", "weigh_sites"})
        probe = None
        while probe is None:
            with suppress(_SiteLeftError):
                probe = fit_probe(
                    sums, Options(network.features, len(classes), len(sums.sites), **keys)
                )
        network.head.load_state_dict(probe.layer())

        outcome = self.outcome
        outcome.counted = [site.name for site in sums.sites]
        outcome.images_asked = sum(site.labelled for site in self.asked)
        outcome.images_counted = sum(site.labelled for site in sums.sites)
        outcome.statistics = {"loss": np.asarray(probe.loss), "ridge": np.asarray(probe.ridge)}
        outcome.site_effect = probe.site_effect, round(100 * probe.cell_recall, 2)
        outcome.warnings += _warnings(probe, outcome.images_counted, classes, self.name)


@dataclass
class _SiteSums:
    """The probe's way to ask. `sites` are those that have answered every time."""

    strategy: RidgeStrategy
    queries: Queries
    frozen: FrozenInputs
    advance: Callable[[float], None]
    sites: list[Site]
    _left: float = 1.0

    def __call__(self, name: str, question: Question | None, shapes: Shapes) -> Sums:
        strategy, step = self.strategy, self.strategy.rounds[0]
        sent = (
            {key: x.contiguous().numpy() for key, x in vars(question).items()} if question else {}
        )
        query = Query(
            f"ridge_{name}",
            step.title,
            strategy.federation.settings.round_timeout,
            shapes,
            phase=strategy.name,
            round=step.number,
            labelled_only=True,
            models={"question": sent},
            frozen=self.frozen,
            is_possible=_is_possible,
        )
        total = self.queries.add_up(query, self.sites, needed=strategy.sites_needed(step))
        if total.failures:
            strategy.outcome.left_out |= total.failures
            self.sites = [site for site in self.sites if site.name not in total.failures]
            emit(Event("note", f"The probe goes on without {by_cause(total.failures)}"))
            if question:
                raise _SiteLeftError
        share = min(self._left, 0.5 / SUMS_IN_A_FIT if question else 0.5)
        self._left -= share
        self.advance(share)
        return {key: torch.from_numpy(np.asarray(x)) for key, x in total.statistics.items()}


def _is_possible(_: Sequence[Site], sums: Statistics) -> bool:
    """Refuse negative counts, and values that would overflow float32 on the way to the layer."""
    counts_hold = all(sums[name].min() >= 0 for name in ("labels", "cells") if name in sums)
    return counts_hold and all(max(-x.min(), x.max()) < _LARGEST_SUM for x in sums.values())


def _warnings(probe: Probe, images: int, classes: tuple[str, ...], phase: str) -> list[str]:
    """Warn of what the sites' minimum kept out of the sums, and of a class of a few images."""
    counts, warnings = probe.label_counts, []
    withheld = 1 - float(counts.sum()) / images
    unseen = format_names([name for name, n in zip(classes, counts, strict=True) if n <= 0])
    if withheld >= _WITHHELD_WORTH_A_WARNING or (unseen and withheld > 0):
        warnings.append(
            f"The sites withheld {withheld:.1%} of the images from the probe, since each has too "
            f"few of their class{f'; it saw none of {unseen}' if unseen else ''}. "
            "Lower federation.min_images, or use fewer sites."
        )
    tiny = [name for name, n in zip(classes, counts, strict=True) if 0 < n < _TINY_CLASS_BELOW]
    if tiny and has_rare_class(counts) and not probe.last.log_prior.any():
        warnings.append(
            f"There are under {_TINY_CLASS_BELOW} training images of {format_names(tiny)}. Every "
            "class counts alike, so some images of the other classes will be taken for those. Add "
            f"images, remove the class, or set {phase}.balance=false."
        )
    return warnings
