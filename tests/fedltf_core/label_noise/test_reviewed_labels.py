"""What reviews do to the suspects, the estimate of the noise and the trust in each label."""

import math

import pytest
import torch

from fedltf_core.label_noise.noise_model import NoiseModel
from fedltf_core.label_noise.reviewed_labels import Reviewed, noise_in_fit
from fedltf_core.label_noise.suspects.ranking import score_labels, score_labels_by_probe
from fedltf_core.losses.coteaching import coteaching_losses
from fedltf_core.losses.forward_correction import forward_corrected_loss
from fedltf_core.training.balance import label_trust

IMAGES, CLASSES = 600, 4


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
        probe = NoiseModel(self.logits, torch.eye(CLASSES).lerp(torch.tensor(0.25), 0.1))
        found = score_labels_by_probe(
            probe, labels, lambda: self.features, trained_on=10 * IMAGES, reviewed=reviewed
        )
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

    found = score_labels(site.features, site.logits, labels, trained_on=IMAGES, reviewed=reviewed)

    assert found.scores[:100].tolist() == [0] * 100
    assert found.noise_rate == pytest.approx(0.2 * 5 / 6, abs=0.05)


def test_a_reviewed_label_is_trusted_whatever_the_probe_says():
    site = Site(0.3)
    doubted = label_trust(site.logits, site.given)
    mask = doubted < 0.1

    trust = label_trust(site.logits, site.given, reviewed=Reviewed(mask, site.given, mask & False))

    assert mask.sum() > 50
    assert torch.equal(trust, doubted.masked_fill(mask, 1))


def test_a_reviewed_label_counts_twice_however_little_its_site_does():
    reviewed = Reviewed.none_of(torch.tensor([0, 1]))
    reviewed.mask[0] = True
    assert (0.1 * reviewed.weights(site_weight=0.1)).tolist() == pytest.approx([2, 0.1])


@pytest.mark.parametrize(("share", "wrong"), [(0, 0.4), (0.5, 0.1), (1, 0), (7, 0)])
def test_a_fit_has_learnt_less_noise_the_more_of_it_was_reviewed(share, wrong):
    learnt = noise_in_fit(torch.tensor([[0.6, 0.4], [0.4, 0.6]]), share)
    assert learnt[0].tolist() == pytest.approx([1 - wrong, wrong])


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
