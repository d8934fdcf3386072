"""What the probe made of a site's labels. It stays at the site, for stage 3 and the suspects."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from client_app.site.folder import SiteFolder
from fedltf_core.errors import DataError
from fedltf_core.label_noise.rare_classes import floor_rare_class_probs, rare_class_logit_adjustment
from fedltf_core.label_noise.transition_matrix import posterior
from fedltf_core.storage.files import read_tensors, write_tensors

# Not among the working files: a run that is stopped while it closes lists the suspects again.
_FILE = "opinion.safetensors"
_STORED_NAMES = {"logits": "logits", "logit_offsets": "offsets", "transition_matrix": "confusion"}


@dataclass(frozen=True)
class ProbeEstimate:
    """The probe's estimate of each image's class, and of the site's noise. All is on the CPU.

    Attributes:
        logits: For the site's images in order, shape (images, classes).
        logit_offsets: What training adds to a network's logits, for the site's own mix of classes;
            shape (classes,).
        transition_matrix: The site's T[class, label], shape (classes, classes).
        scores_labels: Whether it can list the suspects: the noise was learnt, and no image's
            logits were fitted to its own label.
        balanced: Whether the probe weighed each class alike.
    """

    logits: Tensor
    logit_offsets: Tensor
    transition_matrix: Tensor
    scores_labels: bool
    balanced: bool = False

    @classmethod
    def of(
        cls,
        logits: Tensor,
        labels: Tensor,
        transition_matrix: Tensor,
        *,
        rare: Tensor,
        prior_shift: Tensor | float = 0.0,
        scores_labels: bool,
        balanced: bool = False,
    ) -> Self:
        """Adjust a classifier's logits for the site's mix of classes, and for rare classes.

        Args:
            labels: Those that the site trains on, shape (labelled images,).
            rare: Marks the classes that the classifier hardly predicts, shape (classes,).
            prior_shift: The log of how much commoner each class is here, shape (classes,).
        """
        return cls(
            floor_rare_class_probs(rare, logits, labels) + prior_shift,
            prior_shift + rare_class_logit_adjustment(rare, labels),
            transition_matrix,
            scores_labels,
            balanced,
        )

    @classmethod
    def load(cls, folder: SiteFolder) -> Self | None:
        """Return None if the site has none, or it is damaged."""
        try:
            tensors, notes = read_tensors(folder.root / _FILE)
        except DataError:
            return None
        fields = {field: tensors[stored] for field, stored in _STORED_NAMES.items()}
        scores_labels, balanced = (notes.get(key) == str(True) for key in ("can_judge", "balanced"))
        return cls(**fields, scores_labels=scores_labels, balanced=balanced)

    def save(self, folder: SiteFolder) -> None:
        tensors = {stored: getattr(self, field) for field, stored in _STORED_NAMES.items()}
        notes = {"can_judge": str(self.scores_labels), "balanced": str(self.balanced)}
        write_tensors(folder.root / _FILE, tensors, notes)

    @property
    def shared_logits(self) -> Tensor:
        """The logits without the site's mix of classes, as the shared model gives them."""
        return self.logits - self.logit_offsets

    def probs(self, labels: Tensor) -> Tensor:
        """Return P(class | image, label) for the first images, which have these labels."""
        return posterior(self.logits[: len(labels)], labels, self.transition_matrix)
