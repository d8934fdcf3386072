"""Find the images that show one thing, and keep them on one side of the holdout."""

from collections import defaultdict

import torch
from torch import Tensor

from client_app.job import Job
from client_app.site.data import SiteData
from client_app.tasks.scoring import if_enough
from fedltf_core.probe.folds import group_lots
from fedltf_core.probe.look_alikes import wavelet_features, with_look_alikes
from fedltf_core.wire.protocol import Report


def count_look_alikes(job: Job) -> Report:
    """Count the site's images, those that their looks joined to others, and their groups."""
    if not job.data.has_look_alikes:
        find_look_alikes(job, move_holdout=True)
    groups, units = job.data.probe_labels.groups, job.data.unit_numbers
    is_joined = groups.bincount()[groups] > units.bincount()[units]
    joined = if_enough(job, is_joined.nonzero()[:, 0])
    return job.report({}, counts=[len(groups), len(joined), len(groups[joined].unique())])


def find_look_alikes(job: Job, *, move_holdout: bool = False) -> None:
    """Keep the site's groups, by the order's encoder if it names one."""
    data, by_encoder = job.data, "encoder" in job.frozen.digests
    features = job.frozen.features() if by_encoder else wavelet_features(data.pixels, job.hardware)
    groups = with_look_alikes(features, data.unit_numbers, len(job.order.model.classes))
    order = _holdout_by_groups(data, groups) if move_holdout else torch.arange(len(data))
    moved = features.cpu()[order]
    job.folder.keep_groups(groups[order], order)
    del job.data, job.frozen  # They are read again, in the new order.
    if by_encoder:
        job.frozen.keep_features(moved)


def _holdout_by_groups(data: SiteData, groups: Tensor) -> Tensor:
    """Return the site's rows in a new order, with as many held out as before, but whole groups.

    Spot checks and groups that other sites hold too stay where they are.
    """
    held = data.held_out_rows().tolist()
    lots, is_held = group_lots(groups, data.unit_names).tolist(), set(held)
    fixed = {*data.spanning, *(each.row for each in data.reviews if each.spot_checked)}
    members = defaultdict(list)
    for row, group in zip(
        labelled := [*range(data.labelled), *held], groups[labelled].tolist(), strict=True
    ):
        members[group].append(row)

    def rank(group: int) -> tuple[bool, bool, bool, float]:
        rows = members[group]
        must_stay = any(row in is_held and row in fixed for row in rows)
        return not must_stay, not is_held.issuperset(rows), is_held.isdisjoint(rows), lots[group]

    chosen = is_held & fixed
    for group in sorted(members, key=rank):
        rows = set(members[group]) - chosen
        if rows.isdisjoint(fixed) and len(chosen) + len(rows) <= len(held):
            chosen |= rows
    # If no whole group fits, a few of the old rows stay. They are not scored.
    leaving = [row for row in held if row not in chosen]
    coming, order = sorted(chosen - is_held), torch.arange(len(data))
    order[coming + leaving[: len(coming)]] = torch.tensor(leaving[: len(coming)] + coming).long()
    return order
