"""Carry out the jobs of compatibility.py in whichever checkout PYTHONPATH names.

It runs as a script, and uses only the public interface, so that it suits every release.
"""

import json
import shutil
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np

import fedltf

_PACKAGES = ("fedltf", "fedltf_core", "server_app", "client_app")


class CheckpointCopier:
    """Copies a run folder as each checkpoint appears, which is what a kill then would leave.

    It listens to Python's audit events, so the run waits for the copy and nothing is patched.
    """

    def __init__(self) -> None:
        self.copies: Path | None = None
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "os.rename" or self.copies is None:
            return
        written, checkpoint = Path(arguments[0]), Path(arguments[1])
        if not checkpoint.match("checkpoints/round-*.safetensors"):
            return
        run = checkpoint.parents[1]
        phases = json.loads((run / "summary.json").read_bytes())["phases"]
        number = int(checkpoint.stem.removeprefix("round-"))
        copy = self.copies / f"{number:02}-{phases[-1]['name'] if phases else 'start'}"
        shutil.copytree(run, copy, ignore=shutil.ignore_patterns(written.name))
        shutil.copy(written, copy / checkpoint.relative_to(run))


def carry_out(job: dict[str, Any], copier: CheckpointCopier) -> None:
    """Leave the run in the job's `run/`, and what its model predicts in `probs.npy`."""
    folder = Path(job["folder"])
    run = folder / "run"
    copier.copies = folder / "stopped" if job["keep_stops"] else None
    if job["resume"]:
        fedltf.resume(shutil.copytree(job["resume"], run), quiet=True)
    else:
        fedltf.run(*job["overrides"], f"output_dir={run}", quiet=True)
    model = fedltf.load_model(job["model"] or run)
    np.save(folder / "probs.npy", model.predict_proba(job["images"]))


def require_imported_from(checkout: Path) -> None:
    """An installed FedLTF could stand in for the checkout, and then everything would agree."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None)
        if name.partition(".")[0] in _PACKAGES and file and not Path(file).is_relative_to(checkout):
            raise SystemExit(f"{name} came from {file}, not from {checkout}. Name a checkout.")


def main() -> None:
    """Read the jobs from standard input, and leave `job.json` or `error.txt` in each's folder."""
    checkout, copier = Path(sys.argv[1]), CheckpointCopier()
    require_imported_from(checkout)
    for job in json.load(sys.stdin):
        folder = Path(job["folder"])
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        print(folder, file=sys.stderr, flush=True)
        try:
            carry_out(job, copier)
        except Exception:
            (folder / "error.txt").write_text(traceback.format_exc(), encoding="utf-8")
        else:
            require_imported_from(checkout)
            (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")


if __name__ == "__main__":
    main()
