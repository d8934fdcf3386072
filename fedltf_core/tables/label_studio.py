"""Label Studio's JSON export. Its CSV and JSON-MIN exports are ordinary tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedltf_core.errors import DataError

Record = dict[str, Any]


def recognises(records: Sequence[Record]) -> bool:
    return bool(records) and all(
        isinstance(task.get("data"), dict) and isinstance(task.get("annotations"), list)
        for task in records
    )


def records_of(file: Path, tasks: Sequence[Record]) -> list[Record]:
    """Return a row for each annotation, with a column for each question.

    A task without one gets a row without a label. A model's predictions are no labels.
    """
    try:
        answered = [
            (task["data"], _answers(annotation), _annotator(annotation))
            for task in tasks
            for annotation in [a for a in task["annotations"] if not a.get("was_cancelled")] or [{}]
        ]
    except (AttributeError, TypeError) as error:
        raise DataError(
            f"{file} is not as Label Studio writes it ({error}). Export it again."
        ) from error
    questions = list(dict.fromkeys(question for _, answers, _ in answered for question in answers))
    if not questions:
        raise DataError(
            f"{file} has no class for a whole image. Export a project that uses Choices or "
            "Taxonomy; boxes and outlines are not read."
        )
    # A task's own data may hold an older label, which the annotation replaces.
    names = {questions[0]: "label"} if len(questions) == 1 else {each: each for each in questions}
    return [
        data | {names[each]: answers.get(each) for each in questions} | {"annotator": annotator}
        for data, answers, annotator in answered
    ]


def _answers(annotation: Record) -> dict[str, list[str]]:
    answers: dict[str, list[str]] = {}
    for result in annotation.get("result") or ():
        value = result.get("value") or {}
        chosen = value.get("choices") or ["/".join(each) for each in value.get("taxonomy", ())]
        if chosen and not {"x", "points"} & value.keys():  # Else it is about a region.
            answers.setdefault(str(result.get("from_name")), []).extend(chosen)
    return answers


def _annotator(annotation: Record) -> object:
    person = annotation.get("completed_by")
    return person.get("id") if isinstance(person, dict) else person
