"""The methods do to real wrong labels what they are meant to. Only the tests see the truth."""

import numpy as np
import pytest
import torch

import fedltf
from client_app.job import Job, SiteState
from client_app.job.training_set import TrainingSet
from client_app.tasks import feddual
from client_app.tasks import fedltf as finetune
from fedltf_core import losses as coteaching
from fedltf_core.data.shares import split_among_sites
from fedltf_core.data.sources import load_dataset
from tests.support.runs import NO_REPORT, settings_for

pytestmark = pytest.mark.slow

# Small images keep this quick, and still teach the network something.
DATA = ("device=cpu", NO_REPORT, "data.image_size=8", "data.test_images=20")
PER_SITE = ("noise=per_site", "noise.exact=true", "noise.least=0.7", "partition.sites=5")
UNIFORM = ("noise.rate=0.4", "partition.sites=2", "data.train_images=800")


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """Run, and tell a spy the true labels of the batch or site that is being worked on."""

    class Watch:
        def run(self, *overrides):
            settings = settings_for(*DATA, *overrides)
            self.shares = split_among_sites(load_dataset(settings.data), settings)
            return fedltf.run(*DATA, *overrides, f"output_dir={tmp_path}").summary

        def truth(self):
            return torch.from_numpy(self.shares[self.order.site].true_labels)[self.rows]

    watch, honest, new_job = Watch(), TrainingSet.labels, Job.__init__

    def noting_order(job, order, *rest):
        watch.order = order
        new_job(job, order, *rest)

    def labels(train_set, rows):
        watch.rows, watch.given = rows, honest(train_set, rows)
        return watch.given.clone()

    monkeypatch.setattr(Job, "__init__", noting_order)
    monkeypatch.setattr(TrainingSet, "labels", labels)
    return watch


def assert_finds_the_noisy_sites(summary):
    noisy = [site["noise_rate"] > 0 for site in summary["sites"]]
    assert sum(noisy) == 2
    assert [site["judged_noisy"] for site in summary["sites"]] == noisy


def test_fednoro_finds_the_noisy_sites(watched):
    rounds = ("warmup.rounds=4", "train.rounds=1", "data.train_images=1500")
    assert_finds_the_noisy_sites(watched.run("method=fednoro", *PER_SITE, *rounds))


def test_fedcorr_finds_the_noisy_sites_and_each_relabelling_lowers_their_noise(
    watched, monkeypatch
):
    wrong, trained, honest = {}, {}, SiteState.save

    def save(site, state):
        truth = watched.shares[site.order.site].true_labels
        wrong.setdefault(site.order.phase, {})[site.order.site] = (state["labels"] != truth).mean()
        trained.setdefault(site.order.task, set()).add(site.order.site)
        honest(site, state)

    monkeypatch.setattr(SiteState, "save", save)
    rounds = ("finetune.rounds=3", "train.rounds=1")
    summary = watched.run("method=fedcorr", *PER_SITE, *rounds, "data.train_images=3000")

    assert_finds_the_noisy_sites(summary)
    for site in summary["sites"]:
        name, before = site["name"], site["noise_rate"]
        assert (name in trained["fedcorr_finetune"]) == (before == 0)
        if before:
            assert before > wrong["preprocess"][name] > wrong["finetune"][name]
        assert wrong["train"][name] == wrong["finetune"][name] <= 0.7 * before


@pytest.mark.parametrize("method", ["coteaching", "fedcores", "fedpcores", "fedknn", "fedtwinknn"])
def test_the_images_that_are_kept_are_cleaner_than_the_rest(watched, monkeypatch, method):
    module, seen = coteaching if method == "coteaching" else feddual, []
    honest = module.mask_losses

    def mask_losses(losses, kept):
        if watched.order.round == 4:
            seen.append(torch.stack([kept, watched.given != watched.truth()]))
        return honest(losses, kept)

    monkeypatch.setattr(module, "mask_losses", mask_losses)
    watched.run(f"method={method}", *UNIFORM, "train.rounds=4")

    kept, wrong = torch.cat(seen, dim=1)
    assert 0.2 < kept.float().mean() < 0.9
    assert wrong[kept].float().mean() < 0.3 < 0.6 < wrong[~kept].float().mean()


def test_label_correction_lowers_the_noise(watched, monkeypatch):
    wrong, honest = [], finetune.relabelled

    def relabelled(logits, labels, above):
        corrected = honest(logits, labels, above=above)
        wrong.append((corrected != watched.truth()).float().mean())
        return corrected

    monkeypatch.setattr(finetune, "relabelled", relabelled)
    watched.run(
        "method=fedltf_label_correction", *UNIFORM, "pretrain.rounds=0", "finetune.rounds=1"
    )

    assert np.mean(wrong) < 0.4 - 0.02
