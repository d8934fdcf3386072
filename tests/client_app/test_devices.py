"""What can be shown of the GPU path without a GPU, on PyTorch's meta device.

It holds no values, so a step that reads one back, and would wait for a GPU, fails there. So does
one that mixes devices.
"""

from contextlib import nullcontext

import pytest
import torch

from client_app import job as jobs
from client_app.tasks import TASKS
from fedltf_core.hardware import Hardware
from fedltf_core.training.loop import TrainingStep
from tests.support.runs import EIGHT_PX


class RoundOver(BaseException):
    pass


@pytest.mark.parametrize(
    ("task", "overrides"),
    [
        ("byol", ("pretrain.max_batches=null",)),
        ("simclr", ("ssl=simclr", "pretrain.max_batches=null")),
        ("moco_v2", ("ssl=moco_v2", "pretrain.max_batches=null")),
        ("supervised", ("method=fedavg",)),
        ("symmetric_ce", ("method=symmetric_ce", "train.max_batches=null")),
        ("fedlsr", ("method=fedlsr",)),
        ("corrected", ("method=fedltf_plus", "finetune.max_batches=null")),
    ],
)
def test_no_training_step_waits_for_the_device(train, monkeypatch, task, overrides):
    honest, steps = TASKS[task], []

    def noted_step(step, batch, honest_step=TrainingStep._step):
        steps.extend(each.device.type for each in batch.values())
        return honest_step(step, batch)

    def checked_round(step, inputs, honest_round=TrainingStep.train, **details):
        with pytest.raises(RuntimeError, match="meta tensor") as caught:
            honest_round(step, inputs, **details)
        assert "The round's one read" in str(caught.traceback[1])
        raise RoundOver

    def on_meta(job):
        monkeypatch.setattr(TrainingStep, "_step", noted_step)
        monkeypatch.setattr(TrainingStep, "train", checked_round)
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # Meta has none.
        monkeypatch.setattr(
            jobs, "choose_hardware", lambda *_: Hardware(torch.device("meta"), False)
        )
        return honest(
            jobs.Job(job.order, job.models.weights, job.frozen.digests, None, job.folder, job.kept)
        )

    monkeypatch.setitem(TASKS, task, on_meta)
    with pytest.raises(RoundOver):
        train(EIGHT_PX, *overrides)

    assert steps
    assert set(steps) == {"meta"}
