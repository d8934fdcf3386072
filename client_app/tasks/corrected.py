"""Stage 3 of fedltf_plus: train the whole network through the site's transition matrix."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout

from client_app.job import Job
from client_app.site.probe_estimate import ProbeEstimate
from fedltf_core.label_noise.rare_classes import rare_classes
from fedltf_core.label_noise.transition_matrix import (
    site_transition_matrix,
    uniform_transition_matrix,
)
from fedltf_core.losses.forward_correction import forward_corrected_loss
from fedltf_core.models import Network
from fedltf_core.settings.phases import CorrectedSettings
from fedltf_core.wire.protocol import Report


def train_corrected(job: Job) -> Report:
    """Minimise alpha * the forward-corrected loss + beta * CE against the probe's estimate."""
    settings, network = job.phase(CorrectedSettings), job.models.network()
    labels, device = job.train_set.all_labels(), job.hardware.device
    estimate = ProbeEstimate.load(job.folder) or _estimate_from(network, job)
    offsets = estimate.logit_offsets.to(device)
    if estimate.balanced:
        # A network learns a rare class's few images by heart, and then ceases to predict it. The
        # probe's balanced probabilities for all the other images hold the boundary in place.
        targets = estimate.shared_logits[: len(labels)].softmax(dim=1).to(device)
    else:
        given, reviewed = job.data.labels[: len(labels)], job.data.reviewed[: len(labels)]
        targets = reviewed.with_answers(estimate.probs(given), given).to(device)
    transition_matrix = estimate.transition_matrix.to(device)

    def batch_loss(rows: Tensor) -> Tensor:
        features = dropout(job.train_set.forward(network.backbone, rows), settings.dropout)
        logits = network.head(features) + offsets
        student = logits - offsets if estimate.balanced else logits
        distilled = cross_entropy(student, targets[rows], reduction="none")
        corrected = forward_corrected_loss(
            logits, labels[rows], transition_matrix, job.train_set.reviewed[rows]
        )
        return settings.alpha * corrected + settings.beta * distilled

    def before_epoch(_: int) -> None:
        for layer in network.modules() if settings.freeze_batch_norm else ():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.eval()

    loss = job.train(network, batch_loss, before_epoch=before_epoch)
    return job.report({"network": network}, loss=loss)


def _estimate_from(network: Network, job: Job) -> ProbeEstimate:
    """Stand in for the probe's estimate, at a site that missed the probe or lost its folder."""
    job.notes.append("it lacks the probe's estimate of its labels, and takes the network's")
    logits, labels = job.train_set.outputs(network).cpu(), job.train_set.all_labels().cpu()
    counts, predicted = (x.bincount(minlength=logits.shape[1]) for x in (labels, logits.argmax(1)))
    rare, prior = rare_classes(predicted, counts), uniform_transition_matrix(counts)
    before = job.data.reviewed[: len(labels)].with_labels_before(logits)
    transition_matrix = site_transition_matrix(*before, prior=prior, rare=rare)
    estimate = ProbeEstimate.of(logits, labels, transition_matrix, rare=rare, scores_labels=False)
    estimate.save(job.folder)
    return estimate
