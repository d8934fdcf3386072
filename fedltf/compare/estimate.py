"""How long a run will take here, from timing a few steps of its network."""

import copy
import time

import torch

from fedltf.saved_model.evaluation_protocols import PROTOCOLS
from fedltf_core.hardware import keep_freed_memory
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings
from server_app.planning.plan import Plan
from server_app.planning.reuse import STAGE1
from server_app.rounds.round import INFERENCE_COST

_TIMED_PIXELS, _TIMED_STEPS = 32 * 32 * 32, 3
_SECONDS_PER_MESSAGE = 0.03
_CLOSING_PASSES = 4  # The suspects are scored on four shifts of each image.


class Estimator:
    """Times each network once, however many runs of a sweep use it."""

    def __init__(self) -> None:
        self._timings: dict[object, float] = {}

    def seconds(self, plan: Plan, protocol: str | None, *, shares_stage1: bool) -> float:
        """Estimate one run.

        Args:
            protocol: The evaluation protocol that follows the run, if any.
            shares_stage1: Whether stage 1 is taken from another run, and so costs nothing.
        """
        settings, site_images = plan.settings, [site.trainable for site in plan.sites]
        images = sum(site_images)
        passes, messages = _CLOSING_PASSES * INFERENCE_COST * images, 0.0
        for name, phase in settings.phases.items():
            if shares_stage1 and name == STAGE1:
                continue
            work = phase.workload(site_images, len(plan.test), settings.federation.fraction)
            passes += work.trained + INFERENCE_COST * work.inferred
            messages += work.messages
        if protocol:
            rule, overrides = PROTOCOLS[protocol], [f"preset={settings.preset}", NO_RUN_FOLDER]
            phase = resolve_settings(overrides, base_dir=settings.output_dir).phases[rule.phase]
            passes += phase.workload([round(rule.share * images)], 0, 1).trained
        return passes * self._seconds_per_image(plan) + messages * _SECONDS_PER_MESSAGE

    def _seconds_per_image(self, plan: Plan) -> float:
        """Return the seconds that training takes for one image."""
        key = plan.settings.model, plan.model.preprocessing, plan.hardware
        if key not in self._timings:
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
            self._timings[key] = min(times) / batch
        return self._timings[key]
