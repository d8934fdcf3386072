"""Bring what an earlier release stored to today's format, as it is opened.

Each function takes what was read from a file, of any version, and returns it in today's form.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedltf_core.names import naming_files
from fedltf_core.settings.policy import USUAL_MIN_IMAGES

Tensors = dict[str, Tensor]

_LAYOUTS = ("folder", "sites", "table")
_NAMED_FILES = re.compile(
    r"(The (?:data|test set) has problems|(?:Reviews that name|Files have changed) [^.:]*"
    r"|[\d,]+ files look like masks)(?::|, such as) (.*)",
    re.DOTALL,
)


def migrated_data(data: dict[str, Any]) -> dict[str, Any]:
    """Take a run's `data` settings. One that looked for no groups keeps its holdout and folds."""
    kept = {key: data[key] for key in data if key not in ("reader_version", "decoder_version")}
    return {"group_pattern": "none", **kept} if data["type"] in _LAYOUTS else kept


def as_sites_recorded_it(settings: dict[str, Any], model: dict[str, Any]) -> list[dict[str, Any]]:
    """Give a run's reading the form whose hash is in the sites' records and privacy accounts."""
    data = {k: x for k, x in settings["data"].items() if k not in ("group_pattern", "settled")}
    model.get("pretrained", {}).pop("revision", None)
    return [
        settings | {"data": data | {"reader_version": 2}},
        {"model": model | {"decoder_version": 2}},
    ]


def migrated_predictions(tensors: Tensors, metadata: dict[str, str]) -> Tensors:
    """Version 1 knew no groups, and could score only its holdout."""
    if metadata["format_version"] != "1":
        return tensors
    held_out = tensors["held_out"]
    return tensors | {"unseen": held_out, "groups": torch.arange(len(held_out))}


def migrated_estimate(tensors: Tensors, metadata: dict[str, str]) -> Tensors | None:
    """Version 1 had the site's mix in its logits. None if those had learnt their own labels."""
    if metadata["format_version"] != "1":
        return tensors
    if metadata["can_judge"] != "True":
        return None
    logits, offsets = tensors["logits"], tensors["offsets"]
    return {
        "logits": logits - offsets,
        "mix": offsets.softmax(dim=0),
        "transition_matrix": tensors["confusion"],
        "log_prior": torch.zeros_like(offsets),
        "scored": torch.ones_like(offsets, dtype=torch.bool),
        "images": torch.tensor(len(logits)),
        "has_rare_class": torch.tensor(metadata.get("balanced") == "True"),
    }


def migrated_warning(text: str) -> str:
    """Warnings used to name images in their middle, where a report cannot leave them out."""
    found = _NAMED_FILES.fullmatch(text)
    return naming_files(f"{found[1]}.", found[2].rstrip(".")) if found else text


def migrated_checkpoint(tensors: Tensors, record: str, run: Path) -> tuple[Tensors, str]:
    """Give a private run its noisy count, and restart a phase stopped in the closed-form probe."""
    fields = json.loads(record)
    if "noisy_images" not in fields["position"] and (metrics := run / "metrics.jsonl").exists():
        counts = re.findall(r'"noisy_images": ([^,}]+)[,}]', metrics.read_text("utf-8"))
        fields["position"]["noisy_images"] = float(counts[-1]) if counts else 0
    if "even_classes" in fields["summary"]:
        return tensors, json.dumps(fields)
    if fields["summary"]["test_accuracy"] is not None:  # It scored each site on all test images.
        for site in fields["summary"]["sites"]:
            site |= {"alone": None, "compared_images": 0, "compared_groups": None}
    if not any(name.startswith("model-fit/") for name in tensors):
        return tensors, json.dumps(fields)
    position, phase = fields["position"], fields["summary"]["phases"].pop()
    position |= {"steps": 0, "lines": position["lines"] - phase["rounds"], "strategy": {}}
    fields["summary"]["warnings"].append(
        f"An earlier FedLTF stopped in the phase {phase['name']}, which starts again with "
        "today's probe."
    )
    return {k: x for k, x in tensors.items() if k.startswith("network/")}, json.dumps(fields)


def migrated_approval(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept only a hash of its terms, which no run of today has."""
    return content | {"terms": None} if content.get("format_version") == 1 else content


def migrated_server_file(content: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Take a server.toml of version 1 or 2. Also return what changes for its runs."""
    changes = ["Runs now have secure sums, and choose their method as `fedltf train` does."]
    if not content.get("production"):
        changes.append("They wait a day for a missing site, and outlast a restart.")
    return {key: value for key, value in content.items() if key != "production"}, changes


def migrated_site_file(content: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Take a site.toml of version 1 or 2. A value that `init` wrote gives way to the safe one."""
    content, policy, changes = dict(content), dict(content.get("policy", {})), []
    if policy.pop("code", None) != "installed":
        changes.append("The site now runs only the FedLTF that is installed here.")
    if policy.get("secure-aggregation") is not True:
        changes.append("It demands secure sums.")
        policy.pop("secure-aggregation", None)
        if policy.get("min-peers") == 3:  # `init` wrote it for two sites too.
            changes.append("They need three sites, or both in a run of two.")
            del policy["min-peers"]
    if policy.get("approve", "always") == "always":
        changes.append("It waits for `fedltf deploy approve` before a run with new terms.")
        policy.pop("approve", None)
    written = 1 if content.get("format_version", 1) == 1 else None
    if content.get("min-images", written) == written:
        changes.append(f"Its min-images is {USUAL_MIN_IMAGES}.")
        content.pop("min-images", None)
    return content | {"policy": policy}, changes
