"""FedNoRo's second stage (Wu et al., 2023): a noisy site counts less the further it strays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedltf_core.label_noise import gmm_upper_component
from fedltf_core.seeds import derive_seed
from fedltf_core.wire.protocol import FedNoRoOptions, Models, Statistics, TaskResult
from fedltf_core.wire.weights import Weights, tensor_sizes
from server_app.rounds import INFERENCE_COST, Average, Outcome, Outputs, Round
from server_app.strategies.base import SupervisedStrategy
from server_app.transport.queries import TaskResults
from server_app.transport.site_registry import Participant

_STARTS = 9


class FedNoRoStrategy(SupervisedStrategy):
    """A first step tells the noisy sites by their losses on each class. The state keeps which."""

    even_classes = True  # By logit adjustment.

    def plan_rounds(self) -> list[Round]:
        reducer = DistanceAwareAverage(self.average, self._is_noisy)
        training = [
            replace(
                step,
                options=lambda site: FedNoRoOptions(noisy=self._is_noisy(site)),
                outputs=replace(step.outputs, models="per_site"),
                reducer=reducer,
            )
            for step in super().plan_rounds()
        ]
        detection = Round(
            number=0,
            task="class_losses",
            title=f"{self.name} (class_losses)",
            models={"network": self.federation.network},
            outputs=Outputs(per_site={"class_losses": (len(self.federation.model.classes),)}),
            reducer=self.average,
            conclude=self._detect_noisy_sites,
            work=INFERENCE_COST,
            trains=False,
        )
        return training and [detection, *training]

    def choose_sites(self, step: Round) -> list[Participant]:
        return self.eligible_sites() if step.read_only else super().choose_sites(step)

    def _detect_noisy_sites(self, step: Round, outcome: Outcome) -> None:
        losses = np.stack([reply["class_losses"] for reply in outcome.by_site.values()])
        seed = derive_seed(self.federation.settings.seed, "mixture", self.name)
        noisy = gmm_upper_component(scaled_by_class(losses), seed, _STARTS).tolist()
        outcome.judged_noisy = dict(zip(outcome.by_site, noisy, strict=True))
        self.state.values["noisy"] = dict(outcome.judged_noisy)

    def _is_noisy(self, site: Participant) -> bool:
        return bool(self.state.values["noisy"].get(site.name, True))  # Unheard, it is not trusted.


@dataclass(frozen=True)
class DistanceAwareAverage:
    """Discounts a noisy site's model by its distance to the nearest clean site's.

    Every weight depends on all replies, so these wait on disk.
    """

    average: Average
    is_noisy: Callable[[Participant], bool]

    def __call__(self, step: Round, results: TaskResults) -> tuple[Models, Statistics]:
        with self.average.scratch() as scratch:
            waiting, files = (
                list[tuple[Participant, TaskResult]](),
                dict[Participant, dict[str, Path]](),
            )
            for number, (site, result) in enumerate(results):
                weights = result.models.pop("network")
                files[site] = {dtype: Path(scratch, f"{number}-{dtype}.npy") for dtype in weights}
                for dtype, array in weights.items():
                    np.save(files[site][dtype], array)
                waiting.append((site, result))
            distances = self._distances(files, tensor_sizes(step.models["network"]))
            discounts = dict(zip(files, discounts_by(distances).tolist(), strict=True))
            average = replace(
                self.average, weight=lambda site, result: result.images * discounts[site]
            )
            return average(
                step,
                ((site, replace(r, models={"network": _read(files[site])})) for site, r in waiting),
            )

    def _distances(
        self, files: Mapping[Participant, Mapping[str, Path]], sizes: Mapping[str, Sequence[int]]
    ) -> list[float]:
        clean = [kept for site, kept in files.items() if not self.is_noisy(site)]

        def to_nearest_clean(weights: Weights) -> float:
            return min((distance(weights, _read(other), sizes) for other in clean), default=0)

        return [
            to_nearest_clean(_read(kept)) if self.is_noisy(s) else 0 for s, kept in files.items()
        ]


def scaled_by_class(losses: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scale each class's losses, shape (sites, classes), to [0, 1].

    A negative entry is an absent class, and takes the minimum.
    """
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
    """Return exp(-d / the largest d) for each distance d."""
    return np.exp(-np.array(distances, np.float64) / (max(distances) or 1))


def _read(files: Mapping[str, Path]) -> Weights:
    return {dtype: np.load(file) for dtype, file in files.items()}
