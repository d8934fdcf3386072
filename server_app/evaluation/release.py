"""Have the sites measure what the final model's file needs: its curves, and its axes."""

from collections.abc import Mapping

import numpy as np
import torch

from fedltf_core.chunks import FEW_CLASSES
from fedltf_core.probe.site import Sums
from fedltf_core.storage.model_file import Calibration
from fedltf_core.thresholds import BINS, Curves
from fedltf_core.unfamiliar import Axes, fit_axes
from server_app.evaluation.site_scores import SiteScores
from server_app.records.diagnostics import Diagnostics
from server_app.transport.query import Query
from server_app.transport.reply_checks import fit_float32


def calibrate(scores: SiteScores) -> Calibration:
    """Measure the final model's curves and axes. Nothing here rests on the test set."""
    summary, settings = scores.recorder.summary, scores.queries.federation.settings
    if not settings.classifier_phases:
        return Calibration(summary.even_classes)
    curves, axes = _curves(scores), _axes(scores) if settings.sums_features else None
    summary.knows_unfamiliar = axes is not None
    if curves and summary.test_accuracy is None:
        summary.describe_curves(curves)
    return Calibration(summary.even_classes, curves, axes)


def _curves(scores: SiteScores) -> Curves | None:
    federation, folder = scores.queries.federation, scores.recorder.folder
    if not (sites := scores.scoring_sites):
        return None
    classes = len(federation.model.classes)
    table = {"confusion": (classes, classes)} if classes <= FEW_CLASSES else {}
    table = table if federation.model.target.exclusive else {"label_errors": (classes, 5)}
    query = Query(
        "curves",
        "counting its scores",
        federation.settings.round_timeout,
        {"curves": (classes, 2, BINS), **table},
        is_possible=lambda sites, said: all(
            -1e-6 <= x.min() <= x.max() <= scores.scorable(sites) + 1 for x in said.values()
        ),
        **scores.model_inputs(),
    )
    if not (said := scores.queries.add_up(query, sites).statistics):
        return None
    if "label_errors" in said:
        scores.recorder.summary.describe_findings(
            said["label_errors"], federation.model.thresholds or ()
        )
    diagnostics = Diagnostics.of(folder)
    diagnostics.label_confusion = said.get("confusion", np.zeros(0)).round().astype(int).tolist()
    diagnostics.write(folder.diagnostics)
    return Curves(said["curves"].clip(min=0))


def _axes(scores: SiteScores) -> Axes | None:
    federation, frozen = scores.queries.federation, scores.model_inputs()["frozen"]

    def ask(task: str, sent: Sums, shapes: Mapping[str, tuple[int, ...]]) -> Sums:
        query = Query(
            task,
            "measuring what is familiar",
            federation.settings.round_timeout,
            shapes,
            models={"axes": {key: x.contiguous().numpy() for key, x in sent.items()}},
            frozen=frozen,
            is_possible=lambda _, said: fit_float32(said),
        )
        total = scores.queries.add_up(query, scores.training_sites).statistics
        return {key: torch.from_numpy(np.asarray(x)) for key, x in total.items()}

    model, features = federation.model, federation.network.features
    return fit_axes(ask, features, len(model.classes), unit_length=bool(model.pretrained))
