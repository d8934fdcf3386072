from types import SimpleNamespace

import pytest
import torch
from support import settings_for
from torch import nn

from client_app.tasks import byol
from fedltf_core.hardware import choose_hardware


def test_each_view_predicts_the_target_of_the_other_and_only_the_online_side_learns(monkeypatch):
    views = iter([torch.tensor([[1.0, 0]] * 2), torch.tensor([[0.0, 1]] * 2)])
    monkeypatch.setattr(byol, "random_view", lambda *_: next(views))
    online = SimpleNamespace(encoder=nn.Linear(2, 3, bias=False), predictor=nn.Identity())
    settings = settings_for("preset=paper").phases["pretrain"]
    learner = byol.Byol(online, settings, choose_hardware("cpu", "fp32"), torch.Generator())
    # Column i is what view i maps to, so the pairs are those of test_byol_loss_of_two_pairs.
    online.encoder.weight.data = torch.tensor([[3.0, 4, 0], [1, 0, 0]]).T
    learner.target.weight.data = torch.tensor([[1.0, 1, 0], [1, 2, 2]]).T

    losses = learner.loss(torch.empty(2, 2))
    losses.sum().backward()
    learner.update_target()

    assert losses.tolist() == pytest.approx([1.119120] * 2, abs=1e-5)
    assert online.encoder.weight.grad.abs().sum(dim=0).min() > 0
    assert learner.target.weight.grad is None
    assert learner.target.weight[:, 0].tolist() == pytest.approx([1.02, 1.03, 0])


def test_spread_runs_from_zero_for_one_direction_to_one_for_unrelated_ones():
    unrelated = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    one_direction = torch.arange(1.0, 257).outer(unrelated[0])

    assert byol.spread(unrelated) == pytest.approx(1, abs=0.01)
    assert byol.spread(one_direction) == pytest.approx(0, abs=1e-5)
