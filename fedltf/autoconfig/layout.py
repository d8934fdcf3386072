"""Recognise how a user's images and labels are laid out."""

import os
from collections.abc import Mapping
from pathlib import Path

from fedltf_core.data.user_data.folders import holds_sites
from fedltf_core.data.user_data.survey import Survey
from fedltf_core.data.user_data.table_file import read_records
from fedltf_core.errors import DataError, readable_paths
from fedltf_core.images.files import images_under, is_clutter
from fedltf_core.images.formats import SUPPORTED_SUFFIXES
from fedltf_core.names import format_names, name_key
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings
from fedltf_core.settings.schema import DataSettings

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".csv.gz", ".tsv.gz")


@readable_paths()
def data_overrides(path: Path, given: Mapping[str, str]) -> dict[str, str]:
    """Return `data` and the keys that name a folder or a table. `given` is from the user."""
    if not path.exists():
        raise DataError(f"{path} does not exist. Name a folder of images, or a table of labels.")
    if not path.is_dir():
        if path.suffix.lower() in (*SUPPORTED_SUFFIXES, ".zip", ".tar", ".tgz"):
            raise DataError(
                f"{path} is not a table of labels. Name a folder of images, unpacked, or a CSV, "
                "TSV or xlsx table."
            )
        return {"data": "table", "data.labels": str(path)}
    folder = {"data.path": str(path)}
    if given.get("data", "table") != "table":
        return {"data": given["data"], **folder}
    if "data.labels" in given:
        return {"data": "table", **folder}
    if table := _label_table(path):
        return {"data": "table", "data.labels": str(table), **folder}
    known = folder | {key: given[key] for key in ("data.test", "data.classes") if key in given}
    trial = ["data=folder", *(f"{key}={value}" for key, value in known.items()), NO_RUN_FOLDER]
    sites = holds_sites(resolve_settings(trial, base_dir=Path.cwd()).data)
    return {"data": "sites" if sites else "folder", **folder}


def layout_text(data: DataSettings, survey: Survey) -> str:
    """Say what was found, so that a wrong guess is seen before any training."""
    classes = sorted({name_key(e.label): e.label for e in survey.train if e.label}.values())
    found = f"Found {len(survey.train):,} training images of {format_names(classes) or 'no class'}"
    if sites := sorted({entry.site for entry in survey.train} - {""}):
        found += f", at {format_names(sites)}"
    if survey.test:
        found += f", and {len(survey.test):,} test images"
    return f"{found}. The labels are from {data.labels or 'the names of the folders'}."


def _label_table(folder: Path) -> Path | None:
    """Find the one label table that lies directly in a folder. It wins over class folders."""
    tables, faults = [], []
    for file in sorted(folder.iterdir()):
        is_lock = file.name.startswith("~$")  # Excel's, while a workbook is open.
        if file.name.lower().endswith(_TABLE_SUFFIXES) and not (is_lock or is_clutter(file.name)):
            try:
                next(read_records(file), None)
                tables.append(file)
            except DataError as fault:
                faults.append(fault)
    if len(tables) > 1:
        raise DataError(
            f"{folder} holds several label tables: {format_names([t.name for t in tables])}. "
            "Name one of them instead of the folder, or add data=folder to use none."
        )
    if faults and not tables and not _has_class_folders(folder):
        raise faults[0]  # Nothing else could give the labels.
    return tables[0] if tables else None


def _has_class_folders(folder: Path) -> bool:
    return len({os.path.dirname(image) for image in images_under(folder)} - {""}) > 1
