"""The ClientApp: read an order, do its task, and reply."""

from contextlib import suppress

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.error_replies import error_for
from client_app.gpu_faults import gpu_faults_explained
from client_app.hello import consider, hello, require_our_code
from client_app.job import Job
from client_app.job.kept import KeptBuffers
from client_app.privacy_gate import private_result, require_still_private
from client_app.secure_sums import answer_with_secure_sums
from client_app.site.admission import admit_order
from client_app.site.folder import SiteStore
from client_app.site.node import Node, folder_for
from client_app.site.order_checks import checked_order
from client_app.site.sent_log import log_sent
from client_app.tasks import TASKS, tasks_of
from fedltf_core.chunks import FEW_CLASSES
from fedltf_core.data.sources import SharedReading
from fedltf_core.errors import (
    SettingsError,
)
from fedltf_core.hardware import keep_freed_memory
from fedltf_core.seeds import seeded_layers
from fedltf_core.wire import protocol
from fedltf_core.wire.secure_sums import SiteSet, read_part


def new_app(kept: KeptBuffers) -> ClientApp:
    """Make the ClientApp. The sites that it simulates share `kept`, and one reading of the data."""
    app, reading = ClientApp(), SharedReading()
    app.query("hello")(hello)
    app.query("proposal")(consider)
    app.query("ping")(ping)

    @app.query()
    @app.train()
    def order(message: Message, context: Context) -> Message:
        with reading.in_use():
            return work(message, context, kept)

    return app


def ping(message: Message, context: Context) -> Message:
    """Answer with nothing. It shows the server that this node is past all earlier messages."""
    return Message(RecordDict(), reply_to=message)


def work(message: Message, context: Context, kept: KeptBuffers) -> Message:
    """Carry out an order. Whatever goes wrong becomes an error reply that names no file."""
    node, folder, about = None, None, {}
    try:
        node = Node.from_config(context.node_config)
        order, models = protocol.read_order(message.content)
        about = _about(order)
        require_our_code(order.code)
        run_folder = folder_for(order, node)
        if node:
            digests = protocol.read_frozen_digests(message.content)
            order = checked_order(order, digests.values(), run_folder.root)
            phase = order.settings.phases.get(order.phase)
            tasks = tasks_of(type(phase) if phase else None)
            admit_order(order, tasks, read_part(message.content, SiteSet), node)
            node.close_to_others()
            kept = KeptBuffers()  # It may wait for hours, and is not told of every run that ends.
        folder = run_folder
        answer = _answer(order, models, message.content, node, folder, kept)
        reply = Message(answer, reply_to=message)
        if node:
            log_sent(node.work_dir, reply, **about)
    except Exception as error:
        kept.drop_step()  # One that failed halfway may have left gradients behind.
        folder = folder or (SiteStore(node.work_dir) if node else None)
        reply = Message(error_for(error, folder, node), reply_to=message)
        if node:
            with suppress(OSError):
                log_sent(node.work_dir, reply, **about)
    return reply


def _about(order: protocol.Order) -> dict[str, object]:
    """Describe an order for the site's log. The one that opens a run brings its phases."""
    settings = order.settings
    about = {"run": order.run_id, "method": settings.method, "task": order.task}
    phases = {name: phase.model_dump(mode="json") for name, phase in settings.phases.items()}
    opening = {
        "model": settings.model.name or settings.model.type,
        "phases": phases,
        "privacy": settings.privacy.model_dump(),
    }
    place = {"phase": order.phase, "round": order.round}
    return {**about, **place, **(opening if order.task == "prepare" else {})}


def _answer(
    order: protocol.Order,
    models: protocol.Models,
    content: RecordDict,
    node: Node | None,
    folder: SiteStore,
    kept: KeptBuffers,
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
    job = Job(order, models, digests, node, folder, kept)
    require_still_private(job)
    with gpu_faults_explained(job):
        if order.settings.privacy.secure_aggregation:
            return answer_with_secure_sums(job, content, _run_task)
        return protocol.result_content(_run_task(job))


def _run_task(job: Job) -> protocol.TaskResult:
    order = job.order
    job.kept.serve(order)
    if order.settings.is_private:
        return private_result(job)
    if order.phase and job.min_images > 1 and job.has_too_few_images:
        raise SettingsError(f"it trains on no fewer than {job.min_images} images")
    # Dropout and the like draw from the global generator.
    purpose = "layers", order.site, order.phase, order.round
    with seeded_layers(job.hardware.device, order.settings.seed, *purpose):
        return TASKS[order.task](job)


app = new_app(KeptBuffers())
