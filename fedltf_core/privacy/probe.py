"""Solve a linear probe from noisy sums. It sees only what was released, so it costs no budget.

T[c, y] is the probability that an image of class c is given the label y.
It has shape (classes, classes), and each row sums to 1.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedltf_core.privacy.bounded_sums import OCTAVES, Sums, unpacked_products
from fedltf_core.probe.noise import class_mix, has_rare_class, without_pattern

_USUAL_SCALE = 2.2  # It turns scores with a root mean square of 1 into logits.
_LEAST_RIDGE = 2.0  # What wrong labels call for, even without any noise.
_RIDGE_PER_NOISE = 0.5  # For each unit of the noise matrix's largest eigenvalue.
_OCTAVES_AROUND_PEAK = 2
_WORTH_CORRECTING = 0.25  # The share of one class that is given one other label.
_LEAST_SIGNAL_SHARE, _TINY = 0.05, 1e-30
_LEAST_SIGNAL = 0.05
_PRIOR_IMAGES = (3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 1e5)
_PRIOR_NOISE_RATE, _PRIOR_NOISE_RATE_IMAGES = 0.1, 5
_DAMPING = 0.05


class PrivateProbe(nn.Module):
    """A ridge regression on z, the centred features at length 1.

    The length only scales an image's scores, so one linear layer on the features as they are
    predicts the same classes. All buffers are float64.

    Attributes:
        centre: Shape (features,).
        radius: The features' usual distance from it, shape ().
        solution: (ZᵀZ + λI)⁻¹ZᵀY, with Z centred, shape (features, classes).
        energies: The solution's score of each of ZᵀY's columns, less noise, shape (classes,).
        scatter: Of the solution's scores over the images, shape (classes, classes).
        scatter_noise: What the noise in ZᵀY adds to its diagonal, shape ().
        offsets: The solution's scores at the centre, shape (classes,).
        label_counts: Shape (classes,).
        correction: Turns sums by label into sums by class, shape (classes, classes).
    """

    centre: Tensor
    radius: Tensor
    solution: Tensor
    energies: Tensor
    scatter: Tensor
    scatter_noise: Tensor
    offsets: Tensor
    label_counts: Tensor
    correction: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        shapes = {
            "centre": (features,),
            "radius": (),
            "solution": (features, classes),
            "energies": (classes,),
            "scatter": (classes, classes),
            "scatter_noise": (),
            "offsets": (classes,),
            "label_counts": (classes,),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("correction", torch.eye(classes, dtype=torch.float64))

    def place_centre(self, sums: Sums, sigmas: Mapping[str, float]) -> None:
        """Take in the first release. `sigmas` are those of the noise in each statistic."""
        directions, histogram = torch.tensor(sums["directions"]), torch.tensor(sums["lengths"])
        images, energy = max(float(sums["images"]), 1), float(directions.square().sum())
        signal = max(energy - len(directions) * sigmas["directions"] ** 2, 0)
        mean = directions * signal / max(energy, 1e-12) / images
        mean /= max(1, float(mean.norm()))
        # Far from the peak there is only noise, which would pull the mean a long way.
        near = (OCTAVES - OCTAVES[histogram.argmax()]).abs() <= _OCTAVES_AROUND_PEAK
        counts = near * (histogram - sigmas["lengths"]).clamp_min(1e-9)
        octave = counts @ OCTAVES / counts.sum()
        self.centre.copy_(2**octave * mean)
        self.radius.copy_(2**octave * max(1 - float(mean @ mean), 0.01) ** 0.5)

    def solve(self, sums: Sums, sigmas: Mapping[str, float], ridge: float | None) -> float:
        """Take in the second release. Return the ridge penalty: by default, one for the noise."""
        by_label = torch.tensor(sums["by_label"])
        counts = _shrunk_to_mean(torch.tensor(sums["labels"]), sigmas["labels"]).clamp_min(0)
        images, width = max(float(counts.sum()), 1), len(by_label)
        mean = by_label.sum(dim=1) / images
        noise_edge = sigmas["products"] * math.sqrt(2 * width)
        spectrum, axes = torch.linalg.eigh(unpacked_products(sums["products"], width))
        spectrum = _denoised(spectrum, noise_edge, trace=images)
        ridge = ridge or _LEAST_RIDGE + _RIDGE_PER_NOISE * noise_edge
        along = axes.T @ (by_label - mean.outer(counts)) / (spectrum + ridge)[:, None]
        self.solution.copy_(axes @ along)
        noise = sigmas["by_label"] ** 2 * (1 / (spectrum + ridge)).sum()
        self.energies.copy_(((spectrum + ridge) @ along.square() - noise).clamp_min(0))
        self.scatter.copy_(along.T @ (spectrum[:, None] * along))
        self.scatter_noise.copy_(
            sigmas["by_label"] ** 2 * (spectrum / (spectrum + ridge) ** 2).sum()
        )
        self.offsets.copy_(-mean @ self.solution)
        self.label_counts.copy_(counts)
        return ridge

    def learn_noise(self, sums: Sums, sigmas: Mapping[str, float]) -> None:
        """Take in the third release: estimate the transition matrix, and correct for it.

        Wrong labels that are spread out leave the nearest mean as it is, and the correction would
        only add noise. With uneven classes, a rare one's false alarms would pass for wrong labels.
        """
        votes, classes = torch.tensor(sums["votes"]).clamp_min(0), len(self.label_counts)
        totals = votes.sum(dim=1, keepdim=True)
        # A row is worth as many images as would give its cells the same variance.
        worth = totals / (totals + classes * sigmas["votes"] ** 2)
        labels = self.label_counts
        learnt = shrink_to_prior(votes * worth, uniform_transition_matrix(labels))
        commonest_mistake = (learnt - learnt.diag().diag()).max()
        if commonest_mistake > _WORTH_CORRECTING and not has_rare_class(labels.clamp_min(_TINY)):
            self.correction.copy_(backward_correction(learnt))

    @torch.no_grad()
    def write_head(self, head: nn.Linear, *, balanced: bool) -> None:
        """Write the layer that picks the nearest class mean, as linear discriminant analysis does.

        With `balanced`, every class is taken to be as likely as any other.
        """
        correction, classes = self.correction, len(self.label_counts)
        counts = (self.label_counts @ correction).clamp_min(0)
        noise = self.scatter_noise * correction.square().sum(dim=0)
        energy = (correction.T @ self.scatter @ correction).diag().sum().clamp_min(_TINY)
        signal_share = (1 - noise.sum() / energy).clamp_min(_LEAST_SIGNAL_SHARE)
        signal = signal_share * energy / counts.square().sum().clamp_min(1)
        # One over its count gives a class's mean. Where noise outweighs that, this goes to 0.
        to_means = correction * signal * counts / (signal * counts.square() + noise + _TINY)
        contrasts = to_means - to_means.mean(dim=1, keepdim=True)
        variance = (contrasts.T @ self.scatter @ contrasts).trace() / classes
        scale = _USUAL_SCALE * signal_share * (counts.sum() / variance.clamp_min(_TINY)).sqrt()
        weight = scale * (self.solution @ to_means).T / self.radius
        bias = scale * self.offsets @ to_means
        # A mean's squared length keeps a rare class from claiming too much. Classes are even where
        # there is a correction, and there it would only square the correction's errors.
        if correction.equal(torch.eye(classes).double()):
            bias -= scale * signal_share * to_means.diag().square() * self.energies / 2
        bias -= weight @ self.centre
        head.weight.copy_(weight)
        head.bias.copy_(bias if balanced else bias + class_mix(counts).log())


def _shrunk_to_mean(counts: Tensor, sigma: float) -> Tensor:
    """Keep only as much of the counts' spread as the noise does not explain (James and Stein)."""
    kept = (1 - sigma**2 / counts.var().clamp_min(_TINY)).clamp_min(0)
    return counts.mean().lerp(counts, kept)


def _denoised(spectrum: Tensor, noise_edge: float, *, trace: float) -> Tensor:
    """Undo what symmetric Gaussian noise does to eigenvalues.

    It lifts an eigenvalue θ to θ + e²/4θ, where e is the noise's own largest (Benaych-Georges and
    Nadakuditi, 2011). Those that stay under e are lost in it, and share what is left of the trace.
    """
    clear = spectrum > noise_edge
    recovered = clear * (spectrum + (spectrum.square() - noise_edge**2).clamp_min(0).sqrt()) / 2
    rest = (trace - recovered.sum()) / (~clear).sum().clamp_min(1)
    return torch.where(clear, recovered, rest.clamp(1e-9, noise_edge / 2))


def uniform_transition_matrix(label_counts: Tensor) -> Tensor:
    """Return noise without a pattern: mistakes fall on a class as often as labels do.

    `label_counts` has shape (classes,). The result is float64.
    """
    return without_pattern(label_counts.double() + 0.5, _PRIOR_NOISE_RATE)


def shrink_to_prior(counts: Tensor, prior: Tensor) -> Tensor:
    """Estimate T as the posterior mean under a Dirichlet prior on each row.

    The prior weighs as many images as maximises the marginal likelihood (empirical Bayes): a great
    many if the counts differ from it only by chance.

    Args:
        counts: Images by class and given label, shape (classes, classes), float64.
        prior: A transition matrix. Only its pattern is used; the noise rate is the counts' own.
    """
    prior = _at_noise_rate_of(counts, prior)

    def log_likelihood(images: float) -> float:
        pseudo = images * prior
        cells = (pseudo + counts).lgamma() - pseudo.lgamma()
        rows = (pseudo + counts).sum(dim=1).lgamma() - pseudo.sum(dim=1).lgamma()
        return float(cells.sum() - rows.sum())

    blended = counts + max(_PRIOR_IMAGES, key=log_likelihood) * prior
    return blended / blended.sum(dim=1, keepdim=True)


def _at_noise_rate_of(counts: Tensor, pattern: Tensor) -> Tensor:
    """Multiply every class's odds of a mistake by one factor, to expect as many as were counted."""
    identity = torch.eye(len(counts), dtype=torch.float64)
    mistakes = pattern.clamp_min(1e-9) * (1 - identity)
    rates = mistakes.sum(dim=1).clamp(max=1 - 1e-6)
    images = counts.sum(dim=1) + _PRIOR_NOISE_RATE_IMAGES / len(counts)
    counted = counts.sum() - counts.trace() + _PRIOR_NOISE_RATE_IMAGES * rates.mean()
    candidates = (rates.logit() + torch.linspace(-10, 10, 1001)[:, None]).sigmoid()
    fitted = candidates[(candidates @ images - counted).abs().argmin()]
    return identity.lerp(mistakes / mistakes.sum(dim=1, keepdim=True), fitted[:, None])


def backward_correction(transition_matrix: Tensor) -> Tensor:
    """Return the matrix B for which `scores @ B` turns scores for labels into scores for classes.

    It is T's inverse (Patrini et al., 2017), damped, since two classes that are swapped half the
    time would make that wild.
    """
    classes = len(transition_matrix)
    signal = max((float(transition_matrix.trace()) - 1) / (classes - 1), _LEAST_SIGNAL)
    # (MᵀM + λI)⁻¹(Mᵀ + λI) is the inverse, pulled towards the identity where M is weak.
    matrix, pull = transition_matrix / signal, _DAMPING * torch.eye(classes)
    inverse: Tensor = torch.linalg.solve(matrix.T @ matrix + pull, matrix.T + pull)
    return inverse / signal
