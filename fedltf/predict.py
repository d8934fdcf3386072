"""`fedltf predict`: a table of labels for image files."""

import sys
from collections.abc import Sequence
from pathlib import Path

from fedltf.classifier import load_model
from fedltf_core.errors import DataError
from fedltf_core.files import write_text
from fedltf_core.images import IMAGE_SUFFIXES, image_files
from fedltf_core.spreadsheet import as_path, as_text, csv_text


def predict_files(model: Path, paths: Sequence[Path], out: Path | None) -> None:
    if out and out.suffix.lower() in {*IMAGE_SUFFIXES, ".safetensors"}:
        raise DataError(f"--out {out} names an image or a model. Name a .csv file.")
    classifier = load_model(model, device="auto")
    files = image_files(paths)
    rows = [
        [as_path(str(file)), as_text(classifier.classes[row.argmax()]), f"{row.max():.4f}"]
        for file, row in zip(files, classifier.predict_proba(files), strict=True)
    ]
    text = csv_text(["path", "label", "confidence"], rows)
    if out is None:
        sys.stdout.write(text)
        return
    try:
        if out.exists() and not out.is_file():  # A pipe or a device must not be renamed over.
            out.write_text(text, encoding="utf-8")
        else:
            write_text(out.resolve(), text)
    except OSError as error:
        raise DataError(
            f"--out {out} cannot be written ({error.strerror}). Name another file."
        ) from error
    print(f"Wrote {len(rows)} predictions to {out}", file=sys.stderr)
