import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedltf
from fedltf.processes import free_port
from fedltf_core.settings.resolve import resolve_settings
from server_app.records.checkpoints import Checkpoints

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
NO_REPORT = "report.draw=false"  # Drawing takes longer than a tiny run.
EIGHT_PX = "data.image_size=8"  # A tenth of the work, where accuracy does not matter.
FULL_SIZE = "data.image_size=28"
FEW = ("preset=smoke", "data.train_images=240", "data.test_images=100", "device=cpu", NO_REPORT)
TINY = (*FEW, EIGHT_PX)


def settings_for(*overrides):
    return resolve_settings(overrides, base_dir=Path("/somewhere"))


def weights_of(folder, name="model.safetensors"):
    return load_file(Path(folder) / name)


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def metrics_of(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def summary_of(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def command(*arguments, cwd, **environment):
    return subprocess.run(
        [str(argument) for argument in arguments],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=700,
    )


def closed_port_url():
    return f"http://127.0.0.1:{free_port()}/"


def documented_methods(parent):
    """Write the files of docs/add-a-method.md, and return the override that names their folder."""
    page = (ROOT / "docs" / "add-a-method.md").read_text()
    for name, content in re.findall(r"`my-methods/(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        file = parent / "mes méthodes" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
    return f"config_dir={parent / 'mes méthodes'}"


def stopped(folder, monkeypatch, *overrides, before):
    """Stop when a round is in metrics.jsonl and at the sites, but has no checkpoint yet."""
    honest = Checkpoints.save

    def save_or_stop(self, checkpoint):
        if checkpoint.record.position.number == before:
            raise KeyboardInterrupt
        honest(self, checkpoint)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_or_stop)
        with pytest.raises(KeyboardInterrupt):
            fedltf.run(*overrides, f"output_dir={folder}")
    return folder
