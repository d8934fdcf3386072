"""The scheduling of lanes, which is the same on a CPU."""

import os
import signal
import threading
import time
from contextlib import closing
from functools import partial

import pytest
import torch

from fedltf_core.events import report_progress
from fedltf_core.seeds import seeded_layers
from fedltf_core.training.lanes import Lanes, lane_number, step_queued

CPU = torch.device("cpu")


@pytest.fixture
def lanes():
    with closing(Lanes(3, CPU)) as lanes:
        yield lanes
    assert not [each for each in threading.enumerate() if each.name.startswith("lane-")]


def site(name, steps, log):
    draws = []
    try:
        with seeded_layers(CPU, 0, name):
            for _ in range(steps):
                log.append(f"{name}{lane_number()}")
                draws.append(torch.rand(()).item())
                step_queued()
    finally:
        log.append(f"{name}.")
    return draws


def sites(log, **steps):
    return {name: partial(site, name, count, log) for name, count in steps.items()}


def test_sites_take_turns_and_each_draws_what_it_would_alone(lanes):
    log, results, steps = [], {}, {"a": 3, "b": 1, "c": 2, "d": 2}
    work, callers_state = sites(log, **steps), torch.get_rng_state()

    for name in steps:
        results[name] = lanes.result(name, work)
        assert torch.equal(torch.get_rng_state(), callers_state)
        del work[name]

    # Though a lane is idle, d waits until a result has been taken.
    assert " ".join(log) == "a1 b2 c3 a1 b. c3 a1 c. a. d1 d1 d."
    assert results == {name: alone() for name, alone in sites([], **steps).items()}


def test_work_that_is_no_longer_wanted_is_stopped_before_any_other_starts(lanes):
    log = []
    lanes.result("a", sites(log, a=1, b=9))
    lanes.result("c", sites(log, c=1))
    assert " ".join(log) == "a1 b2 a. b2 b. c1 c."


def test_an_error_reaches_the_caller_and_closing_unwinds_the_other_lanes(lanes):
    log = []
    with pytest.raises(ZeroDivisionError):
        lanes.result("a", {**sites(log, a=9), "b": lambda: 1 / 0, **sites(log, c=9)})
    lanes.close()
    assert log == ["a1", "a."]


def test_ctrl_c_stops_work_that_never_gives_way(lanes):
    ended = []

    def long_work():
        try:
            os.kill(os.getpid(), signal.SIGINT)
            for _ in range(2000):
                report_progress("training", 0)
                time.sleep(0.01)
            ended.append("by itself")
        finally:
            ended.append("unwound")

    with pytest.raises(KeyboardInterrupt):
        lanes.result("a", {"a": long_work})
    lanes.close()
    assert ended == ["unwound"]
