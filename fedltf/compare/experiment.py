"""The named sweeps of the two papers, and the accuracies that Zhan et al. (ACML 2024) print."""

import csv
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, Self

import yaml

from fedltf_core.errors import SettingsError, suggestion
from fedltf_core.settings.catalogue import described_in
from fedltf_core.settings.schema import Settings

EXPERIMENTS = Path(__file__).with_name("experiments")
Values = dict[str, str]
Key = tuple[str, str, str, str, float, str, str, str]


@dataclass(frozen=True)
class Experiment:
    """A named sweep.

    The default is no experiment: one cell, with nothing set.

    Attributes:
        cells: The overrides of each run.
        by_data: More of them, by the name of the data, for the runs that they can affect.
        at_paper: The same, for preset=paper alone.
        source: Its name in published.csv.
        panels: The figures of each run that the report sets side by side.
    """

    name: str = ""
    description: str = ""
    cells: list[Values] = field(default_factory=lambda: [{}])
    by_data: dict[str, Values] = field(default_factory=dict)
    at_paper: dict[str, Values] = field(default_factory=dict)
    source: str = ""
    panels: tuple[str, ...] = ()

    @classmethod
    def named(cls, name: str) -> Self:
        """A file's `grid` is a list of factors, and each factor a list of alternatives."""
        known = described_in(EXPERIMENTS)
        if name not in known:
            raise SettingsError(f"There is no experiment={name}. {suggestion(name, known)}")
        content = yaml.safe_load((EXPERIMENTS / f"{name}.yaml").read_bytes())
        factors = [
            [c for each in factor for c in _combinations(each)] for factor in content["grid"]
        ]
        cells = [{k: v for part in parts for k, v in part.items()} for parts in product(*factors)]
        left_out = [cell for each in content.get("without", []) for cell in _combinations(each)]
        return cls(
            name,
            known[name],
            [cell for cell in cells if not any(out.items() <= cell.items() for out in left_out)],
            _by_data(content.get("by_data", {})),
            _by_data(content.get("at_paper", {})),
            content.get("source", ""),
            tuple(content.get("panels", ())),
        )


def _by_data(table: dict[str, Any]) -> dict[str, Values]:
    return {data: _combinations(values)[0] for data, values in table.items()}


def _combinations(lists: dict[str, Any]) -> list[Values]:
    """Expand keys with lists of values into every choice of one value for each."""
    choices = [each if isinstance(each, list) else [each] for each in lists.values()]
    return [dict(zip(lists, map(str, chosen), strict=True)) for chosen in product(*choices)]


@cache
def published_figures() -> dict[Key, float]:
    """Return test accuracies in percent, by `key_of`.

    Three are left out: FedNoRo's on Fashion-MNIST under asymmetric noise repeat its MNIST ones.
    """
    text = Path(__file__).with_name("published.csv").read_text(encoding="utf-8")
    return {
        (source, data, partition, noise, float(rate), method, ssl, protocol): float(accuracy)
        for source, data, partition, noise, rate, method, ssl, protocol, accuracy in list(
            csv.reader(text.splitlines())
        )[1:]
    }


def key_of(source: str, settings: Settings, protocol: str | None) -> Key:
    return (
        source,
        settings.data.type,
        settings.partition.type,
        settings.noise.type,
        settings.noise.rate,
        "" if protocol else settings.method,  # A protocol judges stage 1 alone.
        settings.ssl.type if "pretrain" in settings.phases else "",
        protocol or "",
    )
