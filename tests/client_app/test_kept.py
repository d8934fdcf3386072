"""The training step and the global weights that simulated sites share."""

import weakref

import pytest

from client_app import job as jobs
from client_app.job import KeptBuffers
from fedltf.runtimes import inprocess
from fedltf_core.training.loop import TrainingStep
from tests.support.runs import EIGHT_PX

SMALL = (EIGHT_PX, "data.train_images=150", "partition=quantity", "partition.sites=3")


def test_a_phase_has_one_step_and_a_round_one_upload_and_both_are_freed(train, monkeypatch):
    steps, uploads, alive, kept = [], [], [], [KeptBuffers()]
    monkeypatch.setattr(inprocess, "KeptBuffers", lambda: kept[0])
    honest_unpack, honest_train = jobs.unpack, TrainingStep.train

    def unpack(weights, module):
        if not any(each() is weights["float32"] for each in uploads):
            uploads.append(weakref.ref(weights["float32"]))
        honest_unpack(weights, module)

    def train_or_stop(step, inputs, **details):
        if not any(each() is step for each in steps):
            steps.append(weakref.ref(step))
        alive.append(sum(each() is not None for each in (*steps, *uploads)))
        if len(alive) == 3 * 6:
            raise KeyboardInterrupt
        return honest_train(step, inputs, **details)

    monkeypatch.setattr(jobs, "unpack", unpack)
    monkeypatch.setattr(TrainingStep, "train", train_or_stop)
    with pytest.raises(KeyboardInterrupt):
        train(*SMALL)

    assert (len(steps), len(uploads)) == (3, 6)
    assert set(alive) == {2}
    assert all(each() is None for each in uploads)
    assert not any(each._steps for each in kept)
