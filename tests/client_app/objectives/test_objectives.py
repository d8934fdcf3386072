"""Stage 1's objectives, on networks small enough to work out by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from client_app import objectives as base
from client_app.objectives import OBJECTIVES, local_share
from fedltf_core.hardware import choose_hardware
from fedltf_core.losses import moco_loss, simclr_loss
from fedltf_core.models import ModelSpec, Network
from fedltf_core.models.online import OnlineNetwork
from tests.support.runs import settings_for

BATCH = {"images": torch.empty(2, 2), "views": torch.empty(2)}


def linear(*columns):
    """A layer that maps view i to column i."""
    layer = nn.Linear(len(columns), len(columns[0]), bias=False)
    layer.weight.data = torch.tensor(columns, dtype=torch.float32).T.contiguous()
    return layer


def learner_for(objective, monkeypatch, encoder, predictor=None):
    views = iter([torch.tensor([[1.0, 0]] * 2), torch.tensor([[0.0, 1]] * 2)])
    monkeypatch.setattr(base, "apply_view", lambda *_: next(views))
    online = nn.ModuleDict({"encoder": encoder, "predictor": predictor or nn.Identity()})
    run, hardware = settings_for("preset=paper", f"ssl={objective}"), choose_hardware("cpu", "fp32")
    return OBJECTIVES[objective](online, run.phases["pretrain"], run.ssl, hardware)


def test_each_view_predicts_the_target_of_the_other_and_only_the_online_side_learns(monkeypatch):
    learner = learner_for("byol", monkeypatch, linear([3, 4, 0], [1, 0, 0]))
    learner.target.weight.data = linear([1, 1, 0], [1, 2, 2]).weight.data

    losses = learner.loss(BATCH)
    losses.sum().backward()
    learner.after_step()

    assert losses.tolist() == pytest.approx([1.119120] * 2, abs=1e-5)
    assert learner.online.encoder.weight.grad.abs().sum(dim=0).min() > 0
    assert learner.target.weight.grad is None
    assert learner.target.weight[:, 0].tolist() == pytest.approx([1.02, 1.03, 0])


def test_simsiam_predicts_the_same_encoders_other_view(monkeypatch):
    # The predictor maps the projections to [3, 4, 0] and [1, 0, 0].
    predictor = linear([3, 4, 0], [0, 0, 0], [-1, -2, 0])
    learner = learner_for("simsiam", monkeypatch, linear([1, 1, 0], [1, 2, 2]), predictor)
    assert learner.loss(BATCH).tolist() == pytest.approx([-0.720220] * 2, abs=1e-5)


def test_simclr_loss_of_two_images():
    first, second = torch.eye(2), torch.tensor([[3.0, 4], [-3, 4]])
    assert simclr_loss(first, second, temperature=0.5).mean() == pytest.approx(0.642893, abs=1e-5)


def test_moco_sums_both_directions_and_queues_the_keys_afterwards(monkeypatch):
    query, key, queue = (
        torch.eye(2)[:1],
        torch.tensor([[0.6, 0.8]]),
        torch.tensor([[0.0, 1], [-1, 0]]),
    )
    assert moco_loss(query, key, queue, temperature=0.2).item() == pytest.approx(0.048907, abs=1e-5)

    learner = learner_for("moco_v2", monkeypatch, linear([2, 0], [5, 0]))
    learner.target.weight.data, learner.queue = linear([3, 4], [6, -8]).weight.data, queue
    assert learner.loss(BATCH).tolist() == pytest.approx([2 * 0.048907] * 2, abs=1e-5)
    assert learner.queue.shape == (2, 2)
    assert torch.allclose(learner.queue, key.expand(2, 2))


@pytest.mark.parametrize(("now", "expected"), [(2, [1, 0.6]), (3, [1, 2])])
def test_fedema_blends_by_divergence_unless_the_site_missed_a_round(monkeypatch, now, expected):
    state, order = {}, SimpleNamespace(round=now, state_rounds=[1])
    job = SimpleNamespace(order=order, state=SimpleNamespace(save=state.update, load=lambda: state))
    learner_for("fedema", monkeypatch, linear([1, 0]), linear([10, 10])).save_state(job)
    learner = learner_for("fedema", monkeypatch, linear([1, 2]), linear([0, 0]))

    learner.load_state(job)
    learner.save_state(job)

    blended = now == 2
    assert learner.online.encoder.weight[:, 0].tolist() == pytest.approx(expected)
    assert learner.online.predictor.weight[:, 0].tolist() == pytest.approx([7 * blended] * 2)
    assert learner.target.weight[:, 0].tolist() == [1, 0 if blended else 2]
    assert state["scale"] == pytest.approx(np.array([0.35 * blended]))


def test_fedemas_scale_is_fixed_once():
    assert [local_share(d, 0.35, 0.7) for d in (1, 9)] == [(0.35, 0.35), (0.35, 1)]
    assert local_share(0, 0, 0.7) == (0, 0)


@pytest.mark.parametrize(
    ("objective", "widths"),
    [("simclr", [4096, 2048]), ("moco_v1", [128]), ("moco_v2", [512, 128])]
    + [(name, [4096, 2048] * 2) for name in ("byol", "simsiam", "fedema")],
)
def test_the_heads_have_the_published_widths(objective, widths):
    run = settings_for("preset=paper", f"ssl={objective}")
    with torch.device("meta"):
        network = Network(ModelSpec("small_cnn", 1, 28, ("a", "b")))
        online = OnlineNetwork(network, run.phases["pretrain"], run.ssl)
    assert [each.out_features for each in online.modules() if isinstance(each, nn.Linear)] == widths


def test_spread_runs_from_zero_for_one_direction_to_one_for_unrelated_ones():
    unrelated = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    one_direction = torch.arange(1.0, 257).outer(unrelated[0])

    assert base.spread(unrelated) == pytest.approx(1, abs=0.01)
    assert base.spread(one_direction) == pytest.approx(0, abs=1e-5)
