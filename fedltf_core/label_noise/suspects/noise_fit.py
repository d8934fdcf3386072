"""From class scores to the probability that each label is wrong.

A label is explained in two steps: the scores give the probabilities of the true class, and the
site turns class c into label y with probability T[c, y]. Both are fitted to the site's labels. A
weak model disagrees mostly where it is unsure, and noise also where it is sure, which tells them
apart.
"""

import torch
from torch import Tensor

_PRIOR_ODDS = -2.0  # Log odds of a wrong label, before a site's labels say otherwise.
_ODDS_SPREAD, _PAIR_SPREAD, _BIAS_SPREAD = 1.0, 0.7, 0.5
# Noise can also pass for a model that is never sure. So this prior keeps its weight, however
# many labels there are: its spread is that at _PRIOR_LABELS.
_PRIOR_LOG_SCALE, _SCALE_SPREAD, _PRIOR_LABELS = 0.97, 0.08, 600


def true_class_probs(class_scores: Tensor, labels: Tensor) -> Tensor:
    """Return P(class | image, label), shape (images, classes).

    Args:
        class_scores: As `class_scores.class_scores` gives them, shape (ways, images, classes).
        labels: The given labels, shape (images,); negative where there is none.
    """
    labelled, classes = labels >= 0, class_scores.shape[2]
    class_scores = class_scores - class_scores.mean(dim=2, keepdim=True)
    class_scores = class_scores / class_scores.square().mean(
        dim=(1, 2), keepdim=True
    ).sqrt().clamp_min(1e-6)
    known, given = class_scores[:, labelled], labels[labelled]
    # Mistakes fall on a class as often as labels do. Else a rare class would be all mistakes.
    frequency = (given.bincount(minlength=classes) + 0.5).log().log_softmax(dim=0)

    spread = _SCALE_SPREAD * min(1, _PRIOR_LABELS / len(given)) ** 0.5
    log_scale, bias = torch.zeros(len(class_scores), 1, 1), torch.zeros(classes)
    odds, pairs = torch.zeros(()), torch.zeros(classes, classes)
    unknowns = [each.requires_grad_() for each in (log_scale, bias, odds, pairs)]

    def joint(scores: Tensor, labels: Tensor) -> Tensor:
        weights = (_PRIOR_LOG_SCALE + spread * log_scale).exp() / len(scores)
        true = ((weights * scores).sum(dim=0) + _BIAS_SPREAD * bias).log_softmax(dim=1)
        mistakes = _PRIOR_ODDS + _ODDS_SPREAD * odds + frequency + _PAIR_SPREAD * pairs
        log_transition = (mistakes * (1 - torch.eye(classes))).log_softmax(dim=1)
        both: Tensor = true + log_transition.T[labels.clamp_min(0)] * (labels >= 0)[:, None]
        return both

    optimiser = torch.optim.LBFGS(unknowns, max_iter=100, line_search_fn="strong_wolfe")

    def negative_log_posterior() -> Tensor:
        optimiser.zero_grad()
        prior = torch.stack([each.square().sum() for each in unknowns]).sum() / 2
        loss = (prior - joint(known, given).logsumexp(dim=1).sum()) / len(given)
        loss.backward()
        return loss

    optimiser.step(negative_log_posterior)
    with torch.no_grad():
        return joint(class_scores, labels).softmax(dim=1)
