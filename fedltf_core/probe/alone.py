"""The probe at one site, with no network: the same fit, with a sum of one term."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample

from fedltf_core.arrays import Pixels
from fedltf_core.hardware import Hardware, layout_for
from fedltf_core.probe.fit import Options, fit_probe
from fedltf_core.probe.site import Estimate, ProbeSite, smooth_choice

_SHIFT = 0.055  # Of the side.
_IMAGES_PER_FEATURE, _MEMORISED_ABOVE = 3, 0.99
_OWN_SHARES = (0, 0.25, 0.5, 0.75, 1)
_FEWEST_TO_CHOOSE, _FEWEST_OF_A_CLASS = 30, 8  # Images.
_OWN_IMAGES = 10  # For each class. With so many, the site's probe and the model count alike.


@torch.no_grad()
def fit_alone(
    site: ProbeSite,
    logits: Tensor | None = None,
    trust: float = 0,
    *,
    balance: bool | Literal["auto"] = True,
    ordered: bool = False,
) -> tuple[dict[str, Tensor], Estimate]:
    """Return the state of a linear layer, and the site's estimate.

    A model's `logits`, shape (images, classes), bring in what the other sites know. At a `trust`
    of 1 they count as much as all the features. The layer then takes both.
    """
    parts = [site.features.cpu(), *([] if logits is None else [logits])]
    centre = torch.cat([part.mean(dim=0) for part in parts])
    factors = torch.cat([_standardising(part) for part in parts])
    factors[site.features.shape[1] :] *= trust
    inputs, basis = (torch.cat(parts, dim=1) - centre).mul_(factors), factors.diag()
    if len(inputs) < len(factors):  # The solution lies in the smaller space that they span.
        span = torch.linalg.qr(inputs.T).Q
        inputs, basis = inputs @ span, factors[:, None] * span
    site = replace(site, features=inputs, estimate=None)
    options = Options(
        inputs.shape[1], site.classes, balance=balance, standardise=False, ordered=ordered
    )
    layer = fit_probe(lambda name, question, _: site.answer(name, question), options).layer()
    weight = layer["weight"] @ basis.T
    assert site.estimate
    return {"weight": weight, "bias": layer["bias"] - weight @ centre}, site.estimate


def judged_classes(labels: Tensor, classes: int) -> Tensor:
    """Mark the classes of which these scored labels have enough to judge a blend by."""
    return (labels.bincount(minlength=classes) >= _FEWEST_OF_A_CLASS) & (
        len(labels) >= _FEWEST_TO_CHOOSE
    )


def among_judged(own: Tensor, shared: Tensor, judged: Tensor) -> Tensor:
    """Let a site's logits choose only among the judged classes, or it could lose the others.

    The classes are on the last axis. This is linear, so it serves for weights and biases too.
    """
    shift = (shared - own)[..., judged].mean(dim=-1, keepdim=True)
    return torch.where(judged, own + shift, shared)


def own_share(shared: Tensor, own: Tensor, labels: Tensor, *, balanced: bool) -> float:
    """Choose how much of a blend the site's own logits make up: 0 for the shared model.

    Both are from out of fold, shape (images, classes). Of equals the nearest to the shared wins.
    """
    weights = labels.bincount()[labels].float() ** -float(balanced)
    chosen = [smooth_choice(shared.lerp(own, share)) for share in _OWN_SHARES]
    agreement = torch.stack([each.gather(1, labels[:, None])[:, 0] @ weights for each in chosen])
    return _OWN_SHARES[int((100 * agreement / weights.sum()).round(decimals=1).argmax())]


def estimate_by_model(site: ProbeSite, logits: Tensor, *, trained_on: int) -> Estimate:
    """Judge a site's images by a model that did not come from the probe.

    Args:
        site: Its features are those of `scoring_features`.
        logits: The model's for those features, shape (images, classes).
        trained_on: How many labelled images the whole federation trained on.
    """
    labels = site.labels.given[: site.trained]
    repeats = (logits.argmax(dim=1)[: site.trained] == labels)[labels >= 0]
    # The last layer learns labels by heart if it has few images for each feature.
    trust = trained_on / (trained_on + _IMAGES_PER_FEATURE * site.features.shape[1])
    trust *= bool(repeats.float().mean() < _MEMORISED_ABOVE)
    _, estimate = fit_alone(site, logits, trust)
    # Few images cannot teach a probe what the logits mean, so the model's word counts too, as far
    # as it comes from other sites' labels.
    own, few = len(repeats), _OWN_IMAGES * site.classes
    share = trust * (1 - own / max(trained_on, own, 1)) * few / (few + own)
    return replace(estimate, logits=estimate.logits.lerp(logits, share))


def scoring_features(
    backbone: nn.Module, images: Pixels, hardware: Hardware, *, label_free: bool
) -> Tensor:
    """Return the features to judge labels by, shape (images, features), on the CPU.

    A backbone that labels have shaped may know an image by heart, so it is shown shifted copies.
    """
    return hardware.outputs(backbone if label_free else _Shifted(backbone), images)


def _standardising(values: Tensor) -> Tensor:
    """Return the factors that give the columns one spread, and the rows a length near 1."""
    variances = values.var(dim=0, correction=0)
    return (len(variances) * (variances + 0.01 * variances.mean() + 1e-12)).rsqrt()


class _Shifted(nn.Module):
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
            features.append(self.backbone(view.contiguous(memory_format=layout_for(view.device))))
        return torch.stack(features).float().mean(dim=0)
