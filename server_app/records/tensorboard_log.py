"""metrics.jsonl again, for TensorBoard."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedltf_core.extras import import_extra

_OURS = ".fedltf"
_NOT_MEASURES = ("format_version", "round")


def require_tensorboard() -> None:
    import_extra("tensorboard", "tensorboard")


class TensorBoardLog:
    """Starts from the rounds that still count, so a resume leaves no round in it twice."""

    def __init__(self, folder: Path, lines: Iterable[Mapping[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in folder.glob(f"*{_OURS}"):
            earlier.unlink()
        self._writer, self._step = SummaryWriter(str(folder), filename_suffix=_OURS), 0
        for line in lines:
            self.add(line)

    def add(self, line: Mapping[str, Any]) -> None:
        self._step += 1
        for name, value in line.items():
            if isinstance(value, int | float) and name not in _NOT_MEASURES:
                tag = name if name == "test_accuracy" else f"{line['phase']}/{name}"
                self._writer.add_scalar(tag, value, self._step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
