"""CIFAR-N (Wei et al., ICLR 2022): the labels that people gave CIFAR's training images."""

import pickle
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedltf_core.data.dataset import Dataset
from fedltf_core.data.public.catalogue import PublicData
from fedltf_core.data.public.cifar import unpickle_arrays
from fedltf_core.data.public.locate import cache_folder
from fedltf_core.errors import DataError
from fedltf_core.settings.groups import LABEL_SETS, DataSettings

_HOME = "https://github.com/UCSC-REAL/cifar-10-100n"


def label_file(data: PublicData, settings: DataSettings) -> Path:
    name = f"{data.title}_human.pt"
    given = [settings.path, settings.path.parent] if settings.path else []
    places = [folder / name for folder in (*given, cache_folder() / data.title)]
    places = [settings.labels] if settings.labels else places
    if found := next((file for file in places if file.is_file()), None):
        return found
    raise DataError(
        f"{places[0]} is missing. Fetch {name} from {_HOME} (licence CC BY-NC 4.0) and put it "
        "there, or name it with data.labels."
    )


def with_human_labels(dataset: Dataset, file: Path, settings: DataSettings) -> Dataset:
    """Replace the training labels by CIFAR-N's, and keep the clean ones as the true labels."""
    assert settings.label_set is not None
    try:
        with zipfile.ZipFile(file) as archive:
            (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            sets = unpickle_arrays(archive.read(member))
        clean = np.asarray(sets["clean_label"], np.int64)
        given = np.asarray(sets[LABEL_SETS[settings.type][settings.label_set]], np.int64)
        if given.shape != clean.shape or not 0 <= given.min() <= given.max() < len(dataset.classes):
            raise ValueError("its labels are not this data set's")
    except (
        *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError),
        *(OSError, EOFError, KeyError, TypeError, ValueError),
    ) as error:
        raise DataError(
            f"{file} does not hold the labels of {settings.type} ({error!r:.100}). "
            f"Replace it with the .pt file from {_HOME}."
        ) from error
    if not np.array_equal(clean, dataset.train.labels):
        raise DataError(
            f"The clean labels in {file} are not those of the images, so its order is another. "
            f"Replace it with the .pt file from {_HOME}."
        )
    return replace(dataset, train=replace(dataset.train, labels=given, true_labels=clean))
