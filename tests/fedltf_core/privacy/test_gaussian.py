import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from fedltf_core.privacy.releases import (
    RELEASES,
    cost_for,
    delta_at,
    epsilon_at,
    release_costs,
    site_sigmas,
    summed_sigmas,
    with_noise,
)
from fedltf_core.settings.groups import PrivacySettings


def test_ten_equal_releases_need_the_published_sigma():
    assert math.sqrt(10 / cost_for(1, 1e-5)) == pytest.approx(11.7973, abs=1e-4)


@pytest.mark.parametrize(("epsilon", "sigma"), [(0.1, 5), (1, 2), (4, 0.5)])
def test_delta_is_the_mass_by_which_one_density_exceeds_its_neighbours(epsilon, sigma):
    def excess(x):
        return max(0, stats.norm.pdf(x, 1, sigma) - math.exp(epsilon) * stats.norm.pdf(x, 0, sigma))

    start = epsilon * sigma**2 + 0.5

    assert delta_at(sigma**-2, epsilon) == pytest.approx(integrate.quad(excess, start, np.inf)[0])


@given(st.floats(1e-3, 1e3), st.floats(1e-15, 0.01))
def test_the_cost_for_an_epsilon_is_the_most_that_keeps_to_it(epsilon, delta):
    cost = cost_for(epsilon, delta)

    assert delta_at(cost, epsilon) <= delta < delta_at(1.0001 * cost, epsilon)
    assert epsilon_at(cost, delta) == pytest.approx(epsilon, rel=1e-6)


def test_the_noise_is_gaussian_with_the_stated_variance():
    # 10,000 draws for each of 20 values. One pooled variance has a standard error of 0.3%.
    values = np.arange(20.0)
    noise = np.array([with_noise(values, 3.7) - values for _ in range(10_000)]) / 3.7

    assert noise.var() == pytest.approx(1, rel=0.05)
    assert noise.var(axis=0) == pytest.approx(1, rel=0.1)
    assert np.abs(np.corrcoef(noise.T) - np.eye(20)).max() < 0.07
    assert stats.kstest(noise.ravel(), "norm").statistic < 0.01


def test_no_seed_repeats_the_noise():
    def seeded():
        np.random.seed(0)
        torch.manual_seed(0)
        return with_noise(np.zeros(100), 1.0)

    assert (seeded() != seeded()).mean() > 0.8


def test_the_lowest_bits_of_a_release_say_nothing_of_the_value():
    noisy = with_noise(np.repeat([-1e-9, 0, math.pi], 20_000), 3.7)

    assert (noisy * 128 % 1 == 0).all()  # 3.7 is between 2 and 4, and 2 / 256 is the step.
    assert (noisy == 0).any()
    assert not np.signbit(noisy[noisy == 0]).any()


def test_all_the_releases_together_spend_the_runs_epsilon():
    privacy = PrivacySettings(epsilon=3)
    sigmas = [each for task in RELEASES for each in site_sigmas(task, privacy, None).values()]
    charged = sum(each for task in RELEASES for each in release_costs(task, privacy).values())

    assert epsilon_at(sum(sigma**-2 for sigma in sigmas), 1e-5) == pytest.approx(3)
    assert epsilon_at(charged, 1e-5) == pytest.approx(3)


@pytest.mark.parametrize("task", RELEASES)
def test_in_a_secure_sum_the_other_sites_add_all_the_noise_that_is_needed(task):
    clear, secure = (PrivacySettings(epsilon=1, secure_aggregation=s) for s in (False, True))

    for name, whole in site_sigmas(task, clear, None).items():
        assert 4 * site_sigmas(task, secure, 5)[name] ** 2 == pytest.approx(whole**2)
        assert summed_sigmas(task, secure, 5)[name] ** 2 == pytest.approx(5 / 4 * whole**2)
        assert summed_sigmas(task, clear, 5)[name] ** 2 == pytest.approx(5 * whole**2)
