"""What each round declares, and that the server reads no more than that."""

from collections import defaultdict

import pytest

from server_app.strategies.base import PhaseStrategy
from tests.support.runs import EIGHT_PX


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("method=fedltf probe.standardise=true", {}),
        ("method=fedltf_plus", {}),
        ("method=fedavg aggregator=adam", {}),
        ("method=fedavg aggregator=median", {"supervised": {"models"}}),
        ("method=fednoro", {"class_losses": {"class_losses"}, "fednoro_train": {"models"}}),
    ],
)
def test_only_what_a_round_declares_is_read_site_by_site(train, monkeypatch, overrides, expected):
    honest, read = PhaseStrategy.run_round, defaultdict(set)

    def noting(strategy, number, *rest):
        honest(strategy, number, *rest)
        step = strategy.rounds[number - 1]
        for statistics in strategy.outcome.by_site.values():
            assert statistics.keys() == step.outputs.per_site.keys()
            read[step.task] |= statistics.keys()
        read[step.task] |= {"models"} if step.outputs.models == "per_site" else set()

    monkeypatch.setattr(PhaseStrategy, "run_round", noting)
    train(EIGHT_PX, "model=lenet5", *overrides.split())

    assert {task: names for task, names in read.items() if names} == expected
