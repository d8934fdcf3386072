"""What `fedltf train` and `fedltf deploy run` choose before the images are known.

Each override is added only where the user's leave it a use, so that none is idle or refused.
`server_app.planning.backbone` goes on from here.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedltf_core.settings.resolve import resolve_settings
from fedltf_core.settings.schema import Settings

METHOD = "fedltf_plus"
BEST_BACKBONE = "facebook/dinov2-small"
# A deployed site keeps a minimum of its own, and on one machine nothing is sent.
FIRST_CHOICES = {"method": METHOD, "federation.min_images": "1"}

Chosen = Mapping[str, str]


@dataclass(frozen=True)
class Given:
    """The user's overrides, which win over any that are chosen, and where their run starts."""

    overrides: Mapping[str, str]
    base_dir: Path
    deployment: Path | None = None

    def joined(self, chosen: Chosen) -> list[str]:
        ours = {key: value for key, value in chosen.items() if key not in self.overrides}
        return [f"{key}={value}" for key, value in {**ours, **self.overrides}.items()]

    def resolved(self, chosen: Chosen) -> Settings:
        return resolve_settings(
            self.joined(chosen),
            base_dir=self.base_dir,
            deployed=bool(self.deployment),
            deployment=self.deployment,
        )

    @property
    def is_private(self) -> bool:
        return self.overrides.get("privacy.epsilon", "null") != "null"

    @property
    def names_public_data(self) -> bool:
        """Nothing is chosen for a deployed run on a public data set, as in `fedltf run`."""
        return self.overrides.get("data", "sites") != "sites"

    @property
    def has_saved_model(self) -> bool:
        return self.overrides.get("model.from", "null") != "null"

    @property
    def is_pretrained(self) -> bool:
        return (
            not self.has_saved_model and self.overrides.get("model", "pretrained") == "pretrained"
        )

    def pretrained(self) -> dict[str, str]:
        """Keep the backbone frozen, unless the user chose the method or speaks of fine-tuning."""
        given = self.overrides
        fine_tunes = (
            given.get("method", METHOD) != METHOD
            or names(given, "finetune")
            or given.get("keep_better_phase") == "true"
            or "finetune" in given.get("aggregator.phases", "")
        )
        return {"model": "pretrained", **({} if fine_tunes else {"finetune.rounds": "0"})}

    def with_any_backbone(self, chosen: Chosen) -> dict[str, str]:
        """Add a backbone in place of the one to be chosen, so that the rest can be checked."""
        any_one = {**self.pretrained(), "model.name": BEST_BACKBONE} if self.is_pretrained else {}
        return self.without_gradient_steps({**chosen, **any_one})

    def only_probes(self, chosen: Chosen) -> bool:
        return self.is_private or {**chosen, **self.overrides}.get("data.findings") == "true"

    def without_gradient_steps(self, chosen: Chosen) -> dict[str, str]:
        """Skip the phases that `privacy.epsilon` or several findings rule out."""
        if not (self.only_probes(chosen) and self.overrides.get("method", METHOD) == METHOD):
            return dict(chosen)
        return {**chosen, "pretrain.rounds": "0", "finetune.rounds": "0"}


def names(given: Iterable[str], *keys: str) -> bool:
    """Tell whether the user gave one of those keys, or any key in a block of that name."""
    return any(key in keys or key.partition(".")[0] in keys for key in given)
