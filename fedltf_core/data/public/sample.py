"""The part of Fashion-MNIST that ships with the package.

It is xz and base64 inside JSON because Flower's bundle drops binary files.
"""

import base64
import hashlib
import json
import lzma
from functools import lru_cache
from pathlib import Path

from fedltf_core.data.dataset import Dataset
from fedltf_core.data.public import classes
from fedltf_core.data.public.idx import read_idx_dataset
from fedltf_core.errors import DataError

SAMPLE_FILE = Path(__file__).with_name("sample.json")


@lru_cache(maxsize=1)
def read_sample(file: Path = SAMPLE_FILE) -> Dataset:
    try:
        files = {}
        for name, entry in json.loads(file.read_bytes())["files"].items():
            files[name] = lzma.decompress(base64.b64decode(entry["xz_base64"]))
            if hashlib.sha256(files[name]).hexdigest() != entry["sha256"]:
                raise ValueError(f"{name} fails its checksum")
        return read_idx_dataset(classes.FASHION_MNIST, files)
    except (OSError, ValueError, KeyError, lzma.LZMAError) as error:
        raise DataError(f"The sample in {file} is damaged ({error}). Reinstall FedLTF.") from error
