"""CVAT's XML for images. Each image's tag is its label."""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from fedltf_core.errors import DataError
from fedltf_core.tables.source import Source
from fedltf_core.tables.table import (
    Hints,
    NoTableError,
    Table,
    as_cell,
    from_records,
    require_within_limits,
)

_START = re.compile(r"\s*<(\?xml|!|annotations?\b)")


def recognises(source: Source) -> bool:
    return bool(_START.match(source.text))


def read(source: Source, hints: Hints) -> Table:
    file = source.file
    require_within_limits(file, rows=source.text.count("<image "))
    root = _parsed(file, source.text.lstrip())
    images = root.findall("image") if root.tag == "annotations" else []
    if not any(image.find("tag") is not None for image in images):
        raise NoTableError(
            f"{file} is XML without a tag on any image. Export it as CVAT for images, with tags, "
            "or as CSV; boxes and outlines are not read."
        )
    return replace(from_records(file, list(map(_record, images))), notes=source.notes)


def _record(image: Element) -> dict[str, str]:
    labels = dict.fromkeys(each.get("label", "") for each in image.findall("tag"))
    return {
        **{each.get("name", ""): (each.text or "") for each in image.findall("tag/attribute")},
        **({"subset": image.attrib["subset"]} if "subset" in image.attrib else {}),
        "path": image.get("name", ""),
        "label": as_cell(list(labels) or None),
    }


def _parsed(file: Path, text: str) -> Element:
    def refuse_entities(*_: object) -> None:
        raise DataError(
            f"{file} has a DOCTYPE, whose entities are never expanded. Export it again without one."
        )

    parser, builder = expat.ParserCreate(), TreeBuilder()
    parser.StartDoctypeDeclHandler = refuse_entities
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(text, True)
    except (expat.ExpatError, UnicodeError) as error:
        raise DataError(f"{file} is not valid XML ({error}). Export it again.") from error
    return builder.close()
