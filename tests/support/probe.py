"""Sites of Gaussian clusters, and the probe over them without a network."""

from dataclasses import replace

import torch

from fedltf_core.probe.fit import Options, fit_probe
from fedltf_core.probe.labels import SiteLabels, deal_folds, group_lots
from fedltf_core.probe.site import Estimate, ProbeSite

WIDTH = 16


def clusters(true, distance, seed=0):
    draws = torch.Generator().manual_seed(seed)
    return distance * torch.eye(WIDTH)[true] + torch.randn(len(true), WIDTH, generator=draws)


def labelled_by(transition_matrix, true, seed=0):
    draws = torch.Generator().manual_seed(seed)
    return torch.multinomial(transition_matrix[true], 1, generator=draws)[:, 0]


def symmetric(classes, rate):
    return torch.eye(classes).lerp((1 - torch.eye(classes)) / (classes - 1), rate)


def grouped(labels, groups):
    return replace(SiteLabels.plain(labels), groups=groups, named_groups=groups)


def folds_of(labels, **options):
    lots = group_lots(labels.groups, [str(group) for group in labels.groups.tolist()])
    return deal_folds(labels, lots, **{"trained": len(labels.given), **options})


def site_of(features, labels, classes, **options):
    labels = SiteLabels.plain(labels) if isinstance(labels, torch.Tensor) else labels
    folds = folds_of(labels, min_images=options.get("min_images", 1))
    return ProbeSite(features, labels, folds, len(features), classes, **options)


def federated(sites, **options):
    def ask(name, question, shapes):
        answers = [site.answer(name, question) for site in sites]
        assert {key: tuple(x.shape) for key, x in answers[0].items()} == shapes
        return {key: sum(each[key].double() for each in answers) for key in shapes}

    features, classes = sites[0].features.shape[1], sites[0].classes
    return fit_probe(ask, Options(features, classes, len(sites), **options))


def predicted(probe, features):
    layer = probe.layer()
    return (features @ layer["weight"].T + layer["bias"]).argmax(dim=1)


def estimate_of(logits, transition_matrix, images):
    """Describe a probe with those logits, at a site whose classes are even."""
    even = torch.ones(len(transition_matrix))
    fields = even / even.sum(), transition_matrix, 0 * even, even.bool()
    return Estimate(logits, *fields, torch.tensor(images), torch.tensor(False))
