"""Several findings side by side, and what their sums may rest on."""

import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedltf_core.probe.findings import FindingsSite, _without_small_sums, fit_findings
from fedltf_core.probe.fit import USUAL_PENALTY, Options
from fedltf_core.probe.labels import SiteLabels
from fedltf_core.probe.noise import without_pattern
from fedltf_core.probe.site import ProbeSite
from tests.support.probe import WIDTH, federated


def site_with(seed, missed=0.0, unrecorded=()):
    draws = torch.Generator().manual_seed(seed)
    true = (torch.rand(500, 3, generator=draws) < 0.4).long()
    features = 4 * true.float() @ torch.eye(3, WIDTH) + torch.randn(500, WIDTH, generator=draws)
    given = true.clone()
    given[:, 0] *= torch.rand(500, generator=draws) >= missed
    given[:, list(unrecorded)] = -1
    by_finding = list(map(SiteLabels.plain, given.T))
    return FindingsSite(features, by_finding[0], by_finding, torch.rand(500, generator=draws), 500)


def fitted(sites, asked):
    def ask(name, sent, shapes):
        asked.append(name)
        answers = [site.answer_arrays(name, sent) for site in sites]
        assert {key: tuple(x.shape) for key, x in answers[0].items()} == shapes
        return {key: sum(each[key].double() for each in answers) for key in shapes}

    return fit_findings(ask, Options(WIDTH, 3, len(sites), balance="auto"))


def test_each_finding_gets_the_probe_of_two_classes_from_no_more_sums():
    sites, asked = [site_with(0), site_with(1)], []

    probes = fitted(sites, asked)

    alone = [ProbeSite(x.features, x.by_finding[1], x.folds, 500, 2) for x in sites]
    expected = federated(alone, ridge=USUAL_PENALTY, balance=False, even_mistakes=True).layer()
    torch.testing.assert_close(probes[1].layer(), expected, atol=1e-3, rtol=0)
    assert len(asked) == 25


def test_each_site_has_its_own_rates_and_adds_nothing_to_what_it_does_not_record():
    sites = [site_with(0, missed=0.4), site_with(1, unrecorded=[2]), site_with(2)]

    probes = fitted(sites, [])

    missed = torch.stack([site.estimate.transition_matrix[:, 1, 0] for site in sites])
    assert missed[0, 0] == pytest.approx(0.4, abs=0.08)
    assert max(missed[0, 1:].max(), missed[2].max()) < 0.1
    assert [int(probe.label_counts.sum()) for probe in probes] == [1500, 1500, 1000]


def test_a_sum_that_fails_ends_every_findings_thread():
    def ask(name, sent, shapes):
        raise ConnectionError

    before = set(threading.enumerate())
    with pytest.raises(ConnectionError):
        fit_findings(ask, Options(WIDTH, 3))

    deadline = time.monotonic() + 30
    while set(threading.enumerate()) - before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not set(threading.enumerate()) - before


@settings(deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 80), st.floats(0, 0.3), st.integers(0, 3))
def test_no_combination_of_the_sums_gives_an_image_away(seed, images, blank, differing):
    draws = torch.Generator().manual_seed(seed)
    answers = (torch.rand(images, 4, generator=draws) < 0.4).long()
    answers[differing:, 1] = answers[differing:, 0]
    answers[torch.rand(images, generator=draws) < blank, 3] = -1

    kept = _without_small_sums(answers, 5)

    assert ((kept == answers) | (kept < 0)).all()
    kept = kept[(kept >= 0).any(dim=1)]
    sums = torch.cat([kept == mark for mark in (-1, 0, 1)], dim=1).double()
    assert not ((sums.sum(dim=0) > 0) & (sums.sum(dim=0) < 5)).any()
    for image in torch.eye(len(kept), dtype=torch.float64):
        nearest = sums @ torch.linalg.lstsq(sums, image, driver="gelsd").solution
        assert (nearest - image).square().sum() > 0.59


def test_a_large_fold_loses_only_the_image_in_which_two_findings_differ():
    answers = (torch.arange(100)[:, None] % torch.tensor([2, 2, 3]) == 0).long()
    answers[7, 1] = 1

    assert (_without_small_sums(answers, 5) != answers).any(dim=1).nonzero().tolist() == [[7]]


def test_a_grade_is_expected_to_be_mistaken_for_its_neighbour():
    row = without_pattern(torch.ones(4) / 4, 0.21, ordered=True)[0]

    assert row.tolist() == pytest.approx([0.79, 0.16, 0.04, 0.01])


@pytest.mark.parametrize("share", [0.05, 0.2])
def test_a_finding_that_can_hardly_be_learnt_keeps_its_share(share):
    site, draws = site_with(0), torch.Generator().manual_seed(1)
    site.by_finding[1] = SiteLabels.plain((torch.rand(500, generator=draws) < share).long())

    layer = fitted([site], [])[1].layer()

    chances = (site.features @ layer["weight"].T + layer["bias"]).softmax(dim=1)[:, 1]
    assert share / 3 < chances.mean() < 2 * share
