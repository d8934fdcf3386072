"""What the probe made of a site's labels. It stays at the site, for stage 3 and the suspects."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from client_app.site.folder import SiteFolder
from fedltf_core.errors import DataError
from fedltf_core.label_noise.transition_matrix import posterior
from fedltf_core.storage.files import read_tensors, write_tensors

# Not among the working files: a run that is stopped while it closes lists the suspects again.
_FILE = "opinion.safetensors"


@dataclass(frozen=True)
class ProbeEstimate:
    """All on the CPU.

    Attributes:
        logits: For the site's images, in order.
        offsets: What training adds to a network's logits, for the site's own mix of classes.
        confusion: The site's.
        can_judge: The noise was learnt, and no image's logits were fitted to its own label.
    """

    logits: Tensor
    offsets: Tensor
    confusion: Tensor
    can_judge: bool

    @classmethod
    def kept_in(cls, folder: SiteFolder) -> Self | None:
        try:
            tensors, notes = read_tensors(folder.root / _FILE)
        except DataError:
            return None
        return cls(**tensors, can_judge=notes["can_judge"] == str(True))

    def keep(self, folder: SiteFolder) -> None:
        tensors = {"logits": self.logits, "offsets": self.offsets, "confusion": self.confusion}
        write_tensors(folder.root / _FILE, tensors, {"can_judge": str(self.can_judge)})

    def chances(self, labels: Tensor) -> Tensor:
        """Return the chances of each class for the first images, which have these labels."""
        return posterior(self.logits[: len(labels)], labels, self.confusion)
