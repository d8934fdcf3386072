"""The ways to spell one pretrained backbone's name."""


def hub_name(name: str) -> str:
    """Return `timm/resnet18.a1_in1k` also for `resnet18.a1_in1k` and `hf-hub:timm/resnet18…`."""
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").partition("@")[0]
    return name if "/" in name else f"timm/{name}"
