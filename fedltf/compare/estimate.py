"""How long a run will take here, from timing a few steps of its network."""

import copy
import math
import time

import torch

from fedltf.saved_model.evaluation_protocols import PROTOCOLS
from fedltf_core.hardware import keep_freed_memory
from fedltf_core.settings.phases import PhaseSettings, RidgeSettings
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings
from server_app.planning.plan import Plan
from server_app.planning.reuse import STAGE1
from server_app.rounds.round import INFERENCE_COST

_TIMED_PIXELS, _TIMED_STEPS = 32 * 32 * 32, 3
_SECONDS_PER_MESSAGE = 0.03
_RIDGE_PASSES, _RIDGE_MESSAGES = 2, 6
_CLOSING_PASSES = 4  # The suspects are scored on four shifts of each image.


class Estimator:
    def __init__(self) -> None:
        self._paces: dict[object, float] = {}

    def seconds(self, plan: Plan, protocol: str | None, *, shares_stage1: bool) -> float:
        settings, images = plan.settings, sum(site.trainable for site in plan.sites)
        passes, messages = _CLOSING_PASSES * INFERENCE_COST * images, 0.0
        for name, phase in settings.phases.items():
            if shares_stage1 and name == STAGE1:
                continue
            if isinstance(phase, RidgeSettings):
                passes += _RIDGE_PASSES * INFERENCE_COST * images
                messages += _RIDGE_MESSAGES * len(plan.sites)
                continue
            seen = sum(_images_per_round(phase, site.trainable) for site in plan.sites)
            scored = len(plan.test) * (phase.rounds if phase.teaches_backbone_labels else 1)
            passes += settings.federation.fraction * phase.rounds * phase.epoch_cost * seen
            passes += INFERENCE_COST * (scored + images * (not phase.views))
            messages += settings.federation.fraction * phase.rounds * len(plan.sites)
        if protocol:
            rule, overrides = PROTOCOLS[protocol], [f"preset={settings.preset}", NO_RUN_FOLDER]
            phase = resolve_settings(overrides, base_dir=settings.output_dir).phases[rule.phase]
            assert isinstance(phase, PhaseSettings)
            seen = _images_per_round(phase, round(rule.share * images))
            passes += phase.rounds * phase.epoch_cost * seen
        return passes * self._pace(plan) + messages * _SECONDS_PER_MESSAGE

    def _pace(self, plan: Plan) -> float:
        """Return the seconds that training takes for one image."""
        key = plan.settings.model, plan.model.preprocessing, plan.hardware
        if key not in self._paces:
            keep_freed_memory()
            hardware, times = plan.hardware, []
            network = hardware.place(copy.deepcopy(plan.network)).train()
            on_gpu = hardware.device.type != "cpu"
            batch = max(2, _TIMED_PIXELS // plan.model.image_size**2) * (4 if on_gpu else 1)
            pixels = torch.rand(batch, *plan.model.preprocessing.shape, device=hardware.device)
            for _ in range(_TIMED_STEPS):
                began = time.perf_counter()
                hardware.forward(network, pixels).mean().backward()
                pixels.sum().item()  # Waits for a GPU.
                times.append(time.perf_counter() - began)
            self._paces[key] = min(times) / batch
        return self._paces[key]


def _images_per_round(phase: PhaseSettings, images: int) -> float:
    return phase.local_epochs * min(images, (phase.max_batches or math.inf) * phase.batch_size)
