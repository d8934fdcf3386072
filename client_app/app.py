"""The ClientApp: read an order, do its task, and reply."""

import re
import traceback
from contextlib import suppress

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.job import Job
from client_app.site_folder import SiteFolder, folder_name
from client_app.tasks import TASKS
from fedltf_core import protocol
from fedltf_core.errors import DataError
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.hardware import keep_freed_memory
from fedltf_core.seeds import seeded_initialisation

_CLIENT_APP_RAISED = 2  # Flower's own code for an exception in a ClientApp.
# Nothing marks the end of a name with spaces or quotes in it, so the rest of the line goes too.
_FROM_FIRST_FILE_NAME = re.compile(r"""(['"].*[/\\]|\S*[/\\]).*""")

app = ClientApp()


@app.query("hello")
def hello(message: Message, context: Context) -> Message:
    return Message(protocol.hello_content(code_fingerprint()), reply_to=message)


@app.query()
@app.train()
def work(message: Message, context: Context) -> Message:
    order, models = protocol.read_order(message.content)
    folder = SiteFolder(order.settings.output_dir / "sites" / folder_name(order.site))
    try:
        return Message(_answer(order, models, message.content, folder), reply_to=message)
    except Exception as error:
        with suppress(OSError):
            folder.log_error(traceback.format_exc())
        return Message(Error(_CLIENT_APP_RAISED, describe_without_paths(error)), reply_to=message)


def _answer(
    order: protocol.Order, models: protocol.Models, content: RecordDict, folder: SiteFolder
) -> RecordDict:
    digests, attached = protocol.read_frozen(content)
    for name, weights in attached.items():
        folder.keep_frozen(digests[name], weights)
    frozen = {name: folder.frozen(digest) for name, digest in digests.items()}
    if lacking := [name for name, weights in frozen.items() if weights is None]:
        return protocol.lacking_content(lacking)
    keep_freed_memory()
    # Dropout and the like draw from the global generator.
    with seeded_initialisation(order.settings.seed, "layers", order.site, order.phase, order.round):
        return protocol.report_content(TASKS[order.task](Job(order, models, digests, folder)))


def describe_without_paths(error: Exception) -> str:
    """Give the server the cause. File names stay at the site, in its errors.log."""
    if isinstance(error, DataError):
        return f"{error.without_names} (the site's errors.log has the details)"
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    first_line = _FROM_FIRST_FILE_NAME.sub("<path>", text.strip().partition("\n")[0])
    return f"{type(error).__name__}: {first_line:.400}"
