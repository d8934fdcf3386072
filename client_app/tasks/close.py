"""The task that closes every run."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from client_app.job import Job
from client_app.site.report import LEFT_OUT_FILE, mistakes_of, write_site_report
from client_app.tasks.scoring import (
    class_counts,
    fold_logits,
    is_unseen,
    own_fit,
    scored,
    unseen_logits,
)
from fedltf_core.errors import DataError
from fedltf_core.metrics import Interval
from fedltf_core.models import build_uninitialised
from fedltf_core.probe.alone import (
    among_judged,
    estimate_by_model,
    judged_classes,
    own_share,
    scoring_features,
)
from fedltf_core.probe.suspects import LabelScores, overall_noise, score_labels, score_questions
from fedltf_core.storage.files import read_tensors, write_text
from fedltf_core.storage.model_file import (
    MODEL_FILE,
    SITE_LAYER_FILE,
    Calibration,
    save_model,
    save_site_layer,
)
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.spreadsheet import as_path, csv_text
from fedltf_core.storage.suspects import Suspect, suspects_of, write_suspects
from fedltf_core.thresholds import Curves
from fedltf_core.wire.protocol import CloseOptions, Comparison, TaskResult


def close(job: Job) -> TaskResult:
    """Leave the site the model, its suspects and its report.

    Only the estimated share of wrong labels goes back, as a rate and a range; -1 if unknown.
    """
    data, spec = job.data, job.order.model
    calibration = Calibration.of(job.models.weights.get("calibration", {}))
    if job.node:
        network = build_uninitialised(job.models.new_network)
        network.backbone = job.frozen.encoder()
        network.head = job.models.head(network.features)
        save_model(job.folder.root / MODEL_FILE, network, spec, calibration)
    scores, logits = _label_scores(job)
    suspects = suspects_of(
        scores, data.paths, data.labels, range(len(data)), job.target, data.votes
    )
    write_suspects(job.folder.root / "suspects.csv", suspects, data.pixels, owner=job.order.site)
    # A spot check scores the model that is handed over, and not the probe or shifted copies.
    logits, unseen = logits.float().clone(), is_unseen(job)
    logits[unseen] = unseen_logits(job, unseen.nonzero()[:, 0]).float()
    _write_predictions(job, scores, logits)
    own = _choose_layer(job, scores[0], logits, calibration)
    rate, ends = overall_noise(scores, (job.target.chosen(data.labels) >= 0).sum(dim=0).tolist())
    _write_report(job, suspects, ends, job.target.decide(logits), own)
    may_tell = data.labelled >= job.min_images
    result = job.result(
        {},
        noise_rate=rate if may_tell and rate is not None else -1,
        noise_range=ends if may_tell and ends else (-1, -1),
    )
    job.folder.clear_working_files()
    return result


@torch.no_grad()
def _choose_layer(job: Job, scores: LabelScores, logits: Tensor, calibration: Calibration) -> float:
    """Keep the site's own layer, or a blend, if that suits its images better. Return its share."""
    (job.folder.root / SITE_LAYER_FILE).unlink(missing_ok=True)
    rows, labels = scored(job)
    if (
        not job.folder.alone.exists()
        or (judged := judged_classes(labels, logits.shape[1])).sum() < 2
    ):
        return 0
    alone, shared = own_fit(job), logits[rows]
    own = among_judged(alone["logits"], shared, judged)
    if share := own_share(shared, own, labels, balanced=bool(calibration.even_classes)):
        head = job.models.head(alone["weight"].shape[1]).cpu().state_dict()
        layer = {
            name: values.lerp(among_judged(alone[name].t(), values.t(), judged).t(), share)
            for name, values in head.items()
        }
        counts = job.target.curves(shared.lerp(own, share), labels, scores.posterior[rows]).counts
        if calibration.curves:
            counts[~judged.numpy()] = calibration.curves.counts[~judged.numpy()]
        save_site_layer(job.folder.root, layer, Calibration(curves=Curves(counts)))
    return share


def _list_left_out(job: Job) -> int:
    """Name the images that the model has not learnt from, each with the cause. Return how many."""
    data, settings = job.data, job.order.settings
    causes = dict.fromkeys(range(data.trainable, len(data)), "held out for scoring")
    learnt = torch.arange(data.labelled)
    if settings.ends_with_folds:
        learnt = job.summing_site(torch.empty(len(data), 0)).rows
    elif data.labelled < job.min_images and not (job.minimum_met or settings.is_private):
        learnt = learnt[:0]
    where = "over all the sites" if job.minimum_met else "at this site"
    too_few = f"fewer than {job.min_images} images {where} could be added up with it"
    causes |= dict.fromkeys(set(range(data.labelled)) - set(learnt.tolist()), too_few)
    if settings.backbone_is_frozen:
        unlabelled = set(range(data.labelled, data.trainable)) - set(learnt.tolist())
        causes |= dict.fromkeys(unlabelled, "it has no label")
    rows = sorted([as_path(data.paths[row]), cause] for row, cause in causes.items())
    if rows:
        write_text(job.folder.root / LEFT_OUT_FILE, csv_text(["path", "cause"], rows))
    return len(rows)


def _write_predictions(job: Job, scores: Sequence[LabelScores], logits: Tensor) -> None:
    data, settings, target = job.data, job.order.settings, job.target
    top = target.question_logits(logits.nan_to_num()).topk(2, dim=2)
    firsts = target.width * torch.arange(target.questions)  # Each question's first choice.
    by_question = {
        "given": target.chosen(data.reviewed.labels_before),
        "suggested": torch.stack([each.suggested for each in scores], dim=1) + firsts,
        "predicted": top.indices[..., 0] + firsts,
        "runner_up": top.indices[..., 1] + firsts,
        "scores": torch.stack([each.scores for each in scores], dim=1).float(),
        "gaps": top.values[..., 0] - top.values[..., 1],
    }
    own = job.node and settings.sites_bring_data and job.node.data_settings(settings.data)
    Predictions(
        classes=list(job.order.model.classes),
        source=(own or settings.data).model_dump(mode="json"),
        preprocessing=job.order.model.preprocessing,
        sites=[job.order.site] * len(data),
        paths=data.paths,
        files=list(data.files) or [""] * len(data),
        digests=list(data.digests) or [""] * len(data),
        predicts=target.predicts,
        **{name: values.squeeze(1).numpy() for name, values in by_question.items()},
        held_out=(torch.arange(len(data)) >= data.trainable).numpy(),
        unseen=is_unseen(job).numpy(),
        groups=data.probe_labels.groups.numpy(),
    ).save(job.folder.root)


def _write_report(
    job: Job, suspects: Sequence[Suspect], noise_range: Interval | None, shared: Tensor, own: float
) -> None:
    """`shared` has the shared model's class for each image. `own` is from `_choose_layer`."""
    (rows, labels), checked, target = scored(job), job.data.spot_check_rows(), job.target
    held_out = class_counts(job, shared[rows], rows, labels)
    spot_check = class_counts(job, shared[checked], checked, job.data.labels[checked])
    tested = comparison = job.options(CloseOptions).comparison
    if not tested and held_out.accuracy is not None:
        with suppress(DataError):  # The site fitted no probe of its own.
            predicted = read_tensors(job.folder.alone)[0]["predicted"]
            if len(predicted) == len(rows):  # Not so if it has lost its estimate.
                comparison = Comparison(
                    images=len(rows),
                    groups=held_out.groups,
                    alone=100 * float((predicted == labels).double().mean()),
                    federated=held_out.accuracy,
                )
    write_site_report(
        job.folder.root,
        job.order.site,
        target.choices,
        suspects=suspects,
        noise_range=noise_range,
        held_out=held_out,
        spot_check=spot_check,
        comparison=comparison,
        on_test_set=tested is not None,
        own_share=own,
        mistakes=mistakes_of(
            job.data.pixels, rows, target.chosen(labels), target.chosen(shared[rows])
        ),
        left_out=_list_left_out(job) if job.node else 0,
        has_run_report=not job.node and job.order.settings.report.draw,
    )


@torch.no_grad()
def _label_scores(job: Job) -> tuple[list[LabelScores], Tensor]:
    """Also return the shared model's logits for the images, shape (images, classes)."""
    data = job.data
    if (estimate := job.folder.estimate()) and (estimate.scored.any() or not job.target.exclusive):
        labels = data.labels_by_question(job.target)
        return score_questions(estimate, labels), fold_logits(job, estimate)
    if not job.target.exclusive:
        raise DataError("it has no estimate from the probe, and so cannot judge its findings")
    if job.order.model.label_free_backbone:
        features = job.frozen.features().cpu()  # The probe has computed them already.
    else:
        encoder = job.frozen.encoder()
        features = scoring_features(encoder, data.pixels, job.hardware, label_free=False)
    logits = job.models.head(features.shape[1])(features.to(job.hardware.device)).cpu()
    trained_on = job.options(CloseOptions).trained_on
    estimate = estimate_by_model(job.probe_site(features), logits, trained_on=trained_on)
    return [score_labels(estimate, data.probe_labels, logits)], logits
