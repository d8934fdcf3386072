"""Bring what an earlier release stored to today's format, as it is opened.

Each function takes what was read from a file, of any version, and returns it in today's form.
"""

import json

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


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


def migrated_checkpoint(tensors: Tensors, record: str) -> tuple[Tensors, str]:
    """Take a run that was stopped in the closed-form probe back to the start of that phase."""
    if not any(name.startswith("model-fit/") for name in tensors):
        return tensors, record
    fields = json.loads(record)
    position, phase = fields["position"], fields["summary"]["phases"].pop()
    position |= {"steps": 0, "lines": position["lines"] - phase["rounds"], "strategy": {}}
    fields["summary"]["warnings"].append(
        f"An earlier FedLTF stopped in the phase {phase['name']}, which starts again with "
        "today's probe."
    )
    return {k: x for k, x in tensors.items() if k.startswith("network/")}, json.dumps(fields)
