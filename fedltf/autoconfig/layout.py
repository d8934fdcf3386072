"""Recognise how a user's images and labels are laid out."""

from collections.abc import Mapping
from pathlib import Path

from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.user_data.contents import Contents
from fedltf_core.data.user_data.folders import folder_kind
from fedltf_core.data.user_data.labels import LabelRules
from fedltf_core.data.user_data.survey import Survey
from fedltf_core.data.user_data.table.reader import TableReader
from fedltf_core.data.user_data.table.search import tables_beside_classes
from fedltf_core.errors import DataError, readable_paths
from fedltf_core.images.formats import SUPPORTED_SUFFIXES
from fedltf_core.names import format_names
from fedltf_core.settings.groups import DataSettings
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings


@readable_paths()
def data_overrides(path: Path, given: Mapping[str, str]) -> dict[str, str]:
    """Return `data` and the keys that name a folder or a table. `given` is from the user."""
    if not path.exists():
        raise DataError(f"{path} does not exist. Name a folder of images, or a table of labels.")
    if not path.is_dir():
        if path.suffix.lower() in (*SUPPORTED_SUFFIXES, ".zip", ".tar", ".tgz"):
            raise DataError(
                f"{path} is not a table of labels. Name a folder of images, unpacked, or a table "
                "such as a CSV or xlsx file."
            )
        return {"data": "table", "data.labels": str(path)}
    folder = {"data.path": str(path)}
    if given.get("data", "table") != "table":
        return {"data": given["data"], **folder}
    if "data.labels" in given:
        return {"data": "table", **folder}
    known = {key: text for key, text in given.items() if key.startswith("data.")} | folder
    trial = ["data=folder", *(f"{key}={value}" for key, value in known.items()), NO_RUN_FOLDER]
    settings = resolve_settings(trial, base_dir=Path.cwd()).data
    kind = folder_kind(settings)
    reader = _reader_of_named_labels(path, settings)
    tables = [] if kind == "images" or settings.label_pattern else tables_beside_classes(reader)
    others = (file for file in reader.contents.tables if file not in tables)
    if len(tables) == 1 and not any(map(reader.images_named_in, others)):
        return {"data": "table", "data.labels": str(tables[0]), **folder}
    if tables:  # The folder's reader takes one for each split, and asks about any other.
        return {"data": "folder", **folder, "data.columns.label": settings.columns.label or "label"}
    return {"data": "sites" if kind == "sites" else "folder", **folder}


def layout_text(data: DataSettings, survey: Survey) -> str:
    """Say what was found, so that a wrong guess is seen before any training."""
    key = LabelRules(data).key
    classes = sorted({key(name): name for name in survey.spellings(survey.train)}.values())
    found = f"Found {len(survey.train):,} training images of {format_names(classes) or 'no class'}"
    if sites := sorted({entry.site for entry in survey.train} - {""}):
        found += f", at {format_names(sites)}"
    if survey.test:
        found += f", and {len(survey.test):,} test images"
    source = data.labels or format_names(survey.tables) or "the names of the folders"
    return f"{found}. The labels are from {source}."


def _reader_of_named_labels(folder: Path, settings: DataSettings) -> TableReader:
    """A table wins over class folders only if its column of labels is no guess."""
    columns = settings.columns.model_copy(update={"label": settings.columns.label or "label"})
    named = settings.model_copy(update={"columns": columns})
    contents = Contents(folder, settings, without=settings.test)
    return TableReader(named, contents, cache_folder())
