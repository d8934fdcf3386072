"""The part of Fashion-MNIST that ships with the package.

It is base64 inside JSON because Flower's bundle drops binary files, and in parts because Flower
publishes no file of over 1 MB. Joined, the parts are a tar.xz of the four IDX files.
"""

import base64
import io
import json
import lzma
import tarfile
from functools import lru_cache
from pathlib import Path

from fedltf_core.data.dataset import Dataset
from fedltf_core.data.public import catalogue
from fedltf_core.data.public.catalogue import read_idx_dataset
from fedltf_core.errors import DataError

SAMPLE_FOLDER = Path(__file__).with_name("sample_parts")


@lru_cache(maxsize=1)
def read_sample(folder: Path = SAMPLE_FOLDER) -> Dataset:
    try:
        parts = (json.loads(file.read_bytes())["base64"] for file in sorted(folder.glob("*.json")))
        content = lzma.decompress(b"".join(map(base64.b64decode, parts)))  # xz has a checksum.
        with tarfile.open(fileobj=io.BytesIO(content)) as tar:
            files = {x.name: content[x.offset_data : x.offset_data + x.size] for x in tar}
        return read_idx_dataset(catalogue.FASHION_MNIST, files)
    except (OSError, ValueError, KeyError, lzma.LZMAError, tarfile.TarError) as error:
        raise DataError(
            f"The sample in {folder} is damaged ({error}). Reinstall FedLTF."
        ) from error
