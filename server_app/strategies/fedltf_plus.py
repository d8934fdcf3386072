"""The server's part in fedltf_plus: fit the probe over the sites' sums, then fine-tune."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fedltf_core.events import Event, emit
from fedltf_core.models.pretrained.blocks import Parts, split_network
from fedltf_core.names import format_names
from fedltf_core.probe.findings import fit_findings
from fedltf_core.probe.fit import SUMS_IN_A_FIT, Options, Probe, fit_probe, refit
from fedltf_core.probe.noise import has_rare_class
from fedltf_core.probe.site import Question, Sums
from fedltf_core.settings.phases import CorrectedSettings, RidgeSettings
from fedltf_core.thresholds import BINS, Curves
from fedltf_core.wire.protocol import Shapes, Statistics
from server_app.rounds import Outcome, Outputs, Round
from server_app.strategies.base import PhaseStrategy, SupervisedStrategy
from server_app.transport.exchange import FrozenInputs
from server_app.transport.queries import Queries
from server_app.transport.query import Answers, Federation, Query
from server_app.transport.reply_checks import by_cause, fit_float32
from server_app.transport.site_registry import Participant

_WORK = 2.0  # In supervised epochs. The features take about half of it.
_WITHHELD_WORTH_A_WARNING = 0.1
_MOST_REFITS = 5  # Of more sites, several are left out together.
_SITE_EFFECTS = ("none", "unknown", "shortcut")
_TINY_CLASS_BELOW = 5  # Images.


class _SiteLeftError(Exception):
    """The sums before and after a site leaves do not belong together."""


class RidgeStrategy(PhaseStrategy):
    """The probe, fitted in one round of many sums.

    A probe that was stopped, or that loses a site, starts again. The features are cached.
    """

    settings: RidgeSettings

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
        network, target = self.federation.network, self.federation.model.target
        self.asked, self.outcome = self.eligible_sites(), Outcome()
        sums = _SiteSums(self, queries, frozen, advance, list(self.asked))
        keys = self.settings.model_dump(include={"ridge", "balance", "weigh_sites"})
        keys["ordered"], probes = target.predicts == "grade", list[Probe]()
        while not probes:
            with suppress(_SiteLeftError):
                options = Options(network.features, len(target.classes), len(sums.sites), **keys)
                probes = [fit_probe(sums, options)] if target.exclusive else sums.findings(options)
        layers = [probe.layer() for probe in probes]
        network.head.load_state_dict(
            {name: target.joined([x[name].t() for x in layers]).t() for name in layers[0]}
        )

        self.even_classes = not any(probe.last.log_prior.any() for probe in probes)
        outcome = self.outcome
        if target.exclusive and self._has_sites_to_leave_out(sums.sites):
            with suppress(_SiteLeftError):
                outcome.as_new_site = sums.scores_as_new_sites(probes[0], options)
        advance(sums.progress_left)
        outcome.counted = [site.name for site in sums.sites]
        outcome.images_asked = sum(site.labelled for site in self.asked)
        outcome.images_counted = sum(site.labelled for site in sums.sites)
        outcome.statistics = {
            name: np.mean([getattr(probe, name) for probe in probes]) for name in ("loss", "ridge")
        }
        worst = max(probes, key=lambda probe: _SITE_EFFECTS.index(probe.site_effect))
        outcome.site_effect = worst.site_effect, round(100 * worst.cell_recall, 2)
        if target.exclusive:
            outcome.warnings += _warnings(worst, outcome.images_counted, self.federation, self.name)
        elif unseen := [
            x for x, p in zip(target.classes, probes, strict=True) if not p.label_counts.all()
        ]:
            outcome.warnings.append(
                f"The probe cannot learn {format_names(unseen)}: it saw no image with it, or none "
                "without it. A site leaves a finding out where it has fewer than its min-images."
            )

    def _has_sites_to_leave_out(self, sites: Sequence[Participant]) -> bool:
        """A fit without a site gives its sums away, and sites dealt from one pool hardly differ."""
        settings = self.federation.settings
        is_open = settings.runtime != "deploy" and not settings.privacy.secure_aggregation
        return is_open and len(sites) >= 3 and not self.federation.sites_are_dealt


@dataclass
class _SiteSums:
    """The probe's way to ask. `sites` are those that have answered every time."""

    strategy: RidgeStrategy
    queries: Queries
    frozen: FrozenInputs
    advance: Callable[[float], None]
    sites: list[Participant]
    progress_left: float = 1.0
    is_aside: bool = False  # A failure then ends only what these sums are for.

    def __call__(self, name: str, question: Question | None, shapes: Shapes) -> Sums:
        return self.ask(name, vars(question) if question else {}, shapes)

    def findings(self, options: Options) -> list[Probe]:
        """Fit each finding, and give it the threshold that is best out of fold."""
        probes = fit_findings(self.ask, options)
        counts = self.ask("curves", {}, {"curves": (len(probes), 2, BINS)})["curves"]
        curves = Curves(counts.clamp_min(0).numpy())
        self.strategy.federation.set_thresholds(
            tuple(map(curves.best_threshold, range(len(probes))))
        )
        return probes

    def ask(self, name: str, sent: Sums, shapes: Shapes) -> Sums:
        total = self._add_up(f"ridge_{name}", {"question": sent}, shapes)
        share = min(self.progress_left, 0.5 if name == "moments" else 0.5 / SUMS_IN_A_FIT)
        self.progress_left -= share
        self.advance(share)
        return {key: torch.from_numpy(np.asarray(x)) for key, x in total.statistics.items()}

    def scores_as_new_sites(self, probe: Probe, options: Options) -> dict[str, float]:
        """Return each site's agreement, in percent, with a layer that never saw it."""
        scores, models = dict[str, float](), min(len(self.sites), _MOST_REFITS)
        for new in (self.sites[first::models] for first in range(models)):
            others = replace(
                self,
                sites=[site for site in self.sites if site not in new],
                progress_left=0,
                is_aside=True,
            )
            sent = {"layer": refit(others, options, probe)}
            total = replace(others, sites=new)._add_up(
                "as_new_site", sent, {"agreement": ()}, by_site=["agreement"]
            )
            scores |= {
                name: round(100 * float(x["agreement"]), 2) for name, x in total.by_site.items()
            }
        return scores

    def _add_up(
        self, task: str, sent: Mapping[str, Sums], shapes: Shapes, by_site: Sequence[str] = ()
    ) -> Answers:
        strategy, step = self.strategy, self.strategy.rounds[0]
        query = Query(
            task,
            step.title,
            strategy.federation.settings.round_timeout,
            shapes,
            phase=strategy.name,
            round=step.number,
            labelled_only=True,
            models={
                n: {k: x.contiguous().numpy() for k, x in each.items()} for n, each in sent.items()
            },
            frozen=self.frozen,
            is_possible=_is_possible,
            by_site=by_site,
        )
        needed = 0 if self.is_aside else strategy.sites_needed(step)
        total = self.queries.add_up(query, self.sites, needed=needed)
        if total.failures and self.is_aside:
            raise _SiteLeftError
        if total.failures:
            strategy.outcome.left_out |= total.failures
            self.sites = [site for site in self.sites if site.name not in total.failures]
            emit(Event("note", f"The probe goes on without {by_cause(total.failures)}"))
            if any(sent.values()):
                raise _SiteLeftError
        return total


def _is_possible(_: Sequence[Participant], sums: Statistics) -> bool:
    """Refuse negative counts, and values that would overflow float32 on the way to the layer."""
    counts_hold = all(
        x.min() >= 0 for name, x in sums.items() if name.endswith(("labels", "cells"))
    )
    return counts_hold and fit_float32(sums)


def _warnings(probe: Probe, images: int, federation: Federation, phase: str) -> list[str]:
    """Warn of what the sites' minimum kept out of the sums, and of a class of a few images."""
    counts, classes, warnings = probe.label_counts, federation.model.classes, []
    withheld = 1 - float(counts.sum()) / images
    unseen = format_names([name for name, n in zip(classes, counts, strict=True) if n <= 0])
    if withheld >= _WITHHELD_WORTH_A_WARNING or (unseen and withheld > 0):
        warnings.append(
            f"The sites withheld {withheld:.1%} of the images from the probe, since "
            f"{'together they have' if federation.minimum_met else 'each has'} too few of their "
            f"class{f'; it saw none of {unseen}' if unseen else ''}. Add images, or lower "
            "federation.min_images and the sites' own min-images."
        )
    tiny = [name for name, n in zip(classes, counts, strict=True) if 0 < n < _TINY_CLASS_BELOW]
    if tiny and has_rare_class(counts) and not probe.last.log_prior.any():
        warnings.append(
            f"There are under {_TINY_CLASS_BELOW} training images of {format_names(tiny)}. Every "
            "class counts alike, so some images of the other classes will be taken for those. Add "
            f"images, remove the class, or set {phase}.balance=false."
        )
    return warnings


class CorrectedStrategy(SupervisedStrategy):
    """Stage 3 of fedltf_plus. With `blocks`, only the network's last blocks and its head travel."""

    settings: CorrectedSettings
    even_classes = None

    def plan_rounds(self) -> list[Round]:
        if self._parts is None:
            return super().plan_rounds()
        return self.training_rounds(self.settings.type, {"last": self._parts.last})

    def frozen(self) -> dict[str, nn.Module]:
        return {"early": self._parts.early} if self._parts else {}

    @cached_property
    def _parts(self) -> Parts | None:
        blocks = self.settings.rounds and self.settings.blocks
        return split_network(self.federation.network, blocks) if blocks else None
