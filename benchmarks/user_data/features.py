"""The rivals' features: the same backbone as ours, through timm alone."""

from pathlib import Path

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from PIL import Image

from benchmarks.measure import HAS_BF16
from benchmarks.user_data.image_sets import Strings

BACKBONE, IMAGE_SIZE = "timm/resnet18.a1_in1k", 128
_BATCH = 100

Features = NDArray[np.float32]


class FeatureCache:
    """Keeps each image's pooled features in one file, so that none is computed twice."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._by_path: dict[str, Features] = {}

    def of(self, root: Path, paths: Strings) -> Features:
        """Return the features of the images at these paths, shape (images, 512)."""
        if not self._by_path and self._file.exists():
            with np.load(self._file) as stored:
                self._by_path = dict(zip(stored["paths"].tolist(), stored["features"], strict=True))
        if missing := [path for path in paths.tolist() if path not in self._by_path]:
            self._by_path |= zip(missing, _extract([root / path for path in missing]), strict=True)
            partial = self._file.with_suffix(".partial.npz")
            np.savez(partial, paths=list(self._by_path), features=list(self._by_path.values()))
            partial.replace(self._file)
        return np.stack([self._by_path[path] for path in paths.tolist()])


@torch.inference_mode()
def _extract(files: list[Path]) -> Features:
    model = timm.create_model(f"hf-hub:{BACKBONE}", pretrained=True, num_classes=0).eval()
    config = model.pretrained_cfg
    assert isinstance(config, dict)
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    batches = []
    for start in range(0, len(files), _BATCH):
        images = np.stack([_enlarged(file) for file in files[start : start + _BATCH]])
        pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
        with torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16):  # As precision=auto does.
            batches.append(model((pixels - mean) / std).float().numpy())
    return np.concatenate(batches)


def _enlarged(file: Path) -> NDArray[np.uint8]:
    with Image.open(file) as image:
        size = (IMAGE_SIZE, IMAGE_SIZE)
        return np.asarray(image.convert("RGB").resize(size, Image.Resampling.BICUBIC))
