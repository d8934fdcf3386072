"""`fedltf train` with `privacy.epsilon`: what the images suggest is offered, and never assumed."""

import shlex
from collections.abc import Mapping

from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.data.user_data.labels import class_list
from fedltf_core.data.user_data.preprocessing import choose_preprocessing
from fedltf_core.data.user_data.survey import Survey, survey_data
from fedltf_core.errors import DataError, SettingsError
from fedltf_core.names import class_key
from fedltf_core.settings.blocks import joined_names
from fedltf_core.settings.schema import Settings

# Those of `train`'s choices that follow from the images' number, size or labels.
_FROM_THE_IMAGES = ("model.name", "model.input_size")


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
