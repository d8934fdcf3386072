"""Find a public data set's files, or fetch them, and check every one."""

import gzip
import hashlib
import http.client
import os
import pickle
import socket
import tarfile
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
from platformdirs import user_cache_path

from fedltf_core.data.dataset import Dataset
from fedltf_core.data.public.catalogue import PublicData, unpickle_arrays
from fedltf_core.errors import DataError, readable_paths
from fedltf_core.events import Event, emit
from fedltf_core.settings.groups import LABEL_SETS, DataSettings
from fedltf_core.storage.files import atomic_write

_NETWORK_TIMEOUT_SECONDS = 30
_UNREADABLE = (OSError, EOFError, zlib.error, tarfile.TarError)
_HOME = "https://github.com/UCSC-REAL/cifar-10-100n"


def cache_folder() -> Path:
    return Path(os.environ.get("FEDLTF_CACHE") or user_cache_path("fedltf")).expanduser().absolute()


def is_in_folder(data: PublicData, folder: Path) -> bool:
    """Say whether a folder holds all of a data set's files."""
    return _find_files(data, folder) is not None


def needs_download(data: PublicData, path: Path | None) -> bool:
    return path is None and _installed(data) is None


@readable_paths()
def checked_files(data: PublicData, path: Path | None) -> dict[str, bytes]:
    """Return each file's content, from `path`, else the cache or the system, else a download."""
    if path is None:
        locations = _installed(data) or _download(data)
    else:
        locations = _find_files(data, path.parent if path.is_file() else path)
    if locations is None:
        raise DataError(
            f"data.path={path} does not hold {data.title}. Put {', '.join(data.downloads)} "
            f"there, packed or unpacked (from {data.url}), or drop data.path."
        )
    files: dict[str, bytes] = {}
    for name, file in locations.items():
        try:
            if name not in files:
                files |= _read(data, name, file)
        except _UNREADABLE as error:
            raise _damaged(data, file, f"cannot be read ({error})") from error
        if (
            hashlib.md5(files.get(name, b""), usedforsecurity=False).hexdigest()
            != data.checksums[name]
        ):
            raise _damaged(data, file, f"fails the checksum of {data.title}")
    return files


def _installed(data: PublicData) -> dict[str, Path] | None:
    in_cache = _find_files(data, cache_folder() / data.title)
    return in_cache or (_find_files(data, data.system_folder) if data.system_folder else None)


def _find_files(data: PublicData, root: Path) -> dict[str, Path] | None:
    """Say which file holds each of the data set's files, if all are under `root`."""
    locations = {}
    for name in data.checksums:
        # Some unpacking programs turn -idx3-ubyte into .idx3-ubyte.
        spellings = [name, f"{name}.gz", name.replace("-idx", ".idx"), data.archive or name]
        folders = [root / data.folder, root / Path(data.folder).name, root]
        candidates = (folder / spelling for folder in folders for spelling in spellings)
        if (found := next(filter(os.path.isfile, candidates), None)) is None:
            return None
        locations[name] = found
    return locations


def _read(data: PublicData, name: str, file: Path) -> dict[str, bytes]:
    if file.name != data.archive:
        content = file.read_bytes()
        return {name: gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content}
    files = {}
    with tarfile.open(file) as archive:
        for member in archive:
            inner = PurePosixPath(member.name).name
            if inner in data.checksums and (stream := archive.extractfile(member)):
                files[inner] = stream.read()
    return files


def _damaged(data: PublicData, file: Path, problem: str) -> DataError:
    return DataError(
        f"{file} {problem}: it is truncated, damaged, or from another data set. "
        f"Replace it with a fresh copy from {data.url}"
    )


def _download(data: PublicData) -> dict[str, Path] | None:
    from torchvision.datasets.utils import download_url  # Slow to import and rarely needed.

    folder = cache_folder() / data.title
    missing = [name for name in data.downloads if not (folder / name).exists()]
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_NETWORK_TIMEOUT_SECONDS)  # torchvision would wait for ever.
    try:
        for name in missing:
            emit(Event("note", f"Downloading {data.url}{name}"))
            with atomic_write(folder / name) as temporary:
                temporary.unlink()  # Else torchvision takes it for the finished download.
                download_url(data.url + name, folder, temporary.name)
                _refuse_cut_download(temporary)
    except (*_UNREADABLE, RuntimeError, http.client.HTTPException) as error:
        raise DataError(
            f"{data.title} is not on this machine and could not be downloaded ({error}). "
            f"Fetch {', '.join(data.url + name for name in missing)} elsewhere and put "
            f"{'it' if len(missing) == 1 else 'them'} in {folder}, or name their folder with "
            "data.path. data=sample needs no download."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    return _find_files(data, folder)


def _refuse_cut_download(file: Path) -> None:
    """Keep a cut connection or a proxy's error page out of the cache."""
    with gzip.open(file) as stream:
        while stream.read(1 << 24):
            pass


def label_file(data: PublicData, settings: DataSettings) -> Path:
    """CIFAR-N (Wei et al., ICLR 2022): the labels that people gave CIFAR's training images."""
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
