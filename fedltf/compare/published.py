"""The accuracies that Zhan, Yu, Chen and Ji (ACML 2024) print.

Three are left out: FedNoRo's on Fashion-MNIST under asymmetric noise repeat its MNIST ones.
"""

import csv
from functools import cache
from pathlib import Path

from fedltf_core.settings.schema import Settings

Key = tuple[str, str, str, str, float, str, str, str]


@cache
def published_figures() -> dict[Key, float]:
    """Return test accuracies in percent, by `key_of`."""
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
