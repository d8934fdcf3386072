"""Where a site's models and statistics lie in the vector that it masks.

Real numbers become words that add up modulo 2³² or 2⁶⁴, so that masks cancel exactly.

Each site keeps within its part of the words' range, or raises. So a sum cannot overflow.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from fedltf_core.privacy.masks import Words
from fedltf_core.privacy.peers import SecureSumError

NARROW_RANGE = 8
NARROW_STEP = NARROW_RANGE / 2**31
Arrays = Mapping[str, NDArray[Any]]
Span = tuple[NonNegativeInt, NonNegativeInt]


class NotFiniteError(ArithmeticError):
    """A value is infinite or not a number."""


def encode_narrow(values: NDArray[Any], weight: float) -> NDArray[np.uint32]:
    """Encode `weight * values`, shape (values,), in one 32-bit word each.

    The sites' weights must add up to at most 1. Values beyond ±NARROW_RANGE raise OverflowError.
    """
    _require_below(values, NARROW_RANGE)
    scaled: NDArray[Any] = values * (weight / NARROW_STEP)
    np.rint(scaled, out=scaled)
    _require_below(scaled, math.floor(weight * (2**31 - 1)) + 1)  # Rounding may have gone up.
    return scaled.astype(np.int32).view(np.uint32)


def decode_narrow(words: NDArray[np.uint32]) -> NDArray[np.float64]:
    return np.asarray(words.view(np.int32) * NARROW_STEP, np.float64)


def encode_wide(values: NDArray[np.float64], sites: int) -> NDArray[np.uint64]:
    """Encode shape (values,) as (2 * values,): the whole parts, and then the fractions.

    Each is added up by itself, without a carry. With 50 sites the range is ±2⁵⁶ and the step 2⁻⁵⁶,
    so counts, sums of squares and tiny votes need no scale of their own.
    """
    _require_below(values, unit := wide_range(sites))
    whole = np.rint(values)
    return (
        np.concatenate([whole, np.rint((values - whole) * unit)]).astype(np.int64).view(np.uint64)
    )


def decode_wide(words: NDArray[np.uint64], sites: int) -> NDArray[np.float64]:
    whole, fractions = np.split(words.view(np.int64), 2)
    return np.asarray(whole + fractions / wide_range(sites))


def wide_range(sites: int) -> float:
    """Return the bound on one site's values. The step is its inverse."""
    return 2.0 ** (62 - (sites - 1).bit_length())


def _require_below(values: NDArray[Any], bound: float) -> None:
    lowest, highest = float(values.min(initial=0)), float(values.max(initial=0))
    if not math.isfinite(lowest) or not math.isfinite(highest):
        raise NotFiniteError
    if max(-lowest, highest) >= bound:
        raise OverflowError


class SumLayout(BaseModel):
    """What one sum holds. A model's flat arrays are keyed `name/dtype`, as they travel.

    Of a model, the change from the weights that were sent is added up. Parameters move little, and
    get narrow words. Buffers can move by any amount, and get wide ones, as statistics do.

    Attributes:
        statistics: Their shapes, by name.
        buffers: For each array of the models that come back, the spans that hold no parameter.
        total_images: Makes it a mean, in which a site's weight is its share of these images.
        wide: Gives the parameters wide words too, once some site's did not fit.
    """

    statistics: dict[str, tuple[NonNegativeInt, ...]] = {}
    buffers: dict[str, list[Span]] = {}
    total_images: PositiveInt | None = None
    wide: bool = False

    def zeros(self, sent: Arrays) -> Words:
        """Return the encoding of nothing, before the last word of each part is set."""
        narrow = 0 if self.wide else sum(len(sent[key]) for key in self.buffers)
        wide = sum(map(math.prod, self.statistics.values()))
        wide += sum(b - a for key in self.buffers for a, b in self._wide_spans(key, sent))
        return Words(np.zeros(narrow + 1, np.uint32), np.zeros(2 * wide + 1, np.uint64))

    def encode(
        self, sent: Arrays, own: tuple[Arrays, Arrays] | None, *, images: int, sites: int
    ) -> Words:
        """Weigh and encode a site's `own` models and statistics; zeros if it has none.

        Raises:
            NotFiniteError, OverflowError: With the name of the model or statistic.
        """
        words = self.zeros(sent)
        words.narrow[-1] = words.wide[-1] = 1  # They count the sites if the masks cancel.
        if own is None:
            return words
        models, statistics = own
        shapes = {name: values.shape for name, values in statistics.items()}
        if shapes != self.statistics or models.keys() != self.buffers.keys():
            raise SecureSumError("the task's results are not those that the order asks to add up")
        weight = images / self.total_images if self.total_images else 1.0
        if weight > 1 or (self.buffers and not self.total_images):
            raise SecureSumError("the order counts fewer images in all than this site has")
        wide, start = [np.zeros((2, 0), np.uint64)], 0
        for key in self.buffers:
            with _naming(key.partition("/")[0]):
                change = np.subtract(models[key], sent[key], dtype=_float_for(sent[key]))
                for a, b in self._wide_spans(key, sent):
                    # In float32, a variance that falls steeply could come back negative.
                    exact = np.subtract(models[key][a:b], sent[key][a:b], dtype=np.float64)
                    wide.append(_wide(exact, weight, sites))
                    change[a:b] = 0
                if not self.wide:
                    end = start + len(change)
                    words.narrow[start:end], start = encode_narrow(change, weight), end
        for name in self.statistics:
            with _naming(name):
                wide.append(_wide(statistics[name], weight, sites))
        words.wide[:-1] = np.concatenate(wide, axis=1).ravel()
        return words

    def decode(
        self, sent: Arrays, total: Words, *, sites: int
    ) -> tuple[dict[str, NDArray[Any]], dict[str, NDArray[np.float64]]]:
        """Turn the unmasked sum of all the sites' words into models and statistics."""
        if total.narrow[-1] != sites or total.wide[-1] != sites:
            raise SecureSumError("the masks did not cancel, so some site's upload is wrong")
        wide, narrow = decode_wide(total.wide[:-1], sites), total.narrow
        models = {}
        for key in self.buffers:
            before = sent[key]
            if self.wide:
                after = np.zeros(len(before))
            else:
                after, narrow = (
                    decode_narrow(narrow[: len(before)]),
                    narrow[len(before) :],
                )
            for a, b in self._wide_spans(key, sent):
                after[a:b], wide = wide[: b - a], wide[b - a :]
            after += before
            models[key] = (after if before.dtype.kind == "f" else after.round()).astype(
                before.dtype
            )
        return models, self.read_statistics(wide)

    def read_statistics(self, values: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
        """Cut the decoded wide values that follow those of the models into statistics."""
        statistics = {}
        for name, shape in self.statistics.items():
            flat, values = np.split(values, [math.prod(shape)])
            statistics[name] = flat.reshape(shape)
        return statistics

    def _wide_spans(self, key: str, sent: Arrays) -> list[Span]:
        return [(0, len(sent[key]))] if self.wide else self.buffers[key]


def buffer_spans(is_parameter: NDArray[np.bool_]) -> list[Span]:
    """List the runs of entries that are no parameters, each as its start and its end."""
    edges = np.flatnonzero(np.diff(is_parameter, prepend=True, append=True)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _wide(values: NDArray[Any], weight: float, sites: int) -> NDArray[np.uint64]:
    """Return shape (2, values)."""
    weighted = np.multiply(values, weight, dtype=np.float64).ravel()
    return encode_wide(weighted, sites).reshape(2, -1)


def _float_for(array: NDArray[Any]) -> type[np.floating[Any]]:
    return np.float32 if array.dtype == np.float32 else np.float64


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        with np.errstate(over="ignore", invalid="ignore"):  # The encoding reports those.
            yield
    except (NotFiniteError, OverflowError) as error:
        raise type(error)(name) from None
