"""Turn what went wrong at a site into what the server may hear of it."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flwr.app import Error

from client_app.job import Job
from client_app.site.folder import SiteStore
from client_app.site.node import Node
from fedltf_core.errors import (
    AwaitingApprovalError,
    ChangedDataError,
    DataError,
    GpuMemoryError,
    RefusedError,
)
from fedltf_core.events import printable
from fedltf_core.hardware import is_cuda_fault, is_out_of_gpu_memory
from fedltf_core.settings.gpu_memory import memory_overrides, out_of_memory
from fedltf_core.wire import protocol

# Nothing marks the end of a name with spaces or quotes in it, so the rest of the line goes too.
_FROM_FIRST_FILE_NAME = re.compile(r"""(['"].*[/\\]|\S*[/\\]).*""")


def error_for(error: Exception, folder: SiteStore | None, node: Node | None) -> Error:
    """Keep the details at the site, and return what the server may hear."""
    if isinstance(error, AwaitingApprovalError):
        return Error(protocol.AWAITING_APPROVAL, str(error))
    if isinstance(error, RefusedError):
        print(printable(f"This site refused a run: {error}."), file=sys.stderr, flush=True)
        return Error(protocol.REFUSED, f"it refuses the run, as {error}")
    if node:
        print(printable(f"Error: {error}"), file=sys.stderr, flush=True)
    if folder:
        with suppress(OSError):
            folder.log_error(traceback.format_exc())
    code = protocol.DATA_CHANGED if isinstance(error, ChangedDataError) else protocol.TASK_FAILED
    if any(map(is_cuda_fault, (error, error.__cause__ or error))):
        code = protocol.CUDA_FAILED
    elif isinstance(error, GpuMemoryError) and error.overrides:
        code = protocol.NEEDS_LESS_MEMORY
    return Error(code, describe_without_paths(error))


def describe_without_paths(error: Exception) -> str:
    """Give the server the cause. File names stay at the site, in its errors.log."""
    if isinstance(error, DataError):
        return f"{error.without_names} (the site's errors.log has the details)"
    if isinstance(error, GpuMemoryError):
        return str(error).removesuffix(".")
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    first_line = _FROM_FIRST_FILE_NAME.sub("<path>", text.strip().partition("\n")[0])
    return f"{type(error).__name__}: {first_line:.400}"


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
