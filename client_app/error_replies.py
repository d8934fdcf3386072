"""Turn what went wrong at a site into what the server may hear of it."""

import re
import sys
import traceback
from contextlib import suppress

from flwr.app import Error

from client_app.site.folder import SiteStore
from client_app.site.node import Node
from fedltf_core.devices import is_cuda_fault
from fedltf_core.errors import (
    AwaitingApprovalError,
    ChangedDataError,
    DataError,
    GpuMemoryError,
    RefusedError,
)
from fedltf_core.events import printable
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
