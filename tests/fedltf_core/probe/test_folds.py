"""How groups are dealt into folds."""

from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

from fedltf_core.probe.labels import (
    FOLDS,
    Reviewed,
    SiteLabels,
    deal_folds,
    fewer_folds,
    group_lots,
)
from fedltf_core.probe.site import ProbeSite
from tests.support.probe import folds_of, grouped


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), min_size=1, max_size=80))
def test_a_group_lies_in_one_fold(rows):
    labels, groups = torch.tensor(rows).T
    groups = groups.unique(return_inverse=True)[1]

    folds = folds_of(grouped(labels, groups))

    assert ((folds >= 0) & (folds < FOLDS)).all()
    assert len((groups * FOLDS + folds).unique()) == len(groups.unique())


@given(counts=st.lists(st.integers(1, 40), min_size=1, max_size=4), least=st.integers(1, 6))
def test_a_class_is_spread_evenly_over_as_many_folds_as_keep_the_minimum(counts, least):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))

    folds = folds_of(SiteLabels.plain(labels), min_images=least)

    for label, count in enumerate(counts):
        sizes = folds[labels == label].unique(return_counts=True)[1]
        assert len(sizes) == min(FOLDS, max(1, count // least))
        assert sizes.max() - sizes.min() <= 1


def test_one_more_image_moves_few_others():
    before, after = (folds_of(SiteLabels.plain(torch.zeros(n, dtype=int))) for n in (500, 501))
    assert (before != after[:500]).sum() < FOLDS


def test_a_group_that_other_sites_hold_has_the_same_fold_at_each():
    folds = [
        folds_of(SiteLabels.plain(torch.arange(images) % classes), shared=range(6))[:6]
        for images, classes in ((7, 2), (40, 3))
    ]
    assert torch.equal(*folds)


def test_groups_that_other_sites_hold_are_not_left_under_the_minimum():
    folds = folds_of(SiteLabels.plain(torch.zeros(17, dtype=int)), shared=range(3), min_images=5)
    assert folds.unique(return_counts=True)[1].min() >= 5


def test_the_minimum_counts_only_a_groups_images_with_that_label():
    labels, groups = torch.tensor([0] * 6 + [1] * 24), torch.arange(30) % 6
    folds = folds_of(grouped(labels, groups), min_images=5)
    assert len(folds[labels == 0].unique()) == 1


def test_an_image_that_is_not_trained_on_takes_the_fold_of_its_group_or_else_none():
    labels = grouped(torch.tensor([0, 1, 0, 1]), torch.tensor([0, 1, 0, 2]))

    folds = folds_of(labels, trained=2)

    assert (folds[2], folds[3]) == (folds[0], FOLDS)


@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 2), st.integers(0, 14)), min_size=1),
        min_size=2,
        max_size=4,
    ),
    st.integers(1, 8),
)
def test_over_all_sites_no_fold_has_some_images_of_a_label_but_fewer_than_the_minimum(sites, least):
    def cells(images, label_folds):
        given_labels, groups = torch.tensor(images).T
        groups = groups.unique(return_inverse=True)[1]
        labels = grouped(given_labels, groups)
        lots = group_lots(groups, [f"{len(images)} {n}" for n in range(len(images))])
        folds = deal_folds(labels, lots, trained=len(images), label_folds=label_folds)
        features = torch.empty(len(images), 0)
        return ProbeSite(features, labels, folds, len(images), 3, least, label_folds).cells()

    label_folds, before = torch.full((3,), FOLDS), None
    while before is None or not label_folds.equal(before):
        total = sum(cells(each, label_folds) for each in sites)
        before, label_folds = label_folds, fewer_folds(label_folds, total, least)

    assert ((total == 0) | (total >= least)).all()
    assert least > 1 or total.sum() == sum(map(len, sites))


def test_images_that_a_review_moves_into_or_out_of_a_rare_class_stay_in_the_sums():
    before = torch.tensor([0] * 50 + [1] * 6 + [2] * 2)
    now = torch.tensor([1] * 12 + [0] * 38 + [1] * 6 + [0] * 2)
    reviewed = Reviewed(now != before, before, torch.zeros(58, dtype=torch.bool))
    labels = replace(SiteLabels.plain(before), given=now, reviewed=reviewed)
    label_folds, lots = (
        torch.tensor([FOLDS, 3, 0]),
        group_lots(labels.groups, list(map(str, range(58)))),
    )

    folds = deal_folds(labels, lots, trained=58, label_folds=label_folds)

    cells = ProbeSite(torch.empty(58, 0), labels, folds, 58, 3, 5, label_folds).cells()
    assert (cells[:, 1].tolist(), int(cells.sum())) == ([6, 6, 6, 0, 0], 58)
