"""Take stage 1 from another run. It sees no label, so runs that differ only in labels share it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from fedltf_core.data.dataset import Rows, Split
from fedltf_core.data.shares import Share
from fedltf_core.errors import SettingsError
from fedltf_core.fingerprint import run_fingerprint
from fedltf_core.hardware import choose_hardware
from fedltf_core.models import ModelSpec, Network
from fedltf_core.settings.blocks import leaves
from fedltf_core.settings.phases import PretrainSettings
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.files import JsonFile
from fedltf_core.storage.model_file import read_model
from fedltf_core.wire.weights import Weights, digest, pack
from server_app.records.run_folder import RunFolder
from server_app.records.summary import PhaseSummary
from server_app.strategies.fedltf import collapse_warning, has_collapsed

STAGE1 = "pretrain"


class Stage1Fingerprint(JsonFile):
    """All that stage 1's weights depend on, keyed by what to call it in a refusal.

    Another `code` or `arithmetic` gives a warning, and keeps a sweep from sharing the stage.
    """

    facts: dict[str, str]
    code: str
    arithmetic: str

    @classmethod
    def of(
        cls,
        settings: Settings,
        spec: ModelSpec,
        network: Network,
        train: Split,
        shares: Mapping[str, Share],
    ) -> Self | None:
        """Return None unless the run begins with a stage 1. `network` has its first weights."""
        name, phase = next(iter(settings.phases.items()))
        if name != STAGE1 or not isinstance(phase, PretrainSettings) or not phase.rounds:
            return None
        names = train.paths if train.digests is None else train.digests
        assert names is not None
        by_site = {site: names[_in_training_order(s)].tolist() for site, s in shares.items()}
        public = settings.data.images_of if train.digests is None else ""
        values = {
            "seed": settings.seed,
            STAGE1: phase.model_dump(exclude={"source"}),
            "ssl": settings.ssl.model_dump(),
            "aggregator": settings.aggregator.in_phase(name).model_dump(exclude={"phases"}),
            "federation.fraction": settings.federation.fraction,
        }
        # Only where they are set, so that a fingerprint without them still matches.
        sending = {"min_images", "half_precision"}
        values["federation"] = settings.federation.model_dump(
            include=sending, exclude_defaults=True
        )
        values["model"] = settings.model.model_dump(
            include={"input_size", "interpolation"}, exclude_defaults=True
        )
        facts = {
            "the images": hashed([public, sorted(names.tolist()), repr(spec.preprocessing)]),
            "the partition": hashed(by_site),
            **{key.removesuffix(".type"): str(value) for key, value in leaves(values).items()},
            "the model": hashed([spec.architecture, spec.crop, digest(pack(network.backbone))]),
        }
        hardware = choose_hardware(settings.device, settings.precision)
        arithmetic = f"{hardware.device.type} {'bf16' if hardware.bf16 else 'fp32'}"
        return cls(facts=facts, code=run_fingerprint(), arithmetic=arithmetic)

    def differences(self, other: "Stage1Fingerprint") -> list[str]:
        """Name each fact that differs, with both values where they can be read."""

        def shown(fingerprint: Stage1Fingerprint, key: str) -> str:
            return fingerprint.facts.get(key, "the default")

        return [
            key if key.startswith("the ") else f"{key} ({there} there, {here} here)"
            for key in self.facts | other.facts
            if (there := shown(other, key)) != (here := shown(self, key))
        ]


@dataclass(frozen=True)
class ReusedStage1:
    """Another run's stage 1: its result, and its entries in summary.json and metrics.jsonl."""

    backbone: Weights
    phase: PhaseSummary
    lines: list[dict[str, Any]]
    warnings: list[str]


def source_of(settings: Settings) -> Path | None:
    """Return the run that `pretrain.from` names."""
    phase = settings.phases.get(STAGE1)
    return phase.source if isinstance(phase, PretrainSettings) else None


def finished_stage1(path: Path) -> Stage1Fingerprint | None:
    """Return the fingerprint of a run whose stage 1 is there to be taken."""
    folder = RunFolder(path)
    return (
        Stage1Fingerprint.read(folder.fingerprint) if folder.phase_model(STAGE1).is_file() else None
    )


def reuse(source: Path, wanted: Stage1Fingerprint | None, hardware: str) -> ReusedStage1:
    """Read stage 1 from the run in `source`, or refuse it if it is not the one that is wanted."""
    folder, where = RunFolder(source), f"{STAGE1}.from={source}"
    if wanted is None:
        raise SettingsError(f"{where} needs {STAGE1} to be the method's first phase. Drop it.")
    if not folder.holds_a_run:
        raise SettingsError(f"{where} is not a run. Name a run's folder.")
    found, summary = finished_stage1(source), folder.read_summary()
    if found is None or not (summary and summary.get("phases")):
        raise SettingsError(
            f"{where} has no finished stage 1, or no record of the images that it saw. "
            "Resume that run, name another, or drop it."
        )
    if differences := wanted.differences(found):
        raise SettingsError(
            f"{where} differs from this run in {', '.join(differences)}. Make them agree, "
            "or drop it."
        )
    phase = PhaseSummary.model_validate({**summary["phases"][0], "reused_from": str(source)})
    causes = {
        f"was trained on {summary['hardware']}": summary["hardware"] != hardware,
        "was trained by other code": found.code != wanted.code,
        "missed some sites": phase.images_counted < phase.images_asked,
    }
    warnings = [
        f"The stage 1 in {source} {cause}, so training afresh could give other weights."
        for cause, holds in causes.items()
        if holds
    ]
    lines = [line for line in folder.read_metrics() if line["phase"] == STAGE1]
    for collapsed, rounds in groupby(lines, lambda line: has_collapsed(line["spread"])):
        if collapsed:
            first = next(rounds)
            warnings.append(
                collapse_warning(folder.read_settings(), STAGE1, first["round"], first["spread"])
            )
    return ReusedStage1(
        pack(read_model(folder.phase_model(STAGE1))[0].backbone), phase, lines, warnings
    )


def hashed(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24]


def _in_training_order(share: Share) -> Rows:
    return share.rows[share.order()][: int((~share.held_out).sum())]
