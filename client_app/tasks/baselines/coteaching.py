"""Co-teaching: two networks, which drop more of each batch as the rounds go by."""

from torch import Tensor, nn

from client_app.job import Job
from fedltf_core.losses.coteaching import coteaching_losses
from fedltf_core.losses.selected import gradient_only
from fedltf_core.settings.phases import CoteachingSettings
from fedltf_core.wire.protocol import Report


def coteaching(job: Job) -> Report:
    settings, network, peer = job.phase(CoteachingSettings), job.received(), job.received("peer")
    assert settings.forget_rate is not None
    forget = settings.forget_rate * settings.ramped(job.order.round, settings.ramp)

    def batch_loss(rows: Tensor) -> Tensor:
        first, second = job.logits(network, rows), job.logits(peer, rows)
        ours, theirs = coteaching_losses(first, second, job.labels(rows), forget=forget)
        return ours + gradient_only(theirs)

    loss = job.train(nn.ModuleList([network, peer]), batch_loss)
    return job.report({"network": network, "peer": peer}, loss=loss)
