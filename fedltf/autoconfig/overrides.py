"""The overrides of `fedltf run` that suit a user's own images."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.data.user_data.contents import Contents
from fedltf_core.data.user_data.folders import folder_kind
from fedltf_core.data.user_data.labels import LabelRules, class_list
from fedltf_core.data.user_data.preprocessing import choose_preprocessing
from fedltf_core.data.user_data.survey import Survey, survey_data
from fedltf_core.data.user_data.table.reader import TableReader
from fedltf_core.data.user_data.table.search import tables_beside_classes
from fedltf_core.errors import DataError, SettingsError, readable_paths
from fedltf_core.events import Event, emit
from fedltf_core.hardware import choose_hardware
from fedltf_core.images.formats import SUPPORTED_SUFFIXES
from fedltf_core.names import class_key, format_names
from fedltf_core.settings.blocks import joined_names
from fedltf_core.settings.choices import FIRST_CHOICES, METHOD, Given, names
from fedltf_core.settings.defaults import unused_run_folder
from fedltf_core.settings.groups import DataSettings
from fedltf_core.settings.relevance import refuse_what_findings_lack
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings, split_overrides
from fedltf_core.settings.schema import Settings
from server_app.planning.backbone import Backbone, Sizes, with_model

# Keys and blocks that have a use only among several sites.
_FOR_SEVERAL_SITES = ("partition", "aggregator", "federation.fraction", "federation.min_sites")
# Those of `train`'s choices that follow from the images' number, size or labels.
_FROM_THE_IMAGES = ("model.name", "model.input_size")


def train_overrides(path: Path, overrides: Sequence[str]) -> list[str]:
    """Return ours and then the user's, which win. What was found and chosen is told in events."""
    typed = split_overrides(overrides)
    given = Given(typed, Path.cwd())
    # A private run names what the images suggest, so they are first read as for any other.
    public = replace(given, overrides=without_epsilon(typed)) if given.is_private else given
    chosen = {"method": METHOD, **data_overrides(path, public.overrides), **FIRST_CHOICES}
    chosen |= output_dir_override(path, typed, typed.get("method", METHOD))
    settings = public.resolved(public.with_any_backbone(chosen))
    survey = surveyed(settings)

    chosen |= _one_site(survey, typed) | ({"data.findings": "true"} if survey.findings else {})
    if survey.findings:  # What cannot learn them is refused before any backbone is looked for.
        asked = public.resolved(public.with_any_backbone(chosen))
        refuse_what_findings_lack(asked, is_private=given.is_private)
    frozen = replace(public, overrides=given.without_gradient_steps({}) | dict(public.overrides))
    chosen = given.without_gradient_steps(with_model(chosen, frozen, _sizes(settings, survey)))
    if given.is_private:
        require_named(chosen, typed, public.resolved(chosen), survey)
        if chosen["data"] == "folder" and len(survey.tables) == 1:  # A private run looks for none.
            chosen |= {"data": "table", "data.labels": str(path / survey.tables[0])}
        require_the_same_reading(given.resolved(chosen), survey)
    return given.joined(chosen)


def reading_overrides(path: Path, overrides: Sequence[str]) -> list[str]:
    """Return those that read the images as `train` would, and then the user's."""
    given = Given(split_overrides([NO_RUN_FOLDER, *overrides]), Path.cwd())
    chosen = data_overrides(path, without_epsilon(given.overrides))
    if given.is_private:  # The usual method would be refused.
        chosen = given.with_any_backbone({"method": METHOD, **chosen})
    return given.joined(chosen | _one_site(surveyed(given.resolved(chosen)), given.overrides))


def _one_site(survey: Survey, typed: Mapping[str, str]) -> dict[str, str]:
    """Keep images that name no site at one, since made-up sites would have less to go on."""
    has_sites = any(entry.site for entry in survey.train) or names(typed, *_FOR_SEVERAL_SITES)
    return {} if has_sites else {"partition.sites": "1"}


def surveyed(settings: Settings) -> Survey:
    """List the images, and say what was found."""
    if not settings.data.is_user_data:
        raise SettingsError(
            f"`fedltf train` is for your own images. For data={settings.data.type}, use "
            "`fedltf run`."
        )
    survey = survey_data(settings.data, ImageCache(cache_folder()))
    emit(Event("note", layout_text(settings.data, survey)))
    return survey


def _sizes(settings: Settings, survey: Survey) -> Sizes:
    decoded = choose_preprocessing(settings.data, survey.stats())
    digests = [each.digest for each in survey.inspected.values()]
    named = settings.model.input_size or settings.data.image_size
    bilinear = settings.model.interpolation == "bilinear"  # All the backbones ask for bicubic.

    def has_room(backbone: Backbone) -> bool:
        stored = replace(
            decoded,
            image_size=decoded.image_size if named else min(decoded.image_size, backbone.size),
            interpolation="bilinear" if bilinear else "bicubic",
        )
        return ImageCache(cache_folder()).has_room_for(digests, stored)

    return Sizes(
        machines=[(len(survey.train), choose_hardware(settings.device, settings.precision).kind)],
        labelled=sum(bool(entry.label) for entry in survey.train),
        tested=len(survey.test),
        longer_side=survey.stats().longer_side,
        has_room=has_room,
    )


def output_dir_override(path: Path, given: Mapping[str, str], method: str) -> dict[str, str]:
    """Put the run beside the image folder if runs/ would lie inside it."""
    if "output_dir" in given or not (Path.cwd() / "runs").is_relative_to(path):
        return {}
    return {"output_dir": str(unused_run_folder(path.parent / "runs", method))}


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


def without_epsilon(given: Mapping[str, str]) -> dict[str, str]:
    """Return the overrides of the same run without differential privacy."""
    return {k: text for k, text in given.items() if k not in ("privacy.epsilon", "privacy.delta")}


def require_named(
    chosen: Mapping[str, str], given: Mapping[str, str], settings: Settings, survey: Survey
) -> None:
    """Refuse a private run that leaves a choice to the images, with the overrides that would do.

    Args:
        chosen: What `train` chose for the same run without differential privacy.
        settings: That run's.
    """
    labels = dict.fromkeys((entry.label for entry in survey.train if entry.label), 1)
    classes = class_list(labels, (), settings.data, fixed=settings.data.classes)
    preprocessing = choose_preprocessing(settings.data, survey.stats())
    needed = {
        "data.classes": joined_names(classes.names),
        "data.channels": str(preprocessing.channels),
        "data.image_size": str(preprocessing.image_size),
        **{key: chosen[key] for key in _FROM_THE_IMAGES if key in chosen},
        **survey.grouped_by,
    }
    if missing := [f"{key}={value}" for key, value in needed.items() if key not in given]:
        if preprocessing.white_level and "data.white_level" not in given:
            missing.append(f"data.white_level={preprocessing.white_level}")
        if (ends := preprocessing.float_range) and "data.float_range" not in given:
            missing.append(f"data.float_range={ends[0]:g},{ends[1]:g}")
        raise SettingsError(
            "With privacy.epsilon, the classes, the groups, the preprocessing and the backbone "
            "are not taken from the images. If these give nothing away, add them:\n  "
            + shlex.join(missing)
        )


def require_the_same_reading(settings: Settings, usual: Survey) -> None:
    """Refuse a private run that would train on test images, or on other labels than were shown."""
    labels = {entry.file: class_key(entry.label) for entry in usual.train}
    tested = {entry.file for entry in usual.test}
    if differing := [
        entry.path
        for entry in survey_data(settings.data, ImageCache(cache_folder())).train
        if entry.file in tested or labels.get(entry.file) not in (None, class_key(entry.label))
    ]:
        raise DataError(
            f"With privacy.epsilon each file is read by itself, which gives {len(differing):,} "
            f"images another label or split, such as {differing[0]}. Give one table with the "
            "columns path, label and split."
        )
