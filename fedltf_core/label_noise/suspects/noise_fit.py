"""From opinions to the chance that each label is wrong.

A label is explained in two steps: the opinions give the chances of the true class, and the site
turns class c into label y with chance T[c, y]. Both are fitted to the site's labels. A weak model
disagrees mostly where it is unsure, and noise also where it is sure, which tells them apart.
"""

import torch
from torch import Tensor

_USUAL_ODDS = -2.0  # Log odds of a wrong label, before a site's labels say otherwise.
_ODDS_SPREAD, _PAIR_SPREAD, _BIAS_SPREAD = 1.0, 0.7, 0.5
# Noise can also pass for a model that is never sure. So this prior keeps its weight, however
# many labels there are: its spread is that at _PRIOR_LABELS.
_USUAL_SHARPNESS, _SHARPNESS_SPREAD, _PRIOR_LABELS = 0.97, 0.08, 600


def true_class_chances(opinions: Tensor, labels: Tensor) -> Tensor:
    """Return each image's chances of being of each class, given its label where it has one."""
    labelled, classes = labels >= 0, opinions.shape[2]
    opinions = opinions - opinions.mean(dim=2, keepdim=True)
    opinions = opinions / opinions.square().mean(dim=(1, 2), keepdim=True).sqrt().clamp_min(1e-6)
    known, given = opinions[:, labelled], labels[labelled]
    # Mistakes fall on a class as often as labels do. Else a rare class would be all mistakes.
    frequency = (given.bincount(minlength=classes) + 0.5).log().log_softmax(dim=0)

    spread = _SHARPNESS_SPREAD * min(1, _PRIOR_LABELS / len(given)) ** 0.5
    sharpness, bias = torch.zeros(len(opinions), 1, 1), torch.zeros(classes)
    odds, pairs = torch.zeros(()), torch.zeros(classes, classes)
    unknowns = [each.requires_grad_() for each in (sharpness, bias, odds, pairs)]

    def joint(scores: Tensor, labels: Tensor) -> Tensor:
        weights = (_USUAL_SHARPNESS + spread * sharpness).exp() / len(scores)
        true = ((weights * scores).sum(dim=0) + _BIAS_SPREAD * bias).log_softmax(dim=1)
        mistakes = _USUAL_ODDS + _ODDS_SPREAD * odds + frequency + _PAIR_SPREAD * pairs
        confusion = (mistakes * (1 - torch.eye(classes))).log_softmax(dim=1)
        both: Tensor = true + confusion.T[labels.clamp_min(0)] * (labels >= 0)[:, None]
        return both

    optimiser = torch.optim.LBFGS(unknowns, max_iter=100, line_search_fn="strong_wolfe")

    def surprise() -> Tensor:
        optimiser.zero_grad()
        prior = torch.stack([each.square().sum() for each in unknowns]).sum() / 2
        loss = (prior - joint(known, given).logsumexp(dim=1).sum()) / len(given)
        loss.backward()
        return loss

    optimiser.step(surprise)
    with torch.no_grad():
        return joint(opinions, labels).softmax(dim=1)
