"""Train on an encoder as a protocol says: centrally, and on clean labels."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedltf.saved_model.evaluation_protocols import PROTOCOLS
from fedltf_core.data.dataset import Dataset, Labels, Rows
from fedltf_core.events import Event, emit
from fedltf_core.hardware import choose_hardware, keep_freed_memory
from fedltf_core.models import Network
from fedltf_core.models.standard_scale import adapt_to_raw, standard_scale
from fedltf_core.seeds import derive_seed, numpy_generator, seeded_initialisation
from fedltf_core.settings.phases import PhaseSettings, ProbeSettings
from fedltf_core.settings.schema import Settings
from fedltf_core.training.loop import RowLearner, train_locally


def train_centrally(network: Network, dataset: Dataset, protocol: str, settings: Settings) -> int:
    """Give the network a new last layer and train it in place. Return how many images it saw."""
    protocol_spec, train = PROTOCOLS[protocol], dataset.train
    phase, hardware = (
        settings.phases[protocol_spec.phase],
        choose_hardware(settings.device, settings.precision),
    )
    assert isinstance(phase, PhaseSettings)
    if protocol_spec.share < 1:
        generator = numpy_generator(settings.seed, "protocol", protocol)
        train = train.take(balanced_rows(train.labels, protocol_spec.share, generator))
    labels = torch.tensor(train.labels, device=hardware.device)
    keep_freed_memory()

    def fit(module: nn.Module, logits: Callable[[Tensor], Tensor]) -> None:
        for number in range(1, phase.rounds + 1):
            emit(Event("tick", f"Protocol {protocol}", (number - 1) / phase.rounds))
            train_locally(
                RowLearner(
                    module, lambda rows: cross_entropy(logits(rows), labels[rows], reduction="none")
                ),
                images=len(train),
                settings=phase,
                round_number=number,
                generator=torch.Generator().manual_seed(
                    derive_seed(settings.seed, protocol, number)
                ),
            )

    def through_all_layers(rows: Tensor) -> Tensor:
        return hardware.forward(
            network, hardware.pixels(torch.from_numpy(train.images[rows.numpy()]))
        )

    with seeded_initialisation(settings.seed, "protocol", protocol):
        network.head = nn.Linear(network.features, len(dataset.classes))
        hardware.place(network)
        if not isinstance(phase, ProbeSettings):
            fit(network, through_all_layers)
            return len(train)
    features = hardware.outputs(network.backbone, train.images).to(hardware.device)
    if phase.standardise:
        centre = features.mean(dim=0)
        scale = standard_scale(float((features - centre).square().sum(dim=1).mean()))
        features = (features - centre) / scale
    fit(network.head, lambda rows: network.head(features[rows]))
    if phase.standardise:
        adapt_to_raw(network.head, centre, scale)
    return len(train)


def balanced_rows(labels: Labels, fraction: float, generator: np.random.Generator) -> Rows:
    """Draw that fraction of the rows, as many from each class as from any other that has enough."""
    classes = np.unique(labels)
    per_class = max(1, round(fraction * len(labels) / len(classes)))
    drawn = [
        generator.permutation(np.flatnonzero(labels == label))[:per_class] for label in classes
    ]
    return np.sort(np.concatenate(drawn))
