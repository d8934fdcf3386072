"""Open a run at the sites and fix who takes part; at its end, hand each the model."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from fedltf_core.errors import ChangedDataError, RunError, SettingsError
from fedltf_core.events import Event, emit
from fedltf_core.names import format_names
from fedltf_core.probe.labels import FOLDS, fewer_folds
from fedltf_core.storage.model_file import Calibration
from fedltf_core.wire.protocol import (
    DATA_CHANGED,
    CloseOptions,
    Comparison,
    MinimumMet,
    PrepareOptions,
    Shapes,
    Statistics,
    TaskResult,
)
from server_app.evaluation.site_scores import SiteScores
from server_app.planning.plan import Plan
from server_app.planning.preflight import refuse_too_few_sites
from server_app.planning.privacy import refuse_too_few_peers
from server_app.records.recorder import RunRecorder
from server_app.records.run_folder import Diagnostics
from server_app.records.summary import LookAlikeSummary
from server_app.transport.queries import Queries
from server_app.transport.query import Answers, Query
from server_app.transport.reply_checks import by_cause
from server_app.transport.site_registry import Participant


def prepare_sites(plan: Plan, queries: Queries, *, counted: bool) -> dict[str, TaskResult]:
    """Have every site decode its images, before any round's deadline runs.

    Without `counted`, as in a private run, no count is asked for.
    """
    counts = {"sizes": (3,), **({} if queries.sums else _count_shapes(plan))}
    query = Query(
        "prepare",
        "preparing its data",
        plan.settings.federation.prepare_timeout,
        {**counts, "min_images": ()} if counted else {},
        options=lambda _: PrepareOptions(server_device=plan.hardware.device.type),
    )
    results, answers = queries.ask(query, queries.federation.sites)
    if changed := answers.failed_with(DATA_CHANGED):
        raise ChangedDataError(f"{by_cause(changed)} Put it back as it was, or start a new run.")
    queries.require_quorum(answers)
    return results


def enrol(
    results: Mapping[str, TaskResult], plan: Plan, recorder: RunRecorder
) -> list[Participant]:
    """Return the sites that prepared their data, with the counts that hold for the whole run."""
    summary = recorder.summary
    if plan.settings.sites_bring_data:
        _take_reported_sizes(results, recorder)
    if not (is_secure := plan.settings.privacy.secure_aggregation):
        _take_reported_reviews(results, recorder)
        _note_look_alikes(
            np.sum([r.statistics["look_alikes"] for r in results.values()], 0), plan, recorder
        )
        counts = {n: r.statistics["per_class"].astype(int).tolist() for n, r in results.items()}
        Diagnostics(given_counts=counts).write(recorder.folder.diagnostics)
    sites = [
        Participant(
            site.name,
            site.trainable,
            site.labelled,
            results[site.name].data_digest,
            max(1, int(results[site.name].statistics["min_images"])),
        )
        for site in summary.sites
    ]
    if is_secure:  # `add_up_counts` applies the minimum.
        return sites
    refuse_too_few_sites(plan.settings, sites)
    if small := [site.name for site in sites if 0 < site.labelled < site.min_images]:
        recorder.warn(
            f"No label of {format_names(small)} is trained on: there are fewer than "
            "federation.min_images, or than the site's own min-images."
        )
    return sites


def add_up_counts(plan: Plan, queries: Queries, recorder: RunRecorder) -> None:
    """With secure sums, get the totals that `prepare` left out, and apply the minimum to them."""
    if not queries.sums:
        return
    settings, summary, federation = plan.settings, recorder.summary, queries.federation
    least = max(site.min_images for site in federation.sites)
    federation.sites = [replace(site, min_images=1) for site in federation.sites]
    refuse_too_few_peers(settings, federation.sites, queries.sums.min_peers)
    for site in summary.sites:
        site.reviewed = site.spot_checked = None
    if (labelled := sum(site.labelled for site in federation.sites)) < least:
        raise SettingsError(
            f"The sites have {labelled} labelled images between them, and the minimum is {least}. "
            "Add images, or lower federation.min_images or the sites' own min-images."
        )
    total = _counts_that_meet(least, sum(site.images or 0 for site in summary.sites), plan, queries)
    reviews = total["reviews"].astype(int).tolist()
    summary.reviewed, summary.spot_checked = reviews
    if settings.runtime == "deploy" and 0 < reviews[1] < least:
        summary.spot_checked = 0
        recorder.warn(f"The spot checks are left out, as they have under {least} images in all.")
    _note_look_alikes(total["look_alikes"], plan, recorder)
    if settings.sites_bring_data:  # A simulation's report counts for itself.
        counts = {"All sites": total["per_class"].astype(int).tolist()}
        Diagnostics(given_counts=counts).write(recorder.folder.diagnostics)


def _counts_that_meet(least: int, images: int, plan: Plan, queries: Queries) -> Statistics:
    """Count the labels, and spread each over fewer folds until none has too few images in one."""
    federation, classes = queries.federation, len(plan.model.target.choices)
    more = {"cells": (FOLDS, classes), "held_out": (classes,), "checked_labels": ()}
    query = Query(
        "count_labels",
        "counting its labels",
        plan.settings.round_timeout,
        {**_count_shapes(plan), **more},
        is_possible=lambda _, said: all(0 <= x.min() <= x.max() <= images for x in said.values()),
    )
    met = MinimumMet(label_folds=[FOLDS] * classes, held_out=[], spot_check=(False, False))
    while True:
        federation.minimum_met = met
        total = queries.add_up(query, federation.sites).statistics
        cells = torch.tensor(total["cells"]).long()
        fewer = fewer_folds(torch.tensor(met.label_folds), cells, least).clamp_min(0).tolist()
        if fewer == met.label_folds or not plan.settings.sums_features:
            break
        met = met.model_copy(update={"label_folds": fewer})
    met.held_out = (total["held_out"] >= least).tolist()
    met.spot_check = bool(total["reviews"][1] >= least), bool(total["checked_labels"] >= least)
    return total


def _count_shapes(plan: Plan) -> Shapes:
    return {"per_class": (len(plan.model.classes),), "reviews": (2,), "look_alikes": (2,)}


def _note_look_alikes(counts: NDArray[np.float64], plan: Plan, recorder: RunRecorder) -> None:
    if plan.settings.data.look_alikes:
        images, groups = counts.clip(0, sum(site.images or 0 for site in recorder.summary.sites))
        recorder.summary.look_alikes = LookAlikeSummary(images=int(images), groups=int(groups))


def _take_reported_reviews(results: Mapping[str, TaskResult], recorder: RunRecorder) -> None:
    for site in recorder.summary.sites:
        reviewed, checked = results[site.name].statistics["reviews"].astype(int).tolist()
        if not (0 <= checked <= reviewed <= (site.images or 0) and checked <= (site.held_out or 0)):
            raise RunError(
                f"{site.name} reports {reviewed} reviewed labels and {checked} spot checks, which "
                "cannot be. Check its installation."
            )
        site.reviewed, site.spot_checked = reviewed, checked
    summary = recorder.summary
    summary.reviewed = sum(site.reviewed or 0 for site in summary.sites)
    summary.spot_checked = sum(site.spot_checked or 0 for site in summary.sites)


def _take_reported_sizes(results: Mapping[str, TaskResult], recorder: RunRecorder) -> None:
    for site in recorder.summary.sites:
        sizes = results[site.name].statistics["sizes"].astype(int).tolist()
        if min(sizes) < 0 or sum(sizes[1:]) > sizes[0]:
            raise RunError(
                f"{site.name} reports {sizes[0]} images, {sizes[1]} unlabelled and "
                f"{sizes[2]} held out, which cannot be. Check its installation."
            )
        site.images, site.unlabelled, site.held_out = sizes


def close_sites(
    scores: SiteScores, calibration: Calibration, trained_on: int, *, asks_noise: bool
) -> Answers:
    """Ask every site that has not yet closed, and with `asks_noise` record its noise rate.

    `trained_on` is the number of labelled images at all the sites.
    """
    queries, federation = scores.queries, scores.queries.federation
    by_name = {site.name: site for site in scores.recorder.summary.sites}

    def options(site: Participant) -> CloseOptions:
        alone, federated = by_name[site.name].alone, by_name[site.name].federated
        if not scores.is_tested(site) or alone is None or federated is None:
            return CloseOptions(trained_on=trained_on)
        images = by_name[site.name].compared_images
        groups = by_name[site.name].compared_groups or images
        comparison = Comparison(images=images, groups=groups, alone=alone, federated=federated)
        return CloseOptions(trained_on=trained_on, comparison=comparison)

    emit(Event("tick", "Listing suspect labels", 1.0))
    inputs = scores.model_inputs()
    inputs["models"]["calibration"] = calibration.arrays()
    query = Query(
        "close",
        "taking the model and listing its suspects",
        federation.settings.federation.prepare_timeout,
        {"noise_rate": (), "noise_range": (2,)} if asks_noise else {},
        options=options,
        **inputs,
    )
    # This is a site's last chance of the model, so even one that is not needed is awaited.
    remaining = [site.name for site in federation.sites if site.name not in queries.closed]
    federation.registry.await_sites(remaining, len(remaining))
    reports, answers = queries.ask(query, federation.sites)
    for name, report in reports.items() if query.statistics else ():
        rate = float(report.statistics["noise_rate"])
        low, high = report.statistics["noise_range"].round(4).tolist()
        by_name[name].estimated_noise_rate = round(rate, 4) if 0 <= rate <= 1 else None
        by_name[name].estimated_noise_range = (low, high) if 0 <= low <= high <= 1 else None
    return answers
