"""`fedltf predict`: a table of labels for image files."""

import sys
from collections.abc import Sequence
from pathlib import Path

from fedltf.classifier import load_model
from fedltf.saved_model.output import refuse_image_or_model, write_out
from fedltf_core.errors import SettingsError
from fedltf_core.images.files import image_files
from fedltf_core.storage.spreadsheet import as_path, as_text, csv_text


def predict_files(
    model: Path,
    paths: Sequence[Path],
    out: Path | None,
    *,
    probabilities: bool = False,
    min_confidence: float | None = None,
) -> None:
    """Write a CSV with a row for each image, to `out` or else to standard output.

    `probabilities` adds a column for each class. Below `min_confidence` the label is left blank.
    """
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise SettingsError(
            f"--min-confidence {min_confidence:g} is not a probability. "
            "Give a number from 0 to 1, such as 0.8."
        )
    if out:
        refuse_image_or_model(out, ".csv")
    classifier = load_model(model, device="auto")
    files = image_files(paths)
    header = ["path", "label", "confidence"]
    if probabilities:
        # The prefix keeps a class's name from being a formula, or another column's name.
        header += [f"probability_{name}" for name in classifier.classes]
    rows, blanks = [], 0
    for file, probs in zip(files, classifier.predict_proba(files), strict=True):
        label, confidence = as_text(classifier.classes[probs.argmax()]), f"{probs.max():.4f}"
        if float(confidence) < (min_confidence or 0):  # As printed, so that the columns agree.
            label, blanks = "", blanks + 1
        by_class = [f"{each:.4f}" for each in probs] if probabilities else []
        rows.append([as_path(str(file)), label, confidence, *by_class])
    text = csv_text(header, rows)
    if out is None:
        sys.stdout.write(text)
    else:
        write_out(out, text)
        print(f"Wrote {len(rows)} predictions to {out}", file=sys.stderr)
    if min_confidence is not None:
        print(
            f"Left {blanks:,} of {len(rows):,} labels blank: confidence below {min_confidence:g}.",
            file=sys.stderr,
        )
