import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from client_app.tasks.fedltf import finetune_loss
from fedltf_core.losses import byol_loss, distillation_loss, rectified_cross_entropy
from fedltf_core.models.online import ema_update
from tests.support.runs import settings_for

STUDENT = torch.tensor([[2.0, 1, 0], [0, 1, 3]])
TEACHER = torch.tensor([[1.0, 2, 0], [0, 0, 1]])
LABELS = torch.tensor([0, 1])


def near(expected):
    return pytest.approx(expected, abs=1e-5)


def test_byol_loss_of_two_pairs():
    predictions = torch.tensor([[3.0, 4, 0], [1, 0, 0]])
    targets = torch.tensor([[1.0, 2, 2], [1, 1, 0]])

    losses = byol_loss(predictions, targets)

    assert losses.tolist() == near([0.533333, 0.585786])
    assert losses.sum().item() == near(1.119120)


def test_the_target_follows_parameters_and_keeps_its_own_statistics():
    target, online = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    target.weight.data, online.weight.data = torch.tensor([1.0, -2]), torch.tensor([3.0, 0])
    online.running_mean.fill_(5)

    ema_update(target, online, momentum=0.99)

    assert target.weight.tolist() == near([1.02, -1.98])
    assert target.running_mean.tolist() == [0, 0]


def test_rectified_cross_entropy_weights_each_sample_by_its_own_divergence():
    divergence, plain = torch.tensor([0.420512, 0.183383]), torch.tensor([0.407606, 2.169846])

    losses = rectified_cross_entropy(STUDENT, TEACHER, LABELS)

    assert losses.tolist() == near(((-divergence).exp() * plain + divergence).tolist())
    assert losses.mean().item() == near(1.338930)


def test_gradient_flows_through_both_uses_of_the_divergence():
    student = STUDENT.clone().requires_grad_()

    rectified_cross_entropy(student, TEACHER, LABELS).mean().backward()

    expected = [0.031235, -0.046934, 0.015700, 0.048001, -0.331782, 0.283781]
    assert student.grad.flatten().tolist() == near(expected)


def test_distillation_at_temperature_two():
    assert distillation_loss(STUDENT, TEACHER, temperature=2).mean().item() == near(0.361474)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((), 1.700405),
        (("finetune.beta=0",), 1.338930),
        # The distillation term as the authors' code has it.
        (("finetune.alpha=0", "finetune.beta=4", "finetune.temperature=1"), 1.349477),
    ],
)
def test_stage_three_loss(overrides, expected):
    settings = settings_for("preset=paper", *overrides).phases["finetune"]
    assert finetune_loss(STUDENT, TEACHER, LABELS, settings).mean().item() == near(expected)


def test_a_student_equal_to_its_teacher_pays_plain_cross_entropy():
    losses = finetune_loss(STUDENT, STUDENT, LABELS, settings_for().phases["finetune"])

    assert losses.tolist() == near(cross_entropy(STUDENT, LABELS, reduction="none").tolist())
    assert losses.mean().item() == near(1.288726)


@pytest.mark.parametrize(
    "loss",
    [
        byol_loss,
        lambda student, teacher: rectified_cross_entropy(student, teacher, LABELS),
        lambda student, teacher: distillation_loss(student, teacher, temperature=2),
    ],
)
def test_extreme_logits_stay_finite_and_the_teacher_gets_no_gradient(loss):
    student, teacher = (1e4 * STUDENT).requires_grad_(), (-1e4 * TEACHER).requires_grad_()

    loss(student, teacher).sum().backward()

    assert student.grad.isfinite().all()
    assert teacher.grad is None
