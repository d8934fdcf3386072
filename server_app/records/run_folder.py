"""The folder that a run leaves."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel

from fedltf_core.data.checks import problems_csv
from fedltf_core.data.dataset import Dataset, Problem
from fedltf_core.data.reviewed import APPLIED_REVIEWS
from fedltf_core.errors import ChangedDataError, DataError, SettingsError
from fedltf_core.models import ModelSpec, Network
from fedltf_core.names import changes_between
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.files import (
    FORMAT_VERSION,
    PARTIAL_SUFFIX,
    JsonFile,
    private_folder,
    write_json,
    write_text,
)
from fedltf_core.storage.migrations import migrated_data
from fedltf_core.storage.model_file import MODEL_FILE, Calibration, save_model
from fedltf_core.storage.reviews import REVIEWS_FILE, Review, write_reviews
from server_app.records.checkpoints import Checkpoints
from server_app.records.run_status import (
    CONFIG,
    METRICS,
    SUMMARY,
    holder_of,
    holding,
    holds_a_run,
    read_summary,
    refuse_earlier_run,
)
from server_app.records.summary import Summary
from server_app.transport.exchange import SPOOL_PREFIX

CONFIG_VERSION = 3  # A key that a version lacks has, in the schema, the value that it then had.


class RunFolder:
    """Reads and writes a run's files. docs/interface.md lists them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.inventory = path / "checkpoints" / "data.json"
        self.fingerprint = path / "checkpoints" / "pretrain.json"
        self.diagnostics = path / "diagnostics.json"

    @contextmanager
    def claimed(self, settings: Settings) -> Iterator[None]:
        """Start a run here, and hold the folder. Of two runs that try at once, one is refused."""
        with ExitStack() as stack:
            try:
                if not (self.path.is_dir() and any(self.path.iterdir())):  # Else it has other uses.
                    private_folder(self.path)
                stack.enter_context(holding(self.path))
                refuse_earlier_run(self.path)
                write_text(self.path / CONFIG, settings_yaml(settings))
                (self.path / METRICS).touch()
            except OSError as error:
                raise SettingsError(
                    f"output_dir={self.path} cannot be written ({error.strerror}). Name another."
                ) from error
            yield

    @property
    def holds_a_run(self) -> bool:
        return holds_a_run(self.path)

    def rewind(self, lines: int, settings: Settings) -> None:
        """Drop the metrics of rounds that will be run again, and what a killed process left."""
        self._clear_leftovers()
        with (self.path / METRICS).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in islice(file, lines) if line.endswith(b"\n")))
        write_text(self.path / CONFIG, settings_yaml(settings))

    def clear_resume_files(self) -> None:
        self.checkpoints.clear()
        self.inventory.unlink(missing_ok=True)

    def _clear_leftovers(self) -> None:
        for spool in self.path.glob(f"{SPOOL_PREFIX}*"):
            shutil.rmtree(spool, ignore_errors=True)
        for file in self.path.rglob(f".*{PARTIAL_SUFFIX}"):
            file.unlink(missing_ok=True)

    def read_settings(self) -> Settings:
        file = self.path / CONFIG
        try:
            written = yaml.safe_load(file.read_bytes())
            if written.pop("format_version") > CONFIG_VERSION:
                raise DataError(f"{file} is from a later FedLTF. Upgrade FedLTF.")
            return Settings.from_written(written | {"data": migrated_data(written["data"])})
        except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"{file} is missing or damaged ({error!r:.200}). Name the folder of a run."
            ) from error

    def write_problems(self, problems: Sequence[Problem]) -> None:
        write_text(self.path / "problems.csv", problems_csv(problems))

    def keep_reviews(self, reviews: Sequence[Review]) -> None:
        """Fix the reviews for this run, and start the file that its own review will add to."""
        write_reviews(self.path / APPLIED_REVIEWS, reviews)
        if not (self.path / REVIEWS_FILE).exists():
            write_reviews(self.path / REVIEWS_FILE, reviews)

    def add_round(self, metrics: Mapping[str, Any]) -> None:
        """Append a line to metrics.jsonl."""
        line = json.dumps({"format_version": FORMAT_VERSION, **metrics}, allow_nan=False)
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(line + "\n")
            file.flush()
            os.fsync(file.fileno())  # The round's checkpoint will count on this line.

    def read_metrics(self) -> list[dict[str, Any]]:
        """Leave out a last line that a kill cut short."""
        file = self.path / METRICS
        try:
            return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]]
        except (OSError, ValueError) as error:
            raise DataError(f"{file} is missing or damaged. Copy it again from its run.") from error

    def summary(self) -> Summary:
        try:
            return Summary.model_validate(self.read_summary())
        except ValueError:
            raise DataError(
                f"{self.path / SUMMARY} is missing or damaged. Copy it again, or resume the run."
            ) from None

    def write_summary(self, summary: Summary) -> None:
        write_json(self.path / SUMMARY, summary.model_dump(mode="json"))

    def read_summary(self) -> dict[str, Any] | None:
        return read_summary(self.path)

    def mark_ended(self, status: str, error: str | None = None) -> None:
        """Correct the status of a run whose process could not, and clear up after it."""
        summary = self.read_summary()
        if summary and summary["status"] == "running" and not holder_of(self.path):
            with suppress(OSError):  # A full disk may be why it ended, and is told already.
                self._clear_leftovers()
                write_json(self.path / SUMMARY, {**summary, "status": status, "error": error})

    def phase_model(self, phase: str) -> Path:
        """Return the file of the model that a phase ends with."""
        return self.path / "checkpoints" / f"{phase}.safetensors"

    def save_phase(self, phase: str, network: Network, spec: ModelSpec) -> None:
        save_model(self.phase_model(phase), network, spec)

    def link_phase_to_result(self, phase: str) -> None:
        (file := self.phase_model(phase)).unlink(missing_ok=True)
        try:
            file.hardlink_to(self.path / MODEL_FILE)
        except OSError:  # The disk has no links.
            shutil.copy(self.path / MODEL_FILE, file)

    def save_result(self, network: Network, spec: ModelSpec, calibration: Calibration) -> None:
        save_model(self.path / MODEL_FILE, network, spec, calibration)


def settings_yaml(settings: Settings) -> str:
    content = {"format_version": CONFIG_VERSION, **settings.as_written()}
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


class Inventory(JsonFile):
    """By path, all about an image that could change a result."""

    images: dict[str, str]

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        images, text = dict[str, str](), cache(dataset.target.text)
        for name, split in (("train", dataset.train), ("test", dataset.test)):
            if split.digests is None or split.paths is None:
                continue
            columns = [
                each for each in (split.digests, split.sites, split.groups) if each is not None
            ]
            for path, label, *facts in zip(
                split.paths, split.labels.tolist(), *columns, strict=True
            ):
                given = text(label)
                images[path] = images.get(path, "") + " ".join([name, given, *facts])
        return cls(images=images)

    def require_same_as(self, file: Path) -> None:
        """Raise ChangedDataError, naming the changes, if the list in that file is another."""
        if (before := self.read(file)) and before.images != self.images:
            raise ChangedDataError(
                "The data has changed since the run began: "
                f"{changes_between(before.images, self.images)}. "
                "Put it back as it was, or start a new run."
            )


class Embedding(BaseModel):
    """Test images laid out by t-SNE. `phases` are those that ended with these features."""

    phases: list[str]
    points: list[tuple[float, float]]
    labels: list[int]


class Diagnostics(JsonFile):
    """The content of diagnostics.json.

    It holds no image and no path.

    Attributes:
        given_counts, true_counts: Each site's images by class.
        holdout: `ClassCounts.counts` of the held-out images.
        label_confusion: The same images by given label (rows) and predicted class (columns).
        confidences: `confidence_histogram` of the images behind the headline figure.
        measured: The fields after this one are filled in, as far as the data allows.
        confusion: The test images by true class (rows) and predicted class (columns).
    """

    given_counts: dict[str, list[int]] = {}
    holdout: list[list[float]] = []
    label_confusion: list[list[int]] = []
    confidences: list[list[float]] = []
    measured: bool = False
    true_counts: dict[str, list[int]] = {}
    confusion: list[list[int]] = []
    embeddings: list[Embedding] = []

    @classmethod
    def of(cls, folder: RunFolder) -> "Diagnostics":
        return cls.read(folder.diagnostics) or cls()
