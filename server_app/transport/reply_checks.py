"""Which replies count, and how many must. The server trusts no reply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from fedltf_core.errors import RunError, SettingsError
from fedltf_core.settings.schema import Settings
from fedltf_core.wire.protocol import Statistics, TaskResult, read_result
from fedltf_core.wire.weights import Bf16DeltaCodec

ValueT = TypeVar("ValueT")
ArraySpec = tuple[tuple[int, ...], str]  # An array's shape and dtype.
_NODE_GONE, _PROCESS_CRASHED = 5, 8  # Flower's error codes.
_LARGEST_SUM = 1e18
NOT_FINITE = 102  # Our own code for a reply that holds such values.


class RefusedReply(Exception):  # noqa: N818
    """Says why a reply cannot count. `code` is the site's error code, or NOT_FINITE."""

    def __init__(self, reason: str, code: int | None = None) -> None:
        super().__init__(reason)
        self.code = code


@dataclass(frozen=True)
class Expected:
    """What a reply must hold. Models are keyed `name/dtype`, as they travel.

    `codecs` has those that come in half precision.
    """

    images: int | None
    models: Mapping[str, ArraySpec] = field(default_factory=dict)
    statistics: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    codecs: Mapping[str, Bf16DeltaCodec] = field(default_factory=dict)


def fit_float32(statistics: Statistics) -> bool:
    """Say whether sums are small enough not to overflow float32 on the way to a model."""
    return all(max(-x.min(), x.max()) < _LARGEST_SUM for x in statistics.values())


def error_text(reply: Message) -> str:
    """Say in one line why a reply is an error."""
    reason = reply.error.reason or ""
    if reply.error.code == _NODE_GONE:
        return "its node went offline"
    if reply.error.code == _PROCESS_CRASHED:
        return "its process died, perhaps for lack of memory"
    if "ray.exceptions." in reason and any(word in reason for word in ("Actor", "OutOfMemory")):
        return "its Ray worker died, perhaps for lack of memory (try a lower ray.workers)"
    lines = reason.strip().splitlines()
    return f"{lines[-1]:.500}" if lines else f"Flower error {reply.error.code}"


def checked_result(reply: Message, expected: Expected) -> TaskResult:
    """Decode a reply and check its counts, shapes, dtypes and values, or raise RefusedReply."""
    if reply.has_error():
        raise RefusedReply(error_text(reply), reply.error.code)
    try:
        result = read_result(reply.content)
    except (KeyError, TypeError, ValueError, EOFError, MemoryError) as error:
        raise RefusedReply(f"the reply cannot be read ({error!r:.200})") from error
    if expected.images not in (None, result.images):
        raise RefusedReply(f"the reply counts {result.images} images, not {expected.images}")
    if codecs := expected.codecs:
        _check(_by_key(result.models), _by_key({name: c.layout() for name, c in codecs.items()}))
        result.models = {name: c.decode(result.models[name]) for name, c in codecs.items()}
    _check(_by_key(result.models), expected.models)
    _check(
        result.statistics, {name: (shape, "float64") for name, shape in expected.statistics.items()}
    )
    return result


def _by_key(models: Mapping[str, Mapping[str, ValueT]]) -> dict[str, ValueT]:
    return {f"{name}/{dtype}": x for name, parts in models.items() for dtype, x in parts.items()}


def _check(arrays: Mapping[str, NDArray[Any]], specs: Mapping[str, ArraySpec]) -> None:
    if arrays.keys() != specs.keys():
        raise RefusedReply(f"the reply holds {sorted(arrays)}, not {sorted(specs)}")
    for name, array in arrays.items():
        if (array.shape, str(array.dtype)) != specs[name]:
            shape, dtype = specs[name]
            raise RefusedReply(
                f"{name} is {array.dtype} of shape {array.shape}, not {dtype} of shape {shape}"
            )
        if not np.isfinite(array).all():
            raise RefusedReply(
                f"{name.partition('/')[0]} has non-finite values, so training diverged; "
                "lower this phase's lr",
                NOT_FINITE,
            )


def sites_per_round(settings: Settings, eligible: int) -> int:
    return max(1, round(settings.federation.fraction * eligible))


def quorum(settings: Settings, asked: int, phase: str = "") -> int:
    """Return how many of the sites that were asked must count."""
    by_aggregator = settings.aggregator.in_phase(phase).fewest_sites if phase else 1
    return max(by_aggregator, min(asked, settings.federation.min_sites or asked))


def refuse_unreachable_quorum(settings: Settings, eligible: dict[str, int]) -> None:
    """`eligible` gives, for each phase that has rounds, the sites with images for it."""
    least = settings.federation.min_sites
    for phase, sites in eligible.items():
        asked, aggregator = sites_per_round(settings, sites), settings.aggregator.in_phase(phase)
        if aggregator.fewest_sites > min(asked, least or asked):
            raise SettingsError(
                f"aggregator={aggregator.type} needs {aggregator.fewest_sites} sites in every "
                f"round, and {phase} may have only {min(asked, least or asked)}. Use more sites, "
                "raise federation.fraction or federation.min_sites, or choose aggregator=mean."
            )
    most = max((sites_per_round(settings, sites) for sites in eligible.values()), default=least)
    if least and most and least > most:
        raise SettingsError(
            f"federation.min_sites={least} is more than the {most} sites of a round. Lower it."
        )


def require_quorum(counted: int, needed: int, failures: dict[str, str], doing: str) -> None:
    """Raise RunError, with each failed site's cause, if too few counted. `doing` names the step."""
    if counted >= needed:
        return
    if not counted and len(failures) > 1:
        raise RunError(f"Every site failed in {doing}. {by_cause(failures)}")
    raise RunError(
        f"Only {counted} of the {needed} sites needed counted in {doing}. {by_cause(failures)} "
        "Bring them back, or go on with fewer by setting federation.min_sites."
    )


def by_cause(failures: dict[str, str]) -> str:
    """Make a sentence for each cause, from the causes by site."""
    sites: dict[str, list[str]] = {}
    for name, cause in failures.items():
        sites.setdefault(cause, []).append(name)
    return " ".join(f"{', '.join(names)}: {cause.rstrip('.')}." for cause, names in sites.items())
