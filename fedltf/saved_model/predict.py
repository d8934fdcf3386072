"""`fedltf predict`: a table of labels for image files."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedltf.classifier import load_model
from fedltf.saved_model.output import refuse_image_or_model, write_out
from fedltf_core.errors import DataError, RunError, SettingsError
from fedltf_core.images.formats import image_files
from fedltf_core.storage.spreadsheet import as_path, as_text, csv_text


def predict_files(
    model: Path,
    paths: Sequence[Path],
    out: Path | None,
    *,
    probabilities: bool = False,
    min_confidence: float | None = None,
    sensitivity: Sequence[str] = (),
    answer_all: bool = False,
    device: str = "auto",
) -> None:
    """Write a CSV with a row for each image, to `out` or else to standard output.

    The keywords are the command's options. Raises RunError at the end if a file was unreadable.
    """
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise SettingsError(
            f"--min-confidence {min_confidence:g} is not a probability. "
            "Give a number from 0 to 1, such as 0.8."
        )
    wanted = parse_sensitivities(sensitivity)
    if out:
        refuse_image_or_model(out, ".csv")
    classifier, files, problems = load_model(model, device=device), image_files(paths), {}

    def readable() -> Iterator[NDArray[np.uint8]]:
        for place, file in enumerate(files):
            try:
                yield classifier.pixels(file)
            except DataError as error:
                problems[place] = str(error)

    answers = iter(list(classifier.answers(readable(), wanted)))
    # The prefix keeps a class's name from being a formula, or another column's name.
    by_class = [f"probability_{name}" for name in classifier.classes if probabilities]
    rows, counts = [], Counter[str]()
    for place, file in enumerate(files):
        if place in problems:
            rows.append([as_path(str(file)), *[""] * (len(by_class) + 3), as_text(problems[place])])
            continue
        answer = next(answers)
        label = classifier.label(answer, answer_all=answer_all)
        confidence = f"{classifier.target.confidence(answer.probabilities, answer.number):.4f}"
        # As printed, so that the columns agree.
        is_unsure = float(confidence) < (min_confidence or 0) and not answer.is_alarm
        counts.update(unfamiliar=answer.is_unfamiliar, blank=label is None, unsure=is_unsure)
        cells = [as_path(str(file)), "" if is_unsure else as_text(label or ""), confidence]
        cells += [f"{each:.4f}" for each in answer.probabilities if probabilities]
        rows.append([*cells, str(answer.is_unfamiliar).lower(), ""])
    text = csv_text(["path", "label", "confidence", *by_class, "unfamiliar", "problem"], rows)
    if out is None:
        sys.stdout.write(text)
    else:
        write_out(out, text)
        _say(f"Wrote {len(rows)} predictions to {out}")
    for name, share in wanted.items():
        _say(classifier.describe_threshold(name, share))
    if min_confidence is not None:
        _say(
            f"Left {counts['unsure']:,} of {len(rows):,} labels blank: confidence below "
            f"{min_confidence:g}."
        )
    if counts["unfamiliar"]:
        blank = f" {counts['blank']:,} got no label; --answer-all labels them." * bool(
            counts["blank"]
        )
        _say(
            f"{counts['unfamiliar']:,} of {len(rows):,} images are unfamiliar: unlike those that "
            f"the model was trained on.{blank}"
        )
    if problems:
        raise RunError(
            f"{len(problems):,} of {len(rows):,} files could not be read, and have their cause in "
            f"the column problem. The first: {next(iter(problems.values()))}"
        )


def parse_sensitivities(options: Sequence[str]) -> dict[str, float]:
    """Read each CLASS=P. A class's name may itself hold an equals sign."""
    wanted = {}
    for option in options:
        name, _, share = option.rpartition("=")
        try:
            wanted[name] = float(share)
        except ValueError:
            name = ""
        if not name:
            raise SettingsError(
                f"--sensitivity {option} is not a class and a share. Give one such as defect=0.95."
            )
    return wanted


def _say(text: str) -> None:
    print(text, file=sys.stderr)
