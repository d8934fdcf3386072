"""`fedltf predict`: a table of labels for image files."""

import sys
from collections.abc import Sequence
from pathlib import Path

from fedltf.classifier import load_model
from fedltf.saved_model.output import refuse_image_or_model, write_out
from fedltf_core.images.files import image_files
from fedltf_core.storage.spreadsheet import as_path, as_text, csv_text


def predict_files(model: Path, paths: Sequence[Path], out: Path | None) -> None:
    """Write a CSV with a row for each image, to `out` or else to standard output."""
    if out:
        refuse_image_or_model(out, ".csv")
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
    write_out(out, text)
    print(f"Wrote {len(rows)} predictions to {out}", file=sys.stderr)
