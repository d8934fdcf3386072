"""The probe from sums: what it learns, what it scores, and what a site's mix does to it."""

from dataclasses import replace

import pytest
import torch

from fedltf_core.probe import fit
from fedltf_core.probe.alone import fit_alone
from fedltf_core.probe.labels import FOLDS, Reviewed, SiteLabels
from fedltf_core.probe.noise import has_rare_class, posterior
from fedltf_core.probe.suspects import score_labels
from tests.support.probe import (
    WIDTH,
    clusters,
    federated,
    grouped,
    labelled_by,
    predicted,
    site_of,
    symmetric,
)

ONE_WAY = torch.tensor([[0.6, 0.4, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
TRUE = torch.arange(2000) % 4


def recall(probe, label, distance):
    return float(
        (predicted(probe, clusters(torch.full((1000,), label), distance, 99)) == label)
        .float()
        .mean()
    )


def test_the_posterior_has_one_factor_for_each_vote():
    logits, matrix = torch.tensor([[0.8, 0.2]] * 3).log(), torch.tensor([[0.6, 0.4], [0.1, 0.9]])

    probs = posterior(logits, torch.tensor([[-1, -1], [1, -1], [1, 1]]), matrix)

    assert probs[:, 0].tolist() == pytest.approx([0.8, 0.32 / 0.5, 0.128 / 0.29])


def test_the_gradient_is_that_of_the_loss():
    site = site_of(clusters(TRUE[:60], 2.0), labelled_by(ONE_WAY, TRUE[:60]), 4)
    question = federated([site]).last
    step = 1e-2 * torch.randn(question.layers.shape, generator=torch.Generator().manual_seed(0))

    up, down = (site.gradient(replace(question, layers=question.layers + x)) for x in (step, -step))

    slope = (site.gradient(question)["gradient"] * step).sum(dim=(0, 3))
    torch.testing.assert_close((up["loss"] - down["loss"]) / 2, slope, atol=2e-3, rtol=0.01)


def test_one_way_noise_is_learnt_and_undone():
    features, labels = clusters(TRUE, 3.0), labelled_by(ONE_WAY, TRUE)
    site = site_of(features, labels, 4)

    learnt, trusting = (
        federated([site]),
        federated([replace(site, learn_noise=False)], balance=False),
    )

    assert site.estimate.transition_matrix[0].tolist() == pytest.approx([0.6, 0.4, 0, 0], abs=0.06)
    assert recall(learnt, 0, 3.0) > 0.93 > 0.8 > recall(trusting, 0, 3.0)


def test_each_site_learns_its_own_rate_unless_all_share_one():
    def rates(**options):
        sites = [
            site_of(
                clusters(TRUE[:600], 3.0, n),
                labelled_by(symmetric(4, rate), TRUE[:600], n),
                4,
                **options,
            )
            for n, rate in enumerate((0.0, 0.0, 0.6))
        ]
        federated(sites)
        return [1 - float(site.estimate.transition_matrix.diag().mean()) for site in sites]

    assert rates() == pytest.approx([0, 0, 0.6], abs=0.06)
    assert rates(own_noise=False) == pytest.approx([0.2] * 3, abs=0.06)


def test_no_logit_has_seen_the_labels_of_its_own_fold():
    site = site_of(clusters(TRUE[:200], 2.0), TRUE[:200], 4, learn_noise=False)
    question = federated([site]).last
    fold = site.folds == 2
    changed = replace(site, labels=SiteLabels.plain(TRUE[:200].where(~fold, 0)))

    first, second = (each.gradient(question)["gradient"] for each in (site, changed))

    assert [torch.equal(first[:, k], second[:, k]) for k in range(FOLDS + 1)] == [
        k == 2 for k in range(FOLDS + 1)
    ]


def test_views_of_one_thing_score_by_chance_if_only_the_thing_tells_the_label():
    draws, groups = torch.Generator().manual_seed(0), torch.arange(300) // 5
    things = torch.randn(60, 100, generator=draws)
    features, labels = things[groups] + 0.1 * torch.randn(300, 100, generator=draws), groups % 2

    apart, together = (
        federated([site_of(features, each, 2)]).cell_recall
        for each in (labels, grouped(labels, groups))
    )

    assert apart > 0.95
    assert together == pytest.approx(0.5, abs=0.13)


def test_a_balanced_probe_finds_a_rare_class_and_auto_goes_by_the_counts():
    true = torch.cat([torch.arange(900) % 2, torch.full((15,), 2)])
    site, even = site_of(clusters(true, 2.5), true, 3), site_of(clusters(TRUE, 2.5), TRUE, 4)

    auto, plain = (federated([site], balance=value) for value in ("auto", False))

    assert recall(auto, 2, 2.5) > 0.8 > 0.6 > recall(plain, 2, 2.5)
    assert federated([even], balance="auto").last.label_weights.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("counts", "expected"), [([100, 100, 39], True), ([100, 100, 41], False), ([9, 9, 0], False)]
)
def test_a_rare_class_has_under_half_the_mean_count(counts, expected):
    assert has_rare_class(torch.tensor(counts)) is expected


def test_a_fixed_penalty_is_kept():
    assert federated([site_of(clusters(TRUE, 2.0), TRUE, 4)], ridge=50.0).ridge == 50


def skewed_sites(site_distance, exceptions):
    """Each site has 300 images of its own class. The last feature shows the site."""
    sites = []
    for number in (0, 1):
        true = torch.tensor([number] * 300 + [1 - number] * exceptions)
        features = clusters(true, 1.5, number)
        features[:, -1] += site_distance * (number - 0.5)
        sites.append(site_of(features, true, 2))
    return sites


def test_the_site_is_no_shortcut():
    true = torch.arange(2000) % 2
    ordinary = clusters(true, 1.5, 9)
    ordinary[:, -1] += 8 * (torch.arange(2000) // 1000 - 0.5)

    probe, blind = (federated(skewed_sites(8, 12), weigh_sites=value) for value in (True, False))

    accuracy, blinds = (
        float((predicted(p, ordinary) == true).float().mean()) for p in (probe, blind)
    )
    assert (probe.site_effect, blind.site_effect) == ("shortcut", "unknown")
    assert accuracy > 0.78 > 0.65 > blinds
    assert probe.cell_recall == pytest.approx(accuracy, abs=0.1)


def test_the_sites_keep_the_estimates_of_the_fit_that_won():
    sites = skewed_sites(8, 12)

    probe = federated(sites)

    for site in sites:
        layers = probe.last.layers[:, site.folds, 0].transpose(0, 1)
        logits = ((site.features - probe.last.centre)[:, None] @ layers[:, :-1])[:, 0] + layers[
            :, -1
        ]
        torch.testing.assert_close(site.estimate.logits, logits, atol=1e-4, rtol=1e-4)


def test_sites_that_only_hold_different_classes_are_no_shortcut():
    sites = [
        site_of(clusters(true := (torch.arange(400) % 2 + number) % 4, 2.0, number), true, 4)
        for number in range(4)
    ]
    assert federated(sites).site_effect == "none"


def test_sites_that_share_no_class_cannot_tell():
    assert federated(skewed_sites(8, 0)).site_effect == "unknown"


def test_a_class_in_one_fold_is_learnt_but_neither_scored_nor_flagged():
    true = torch.cat([TRUE[:200], torch.full((12,), 4)])
    labels = labelled_by(torch.block_diag(symmetric(4, 0.3), torch.ones(1, 1)), true)
    site = site_of(clusters(true, 5.0), grouped(labels, torch.arange(212).clamp_max(200)), 5)

    probe = federated([site])

    scores = score_labels(site.estimate, site.labels).scores
    assert site.estimate.scored.tolist() == [True] * 4 + [False]
    assert recall(probe, 4, 5.0) > 0.9
    assert scores[200:].tolist() == [0] * 12
    assert (scores > 0.5)[labels != true].float().mean() > 0.8


def test_labels_that_are_wrong_for_a_whole_group_are_found_by_their_mean():
    groups = torch.arange(1500) // 10
    true, wrong = groups % 2, groups % 7 == 0
    features, labels = clusters(true, 0.8), true ^ wrong

    def found(named):
        site = site_of(features, replace(grouped(labels, groups), named_groups=named), 2)
        federated([site])
        scores = score_labels(site.estimate, site.labels).scores
        return float(wrong[scores.topk(int(wrong.sum())).indices].float().mean())

    assert found(groups) > 0.75 > 0.6 > found(torch.arange(1500))


def test_an_odd_label_in_a_group_comes_first_even_if_the_features_are_weak():
    groups = torch.arange(600) // 6
    labels = labelled_by(symmetric(4, 0.15), groups % 4)
    site = site_of(clusters(groups % 4, 1.0), grouped(labels, groups), 4)

    federated([site])

    def found(known):
        wrong, scores = labels != groups % 4, score_labels(site.estimate, known).scores
        return wrong[scores.topk(int(wrong.sum())).indices].float().mean()

    assert found(site.labels) > 0.75 > 0.5 > found(SiteLabels.plain(labels))


def test_raters_who_agree_are_doubted_less_and_a_tie_is_settled_by_the_looks():
    true = TRUE[:800]
    votes = torch.stack([labelled_by(symmetric(4, 0.3), true, rater) for rater in (1, 2)], dim=1)
    given = votes[:, 0].where(tied := votes[:, 0] == votes[:, 1], -1)
    agreed, tied = tied, ~tied

    def scored(votes):
        site = site_of(clusters(true, 2.0), replace(SiteLabels.plain(given), votes=votes), 4)
        return federated([site]), score_labels(site.estimate, site.labels)

    probe, found = scored(votes)

    assert probe.label_counts.sum() == 800
    assert float(found.scores[agreed].mean()) == pytest.approx(
        float((given != true)[agreed].float().mean()), abs=0.02
    )
    by_looks_alone = scored(given[:, None])[1].suggested
    assert (found.suggested == true)[tied].sum() > (by_looks_alone == true)[tied].sum() + 15


def test_a_reviewed_label_counts_twice_and_is_taken_as_right():
    site = site_of(clusters(TRUE[:40], 2.0), TRUE[:40], 4)
    question = replace(federated([site]).last, has_estimate=torch.tensor(False))
    everything = torch.ones(40, dtype=torch.bool)
    reviewed = replace(site.labels, reviewed=Reviewed(everything, TRUE[:40], ~everything))

    loss = replace(site, labels=reviewed).gradient(question)["loss"]

    torch.testing.assert_close(
        loss, 2 * replace(site, learn_noise=False).gradient(question)["loss"]
    )
    assert not torch.allclose(loss, 2 * site.gradient(question)["loss"], rtol=0.05)


def test_a_label_under_the_minimum_is_in_no_sum():
    true = torch.tensor([0] * 30 + [1] * 12 + [2] * 4)
    features = clusters(true, 3.0)
    site = site_of(features, true, 3, min_images=5)
    question = federated([site]).last
    other = replace(site, features=features + 9 * (true == 2)[:, None])

    assert sorted(site.moments()["labels"][:, 1].tolist()) == [0, 0, 0, 6, 6]
    for name in ("moments", "gradient", "calibration", "noise"):
        sent = None if name == "moments" else replace(question, has_estimate=torch.tensor(False))
        torch.testing.assert_close(site.answer(name, sent), other.answer(name, sent))


def test_a_site_alone_gets_the_probe_of_a_federation_of_one():
    site = site_of(clusters(TRUE[:300], 2.0), labelled_by(ONE_WAY, TRUE[:300]), 4)

    layer, _ = fit_alone(site)

    torch.testing.assert_close(layer, federated([site]).layer(), atol=0.01, rtol=0.01)


def test_models_that_go_one_at_a_time_end_the_same(monkeypatch):
    site = site_of(clusters(TRUE[:300], 2.0), labelled_by(ONE_WAY, TRUE[:300]), 4)
    together = federated([site]).layer()

    monkeypatch.setattr(fit, "_WEIGHTS_AT_ONCE", 1)

    torch.testing.assert_close(federated([site]).layer(), together, atol=1e-3, rtol=1e-3)


def test_many_classes_are_learnt():
    draws, true = torch.Generator().manual_seed(0), torch.arange(1500) % 150
    centres = torch.randn(150, 4 * WIDTH, generator=draws)
    features = centres[true] + 0.7 * torch.randn(1500, 4 * WIDTH, generator=draws)

    probe = federated([site_of(features, labelled_by(symmetric(150, 0.2), true), 150)])

    assert (predicted(probe, centres) == torch.arange(150)).float().mean() > 0.98


def test_labels_that_say_nothing_are_scored_at_chance():
    def score(seed):
        features = torch.randn(100, 50, generator=torch.Generator().manual_seed(seed))
        federated([site := site_of(features, TRUE[:100], 4)])
        return float((site.estimate.logits.argmax(dim=1) == TRUE[:100]).float().mean())

    # Two standard errors of that mean.
    assert sum(map(score, range(60))) / 60 == pytest.approx(0.25, abs=0.013)
