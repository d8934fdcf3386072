"""Peak memory while eight threads decode the largest images that are allowed."""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import Image

from benchmarks.measure import machine, verdict
from fedltf_core.data.user_data.cache import CachedImage, ImageCache
from fedltf_core.images.preprocessing import Preprocessing

THREADS = 8
# The file's name, its side in pixels, and the number of copies.
CASES = (("rgba.png", 13_000, 8), ("deep.tif", 13_000, 8), ("rgba.png", 4_000, 32))
MOST_GB = 2.5


def write(file: Path, side: int) -> None:
    if file.suffix == ".png":
        Image.new("RGBA", (side, side), (200, 90, 30, 128)).save(file, compress_level=1)
    else:
        tifffile.imwrite(file, np.full((side, side, 3), 3000, np.uint16), compression="zstd")


def peak_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def decode_copies(file: Path, copies: int) -> tuple[float, float]:
    """Return the memory that decoding adds to the process's peak, and its processor time."""
    torch.set_num_threads(THREADS)  # The cache takes as many.
    cache, before, started = ImageCache(file.parent), peak_gb(), time.process_time()
    files = {str(number): str(file) for number in range(copies)}
    stored = cache.store(files, Preprocessing(3, 224, white_level=4095))
    if not all(isinstance(each, CachedImage) for each in stored.values()):
        raise SystemExit(f"{file} was not decoded: {stored}")
    return peak_gb() - before, time.process_time() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    out = parser.parse_args().out
    print(machine(), flush=True)
    peaks = []
    # A process for each step, since a peak never falls.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, side, copies in CASES:
            (folder := out / f"{side}-{name}").mkdir(parents=True)
            pool.submit(write, folder / name, side).result()
            added, seconds = pool.submit(decode_copies, folder / name, copies).result()
            print(f"{copies} of {name} at {side:,} px: {added:.2f} GB, {seconds:.0f} s", flush=True)
            peaks.append(added)
    return verdict({f"decoding adds at most {MOST_GB} GB": max(peaks) <= MOST_GB})


if __name__ == "__main__":
    sys.exit(main())
