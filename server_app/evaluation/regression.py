"""Find out, from given labels alone, whether the last phase made the model worse."""

import numpy as np

from fedltf_core.metrics import ClassCounts, Interval, clearly_above
from server_app.records.checkpoints import Agreements
from server_app.records.summary import Regression

# A method that resists noise fits its training labels less closely on purpose, so there only a
# fall to under this share of the earlier agreement counts.
_MOST_KEPT = {"held-out": 0.97, "training": 0.75}


def find_regression(agreements: Agreements, last: str) -> Regression | None:
    """Return the best earlier phase, if the phase `last` is clearly worse than it.

    The training labels count too, since a holdout may be small or have few images of a rare class.
    """
    for labels in ("held-out", "training"):
        by_phase = {
            name: ClassCounts(np.array(x)) for name, x in agreements.get(labels, {}).items()
        }
        if (final := by_phase.pop(last, None)) is None or not final.images:
            continue
        for name, earlier in sorted(by_phase.items(), key=lambda each: -(each[1].accuracy or 0)):
            if earlier.images and (fall := _fall(earlier, final, _MOST_KEPT[labels])):
                balanced, before, after = fall
                return Regression(
                    phase=last,
                    better_phase=name,
                    labels=labels,
                    agreement=after,
                    better_agreement=before,
                    balanced=balanced,
                )
    return None


def _fall(
    earlier: ClassCounts, final: ClassCounts, most: float
) -> tuple[bool, float, float] | None:
    """Return whether it is the balanced agreement that fell, and its two values."""
    # A model that gives up a little of the common classes for the rare ones has not become worse.
    gained = _score(final, balanced=True)[0] > _score(earlier, balanced=True)[0]
    traded = gained and (final.accuracy or 0) > _MOST_KEPT["training"] * (earlier.accuracy or 0)
    for balanced in (True,) if traded else (False, True):
        before, after = _score(earlier, balanced=balanced), _score(final, balanced=balanced)
        if after[0] < most * before[0] and clearly_above(*before, *after):
            return balanced, before[0], after[0]
    return None


def _score(counts: ClassCounts, *, balanced: bool) -> tuple[float, Interval]:
    if balanced:
        return counts.balanced_accuracy or 0, counts.balanced_interval or (0, 100)
    return counts.accuracy or 0, counts.interval or (0, 100)
