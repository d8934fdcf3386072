"""The time to find the files of a table of bare ids, over nested folders, at two sizes."""

import argparse
import gc
import hashlib
import statistics
import sys
import time
from pathlib import Path

from benchmarks.measure import machine, verdict
from fedltf_core.data.user_data.table.reader import list_table
from fedltf_core.names import class_key, clean_name
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings

SIZES = (10_000, 100_000)
REPEATS = 5


def write_set(folder: Path, count: int) -> None:
    """Write empty files, a hundred to a folder and two folders deep, and their table."""
    rows = ["id_code,diagnosis"]
    for number in range(count):
        code = hashlib.sha256(str(number).encode()).hexdigest()[:12]
        place = folder / f"part{number // 5000}" / f"batch{number // 100}"
        place.mkdir(parents=True, exist_ok=True)
        (place / f"{code}.png").touch()
        rows.append(f"{code},{number % 5}")
    (folder / "train.csv").write_text("\n".join(rows))


def seconds_to_list(folder: Path, count: int) -> float:
    overrides = ["data=table", f"data.labels={folder / 'train.csv'}", NO_RUN_FOLDER]
    settings = resolve_settings(overrides, base_dir=Path.cwd()).data
    for remembered in (clean_name, class_key):
        remembered.cache_clear()
    gc.collect()  # Or this turn would pay for the last one.
    started = time.process_time()
    found = len(list_table(settings, folder).entries)
    seconds = time.process_time() - started
    assert found == count, f"Only {found:,} of {count:,} files were found."
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the files")
    out = parser.parse_args().out
    print(machine(), flush=True)
    for count in SIZES:
        write_set(out / str(count), count)
    turns = [[seconds_to_list(out / str(n), n) for n in SIZES] for _ in range(REPEATS)]
    small, large = map(statistics.median, zip(*turns, strict=True))
    print(
        f"{SIZES[0]:,} ids: {small:.2f} s. {SIZES[1]:,}: {large:.2f} s, {large / small:.1f} times"
    )
    return verdict({"at most 12 times as long": large <= 12 * small})


if __name__ == "__main__":
    sys.exit(main())
