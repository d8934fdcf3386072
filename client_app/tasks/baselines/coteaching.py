"""Co-teaching: two networks, which drop more of each batch as the rounds go by."""

from torch import Tensor, nn

from client_app.job import Job
from fedltf_core.losses.coteaching import coteaching_losses
from fedltf_core.losses.selected import gradient_only
from fedltf_core.settings.phases import CoteachingSettings
from fedltf_core.training.loop import RowLearner
from fedltf_core.wire.protocol import TaskResult


def coteaching(job: Job) -> TaskResult:
    """Train both networks. The loss that is reported is the first's."""
    settings, network, peer = (
        job.phase(CoteachingSettings),
        job.models.network(),
        job.models.network("peer"),
    )
    assert settings.forget_rate is not None
    forget = settings.forget_rate * settings.ramped(job.order.round, settings.ramp)

    def batch_loss(rows: Tensor) -> Tensor:
        first, second = job.train_set.forward(network, rows), job.train_set.forward(peer, rows)
        first_losses, second_losses = coteaching_losses(
            first,
            second,
            job.train_set.labels(rows),
            forget=forget,
            kept=job.train_set.reviewed[rows],
        )
        return first_losses + gradient_only(second_losses)

    loss = job.train(RowLearner(nn.ModuleList([network, peer]), batch_loss))
    return job.result({"network": network, "peer": peer}, loss=loss)
