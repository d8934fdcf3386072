"""The folder that a run leaves."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from fedltf_core.data.dataset import Problem
from fedltf_core.errors import DataError, SettingsError
from fedltf_core.files import FORMAT_VERSION, write_json, write_text
from fedltf_core.model_file import MODEL_FILE, save_model
from fedltf_core.models import ModelSpec, Network
from fedltf_core.settings.schema import Settings
from fedltf_core.spreadsheet import as_path, as_text, csv_text
from server_app.exchange import SPOOL_PREFIX
from server_app.summary import Summary

_CONFIG, _METRICS, _SUMMARY = "config.yaml", "metrics.jsonl", "summary.json"
_ENTRIES = (_SUMMARY, _CONFIG, _METRICS, MODEL_FILE, "checkpoints", "sites")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def claim(self, settings: Settings) -> None:
        """Start a run here. Of two runs that try at once, one is refused."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / _METRICS).touch(exist_ok=False)
            write_text(self.path / _CONFIG, settings_yaml(settings))
        except OSError as error:
            refuse_used_folder(self.path)
            raise SettingsError(
                f"output_dir={self.path} cannot be written ({error.strerror}). Name another."
            ) from error

    def read_settings(self) -> Settings:
        file = self.path / _CONFIG
        try:
            written = yaml.safe_load(file.read_bytes())
            if written.pop("format_version") > FORMAT_VERSION:
                raise DataError(f"{file} is from a later FedLTF. Upgrade FedLTF.")
            return Settings.from_written(written)
        except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"{file} is missing or damaged ({error!r:.200}). Name the folder of a run."
            ) from error

    def write_problems(self, problems: Sequence[Problem]) -> None:
        rows = ([as_path(each.path), as_text(each.problem)] for each in problems)
        write_text(self.path / "problems.csv", csv_text(["path", "problem"], rows))

    def add_round(self, metrics: Mapping[str, Any]) -> None:
        line = json.dumps({"format_version": FORMAT_VERSION, **metrics}, allow_nan=False)
        with (self.path / _METRICS).open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def write_summary(self, summary: Summary) -> None:
        write_json(self.path / _SUMMARY, summary.model_dump(mode="json"))

    def read_summary(self) -> dict[str, Any] | None:
        file = self.path / _SUMMARY
        return json.loads(file.read_bytes()) if file.exists() else None

    def mark_ended(self, status: str, error: str | None = None) -> None:
        """Correct the status of a run whose process could not, and clear up after it."""
        summary = self.read_summary()
        if summary and summary["status"] == "running":
            write_json(self.path / _SUMMARY, {**summary, "status": status, "error": error})
            for spool in self.path.glob(f"{SPOOL_PREFIX}*"):
                shutil.rmtree(spool, ignore_errors=True)

    def save_phase(self, phase: str, network: Network, spec: ModelSpec) -> None:
        save_model(self.path / "checkpoints" / f"{phase}.safetensors", network, spec)

    def save_result(self, network: Network, spec: ModelSpec) -> None:
        save_model(self.path / MODEL_FILE, network, spec)


def refuse_used_folder(path: Path) -> None:
    if os.path.isfile(path):
        raise SettingsError(f"output_dir={path} is a file. Name a new or empty folder.")
    if found := next((name for name in _ENTRIES if os.path.lexists(path / name)), None):
        raise SettingsError(
            f"output_dir={path} already holds a run ({found} is there). "
            "Name another folder, or move that one away."
        )


def settings_yaml(settings: Settings) -> str:
    content = {"format_version": FORMAT_VERSION, **settings.as_written()}
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
