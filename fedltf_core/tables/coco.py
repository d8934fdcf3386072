"""COCO's JSON, as labelling tools and the camera-trap data sets write it."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from fedltf_core.errors import DataError
from fedltf_core.tables.table import as_cell, require_within_limits

Record = dict[str, Any]


def recognises(value: Record) -> bool:
    return all(isinstance(value.get(key), list) for key in ("images", "annotations", "categories"))


def records_of(file: Path, value: Record) -> list[Record]:
    """Return a row for each image. Its label lists the categories of its annotations, once each."""
    require_within_limits(file, rows=len(value["images"]))
    try:
        names = _by_id(value["categories"], "categories")
        images = _by_id(value["images"], "images")
        labels: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for annotation in value["annotations"]:
            image, category = str(annotation["image_id"]), str(annotation["category_id"])
            if image not in images or category not in names:
                raise ValueError(f"it lists no image {image:.40} or no category {category:.40}")
            labels[image][as_cell(names[category]["name"])] = None
        return [
            {key: cell for key, cell in image.items() if key != "file_name"}
            | {"path": image["file_name"], "label": list(labels[number]) or None}
            for number, image in images.items()
        ]
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(f"{file} cannot be read as COCO ({cause}). Export it again.") from error


def _by_id(records: list[Record], what: str) -> dict[str, Record]:
    by_id = {str(record["id"]): record for record in records}
    if len(by_id) < len(records):
        raise ValueError(f"two of its {what} have the same id")
    return by_id
