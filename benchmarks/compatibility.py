"""Whether this checkout trains as an earlier one did, and finishes the runs that it stopped.

Every method, self-supervised objective and aggregator runs at preset=smoke in both checkouts.
Some of the earlier checkout's runs are also stopped at every checkpoint, and resumed in this one.
Weights must agree bit for bit, which holds only on one machine, so no result is stored in the
repository. The earlier checkout's runs are kept in --out, and are not made again.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from fedltf_core.data.public.sample import read_sample

HERE = Path(__file__).resolve().parents[1]

_COMMON = ("preset=smoke", "device=cpu", "report.draw=false")
_PART_OF_THE_SAMPLE = ("data.train_images=400", "data.test_images=100")
# These differ between any two runs. A resume also sends the frozen models again.
_NOT_COMPARED = {"seconds", "fedltf_version", "resumes", "bytes_down"}


@dataclass(frozen=True)
class Job:
    """A run for compatibility_worker.py to make.

    Attributes:
        folder: Gets the results.
        overrides: Those of a new run.
        images: What a model then predicts.
        keep_stops: Copy the run folder at every checkpoint.
        resume: A stopped run to finish, in place of a new one.
        model: The run whose model predicts, if not this one.
    """

    folder: str
    overrides: list[str]
    images: list[str]
    keep_stops: bool = False
    resume: str | None = None
    model: str | None = None

    def is_done(self) -> bool:
        record = Path(self.folder, "job.json")
        return record.exists() and json.loads(record.read_bytes()) == asdict(self)


def cases(old: Path, inputs: Path, sample: Sequence[str]) -> dict[str, list[str]]:
    """Return each case's overrides. Those whose name starts with `stop-` are stopped too."""

    def choices(group: str) -> list[str]:
        return sorted(file.stem for file in (old / "conf" / group).glob("*.yaml"))

    on_sample = {
        **{f"method-{name}": f"method={name}" for name in choices("method")},
        **{f"ssl-{name}": f"method=fedltf_stage2 ssl={name}" for name in choices("ssl")},
        # Krum needs five sites.
        **{
            f"aggregator-{name}": f"method=fedavg aggregator={name} partition.sites=5"
            for name in choices("aggregator")
        },
        "half-precision": "federation.half_precision=true",
        # The server's optimiser, the probe's scale and an absent site's target must all survive.
        "stop-fedltf": "aggregator=adam federation.fraction=0.75 probe.standardise=true",
        "stop-fedltf_plus": "method=fedltf_plus noise=per_site noise.rate=0.5 noise.exact=true",
        "stop-fedcorr": "method=fedcorr noise=per_site noise.rate=0.5 noise.exact=true",
        "stop-fednoro": "method=fednoro noise=per_site noise.rate=0.5 noise.exact=true",
        "stop-fedtwincores": "method=fedtwincores",
        "stop-coteaching": "method=coteaching",
    }
    found = {name: [*text.split(), *sample] for name, text in on_sample.items()}
    found["stop-gce"] = [f"config_dir={inputs / 'my-methods'}", "method=gce", *sample]
    if sample:  # There are many stops, and small images make each quick.
        for name in filter(lambda name: name.startswith("stop-"), found):
            found[name].append("data.image_size=12")
    found["stop-holdout"] = [
        *("method=fedltf_plus", "model=lenet5", "data=sites", f"data.path={inputs / 'sites'}"),
        *("data.holdout=0.2", "data.image_size=32"),
    ]
    return found


def write_inputs(old: Path, inputs: Path) -> None:
    """Write the example of the earlier checkout's docs, and two sites with lopsided classes."""
    page = (old / "docs" / "add-a-method.md").read_text(encoding="utf-8")
    for name, content in re.findall(r"`(my-methods/\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (inputs / name).parent.mkdir(parents=True, exist_ok=True)
        (inputs / name).write_text(content, encoding="utf-8")
    if (inputs / "sites").exists():
        return
    train = read_sample().train
    for name, label, count in (("trouser", 1, 100), ("bag", 8, 60), ("boot", 9, 24)):
        for number, image in enumerate(train.images[train.labels == label][:count]):
            folder = inputs / "sites" / ("north" if number % 3 else "south") / name
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0]).save(folder / f"{number}.png")


def carry_out(jobs: Sequence[Job], checkout: Path, side: Path) -> None:
    """Make the runs in one process with one thread, as the number of threads changes the bits."""
    if not jobs:
        return
    side.mkdir(parents=True, exist_ok=True)
    print(f"{len(jobs)} runs in {checkout}; see {side / 'log.txt'}", flush=True)
    worker = Path(__file__).with_name("compatibility_worker.py")
    variables = {"PYTHONPATH": checkout, "OMP_NUM_THREADS": 1, "FEDLTF_CACHE": side / "cache"}
    with (side / "log.txt").open("w", encoding="utf-8") as log:
        ended = subprocess.run(
            [sys.executable, "-P", str(worker), str(checkout)],
            input=json.dumps([asdict(job) for job in jobs]).encode(),
            env=os.environ | {name: str(value) for name, value in variables.items()},
            cwd=side,
            stdout=log,
            stderr=log,
        )
    if ended.returncode:
        raise SystemExit(f"The runs in {checkout} broke off. See {side / 'log.txt'}.")


def differences(old: Path, new: Path) -> Iterator[str]:
    """Name what differs between the results of two jobs. The new one may have more fields."""
    for side in (old, new):
        if (error := side / "error.txt").exists():
            yield f"{error}: {error.read_text(encoding='utf-8').splitlines()[-1]}"
            return
    if not np.array_equal(np.load(old / "probs.npy"), np.load(new / "probs.npy")):
        yield "the predictions of the earlier model file"
    old, new = old / "run", new / "run"
    if _weights(old) != _weights(new):
        yield "the weights"
    before, after = (json.loads((run / "summary.json").read_bytes()) for run in (old, new))
    for name, changed in (
        ("metrics.jsonl", _changed_fields(_metrics(old), _metrics(new))),
        ("summary.json", _changed_fields(before, after)),
    ):
        if fields := sorted(set(changed)):
            yield f"{name} ({', '.join(fields)})"
    if _suspects(old) != _suspects(new):
        yield "suspects.csv"


def _weights(run: Path) -> dict[str, Any]:
    arrays = load_file(run / "model.safetensors")
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def _suspects(run: Path) -> dict[str, bytes]:
    return {file.parent.name: file.read_bytes() for file in run.glob("sites/*/suspects.csv")}


def _metrics(run: Path) -> list[Any]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]


def _changed_fields(old: Any, new: Any, field: str = "rounds") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() - _NOT_COMPARED:
            yield from _changed_fields(old[key], new[key], key) if key in new else [key]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for before, after in zip(old, new, strict=True):
            yield from _changed_fields(before, after, field)
    elif old != new:
        yield field


def checks_of(earlier: Job, new: Path, overrides: Sequence[str]) -> dict[str, Job]:
    """Return, by name, this checkout's jobs that must end as the earlier checkout's job did."""
    folder = Path(earlier.folder)
    job = replace(earlier, keep_stops=False, model=str(folder / "run"))
    jobs = {folder.name: replace(job, overrides=[*job.overrides, *overrides])}
    for stopped in sorted(folder.glob("stopped/*")):
        jobs[f"{folder.name}@{stopped.name}"] = replace(job, resume=str(stopped))
    return {name: replace(job, folder=str(new / name)) for name, job in jobs.items()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, metavar="OLD_CHECKOUT")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument(
        "--only", nargs="+", default=["*"], help="as in 'method-*' or 'stop-fedltf_plus@*-probe'"
    )
    parser.add_argument("--whole", action="store_true", help="all 6,000 images, in place of 400")
    parser.add_argument(
        "--override", action="append", default=[], help="for this checkout's new runs alone"
    )
    arguments = parser.parse_args()
    if not (arguments.old / "conf" / "method").is_dir():
        parser.error(f"{arguments.old} is no checkout of FedLTF. Make one with `git worktree add`.")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    old, out = arguments.old.resolve(), arguments.out.resolve()
    write_inputs(old, inputs := out / "inputs")
    images = [str(file) for file in sorted(inputs.glob("sites/south/*/*.png"))[::8]]
    out /= "whole" if arguments.whole else "part"
    earlier = [
        Job(str(out / "old" / name), [*_COMMON, *overrides], images, name.startswith("stop-"))
        for name, overrides in cases(
            old, inputs, () if arguments.whole else _PART_OF_THE_SAMPLE
        ).items()
        if any(fnmatch(name, pattern.partition("@")[0]) for pattern in arguments.only)
    ]
    carry_out([job for job in earlier if not job.is_done()], old, out / "old")

    checks = {
        name: (before, job)
        for before in earlier
        for name, job in checks_of(before, out / "new", arguments.override).items()
        if any(fnmatch(name, pattern) for pattern in arguments.only)
    }
    if not checks:
        raise SystemExit("--only matches no run. Leave it out to see their names.")
    carry_out([job for _, job in checks.values()], HERE, out / "new")

    differing = 0
    for name, (before, job) in checks.items():
        found = "; ".join(differences(Path(before.folder), Path(job.folder)))
        differing += bool(found)
        print(f"DIFFERS {name}: {found}" if found else f"same    {name}")
    print(f"{len(checks) - differing} of {len(checks)} runs end as they did in {old}.")
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
