import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedltf_core.privacy import account
from fedltf_core.privacy.account import (
    AccountError,
    AccountTerms,
    RunAccount,
    epsilon_if_completed,
    spent_by_run,
    spent_epsilon,
    spent_unit,
)
from fedltf_core.privacy.releases import RELEASES, SUMS, VOTES, epsilon_at
from fedltf_core.settings.groups import PrivacySettings
from fedltf_core.settings.policy import NO_POLICY, Policy

ONE = PrivacySettings(epsilon=1)
SIGMA = 3.73063  # Of one release that takes the whole budget.


def run_in(records, name="first", privacy=ONE, peers=None, reading="", policy=NO_POLICY):
    return RunAccount(
        records, name, AccountTerms(privacy=privacy, peers=peers, reading=reading), policy
    )


def release(run, task=VOTES, value=0.0, size=50, unit="image"):
    return run.release(task, lambda: (dict.fromkeys(RELEASES[task], np.full(size, value)), unit))


def complete(run):
    for task in RELEASES:
        release(run, task)


def test_a_site_that_has_released_nothing_has_spent_nothing(tmp_path):
    assert (spent_epsilon(tmp_path, 1e-5), spent_by_run(tmp_path, 1e-5)) == (0, [])
    assert epsilon_if_completed(tmp_path, "first", ONE, 1e-5) == 1
    assert not list(tmp_path.iterdir())


def test_two_runs_add_up_as_one_with_half_the_variance(tmp_path):
    complete(run_in(tmp_path))
    complete(run_in(tmp_path, "second"))

    assert spent_epsilon(tmp_path, 1e-5) == pytest.approx(epsilon_at(2 / SIGMA**2, 1e-5), 1e-5)
    assert spent_epsilon(tmp_path, 1e-8) > spent_epsilon(tmp_path, 1e-5)
    by_run = [(each.run_id, each.epsilon) for each in spent_by_run(tmp_path, 1e-5)]
    assert by_run == [("first", 1), ("second", 1)]


def test_a_run_that_has_begun_is_not_counted_twice(tmp_path):
    release(run_in(tmp_path), SUMS)

    assert 0.5 < spent_epsilon(tmp_path, 1e-5) < 1
    assert epsilon_if_completed(tmp_path, "first", ONE, 1e-5) == 1
    assert epsilon_if_completed(tmp_path, "second", ONE, 1e-5) > 1.3


@pytest.mark.parametrize(("peers", "sharing"), [(None, 1), (2, 1), (20, 19)])
def test_a_release_has_the_variance_that_was_charged_for(tmp_path, peers, sharing):
    noisy = release(run_in(tmp_path, peers=peers), SUMS, value=7, size=100_000)

    for name, share in RELEASES[SUMS].items():
        assert (noisy[name] - 7).var() == pytest.approx(SIGMA**2 / share / sharing, rel=0.05)
    charged = sum(RELEASES[SUMS].values()) / SIGMA**2
    assert spent_epsilon(tmp_path, 1e-5) == pytest.approx(epsilon_at(charged, 1e-5), 1e-5)


def test_a_repeated_order_gets_the_same_numbers_even_for_other_inputs(tmp_path):
    first = release(run_in(tmp_path))
    spent = spent_epsilon(tmp_path, 1e-5)

    again = release(run_in(tmp_path), value=1000)

    assert np.array_equal(first["votes"], again["votes"])
    assert spent_epsilon(tmp_path, 1e-5) == spent


def test_orders_at_the_same_time_share_one_draw(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: release(run_in(tmp_path))["votes"].tobytes(), range(8)))

    assert len(set(answers)) == 1


@pytest.mark.parametrize(
    "other",
    [
        {"privacy": PrivacySettings(epsilon=8)},
        {"privacy": PrivacySettings(epsilon=1, delta=1e-3)},
        {"peers": None},
        {"peers": 3},
        {"reading": "another holdout"},
    ],
)
@pytest.mark.parametrize("task", [VOTES, SUMS])
def test_a_run_cannot_change_its_terms(tmp_path, other, task):
    release(run_in(tmp_path, peers=20))

    with pytest.raises(AccountError, match="Start a new run"):
        release(run_in(tmp_path, **{"peers": 20, **other}), task)


def test_nothing_is_returned_if_its_cost_could_not_be_saved(tmp_path, monkeypatch):
    run_in(tmp_path).open()

    def full_disk(*_):
        raise OSError("no space")

    with monkeypatch.context() as patch:
        patch.setattr(account, "write_json", full_disk)
        with pytest.raises(OSError, match="no space"):
            release(run_in(tmp_path))

    assert spent_epsilon(tmp_path, 1e-5) == 0
    release(run_in(tmp_path))
    assert spent_epsilon(tmp_path, 1e-5) > 0


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_bytes(b"")])
def test_a_lost_release_is_never_drawn_again(tmp_path, damage):
    release(run_in(tmp_path))
    damage(*tmp_path.glob("privacy/*.safetensors"))

    with pytest.raises(AccountError, match="would spend twice"):
        release(run_in(tmp_path))


def with_cost(cost):
    def damage(file):
        content = json.loads(file.read_text())
        content["runs"]["first"]["releases"][VOTES]["cost"] = cost
        file.write_text(json.dumps(content))

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.unlink(),
        lambda file: file.write_text(file.read_text()[:-20]),
        lambda file: file.write_text('{"format_version": 1}'),
        lambda file: file.write_text('{"format_version": 3, "runs": {}}'),
        lambda file: file.write_text("[]"),
        with_cost(-1),
        with_cost(math.nan),
    ],
)
def test_a_damaged_account_is_an_error_and_never_zero(tmp_path, damage):
    release(run_in(tmp_path))
    damage(tmp_path / "privacy/account.json")

    with pytest.raises(AccountError, match="privacy account"):
        spent_epsilon(tmp_path, 1e-5)
    with pytest.raises(AccountError, match="privacy account"):
        release(run_in(tmp_path, "second"))


def test_two_runs_that_were_both_admitted_cannot_spend_past_the_limit_together(tmp_path):
    policy = Policy.model_validate({"max-epsilon": 1.2})
    first, second = (run_in(tmp_path, name, policy=policy) for name in ("first", "second"))

    def overtaken():  # While the second run works out its sums.
        release(first, SUMS)
        return dict.fromkeys(RELEASES[SUMS], np.zeros(3)), "image"

    with pytest.raises(AccountError, match="past its max-epsilon"):
        second.release(SUMS, overtaken)
    assert spent_epsilon(tmp_path, 1e-5) < 1


def test_the_account_is_for_a_group_only_while_every_release_is(tmp_path):
    release(run_in(tmp_path), unit="group")
    assert spent_unit(tmp_path) == "group"
    release(run_in(tmp_path, "second"))
    assert spent_unit(tmp_path) == "image"
