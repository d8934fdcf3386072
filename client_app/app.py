"""The ClientApp: read an order, do its task, and reply."""

import re
import sys
import traceback
from contextlib import suppress

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.job import Job
from client_app.site.folder import SiteFolder
from client_app.site.node import Node, folder_for
from client_app.site.sent_log import log_sent
from client_app.site.sources import survey_of
from client_app.tasks import TASKS
from fedltf_core.chunks import FEW_CLASSES
from fedltf_core.errors import ChangedDataError, DataError, SettingsError
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.hardware import choose_hardware, keep_freed_memory
from fedltf_core.seeds import seeded_layers
from fedltf_core.training.memory import total_memory
from fedltf_core.wire import protocol

# Nothing marks the end of a name with spaces or quotes in it, so the rest of the line goes too.
_FROM_FIRST_FILE_NAME = re.compile(r"""(['"].*[/\\]|\S*[/\\]).*""")

app = ClientApp()


@app.query("hello")
def hello(message: Message, context: Context) -> Message:
    """Say which code runs here. A deployed site adds its name, and on request its data's survey."""
    answer = protocol.Hello(code=code_fingerprint())
    try:
        node = Node.from_config(context.node_config)
    except SettingsError as error:
        node, answer.site, answer.problem = None, str(context.node_config["site"]), str(error)
    if node is None:
        return Message(protocol.hello_content(answer), reply_to=message)
    answer.site = node.name
    try:
        answer.memory = total_memory(choose_hardware(node.device or "auto", "fp32").device)
        if protocol.read_hello(message.content).survey:
            answer.holdings = survey_of(node)
    except Exception as error:
        answer.problem = _log_error(error, SiteFolder(node.work_dir), node)
    reply = Message(protocol.hello_content(answer), reply_to=message)
    with suppress(OSError):  # The hello has already said that the folder is unusable.
        log_sent(node.work_dir, reply, task="hello")
    return reply


@app.query()
@app.train()
def work(message: Message, context: Context) -> Message:
    """Carry out an order. Whatever goes wrong becomes an error reply that names no file."""
    node, folder = None, None
    try:
        node = Node.from_config(context.node_config)
        order, models = protocol.read_order(message.content)
        folder = folder_for(order, node)
        if order.code != code_fingerprint():
            raise SettingsError("it runs other code than the server")
        reply = Message(_answer(order, models, message.content, node, folder), reply_to=message)
        if node:
            log_sent(
                node.work_dir,
                reply,
                run=order.run_id,
                task=order.task,
                phase=order.phase,
                round=order.round,
            )
    except Exception as error:
        changed = isinstance(error, ChangedDataError)
        code = protocol.DATA_CHANGED if changed else protocol.TASK_FAILED
        reply = Message(Error(code, _log_error(error, folder, node)), reply_to=message)
        if node:
            with suppress(OSError):
                log_sent(node.work_dir, reply)
    return reply


def _log_error(error: Exception, folder: SiteFolder | None, node: Node | None) -> str:
    """Keep the details at the site, and return what the server may hear."""
    if node:
        print(f"Error: {error}", file=sys.stderr, flush=True)
    if folder:
        with suppress(OSError):
            folder.log_error(traceback.format_exc())
    return describe_without_paths(error)


def _answer(
    order: protocol.Order,
    models: protocol.Models,
    content: RecordDict,
    node: Node | None,
    folder: SiteFolder,
) -> RecordDict:
    """Run the order's task, or ask for the frozen models that the site lacks."""
    digests, attached = protocol.read_frozen(content)
    for name, weights in attached.items():
        folder.keep_frozen(digests[name], weights)
    frozen = {name: folder.frozen(digest) for name, digest in digests.items()}
    if lacking := [name for name, weights in frozen.items() if weights is None]:
        return protocol.lacking_content(lacking)
    phase = order.settings.phases.get(order.phase)
    trains_backbone = bool(phase and phase.backbone_batch_size)
    keep_freed_memory(trains_backbone or len(order.model.classes) <= FEW_CLASSES)
    job = Job(order, models, digests, node, folder)
    if order.phase and job.min_images > 1 and len(job.train_set) < job.min_images:
        raise SettingsError(f"it trains on no fewer than {job.min_images} images")
    # Dropout and the like draw from the global generator.
    purpose = "layers", order.site, order.phase, order.round
    with seeded_layers(job.hardware.device, order.settings.seed, *purpose):
        return protocol.report_content(TASKS[order.task](job))


def describe_without_paths(error: Exception) -> str:
    """Give the server the cause. File names stay at the site, in its errors.log."""
    if isinstance(error, DataError):
        return f"{error.without_names} (the site's errors.log has the details)"
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    first_line = _FROM_FIRST_FILE_NAME.sub("<path>", text.strip().partition("\n")[0])
    return f"{type(error).__name__}: {first_line:.400}"
