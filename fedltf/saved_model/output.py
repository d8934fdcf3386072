"""Write what a command's --out names, without costing the user an image or a model."""

from pathlib import Path

from fedltf_core.errors import DataError
from fedltf_core.images.formats import SUPPORTED_SUFFIXES
from fedltf_core.storage.files import AS_USUAL, atomic_write


def refuse_image_or_model(out: Path, suffix: str, option: str = "--out") -> None:
    """Refuse a path that names an image or a model. `suffix` is the one to suggest."""
    if out.suffix.lower() in {*SUPPORTED_SUFFIXES, ".safetensors"}:
        raise DataError(f"{option} {out} names an image or a model. Name a {suffix} file.")


def write_out(out: Path, content: str | bytes, option: str = "--out", mode: int = AS_USUAL) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        if out.exists() and not out.is_file():  # A pipe or a device must not be renamed over.
            out.write_bytes(data)
        else:
            with atomic_write(out.resolve(), mode) as temporary:
                temporary.write_bytes(data)
    except OSError as error:
        raise DataError(
            f"{option} {out} cannot be written ({error.strerror}). Name another file."
        ) from error
