"""The training step over fixed buffers."""

import copy
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch import nn

from fedltf_core.errors import SettingsError
from fedltf_core.training.learner import Inputs, Learner
from fedltf_core.training.loop import RowLearner, TrainingStep, train_locally
from tests.support.graphs import graphs_on_the_cpu
from tests.support.runs import same_weights, settings_for

CPU = torch.device("cpu")


def phase(*overrides):
    sizes = ("train.batch_size=4", "train.local_epochs=2")
    return settings_for("method=fedavg", *sizes, *overrides).phases["train"]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))


class Regression(Learner):
    def loss(self, batch):
        outputs = self.module(batch["x"] + batch["noise"])[:, 0] * batch["scale"]
        self.measures["size"] = outputs.detach().abs().mean()
        return (outputs - batch["y"]).square()


def site(seed, images=11):
    generator = seeded(seed)
    x, y, weights = (torch.rand(images, *shape, generator=generator) for shape in ((3,), (), ()))
    return Inputs(
        images,
        {"x": x, "y": lambda rows: y[rows], "weights": weights},
        {"scale": torch.tensor(1.0 + seed)},
        lambda count: {"noise": torch.randn(count, 3, generator=generator)},
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_used_step_trains_exactly_as_a_new_one_that_looks_its_rows_up(optimizer):
    settings, plain = phase(f"train.optimizer={optimizer}"), network()
    step = TrainingStep(Regression(network()), settings, CPU)
    step.train(site(1, images=6), lr=0.5, generator=seeded())
    step.learner.module.load_state_dict(plain.state_dict())
    inputs, reference = site(2), Regression(plain)

    def batch_loss(rows):
        batch = {"x": inputs.rows["x"][rows], "y": inputs.rows["y"](rows), **inputs.constants}
        return reference.loss(batch | inputs.draw(len(rows))) * inputs.rows["weights"][rows]

    means = step.train(site(2), lr=settings.lr_in_round(1), generator=seeded())
    loss = train_locally(
        RowLearner(plain, batch_loss),
        images=11,
        settings=settings,
        round_number=1,
        generator=seeded(),
    )

    assert same_weights(step.learner.module.state_dict(), plain.state_dict())
    assert means.keys() == {"loss", "size"}
    assert means["loss"] == loss


def test_every_full_batch_of_every_site_comes_in_the_same_buffers():
    places, batches = {}, []

    class Watching(Regression):
        def loss(self, batch):
            batches.append(batch)  # So that no new tensor could get a freed one's address.
            addresses = tuple(each.data_ptr() for each in batch.values())
            places.setdefault(len(batch["x"]), set()).add(addresses)
            return super().loss(batch)

    step = TrainingStep(Watching(network()), phase(), CPU)
    for seed, images in enumerate((11, 14)):
        step.train(site(seed, images), lr=0.1, generator=seeded())

    assert places.keys() == {4, 3, 2}
    assert len(places[4]) == 1


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_layers_can_be_frozen_slowed_or_held_in_eval_mode(optimizer):
    settings = phase("train.local_epochs=1", "train.max_batches=1", f"train.optimizer={optimizer}")
    before, changes = network(), []
    for factor in (1, 0.25):
        learner = Regression(module := copy.deepcopy(before))
        module[0].bias.requires_grad_(False)
        learner.lr_factors, learner.eval_layers = {module[0].weight: factor}, [module[1]]
        TrainingStep(learner, settings, CPU).train(site(0), lr=0.1, generator=seeded())
        changes.append({k: v - before.state_dict()[k] for k, v in module.state_dict().items()})

    usual, slowed = changes
    assert usual["0.weight"].abs().min() > 0
    torch.testing.assert_close(slowed["0.weight"], usual["0.weight"] / 4)
    assert torch.equal(slowed["2.weight"], usual["2.weight"])
    assert not usual["0.bias"].any()
    assert not usual["1.running_mean"].any()
    assert module[1].training


def test_draws_that_would_change_their_type_on_the_way_are_refused():
    inputs = Inputs(4, site(0).rows, draw=lambda count: {"order": torch.randperm(count)})
    with pytest.raises(TypeError, match="fp32"):
        TrainingStep(Regression(network()), phase(), CPU).train(inputs, lr=1, generator=seeded())


class Dropping(Regression):
    def loss(self, batch):
        return super().loss({**batch, "x": nn.functional.dropout(batch["x"])})


class Reading(Regression):
    def loss(self, batch):
        return super().loss(batch) * batch["scale"].item()


def trained(kind, graphs, *overrides, sites):
    """Return the weights and the means after those sites in turn, and all notes."""
    step, means, notes = TrainingStep(kind(network()), phase(*overrides), CPU, graphs), [], []
    for number, inputs in enumerate(sites, start=1):
        means.append(step.train(inputs, lr=0.01 / number, generator=seeded()))
        notes += step.notes
    return step.learner.module.state_dict(), means, notes


@pytest.mark.parametrize(("graphs", "optimizer"), [(True, "sgd"), ("auto", "adam")])
def test_replays_follow_each_sites_inputs_and_rate_and_capture_leaves_no_trace(
    monkeypatch, graphs, optimizer
):
    def sites():
        other_shape = replace(site(3), constants={"scale": torch.ones(1)})
        return [site(0, images=3), site(1), site(2), other_shape]

    made, choice = graphs_on_the_cpu(monkeypatch), f"train.optimizer={optimizer}"
    weights, means, notes = trained(Dropping, graphs, choice, sites=sites())
    expected = trained(Dropping, False, choice, sites=sites())

    assert same_weights(weights, expected[0])
    assert (means, notes) == (expected[1], [])
    assert (made.recorded, made.replayed) == (2, 12 + 6 * (graphs == "auto"))


def failing(error):
    def record(step):
        step()
        raise error

    return record


@pytest.mark.parametrize(
    ("kind", "record", "cause"),
    [
        (Reading, None, "it waits for the GPU"),
        (Dropping, failing(RuntimeError("/a/path")), "CUDA could not record it"),
        (Dropping, failing(torch.OutOfMemoryError()), "the GPU has too little memory for one"),
        (Dropping, lambda step: step().clone, "its replays differ from plain steps"),
    ],
)
def test_auto_falls_back_once_and_trains_as_if_it_had_not_tried(monkeypatch, kind, record, cause):
    made = graphs_on_the_cpu(monkeypatch)
    if record:
        monkeypatch.setattr(made, "record", record)

    weights, _, notes = trained(kind, "auto", sites=[site(0), site(1)])

    assert notes == [f"its step runs without a CUDA graph, as {cause}"]
    assert same_weights(weights, trained(kind, False, sites=[site(0), site(1)])[0])


def test_a_step_that_draws_on_the_host_is_not_captured_and_true_does_not_fall_back(monkeypatch):
    # For any other device than the CPU, the CPU's generator is the host's.
    graphs_on_the_cpu(monkeypatch).device = torch.device("meta")
    monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: nullcontext())
    with pytest.raises(SettingsError, match=r"random numbers on the CPU; set execution\.graphs"):
        trained(Dropping, True, sites=[site(0)])
