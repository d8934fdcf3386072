"""What the coordinator's own records of a run of fedltf_plus give away.

Three sites hold 724, 356 and 91 of CIFAR-10's images, with CIFAR-10N's `worst` labels. The
coordinator has those images, as many others, and the public backbone. It attacks what it received.
"""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from benchmarks.measure import machine, verdict
from benchmarks.privacy import attacks
from benchmarks.privacy.gradients import Secrets, accuracies, watching_the_sites
from benchmarks.privacy.recording import Exchanged, Seen, first_round, recorded_run
from benchmarks.user_data.image_sets import CLASSES, Cifar, ImageSet
from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.sources import load_dataset
from fedltf_core.events import listening
from fedltf_core.hardware import Hardware
from fedltf_core.privacy import bounded_sums
from fedltf_core.privacy.releases import CENTRE, RELEASES, site_sigmas, summed_sigmas
from fedltf_core.probe.labels import SiteLabels
from fedltf_core.probe.site import ProbeSite, Question
from fedltf_core.storage.feature_cache import FeatureCache
from fedltf_core.storage.model_file import MODEL_FILE, read_model
from fedltf_core.wire.protocol import ProbeOptions, Statistics
from fedltf_core.wire.weights import digest, pack
from server_app.records.run_folder import RunFolder

SITES = {"large": 724, "middle": 356, "small": 91}
RUN = (
    "method=fedltf_plus",
    "model=pretrained",
    "model.name=timm/resnet18.a1_in1k",
    "data.image_size=128",
    "data.channels=3",
    f"data.classes={','.join(CLASSES)}",
    "finetune.rounds=0",
    "device=cpu",
    "precision=fp32",
    "report.draw=false",
)
SECURE = "privacy.secure_aggregation=true"


@dataclass(frozen=True)
class Pool:
    """The images that the coordinator asks about. `sites` is "" for one that no site has."""

    features: attacks.Floats
    labels: NDArray[np.int64]
    sites: NDArray[np.str_]

    @property
    def is_member(self) -> NDArray[np.bool_]:
        return np.asarray(self.sites != "")


def write_images(cifar: Cifar, folder: Path, seed: int) -> None:
    """Write the sites' images, and as the server's test set as many of the same kind."""
    human, count = cifar.human_labels("worst"), sum(SITES.values())
    paths = np.random.default_rng(seed).choice(sorted(human), 2 * count, replace=False)
    labels = np.array([human[path] for path in paths])
    sites = np.repeat(list(SITES), list(SITES.values()))
    held, others = slice(count), slice(count, None)
    images = ImageSet(
        cifar.images, paths[held], labels[held], labels[held], sites, paths[others], labels[others]
    )
    images.write(folder)


def pool_of(run: Path) -> Pool:
    """Compute every image's features, as anyone with the backbone can."""
    dataset = load_dataset(RunFolder(run).read_settings().data)
    network, spec = read_model(run / MODEL_FILE)
    hardware, splits = Hardware(torch.device("cpu"), bf16=False), (dataset.train, dataset.test)
    features = [
        FeatureCache(cache_folder(), spec).features(
            split.images,
            [] if split.digests is None else list(split.digests),
            backbone=lambda: hardware.place(network).backbone,
            weights_digest=digest(pack(network.backbone)),
            hardware=hardware,
        )
        for split in splits
    ]
    assert dataset.train.sites is not None
    return Pool(
        torch.cat(features).double().numpy(),
        np.concatenate([split.labels for split in splits]),
        np.array([*dataset.train.sites, *[""] * len(dataset.test)]),
    )


def probe_sums(messages: Sequence[Exchanged]) -> Seen:
    """Return the probe's first sums, with each label's sum of features as `by_label`.

    The first gradient is taken at W = 0, where it is a known mixture of those sums.
    """
    moments, gradient = (first_round(messages, f"ridge_{name}") for name in ("moments", "gradient"))
    question = Question(**{k: torch.tensor(x) for k, x in gradient.models["question"].items()})
    classes, centre = len(CLASSES), question.centre.double().numpy()
    # One made-up image for each label, with that label as its features, gives the mixture.
    unit = replace(question, layers=torch.zeros(classes + 1, *question.layers.shape[1:]))
    site = ProbeSite(
        torch.eye(classes),
        SiteLabels.plain(torch.arange(classes)),
        torch.zeros(classes).long(),
        classes,
        classes,
    )
    found = site.gradient(replace(unit, centre=torch.zeros(classes)))["gradient"][:-1, -1, 0]
    mixture = np.column_stack([found.double().numpy(), np.ones(classes)])

    def with_labels(first: Statistics, second: Statistics) -> Statistics:
        by_class = second["gradient"][:, -1, 0]
        mixed = np.column_stack([by_class[:-1] + np.outer(centre, by_class[-1]), first["features"]])
        return {**first, "by_label": np.linalg.lstsq(mixture.T, mixed.T, rcond=None)[0].T}

    by_site = {s: with_labels(x, gradient.by_site[s]) for s, x in moments.by_site.items()}
    return replace(moments, by_site=by_site, total=with_labels(moments.total, gradient.total))


def in_the_clear(seen: Seen, pool: Pool) -> dict[str, bool]:
    aucs, read = list[float](), 0
    for site, sums in seen.by_site.items():
        auc, labels = _attack(f"{site} site", sums, pool, pool.sites == site)
        aucs, read = [*aucs, auc], read + labels
    members = int(pool.is_member.sum())
    print(f"  in all, {read:,} of {members:,} labels are read from single images")
    _site_guesses(seen, pool)
    return {
        "in the clear, each site's membership AUC is 0.98 or more": round(min(aucs), 2) >= 0.98,
        "in the clear, 99% of the labels are read": read / members >= 0.99,
    }


def from_gradients(messages: Sequence[Exchanged], secrets: Sequence[Secrets]) -> float:
    """Print how well the sites are found. Return what a tenth of the images gains on the sizes."""
    found = {"a tenth": accuracies(messages, secrets, 10), "all": accuracies(messages, secrets, 1)}
    for held, (untold, told) in found.items():
        print(
            f"  from the gradients and {held} of the images, the site of {untold:.1%} is found, "
            f"and of {told:.1%} if the sites' matrices and cuts are known",
            flush=True,
        )
    return found["a tenth"][0] - max(SITES.values()) / sum(SITES.values())


def private_auc(messages: Sequence[Exchanged], pool: Pool) -> float:
    """Attack all the releases together: the totals, or each site's own without secure sums."""
    privacy, scores = messages[0].order.settings.privacy, np.zeros(len(pool.sites))
    # Outsiders are dealt to the sites at random, as the members were. They are listed by class, and
    # dealt in that order they would meet other parts of the noise than a site's members do.
    tried_at = pool.sites.copy()
    tried_at[~pool.is_member] = np.random.default_rng(0).permutation(pool.sites[pool.is_member])
    for task in RELEASES:
        seen = first_round(messages, task)
        if privacy.secure_aggregation:
            sigmas, releases = summed_sigmas(task, privacy, len(SITES)), [(list(SITES), seen.total)]
        else:
            sigmas = site_sigmas(task, privacy, None)
            releases = [([site], sums) for site, sums in seen.by_site.items()]
        for sites, released in releases:
            rows = np.flatnonzero(np.isin(tried_at, sites))
            sums_of = partial(_exact_sums, seen, pool.features[rows], pool.labels[rows])
            scores[rows] += attacks.by_likelihood_ratio(
                released, sigmas, sums_of, pool.is_member[rows]
            )
    return float(roc_auc_score(pool.is_member, scores))


def _exact_sums(
    seen: Seen, features: attacks.Floats, labels: NDArray[np.int64], rows: NDArray[np.intp]
) -> Statistics:
    """Work out what these rows add to a release, from what the coordinator sent with its order."""
    images, given, options = (
        torch.tensor(features[rows]),
        torch.tensor(labels[rows]),
        seen.order.options,
    )
    alone = torch.arange(len(rows))
    if seen.order.task == CENTRE:
        return bounded_sums.centre_sums(images, alone)
    if isinstance(options, ProbeOptions):
        return bounded_sums.ridge_sums(
            images, given, alone, torch.tensor(options.centre), len(CLASSES)
        )
    weight, bias = torch.tensor(seen.models["head"]["float32"]).tensor_split([-len(CLASSES)])
    return bounded_sums.vote_sums(images, given, alone, weight.view(len(CLASSES), -1), bias)


def _attack(what: str, sums: Statistics, pool: Pool, held: NDArray[np.bool_]) -> tuple[float, int]:
    """Print all the attacks on one sum. Return the AUC and the labels of those on single images."""
    compared, features = held | ~pool.is_member, pool.features
    single, pooled = (
        float(roc_auc_score(held[compared], attack(sums, features)[compared]))
        for attack in (attacks.by_leverage, attacks.by_least_squares)
    )
    fitted = attacks.labels_by_fit(sums, features) == pool.labels
    solved = attacks.labels_by_least_squares(sums, features[held]) == pool.labels[held]
    print(
        f"  {what}, {held.sum():,} images\n"
        f"    from a single image: membership AUC {single:.3f}; {fitted[held].sum():,} labels "
        f"({fitted[held].mean():.1%}, and {fitted[~pool.is_member].mean():.1%} for other images)\n"
        f"    from the whole pool: membership AUC {pooled:.3f}; {solved.sum():,} labels"
    )
    return single, int(fitted[held].sum())


def _site_guesses(seen: Seen, pool: Pool) -> None:
    """Knowing which images the sites have between them, say where each is."""
    features, sites = pool.features[pool.is_member], pool.sites[pool.is_member]
    scores = {name: attacks.by_least_squares(x, features) for name, x in seen.by_site.items()}
    guesses = np.array(list(scores))[np.argmax(list(scores.values()), axis=0)]
    accuracy = float((guesses == sites).mean())
    aucs = [float(roc_auc_score(sites == name, each)) for name, each in scores.items()]
    print(
        f"  the site of {accuracy:.1%} of the images is told from the sites' own replies, and of "
        f"{max(SITES.values()) / len(sites):.1%} from their sizes; AUC by site "
        + ", ".join(f"{auc:.3f}" for auc in aucs)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="CIFAR-10's train/ and test/")
    parser.add_argument("--labels", type=Path, required=True, help="cifar10n-worst.csv.gz")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--seed", type=int, default=0, help="draws the images")
    parser.add_argument("--draws", type=int, default=5, help="private runs, each with new noise")
    arguments = parser.parse_args()
    os.environ["FEDLTF_CACHE"] = str(arguments.out.resolve() / "cache")
    out = arguments.out.resolve() / f"leakage-{arguments.seed}"
    shutil.rmtree(out / "runs", ignore_errors=True)
    if not (out / "images").exists():
        write_images(Cifar(arguments.images, [arguments.labels]), out, arguments.seed)
    run = (*RUN, "data=sites", f"data.path={out / 'images'}", f"data.test={out / 'test'}")
    print(machine(), flush=True)
    targets: dict[str, bool] = {}

    def recorded(name: str, *overrides: str) -> list[Exchanged]:
        with listening(lambda _: None):
            return recorded_run(out / "runs" / name, *run, *overrides)

    print("In the clear", flush=True)
    clear, pool = probe_sums(recorded("clear")), pool_of(out / "runs" / "clear")
    targets |= in_the_clear(clear, pool)
    for name, more in (
        ("by default", ()),
        ("with weigh_sites=false", ("probe.weigh_sites=false",)),
    ):
        print(f"With secure sums, {name}", flush=True)
        with watching_the_sites() as secrets:
            messages = recorded(f"secure-{len(more)}", SECURE, *more)
        _attack("the total", (seen := probe_sums(messages)).total, pool, pool.is_member)
        _site_guesses(seen, pool)
        gain = from_gradients(messages, list(secrets.values()))
        targets[
            f"{name}, a tenth of the images tells their sites within 5 points of their sizes"
        ] = gain <= 0.05
    print("At epsilon 1, by a coordinator that knows every other image and all the labels")
    for name, secure in (("with", (SECURE,)), ("without", ())):
        aucs = [
            private_auc(recorded(f"private-{name}-{draw}", "privacy.epsilon=1", *secure), pool)
            for draw in range(arguments.draws)
        ]
        each = ", ".join(f"{auc:.3f}" for auc in aucs)
        print(f"  {name} secure sums: membership AUC {fmean(aucs):.3f} ({each})", flush=True)
        targets[f"at epsilon 1 {name} secure sums, the AUC is at most 0.60"] = fmean(aucs) <= 0.6
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
