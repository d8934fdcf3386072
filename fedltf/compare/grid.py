"""From a command's overrides to the distinct runs that it asks for."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from fedltf.compare.experiment import Experiment, Values, key_of, published_figures
from fedltf.saved_model.evaluation_protocols import PROTOCOLS, TEACHER_KEYS
from fedltf_core.errors import IdleOverrideError, SettingsError, suggestion
from fedltf_core.settings.blocks import leaves
from fedltf_core.settings.resolve import PATH_KEYS, resolve_settings, split_overrides
from fedltf_core.settings.schema import Settings

# What may differ from an experiment's own run without making it another experiment.
_INCIDENTAL_KEYS = (
    "seed",
    "device",
    "precision",
    "runtime",
    "ray",
    "report",
    "tensorboard",
    "data.path",
)
_LIST_KEYS = ("data.classes", "aggregator.phases", "noise.map")
_ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|(\[[^]]*\])|([^,]*?))\s*(?:,|\Z)""")


@dataclass(frozen=True)
class Cell:
    """One run of the grid.

    Attributes:
        values: Its overrides, without those that cannot affect it.
        published: The paper's accuracy for it, in percent.
        comparable: It is run exactly as the paper's was.
    """

    values: Values
    settings: Settings
    published: float | None = None
    comparable: bool = False

    @property
    def protocol(self) -> str | None:
        return self.values.get("protocol")

    @property
    def overrides(self) -> list[str]:
        return _as_overrides(self.values)

    @property
    def protocol_overrides(self) -> list[str]:
        return [f"{key}={self.values[key]}" for key in _protocol_keys(self.values)]

    @property
    def identity(self) -> str:
        """A key that is equal for cells that would give the same result."""
        return json.dumps(
            [content_of(self.settings), self.protocol, sorted(self.protocol_overrides)],
            sort_keys=True,
        )


@dataclass(frozen=True)
class Sweep:
    """The runs that a command asks for.

    `keys` are those that vary. `typed` is the command, without its output_dir.
    """

    cells: list[Cell]
    keys: list[str]
    folder: Path
    experiment: Experiment
    typed: list[str]


def read_sweep(overrides: Sequence[str]) -> Sweep:
    """Expand comma lists and `experiment=`. Refuses a value that no run can use."""
    given = split_overrides(overrides)
    output_dir = given.pop("output_dir", None)
    typed = [f"{key}={text}" for key, text in given.items()]
    experiment = (
        Experiment.named(given.pop("experiment")) if "experiment" in given else Experiment()
    )
    lists = {key: split_values(key, text) for key, text in given.items()}
    if wrong := [name for name in lists.get("protocol", []) if name not in PROTOCOLS]:
        raise SettingsError(f"There is no protocol={wrong[0]}. {suggestion(wrong[0], PROTOCOLS)}")
    # The same command finds the same folder, and so goes on where it stopped.
    name = experiment.name or "sweep"
    stamp = hashlib.sha256(json.dumps(sorted(typed)).encode()).hexdigest()[:8]
    resolved = resolve_settings(
        [f"output_dir={output_dir or f'runs/{name}-{stamp}'}"], base_dir=Path.cwd()
    )

    cells: dict[str, Cell] = {}
    unused: dict[tuple[str, str], IdleOverrideError] = {}
    used: set[tuple[str, str]] = set()
    for experiment_values, user_values in _combinations(experiment, lists):
        cell = _cell(experiment, experiment_values, user_values, resolved.output_dir, unused)
        used |= cell.values.items()
        cells.setdefault(cell.identity, cell)
    if not cells:
        raise SettingsError(
            f"experiment={name} has no run with all of {' '.join(typed)}. Drop one."
        )
    for pair in ((key, value) for key, values in lists.items() for value in values):
        if pair in used:
            continue
        if pair in unused:
            raise SettingsError(str(unused[pair]).replace("this run", "any of these runs", 1))
        raise SettingsError(
            f"experiment={name} has no run with {'='.join(pair)} among these. Drop that value."
        )
    return Sweep(
        list(cells.values()), _varying(experiment, lists), resolved.output_dir, experiment, typed
    )


def _combinations(
    experiment: Experiment, lists: Mapping[str, list[str]]
) -> Iterator[tuple[Values, Values]]:
    """Pair each of the experiment's cells with the user's values.

    A value that the experiment has picks out its cells. Any other replaces the experiment's.
    """

    def selects_other_cells(experiment_values: Values, key: str, value: str) -> bool:
        has_it = [cell for cell in experiment.cells if same_value(cell.get(key, ""), value)]
        return bool(has_it) and key in experiment_values and experiment_values not in has_it

    for experiment_values, values in product(experiment.cells, product(*lists.values())):
        user_values = dict(zip(lists, values, strict=True))
        if not any(
            selects_other_cells(experiment_values, key, value) for key, value in user_values.items()
        ):
            yield experiment_values, user_values


def _cell(
    experiment: Experiment,
    experiment_values: Values,
    user_values: Values,
    folder: Path,
    unused: dict[tuple[str, str], IdleOverrideError],
) -> Cell:
    """Resolve one run. Overrides that cannot affect it are dropped, and noted in `unused`."""

    def resolved(user_values: Values) -> tuple[Values, Settings]:
        values = experiment_values | user_values
        data = values.get("data", "")
        at_paper = experiment.at_paper.get(data, {}) if values.get("preset") == "paper" else {}
        values = experiment.by_data.get(data, {}) | at_paper | values
        while True:
            try:
                _check_protocol(values)
                overrides = [*_as_overrides(values), f"output_dir={folder}"]
                return values, resolve_settings(overrides, base_dir=Path.cwd())
            except IdleOverrideError as error:
                unused[error.key, values.pop(error.key)] = error

    values, settings = resolved(user_values)
    published = published_figures().get(key_of(experiment.source, settings, values.get("protocol")))
    if published is None or settings.preset != "paper":
        return Cell(values, settings, published)
    incidental = {
        k: v for k, v in user_values.items() if {k, k.split(".")[0]} & {*_INCIDENTAL_KEYS, "preset"}
    }
    unchanged = Cell(*resolved(incidental)).identity == Cell(values, settings).identity
    return Cell(values, settings, published, unchanged)


def _varying(experiment: Experiment, lists: Mapping[str, list[str]]) -> list[str]:
    named = dict.fromkeys(key for cell in experiment.cells for key in cell)
    varying = [key for key in named if len({cell.get(key) for cell in experiment.cells}) > 1]
    return list(dict.fromkeys([*varying, *(key for key, values in lists.items() if values[1:])]))


def _protocol_keys(values: Values) -> list[str]:
    """Under a protocol, the keys of stages 2 and 3 are its own, and not the run's."""
    return [k for k in values if "protocol" in values and k.startswith(("probe.", "finetune."))]


def _check_protocol(values: Values) -> None:
    for key in (keys := _protocol_keys(values)):
        phase, _, name = key.partition(".")
        if phase != PROTOCOLS[values["protocol"]].phase or name in TEACHER_KEYS:
            raise IdleOverrideError(f"{key} cannot affect this run: its protocol has none.", key)
    if keys:
        named = [key for key in values if key in ("preset", "model", *keys)]
        resolve_settings([f"{key}={values[key]}" for key in named], base_dir=Path.cwd())


def _as_overrides(values: Values) -> list[str]:
    others = ("protocol", *_protocol_keys(values))
    return [f"{key}={value}" for key, value in values.items() if key not in others]


def content_of(settings: Settings) -> dict[str, object]:
    """Return the settings that decide what a run does."""
    written = leaves(settings.as_written())
    locations = ("output_dir", "overrides", "pretrain.from")
    return {
        key: value
        for key, value in written.items()
        if key not in locations and not key.startswith("execution.")
    }


def split_values(key: str, text: str) -> list[str]:
    """Split at commas outside quotes and brackets. A key that takes a list sweeps `[a,b],[c]`."""
    is_one_list = key in _LIST_KEYS and not text.startswith("[")
    if is_one_list or (key in PATH_KEYS and os.path.lexists(os.path.expanduser(text))):
        return [text]
    values = ["".join(m.groups("")) for m in _ITEM.finditer(text) if m.start() < len(text)]
    if not values or not all(values) or text.rstrip().endswith(","):
        raise SettingsError(f"{key}={text} has an empty value. Write a,b with no space.")
    return list(dict.fromkeys(values))


def same_value(first: str, second: str) -> bool:
    try:
        return first == second or float(first) == float(second)
    except ValueError:
        return False
