"""What the probe made of a site's labels. It stays at the site, for stage 3 and the suspects."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from client_app.site_folder import SiteFolder
from fedltf_core.confusion import posterior

_KEPT_AS = "probe-opinion", 0  # No phase can have this name.


@dataclass(frozen=True)
class Opinion:
    """All on the CPU.

    Attributes:
        logits: For each of the site's images, from a probe that was fitted without it.
        offsets: What the site's own mix of classes adds to any logits.
        confusion: The site's.
    """

    logits: Tensor
    offsets: Tensor
    confusion: Tensor

    @classmethod
    def kept_in(cls, folder: SiteFolder) -> Self | None:
        arrays = folder.state(*_KEPT_AS)
        return cls(**{name: torch.from_numpy(a) for name, a in arrays.items()}) if arrays else None

    def keep(self, folder: SiteFolder) -> None:
        arrays = {name: values.contiguous().numpy() for name, values in vars(self).items()}
        folder.keep_state(*_KEPT_AS, arrays, fallbacks=())

    def chances(self, labels: Tensor) -> Tensor:
        """Return the chances of each class for the first images, which have these labels."""
        return posterior(self.logits[: len(labels)] + self.offsets, labels, self.confusion)
