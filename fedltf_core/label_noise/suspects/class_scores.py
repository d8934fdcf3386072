"""Scores for each image's class that its own label had little part in.

A network can learn a wrong label by heart, and then agrees with it. So its word is taken only
for shifted copies of an image, and is checked against what the site's other images suggest.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample, one_hot

_SHIFT = 0.055  # Of the side.
_LABEL_RIDGE, _LOGIT_RIDGE = 10.0, 1.0
_IMAGES_PER_FEATURE = 3
_MEMORISED_ABOVE = 0.99
_MOST_REFERENCES = 4096


class ShiftedFeatures(nn.Module):
    """A backbone's features, averaged over four diagonal shifts of the image."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixels: Tensor) -> Tensor:
        identity = torch.eye(2, 3, device=pixels.device).expand(len(pixels), 2, 3)
        with torch.autocast(pixels.device.type, enabled=False):
            grid = affine_grid(identity, list(pixels.shape), align_corners=False)
        edge = 1 - 1 / pixels.shape[-1]
        features = []
        for direction in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
            moved = (grid + 2 * _SHIFT * grid.new_tensor(direction)).clamp_(-edge, edge)
            view = grid_sample(pixels, moved, align_corners=False)
            features.append(self.backbone(view.contiguous(memory_format=torch.channels_last)))
        return torch.stack(features).float().mean(dim=0)


def class_scores(
    features: Tensor, logits: Tensor, labels: Tensor, *, trained_on: int, seen: int | None = None
) -> list[tuple[float, Tensor]]:
    """Score each image's classes in one or two ways, each a weight and shape (images, classes).

    The first is a leave-one-out ridge regression on the site's labels. The second is the model's
    logits, and is left out if the model has memorised the labels.

    Args:
        features: Shape (images, features); shifted ones, if the backbone has seen labels.
        logits: The model's for those features, shape (images, classes).
        labels: The given labels, shape (images,); negative where there is none.
        trained_on: How many labelled images the whole federation trained on.
        seen: How many of the first images here are among those; all, by default.
    """
    labelled = labels >= 0
    others = _LeaveOneOutRidge(features, labelled)
    votes = others.predict_labels(labels, logits.shape[1])
    if (logits.argmax(dim=1) == labels)[:seen][labelled[:seen]].float().mean() >= _MEMORISED_ABOVE:
        return [(1.0, votes)]
    # The part of an image's logits that no other image explains may be its own label, learnt
    # by the last layer. That is likelier the fewer images there are for each feature.
    trust = trained_on / (trained_on + _IMAGES_PER_FEATURE * features.shape[1])
    logits = logits - logits.mean(dim=1, keepdim=True)
    checked = torch.lerp(others.predict(logits, _LOGIT_RIDGE), logits, trust)
    # Some of the label gets through even so, and hides the noise, unless the trust is near 1. The
    # model gains on the regression by the other sites' images, as a mean's error falls.
    weight = trust**4 * (trained_on / int(labelled.sum())) ** 0.5
    return [(1.0, votes), (weight, checked)]


def held_out_label_scores(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Return the first of `class_scores`, which needs no model; shape (images, classes)."""
    return _LeaveOneOutRidge(features, labels >= 0).predict_labels(labels, classes)


class _LeaveOneOutRidge:
    """Ridge regression that predicts each image's values from the other labelled images'."""

    def __init__(self, features: Tensor, labelled: Tensor) -> None:
        rows = labelled.nonzero()[:, 0]
        if min(len(rows), features.shape[1]) > _MOST_REFERENCES:
            rows = rows[torch.linspace(0, len(rows) - 1, _MOST_REFERENCES).long()]
        centred = features - features[rows].mean(dim=0)
        centred /= centred[rows].square().sum(dim=1).mean().sqrt().clamp_min(1e-12)
        reference = centred[rows]
        if len(rows) < features.shape[1]:
            spectrum, left = torch.linalg.eigh((reference @ reference.T).double())
            axes = reference.T @ (left / spectrum.clamp_min(1e-4).sqrt()).float()
        else:
            spectrum, axes = torch.linalg.eigh((reference.T @ reference).double())
        self._rows, self._spectrum = rows, spectrum.clamp_min(0).float()
        self._coordinates = centred @ axes.float()

    def predict_labels(self, labels: Tensor, classes: int) -> Tensor:
        return self.predict(one_hot(labels.clamp_min(0), classes).float(), _LABEL_RIDGE)

    def predict(self, values: Tensor, ridge: float) -> Tensor:
        """Take and return shape (images, outputs). `ridge` is in mean square feature lengths."""
        rows, coordinates = self._rows, self._coordinates
        mean = values[rows].mean(dim=0)
        targets, shrunk = values[rows] - mean, coordinates[rows] / (self._spectrum + ridge)
        predicted: Tensor = coordinates @ (shrunk.T @ targets)
        # Takes each image's own value out again, as if the fit had been made without it.
        leverage = (shrunk * coordinates[rows]).sum(dim=1, keepdim=True) + 1 / len(rows)
        predicted[rows] = (predicted[rows] - leverage * targets) / (1 - leverage).clamp_min(1e-3)
        return predicted + mean
