"""Pick the best pretrained backbone that the images and the devices allow in about 20 minutes.

The costs come from a table and not from a timing, so that the same command picks the same model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fedltf_core.errors import SettingsError, import_extra
from fedltf_core.events import Event, emit
from fedltf_core.hardware import DeviceKind, choose_hardware
from fedltf_core.models.pretrained.fetch import hub_answers, is_cached
from fedltf_core.settings.catalogue import hub_name
from fedltf_core.settings.choices import BEST_BACKBONE, Chosen, Given, names
from fedltf_core.settings.schema import Settings

BUDGET_SECONDS = 20 * 60
_TRAINING_COST = 3  # A step on one image, in forward passes.
# By kind of device and bf16: how many times faster than two CPU cores in fp32. Those of the GPUs
# are cautious guesses for a modest one.
_SPEEDUPS: dict[DeviceKind, int] = {
    ("cpu", False): 1,
    ("cpu", True): 2,
    ("mps", False): 5,
    ("mps", True): 5,
    ("cuda", False): 20,
    ("cuda", True): 40,
}
_NO_ROOM = "It needs more room in the image cache than the disk has."
_FALLBACK_MODEL = "wavelet_cnn"
_FEWEST_TO_FINE_TUNE = 3_000  # The fewest images on which a gain was measured.
_TIMM_FILES = ("config.json", "model.safetensors")


@dataclass(frozen=True)
class Backbone:
    """A model on the Hugging Face hub.

    Attributes:
        files: What has to be in the hub's cache for it to load without a network.
        size: The side in pixels that it is given.
        images_per_second: Forward passes at that size, on two CPU cores in fp32.
        min_size: Below this side it is no better than the next one.
    """

    name: str
    library: str
    files: tuple[str, ...]
    size: int
    images_per_second: float
    min_size: int = 0

    def at(self, size: int) -> "Backbone":
        speed = self.images_per_second * (self.size / size) ** 2
        return replace(self, size=size, images_per_second=speed)


# Best first.
BACKBONES = (
    Backbone(
        BEST_BACKBONE,
        "transformers",
        (*_TIMM_FILES, "preprocessor_config.json"),
        size=224,
        images_per_second=13,
        min_size=224,
    ),
    Backbone("timm/resnet50.a1_in1k", "timm", _TIMM_FILES, size=128, images_per_second=49),
    Backbone("timm/resnet18.a1_in1k", "timm", _TIMM_FILES, size=128, images_per_second=109),
)
_TUNED = BACKBONES[-1]  # The only one with tuned values in conf/method/fedltf_plus.yaml.


@dataclass(frozen=True)
class Sizes:
    """What the choice rests on.

    Attributes:
        machines: The training images of each, and its device. They work at the same time.
        tested: The test images, which this machine scores.
        longer_side: That of a usual image, in pixels.
        has_room: Says whether the images can be cached for a backbone.
    """

    machines: Sequence[tuple[int, DeviceKind]] = ()
    labelled: int = 0
    tested: int = 0
    longer_side: int = 0
    has_room: Callable[[Backbone], bool] = lambda _: True


def with_model(chosen: Chosen, given: Given, sizes: Sizes) -> dict[str, str]:
    """Add the backbone, its size and any fine-tuning to the overrides, and say why."""
    settings, chosen = given.resolved(given.with_any_backbone(chosen)), dict(chosen)
    if given.is_pretrained:
        if name := given.overrides.get("model.name"):
            chosen |= given.pretrained() | size_overrides(name, settings, sizes.longer_side)
        elif found := _backbone(settings, sizes, required=names(given.overrides, "model")):
            chosen |= given.pretrained() | found
        else:
            chosen["model"] = _FALLBACK_MODEL
        unfrozen = {key: value for key, value in chosen.items() if key != "finetune.rounds"}
        is_open = unfrozen != chosen and not given.only_probes(chosen)
        if is_open and _fine_tuning_pays(given.resolved(unfrozen), sizes):
            chosen = unfrozen
    elif given.has_saved_model and settings.model.type == "pretrained":
        chosen |= given.pretrained()
    chosen = given.without_gradient_steps(chosen)
    if len(given.resolved(chosen).classifier_phases) > 1:
        chosen["keep_better_phase"] = "true"
    return chosen


def candidates(settings: Settings) -> Sequence[Backbone]:
    """List the backbones that suit the size which the settings name, if any. Best first."""
    size = settings.model.input_size or settings.data.image_size
    return [each.at(size) for each in BACKBONES if size >= each.min_size] if size else BACKBONES


def _backbone(settings: Settings, sizes: Sizes, *, required: bool) -> dict[str, str] | None:
    """Return None if none can be had, unless one is `required`: the run then says why."""
    ladder, passes = candidates(settings), forward_passes(settings, sizes)
    affordable = [
        each
        for each in ladder
        if passes / each.images_per_second <= BUDGET_SECONDS and sizes.has_room(each)
    ] or [ladder[-1]]
    chosen, obstacle = _first_obtainable(affordable)
    if chosen is None and not required:
        going_on = f"Going on with {_FALLBACK_MODEL}, which is less accurate."
        emit(Event("warning", f"{obstacle} {going_on}"))
        return None
    chosen = chosen or affordable[0]
    text = f"The backbone is {_cost_text(chosen, passes)}."
    if position := ladder.index(chosen):
        better = ladder[position - 1]
        needs = obstacle if better in affordable else "" if sizes.has_room(better) else _NO_ROOM
        text += (
            f" A better one is {_cost_text(better, passes)}; for that, add "
            f"model.name={better.name}. {needs}"
        )
    emit(Event("note", text.rstrip()))
    return {"model.name": chosen.name, **size_overrides(chosen.name, settings, sizes.longer_side)}


def size_overrides(name: str, settings: Settings, longer_side: int) -> dict[str, str]:
    """Give one of `BACKBONES` its size, unless the user named one.

    Large images are shrunk before they are cached. Small ones are cached as they are, and the
    backbone enlarges them.
    """
    backbone = next((each for each in BACKBONES if each.name == name), None)
    if backbone is None or settings.model.input_size or settings.data.image_size:
        return {}
    key = "data.image_size" if longer_side >= backbone.size else "model.input_size"
    return {key: str(backbone.size)}


def forward_passes(settings: Settings, sizes: Sizes) -> float:
    """Estimate a run's time, in forward passes of one image on two CPU cores in fp32.

    Each image's features are computed once, and again after a phase has changed the backbone.
    The server scores the test images in fp32, whatever the precision.
    """
    trained, fraction = (
        [p for p in settings.phases.values() if p.backbone_batch_size],
        settings.federation.fraction,
    )

    def at_site(images: int, device: DeviceKind) -> float:
        steps = sum(phase.workload([images], 0, fraction).trained for phase in trained)
        return (_TRAINING_COST * steps + images * (1 + len(trained))) / _SPEEDUPS[device]

    scored = sizes.tested + sum(p.workload([], sizes.tested, fraction).inferred for p in trained)
    here = choose_hardware(settings.device, "fp32").kind
    return max((at_site(*each) for each in sizes.machines), default=0) + scored / _SPEEDUPS[here]


def _fine_tuning_pays(settings: Settings, sizes: Sizes) -> bool:
    """Say why, if the backbone and the images would gain. `settings` are those that fine-tune."""
    if hub_name(str(settings.model.name)) != _TUNED.name or sizes.labelled < _FEWEST_TO_FINE_TUNE:
        return False
    sized = _TUNED.at(settings.model.input_size or settings.data.image_size or _TUNED.size)
    seconds = forward_passes(settings, sizes) / sized.images_per_second
    cost = f"Fine-tuning is likely to gain a few points, and takes roughly {_duration(seconds)}"
    if seconds > BUDGET_SECONDS:
        rounds = settings.phases["finetune"].rounds
        emit(Event("note", f"{cost}. For that, add finetune.rounds={rounds}."))
        return False
    emit(Event("note", f"{cost}. To keep the backbone frozen, add finetune.rounds=0."))
    return True


def _first_obtainable(backbones: Sequence[Backbone]) -> tuple[Backbone | None, str]:
    """Return the first that can be loaded here, and what stood in the way of the best."""
    obstacle, online = "", None
    for backbone in backbones:
        try:
            for module in ("huggingface_hub", backbone.library):
                import_extra(module, "pretrained")
        except SettingsError:
            obstacle = obstacle or (
                f"{backbone.name} needs the `pretrained` extra, which is not installed. In a "
                "clone of FedLTF, run `pip install '.[pretrained]'`."
            )
            continue
        if is_cached(backbone.name, backbone.files):
            return backbone, obstacle
        if online := hub_answers(backbone.name) if online is None else online:
            return backbone, obstacle
        obstacle = obstacle or (
            f"{backbone.name} is not in the Hugging Face cache, and the hub cannot be reached. "
            "Connect this machine once, or name a folder with model.name."
        )
    return None, obstacle


def _cost_text(backbone: Backbone, passes: float) -> str:
    time = _duration(passes / backbone.images_per_second)
    return f"{backbone.name} at {backbone.size} px, which takes roughly {time}"


def _duration(seconds: float) -> str:
    minutes = seconds / 60
    return f"{minutes / 60:.1f} hours" if minutes >= 90 else f"{max(1, round(minutes))} min"
