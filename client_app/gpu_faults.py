"""Tell of a GPU that the site cannot use, or that runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from client_app.job import Job
from fedltf_core.devices import is_out_of_gpu_memory
from fedltf_core.errors import GpuMemoryError
from fedltf_core.settings.gpu_memory import memory_overrides, out_of_memory


@contextmanager
def gpu_faults_explained(job: Job) -> Iterator[None]:
    """Surround a task. A private run's gate lets neither the note nor the error out."""
    order, fallback = job.order, job.hardware.fallback
    # In the server's own process, the server has warned already.
    if fallback and order.task == "prepare" and order.settings.runtime != "inprocess":
        job.notes.append(fallback)
        if job.node:
            job.hardware.warn_of_fallback()
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_gpu_memory(error):
            raise
        raise _explained(job) from error


def _explained(job: Job) -> GpuMemoryError:
    order, settings = job.order, job.order.settings
    phase, overrides = settings.phases.get(order.phase), memory_overrides(settings)
    if phase and phase.backbone_batch_size and order.task in (phase.type, settings.ssl.type):
        overrides = memory_overrides(settings, order.phase, len(job.train_set))
    if job.node:  # The run's device would hold for all sites.
        return out_of_memory("it", settings, overrides, 'set device = "cpu" in its site.toml')
    return out_of_memory("it", settings, overrides)
