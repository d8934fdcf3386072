"""Views, mixup and the rates by depth, as a fine-tuning step uses them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import fedltf
from fedltf_core.training.learner import augmentation_draws, blended, blended_loss, viewed
from fedltf_core.training.loop import layer_decay_factors
from tests.support.runs import settings_for


def drawn(count, *overrides, seed=0):
    phase = settings_for("method=fedavg", *overrides).phases["train"]
    return augmentation_draws(phase, 1, seed)(count)


def test_by_default_fedavg_draws_nothing_and_changes_no_image():
    pixels = torch.rand(4, 1, 8, 8)
    assert drawn(4) == {}
    assert blended(viewed(pixels, {}), {}) is pixels


def test_flips_alone_crop_nothing():
    pixels = torch.rand(50, 1, 8, 8)
    assert torch.allclose(viewed(pixels, drawn(50, "train.augment.flip=1")), pixels.flip(-1))


@given(st.integers(2, 9), st.integers(0, 99))
def test_mixup_is_cross_entropy_against_the_blended_labels(count, seed):
    batch, generator = drawn(count, "train.mixup=0.5", seed=seed), torch.manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    logits = torch.randn(count, 3, generator=generator)

    losses = blended_loss(lambda x, _: cross_entropy(x, labels, reduction="none"), logits, batch)

    targets = blended(one_hot(labels, 3).float(), batch)
    assert torch.allclose(losses.mean(), cross_entropy(logits, targets), atol=1e-6)
    assert batch["lam"].min() >= 0.5


def test_a_row_answers_for_its_own_label_so_that_its_weight_can_apply():
    labels, batch = torch.tensor([1.0, 0, 0]), {"lam": torch.tensor([0.9, 0.6, 0.7])}
    losses = blended_loss(lambda x, _: x * labels, torch.tensor([10.0, 100, 1000]), batch)
    assert losses.tolist() == pytest.approx([0.9 * 10 + 0.4 * 100, 0, 0])


def test_rates_fall_by_tenths_of_the_layers_and_a_bias_keeps_its_weights_rate():
    layers = [nn.Linear(2, 2) for _ in range(20)]
    factors = layer_decay_factors(nn.Sequential(*layers, nn.ReLU()), 0.5)
    assert [factors[each.weight] for each in layers] == [0.5 ** (9 - n // 2) for n in range(20)]
    assert all(factors[each.bias] == factors[each.weight] for each in layers)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=fedltf_plus finetune.blocks=1", "use model=pretrained"),
        ("method=fedltf_plus finetune.refresh=true finetune.beta=0", "finetune.beta above 0"),
        ("method=fedavg train.augment.jitter_strength=0.2", "train.augment.jitter above 0"),
        ("method=fedavg train.augment.greyscale=0.2", "needs colour images"),
        ("method=fedprox train.mixup=1", "it needs method=fedavg"),
    ],
)
def test_keys_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(fedltf.SettingsError, match=message):
        settings_for(*overrides.split())
