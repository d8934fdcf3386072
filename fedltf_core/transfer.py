"""Half-precision replies: a site sends how its weights changed, in bf16.

Rounding the weights themselves would lose a small step altogether. The change keeps its size.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedltf_core.weights import Weights

HALVED, AS_BITS = "float32", "int16"  # NumPy has no bf16.


def halved(trained: Weights, sent: Weights) -> Weights:
    change = torch.from_numpy(trained[HALVED] - sent[HALVED]).bfloat16()
    return {**trained, HALVED: change.view(torch.int16).numpy()}


def restored(bits: NDArray[Any], sent: NDArray[Any]) -> NDArray[np.float32]:
    whole: NDArray[np.float32] = sent + torch.tensor(bits).view(torch.bfloat16).float().numpy()
    return whole
