"""FedNoRo's second stage (Wu et al., 2023): a noisy site counts less the further it strays."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from fedltf_core.label_noise.mixtures import upper_group
from fedltf_core.seeds import derive_seed
from fedltf_core.wire.protocol import Models, Report, Statistics
from fedltf_core.wire.weights import Weights, tensor_sizes
from server_app.rounds.round import INFERENCE_COST, Round
from server_app.strategies.supervised import SupervisedStrategy
from server_app.transport.site_registry import Site

_STARTS = 9


class FedNoRoStrategy(SupervisedStrategy):
    state: dict[str, Any]

    def plan_rounds(self) -> list[Round]:
        training, network = super().plan_rounds(), {"network": self.federation.network}
        losses = {"class_losses": (len(self.federation.model.classes),)}
        survey = Round(
            0, "class_losses", network, losses, work=INFERENCE_COST, trains=False, query=True
        )
        return training and [survey, *training]

    def choose_sites(self, step: Round) -> list[Site]:
        return self.eligible_sites() if step.query else super().choose_sites(step)

    def options(self, step: Round, site: Site) -> dict[str, JsonValue]:
        return {} if step.query else {"noisy": self._is_noisy(site)}

    def review(self, step: Round, statistics: Statistics) -> list[str]:
        if step.query:
            replies = self.outcome.by_site
            losses = np.stack([reply["class_losses"] for reply in replies.values()])
            seed = derive_seed(self.federation.settings.seed, "mixture", self.name)
            noisy = upper_group(scaled_by_class(losses), seed, _STARTS).tolist()
            self.outcome.judged_noisy = dict(zip(replies, noisy, strict=True))
            self.state["noisy"] = dict(self.outcome.judged_noisy)
        return []

    def combine(
        self, step: Round, reports: Iterable[tuple[Site, Report]]
    ) -> tuple[Models, Statistics]:
        """Every weight depends on all replies, so these wait on disk."""
        if step.query:
            return super().combine(step, reports)
        with self.scratch() as scratch:
            waiting, files = list[tuple[Site, Report]](), list[dict[str, Path]]()
            for site, report in reports:
                weights = report.models.pop("network")
                files.append({d: Path(scratch, f"{len(files)}-{d}.npy") for d in weights})
                for dtype, array in weights.items():
                    np.save(files[-1][dtype], array)
                waiting.append((site, report))
            discounts = discounts_by(self._distances([site for site, _ in waiting], files))
            self._discounts = {s.name: d for (s, _), d in zip(waiting, discounts, strict=True)}
            return super().combine(
                step,
                (
                    (site, Report(report.images, {"network": _read(kept)}, report.statistics))
                    for (site, report), kept in zip(waiting, files, strict=True)
                ),
            )

    def weight(self, site: Site, report: Report) -> float:
        return report.images * float(self._discounts[site.name])

    def _is_noisy(self, site: Site) -> bool:
        return bool(self.state["noisy"].get(site.name, True))  # Unheard, it is not trusted.

    def _distances(self, sites: Sequence[Site], files: Sequence[dict[str, Path]]) -> list[float]:
        sizes = tensor_sizes(self.federation.network)
        clean = [kept for site, kept in zip(sites, files, strict=True) if not self._is_noisy(site)]

        def to_nearest_clean(weights: Weights) -> float:
            return min((distance(weights, _read(other), sizes) for other in clean), default=0)

        return [
            to_nearest_clean(_read(kept)) if self._is_noisy(site) else 0
            for site, kept in zip(sites, files, strict=True)
        ]


def scaled_by_class(losses: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scale each column to [0, 1]. A negative entry is an absent class, and takes the minimum."""
    present = losses >= 0
    lowest = np.where(present, losses, losses.max()).min(axis=0)
    above = np.where(present, losses - lowest, 0)
    return np.asarray(above / np.maximum(above.max(axis=0), 1e-12))


def distance(first: Weights, second: Weights, sizes: Mapping[str, Sequence[int]]) -> float:
    """Sum, over the floating-point tensors, the lengths of their differences."""
    return sum(
        float(np.sqrt(np.square(piece, dtype=np.float64).sum()))
        for dtype, lengths in sizes.items()
        for piece in np.split(first[dtype] - second[dtype], np.cumsum(lengths)[:-1])
    )


def discounts_by(distances: Sequence[float]) -> NDArray[np.float64]:
    return np.exp(-np.array(distances, np.float64) / (max(distances) or 1))


def _read(files: Mapping[str, Path]) -> Weights:
    return {dtype: np.load(file) for dtype, file in files.items()}
