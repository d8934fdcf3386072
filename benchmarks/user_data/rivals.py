"""What a user could do in a few lines, with all the sites' images in one place.

Both rivals get standardised features, classes weighed alike, and a wide grid of strengths.
They choose from it by cross-validation on the given labels.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from cleanlab.classification import CleanLearning
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

from benchmarks.user_data.features import FeatureCache, Features
from benchmarks.user_data.image_sets import ImageSet
from benchmarks.user_data.scores import Figures, accuracy_figures, flag_figures, wrong_among_top_k

Labels = NDArray[np.intp]
Probs = NDArray[np.float64]

_RIDGE_ALPHAS = np.logspace(-1, 7, 33)
_LOGISTIC_CS = np.logspace(-6, 0, 13)
_RANKINGS = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")


def accuracy(images: ImageSet, cache: FeatureCache) -> dict[str, Figures]:
    """Score the ridge classifier, and cleanlab's refit without the labels that it doubts."""
    classes, labels = np.unique(images.given_labels, return_inverse=True)
    features = cache.of(images.root, images.paths)
    scaler = StandardScaler().fit(features)
    train, test = map(scaler.transform, (features, cache.of(images.root, images.test_paths)))

    ridge = RidgeClassifierCV(_RIDGE_ALPHAS, class_weight="balanced")
    ridge.fit(train.astype(np.float64), labels)
    c, probs = _cross_validate(train, labels, _balanced_error)
    cleanlab = CleanLearning(_logistic(c), seed=0, find_label_issues_kwargs={"n_jobs": 1})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "When X and pred_probs")  # The refit does use X.
        cleanlab.fit(train, labels, pred_probs=probs)

    def figures(model: Any) -> Figures:
        right = classes[model.predict(test)] == images.test_labels
        recall = {name: 100 * float(right[images.test_labels == name].mean()) for name in classes}
        return accuracy_figures(recall, images)

    return {
        "ridge": figures(ridge) | {"alpha": float(ridge.alpha_)},
        "cleanlab": figures(cleanlab) | {"C": c},
    }


def flags(images: ImageSet, cache: FeatureCache) -> dict[str, Figures]:
    labels, probs, c = _out_of_sample_probs(images, cache)
    return {"cleanlab": flag_figures(find_label_issues(labels, probs, n_jobs=1), images) | {"C": c}}


def ranking(images: ImageSet, cache: FeatureCache) -> dict[str, Figures]:
    labels, probs, c = _out_of_sample_probs(images, cache)
    quality = {name: get_label_quality_scores(labels, probs, method=name) for name in _RANKINGS}
    return {
        f"cleanlab {name}": {
            "wrong in the top k": wrong_among_top_k(each.argsort(), images),
            "C": c,
        }
        for name, each in quality.items()
    }


def _out_of_sample_probs(images: ImageSet, cache: FeatureCache) -> tuple[Labels, Probs, float]:
    """Choose C by the log loss, since cleanlab reads the probabilities and not just the class."""
    _, labels = np.unique(images.given_labels, return_inverse=True)
    features = StandardScaler().fit_transform(cache.of(images.root, images.paths))
    c, probs = _cross_validate(features, labels, log_loss)
    return labels, probs, c


def _cross_validate(
    features: Features, labels: Labels, loss: Callable[[Labels, Probs], float]
) -> tuple[float, Probs]:
    """Return the best C of five folds, and its probabilities, shape (images, classes)."""
    probs = np.empty((len(_LOGISTIC_CS), len(labels), labels.max() + 1))
    for train, held_out in StratifiedKFold(5).split(features, labels):
        model = _logistic(_LOGISTIC_CS[0]).set_params(warm_start=True)
        for index, c in enumerate(_LOGISTIC_CS):
            model.set_params(C=c).fit(features[train], labels[train])
            probs[index, held_out] = model.predict_proba(features[held_out])
    probs /= probs.sum(axis=2, keepdims=True)  # They were rounded to float32.
    best = int(np.argmin([loss(labels, each) for each in probs]))
    return float(_LOGISTIC_CS[best]), probs[best]


def _logistic(c: float) -> Any:
    return LogisticRegression(C=c, class_weight="balanced", max_iter=1000)


def _balanced_error(labels: Labels, probs: Probs) -> float:
    return 1 - float(balanced_accuracy_score(labels, probs.argmax(axis=1)))
