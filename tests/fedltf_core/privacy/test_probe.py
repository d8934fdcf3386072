"""The server's fit, on Gaussian classes far from the origin. The noise here is seeded."""

import numpy as np
import torch

from fedltf_core.privacy import bounded_sums
from fedltf_core.privacy.probe import PrivateProbe
from fedltf_core.privacy.releases import CENTRE, SUMS, VOTES, noise_warnings, summed_sigmas
from fedltf_core.settings.groups import PrivacySettings

WIDTH, CLASSES = 32, 4


def images_of(counts, seed):
    classes = torch.arange(CLASSES).repeat_interleave(torch.tensor(counts))
    spread = torch.randn(len(classes), WIDTH, generator=torch.Generator().manual_seed(seed))
    return 50 * (2 + spread + 3 * torch.eye(WIDTH)[classes]), classes


@torch.no_grad()
def recalls(features, labels, *, epsilon=3, learn_noise=True, balanced=True):
    probe, head = PrivateProbe(WIDTH, CLASSES), torch.nn.Linear(WIDTH, CLASSES)
    draws, alone = np.random.default_rng(0), torch.arange(len(labels))

    def noisy(task, sums):
        sigmas = summed_sigmas(task, PrivacySettings(epsilon=epsilon), 1)
        return {name: draws.normal(x, sigmas[name], x.shape) for name, x in sums.items()}, sigmas

    probe.place_centre(*noisy(CENTRE, bounded_sums.centre_sums(features, alone)))
    probe.solve(
        *noisy(SUMS, bounded_sums.ridge_sums(features, labels, alone, probe.centre, CLASSES)), None
    )
    probe.write_head(head, balanced=balanced)
    if learn_noise:
        votes = bounded_sums.vote_sums(features, labels, alone, head.weight, head.bias)
        probe.learn_noise(*noisy(VOTES, votes))
        probe.write_head(head, balanced=balanced)
    tested, truth = images_of([500] * CLASSES, seed=1)
    logits = head(tested)
    assert logits.isfinite().all()
    return (logits.argmax(dim=1) == truth).view(CLASSES, -1).float().mean(dim=1)


def test_a_linear_layer_on_the_raw_features_comes_close_to_the_best_possible():
    # Each other class's mean is 3√2 away, which leaves about 95.6% to get right.
    assert recalls(*images_of([500] * CLASSES, seed=0)).mean() > 0.94


def test_the_votes_undo_labels_that_go_to_the_next_class():
    features, classes = images_of([1500] * CLASSES, seed=0)
    labels = torch.where(torch.arange(len(classes)) % 5 < 2, (classes + 1) % CLASSES, classes)

    corrected, plain = (recalls(features, labels, learn_noise=x).mean() for x in (True, False))

    assert corrected > plain + 0.05


def test_a_rare_class_counts_like_the_others_unless_balance_is_off():
    data = images_of([3000, 3000, 3000, 90], seed=0)

    balanced, plain = (recalls(*data, balanced=x) for x in (True, False))

    assert balanced.min() > 0.85
    assert plain[3] < balanced[3] - 0.03


def test_a_class_without_images_is_hardly_predicted():
    assert recalls(*images_of([1000, 1000, 1000, 0], seed=0))[:3].min() > 0.85


def test_sums_of_pure_noise_still_give_a_finite_layer():
    assert recalls(*images_of([0] * CLASSES, seed=0), epsilon=1e-3).mean() < 0.6


def test_the_warning_names_the_images_and_the_epsilon_that_would_do():
    def warnings(epsilon, images):
        privacy = PrivacySettings(epsilon=epsilon)
        return noise_warnings(
            privacy, count=images, unit="image", classes=10, sites=4, features=100
        )

    (text,) = warnings(1, 2000)

    # Four sites add 3.73 / √0.575 each: a length of 98.4, which is a fifth of 492 images.
    assert "about 4,900 images or privacy.epsilon=2.8." in text
    assert "privacy.secure_aggregation=true" in text
    assert warnings(2.6, 2000)
    assert warnings(2.8, 2000) == warnings(1, 4930) == []
