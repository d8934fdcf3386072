"""Measure what a report needs from a completed run's models and data."""

import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from fedltf_core.data.dataset import Dataset, Labels, Split
from fedltf_core.data.shares import split_among_sites
from fedltf_core.hardware import Hardware
from fedltf_core.models import Network
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.model_file import MODEL_FILE, read_model
from fedltf_core.wire.weights import digest, pack
from server_app.records.run_folder import Diagnostics, Embedding, RunFolder

_PERPLEXITY, _COMPONENTS, _FEWEST_POINTS = 30, 50, 8
_STEPS = 750  # Of the usual 1,000: t-SNE is most of a report's time.


def measure(
    folder: RunFolder,
    settings: Settings,
    dataset: Dataset,
    device: torch.device,
    predicted: Tensor | None = None,
    features: Mapping[str, Tensor] | None = None,
) -> None:
    """Add what needs a completed run's models and the data.

    `predicted` spares a pass over the test set, if the final model has just made one. So do the
    test images' `features`, by the digest of the backbone that gave them.
    """
    diagnostics, classes = Diagnostics.of(folder), len(dataset.classes)
    shares = {} if settings.sites_bring_data else split_among_sites(dataset, settings)

    def counts(labels: Labels) -> list[int]:
        return list(dataset.target.per_class(labels).values())

    diagnostics.given_counts = diagnostics.given_counts or {
        n: counts(s.given_labels) for n, s in shares.items()
    }
    if any(share.noise_rate is not None for share in shares.values()):
        diagnostics.true_counts = {
            name: counts(share.true_labels) for name, share in shares.items()
        }
    if len(test := dataset.test) and dataset.target.exclusive:
        hardware = Hardware(device, bf16=False)
        if predicted is None:
            network = hardware.place(read_model(folder.path / MODEL_FILE)[0])
            predicted = hardware.outputs(network, test.images).argmax(dim=1)
        pairs = test.labels * classes + predicted.numpy()
        diagnostics.confusion = (
            np.bincount(pairs, minlength=classes**2).reshape(classes, -1).tolist()
        )
        diagnostics.embeddings = _embeddings(folder, settings, test, hardware, features or {})
    diagnostics.measured = True
    diagnostics.write(folder.diagnostics)


def _embeddings(
    folder: RunFolder,
    settings: Settings,
    test: Split,
    hardware: Hardware,
    known: Mapping[str, Tensor],
) -> list[Embedding]:
    # The same images for every run, so that pictures compare.
    rows = np.sort(np.random.default_rng(0).permutation(len(test))[: settings.report.tsne_images])
    if len(rows) < _FEWEST_POINTS:
        return []
    shown, by_backbone = test.take(rows), dict[str, Embedding]()
    for name, network in _phase_models(folder, settings):
        if (key := digest(pack(network.backbone))) not in by_backbone:
            features = (
                known[key][rows]
                if key in known
                else hardware.outputs(hardware.place(network.backbone), shown.images)
            )
            by_backbone[key] = Embedding(
                phases=[], points=_tsne(features), labels=shown.labels.tolist()
            )
        by_backbone[key].phases.append(name)
    return list(by_backbone.values())


def _phase_models(folder: RunFolder, settings: Settings) -> Iterator[tuple[str, Network]]:
    for name, phase in settings.phases.items():
        if phase.rounds and (file := folder.phase_model(name)).is_file():
            yield name, read_model(file)[0]


def _tsne(features: Tensor) -> list[tuple[float, float]]:
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    values = features.nan_to_num(0, 0, 0).double().numpy()
    if not values.std(axis=0).any():  # A collapsed encoder.
        return [(0, 0)] * len(values)
    with warnings.catch_warnings(action="ignore"):
        reduced = PCA(min(_COMPONENTS, *values.shape), random_state=0).fit_transform(values)
        perplexity = min(_PERPLEXITY, (len(values) - 1) / 3)
        layout = TSNE(perplexity=perplexity, max_iter=_STEPS, init="pca", random_state=0)
        points = layout.fit_transform(reduced)
    return [(round(x, 2), round(y, 2)) for x, y in points.tolist()]
