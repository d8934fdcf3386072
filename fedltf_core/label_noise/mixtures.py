"""Split values into a lower and an upper group by a mixture of two Gaussians."""

import warnings
from collections import Counter

import numpy as np
from numpy.typing import ArrayLike, NDArray


def gmm_upper_component(values: ArrayLike, seed: int, starts: int = 1) -> NDArray[np.bool_]:
    """Mark the rows in the component whose mean has the larger sum; none if all are alike.

    `values` has shape (rows,) or (rows, columns). Of several random starts, the commonest answer
    wins.
    """
    rows = np.asarray(values, np.float64)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if len(np.unique(rows, axis=0)) < 2:
        return np.zeros(len(rows), bool)
    # Late, because a deployed site starts a process for every message.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    answers: Counter[bytes] = Counter()
    for start in range(starts):
        mixture = GaussianMixture(2, covariance_type="diag", random_state=(seed + start) % 2**32)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            components = mixture.fit_predict(rows)
        upper = components == mixture.means_.sum(axis=1).argmax()
        answers[(upper & ~upper.all()).tobytes()] += 1
    return np.frombuffer(answers.most_common(1)[0][0], bool)
