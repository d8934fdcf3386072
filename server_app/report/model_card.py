"""What the model is, and where it must not be trusted, for the person who signs for it."""

from pathlib import Path

from fedltf_core.names import format_names
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.page import PageTable, Section
from server_app.records.summary import Summary

# From the model cards of the backbones that `fedltf train` chooses among.
_LICENCES = dict.fromkeys(
    ("facebook/dinov2-small", "timm/resnet50.a1_in1k", "timm/resnet18.a1_in1k"), "Apache 2.0"
)


def card_section(name: str, settings: Settings, summary: Summary) -> Section:
    known = all(site.images is not None for site in summary.sites)
    images = f"{sum(site.trainable for site in summary.sites):,}" if known else "Uncounted"
    sites = f"{len(summary.sites)} site{'s' * (len(summary.sites) != 1)}"
    source = "" if settings.data.is_user_data else f", from the public set {settings.data.type}"
    rows = [
        ["Name", name],
        ["Date", summary.date or ""],
        ["Trained on", f"{images} images at {sites}{source}"],
        ["Classes", format_names(summary.classes)],
        ["Method", f"{summary.method}, in FedLTF {summary.fedltf_version}"],
        ["Backbone", _backbone(settings)],
    ]
    return Section("The model", tables=[PageTable([], [x for x in rows if x[1]], text_columns=2)])


def limits_section(summary: Summary) -> Section:
    if summary.status != "completed":
        return Section("Limits")
    unfamiliar = (
        "`fedltf predict` gives no label to an image that it finds unlike the training images. "
        "It misses some, and smaller differences, such as another camera, pass unnoticed."
        if summary.knows_unfamiliar
        else "The model gives any image one of its classes, even one that shows something else."
    )
    probabilities = {
        True: "Its probabilities assume that all classes are equally common, so they overstate a "
        "rare class.",
        False: "Its probabilities assume that the classes are as common as in the training data.",
        None: "",
    }
    scores = "The scores hold for images like these. Those from another source may score far lower."
    texts = [scores, unfamiliar, probabilities[summary.even_classes]]
    return Section("Limits", list(filter(None, texts)))


def _backbone(settings: Settings) -> str:
    if settings.model.source:
        return "That of an earlier model, whose licence applies"
    if not (name := settings.model.name):
        return f"{settings.model.type}, with no outside weights"
    shown = Path(name).name if Path(name).is_absolute() else name
    licence = f"Its licence is {_LICENCES[name]}" if name in _LICENCES else "Look up its licence"
    return f"{shown}, pretrained on outside images. {licence}"
