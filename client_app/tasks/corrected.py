"""Stage 3 of fedltf_plus: train the whole network through the site's own confusion."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout

from client_app.job import Job
from client_app.site.probe_estimate import ProbeEstimate
from fedltf_core.label_noise.transition_matrix import (
    floor_rare_class_probs,
    rare_class_logit_adjustment,
    rare_classes,
    site_transition_matrix,
    uniform_transition_matrix,
)
from fedltf_core.losses.forward_correction import forward_corrected_loss
from fedltf_core.models import Network
from fedltf_core.settings.phases import CorrectedSettings
from fedltf_core.wire.protocol import Report


def train_corrected(job: Job) -> Report:
    settings, network, labels = job.phase(CorrectedSettings), job.received(), job.given_labels()
    opinion = ProbeEstimate.kept_in(job.folder) or _opinion_from(network, job)
    chances, offsets, confusion = (
        each.to(job.hardware.device)
        for each in (
            opinion.chances(job.data.labels[: job.images]),
            opinion.offsets,
            opinion.confusion,
        )
    )

    def batch_loss(rows: Tensor) -> Tensor:
        features = dropout(job.logits(network.backbone, rows), settings.dropout)
        logits = network.head(features) + offsets
        taught = cross_entropy(logits, chances[rows], reduction="none")
        return (
            settings.alpha * forward_corrected_loss(logits, labels[rows], confusion)
            + settings.beta * taught
        )

    def before_epoch(_: int) -> None:
        for layer in network.modules() if settings.freeze_batch_norm else ():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.eval()

    loss = job.train(network, batch_loss, before_epoch=before_epoch)
    return job.report({"network": network}, loss=loss)


def _opinion_from(network: Network, job: Job) -> ProbeEstimate:
    """Stand in for the probe's opinion, at a site that missed the probe or lost its folder."""
    job.notes.append("it lacks the probe's opinion of its labels, and takes the network's")
    logits, labels = job.outputs(network).cpu(), job.given_labels().cpu()
    counts, predicted = (x.bincount(minlength=logits.shape[1]) for x in (labels, logits.argmax(1)))
    unfound = rare_classes(predicted, counts)
    confusion = site_transition_matrix(
        logits, labels, towards=uniform_transition_matrix(counts), unfound=unfound
    )
    logits = floor_rare_class_probs(unfound, logits, labels)
    opinion = ProbeEstimate(
        logits, rare_class_logit_adjustment(unfound, labels), confusion, can_judge=False
    )
    opinion.keep(job.folder)
    return opinion
