"""Find a public data set's files, or fetch them, and check every one."""

import gzip
import hashlib
import http.client
import os
import socket
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from platformdirs import user_cache_path

from fedltf_core.data.public.catalogue import PublicData
from fedltf_core.errors import DataError, readable_paths
from fedltf_core.events import Event, emit
from fedltf_core.storage.files import atomic_write

_NETWORK_TIMEOUT_SECONDS = 30
_UNREADABLE = (OSError, EOFError, zlib.error, tarfile.TarError)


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
