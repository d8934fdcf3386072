"""What reviews do to the suspects and the estimate of the noise."""

import math
from dataclasses import replace

import pytest
import torch

from fedltf_core.losses import coteaching_losses, forward_corrected_loss
from fedltf_core.probe.alone import estimate_by_model
from fedltf_core.probe.labels import Reviewed, SiteLabels
from fedltf_core.probe.suspects import score_labels
from tests.support.probe import estimate_of, site_of

IMAGES, CLASSES = 600, 4


def known(labels, reviewed):
    return replace(
        SiteLabels.plain(labels), votes=reviewed.labels_before[:, None], reviewed=reviewed
    )


class Site:
    """Four overlapping clusters. With `by_looks`, a wrong label names the likeliest other class."""

    def __init__(self, rate, *, by_looks=False):
        generator = torch.Generator().manual_seed(0)
        self.truth = torch.arange(IMAGES) % CLASSES
        pure = torch.eye(CLASSES)[self.truth]
        self.features = 2 * pure + torch.randn(IMAGES, CLASSES, generator=generator)
        self.logits, draws = 2 * self.features, torch.rand(IMAGES, generator=generator)
        other = (self.truth + torch.randint(1, CLASSES, (IMAGES,), generator=generator)) % CLASSES
        if by_looks:
            likeness, other = (self.features - 99 * pure).max(dim=1)
            draws = (self.features[pure.bool()] - likeness + 2 * draws).argsort().argsort() / IMAGES
        self.given = torch.where(draws < rate, other, self.truth)

    def reviewing(self, rows, *, one_sided=False):
        mask = torch.zeros(IMAGES, dtype=torch.bool)
        mask[rows] = True
        return self.truth.where(mask, self.given), Reviewed(mask, self.given, mask & one_sided)

    def scores(self, rows=(), **options):
        labels, reviewed = self.reviewing(list(rows), **options)
        matrix = torch.eye(CLASSES).lerp(torch.tensor(0.25), 0.1)
        found = score_labels(estimate_of(self.logits, matrix, 10 * IMAGES), known(labels, reviewed))
        return found, float((labels != self.truth).float().mean())

    def worst(self, count):
        return self.scores()[0].scores.topk(count).indices.tolist()


def test_the_estimate_is_the_share_still_wrong_after_the_worst_are_corrected():
    site = Site(0.3)

    found, still_wrong = site.scores(rows := site.worst(90))

    assert still_wrong > 0.12
    assert found.noise_rate == pytest.approx(still_wrong, abs=0.04)
    assert found.noise_range[0] < still_wrong < found.noise_range[1]
    assert found.scores[rows].tolist() == [0] * 90
    assert found.suggested[rows].tolist() == site.truth[rows].tolist()


def test_reviews_reveal_wrong_labels_that_the_model_agrees_with():
    site = Site(0.25, by_looks=True)
    before, wrong = site.scores()

    after, still_wrong = site.scores(range(120))

    assert wrong - float(before.scores.mean()) > 0.15
    assert float(after.scores.mean()) == pytest.approx(still_wrong, abs=0.05)


def test_confirmed_suspects_leave_little_room_for_wrong_labels():
    site = Site(0)

    found, _ = site.scores(site.worst(100))

    # Wilson's upper bound for 0 of 100 is 3.7%, and five in six labels are left.
    assert found.noise_range == (0, pytest.approx(0.037 * 5 / 6, abs=0.001))
    assert found.scores.max() < 0.5


def test_a_list_of_corrections_alone_casts_no_doubt_on_the_other_labels():
    site = Site(0.1)
    rows = (site.given != site.truth).nonzero()[:30, 0].tolist()

    found, _ = site.scores(rows, one_sided=True)

    expected = site.scores()[0].scores.index_fill(0, torch.tensor(rows), 0)
    assert found.scores.tolist() == pytest.approx(expected.tolist())


def test_any_model_leaves_reviewed_labels_unflagged_even_if_they_are_new():
    site = Site(0.2)
    labels, reviewed = site.reviewing(list(range(100)))
    reviewed.labels_before[:50] = -1
    labels[:10] = (labels[:10] + 1) % CLASSES

    own = site_of(site.features, known(labels, reviewed), CLASSES)
    found = score_labels(estimate_by_model(own, site.logits, trained_on=IMAGES), own.labels)

    assert found.scores[:100].tolist() == [0] * 100
    assert found.noise_rate == pytest.approx(0.2 * 5 / 6, abs=0.05)


def test_losses_take_a_reviewed_label_as_it_is():
    logits, labels = torch.tensor([[0.9, 0.1]] * 2).log(), torch.tensor([1, 1])
    reviewed, noise = torch.tensor([False, True]), torch.tensor([[0.5, 0.5], [0.0, 1.0]])

    corrected = forward_corrected_loss(logits, labels, noise, reviewed)
    kept, _ = coteaching_losses(logits, logits, labels, forget=0.5, kept=reviewed)

    assert corrected.tolist() == pytest.approx([-math.log(0.55), -math.log(0.1)])
    assert kept.tolist() == pytest.approx([-math.log(0.1)] * 2)


def test_the_range_holds_0_while_no_review_has_found_an_error():
    site = Site(0.3)
    right = (site.given == site.truth).nonzero()[:10, 0].tolist()

    found, _ = site.scores(right)

    assert site.scores()[0].noise_range[0] > 0.05
    assert found.noise_range[0] == 0
