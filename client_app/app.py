"""The ClientApp: answer a run's hello and its proposal, then read each order, do it and reply."""

from collections.abc import Callable
from contextlib import suppress

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.error_replies import error_for, gpu_faults_explained
from client_app.job import Job, KeptBuffers
from client_app.privacy_gate import private_result, require_still_private
from client_app.secure_answers import answer_with_secure_sums
from client_app.site.admission import (
    admit_order,
    admit_run,
    checked_order,
    checked_settings,
    require_plain_names,
)
from client_app.site.folder import SiteStore
from client_app.site.node import Node, folder_for, log_sent
from client_app.site.questions import has_yes_to_proposal
from client_app.site.sources import own_images, survey_of
from client_app.tasks import TASKS, tasks_of
from fedltf_core import __version__
from fedltf_core.arrays import FEW_CLASSES
from fedltf_core.data.sources import SharedReading
from fedltf_core.errors import (
    RefusedError,
    SettingsError,
)
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.hardware import (
    choose_hardware,
    forget_device_faults,
    keep_freed_memory,
    total_memory,
)
from fedltf_core.privacy.peers import check_set, fingerprints
from fedltf_core.privacy.signing import SigningKey
from fedltf_core.seeds import seeded_layers
from fedltf_core.settings.schema import Settings
from fedltf_core.wire import protocol
from fedltf_core.wire.secure_parts import SiteSet, read_part, with_parts


def new_app(answer_order: Callable[[Message, Context], Message]) -> ClientApp:
    """Make a ClientApp. `answer_order` is `work`, with buffers that the caller owns."""
    app = ClientApp()
    app.query("hello")(hello)
    app.query("proposal")(answer_proposal)
    app.query("ping")(ping)
    app.query()(answer_order)
    app.train()(answer_order)
    return app


def hello(message: Message, context: Context) -> Message:
    """Say which code runs here. A deployed site adds its name and key, and nothing of its data."""
    answer = protocol.Hello(code=code_fingerprint(), version=__version__)
    try:
        node = Node.from_config(context.node_config)
    except SettingsError as error:
        node, answer.site, answer.problem = None, str(context.node_config["site"]), str(error)
    if node is None:
        return Message(protocol.hello_content(answer), reply_to=message)
    answer.site, answer.installed = node.name, node.installed
    about, refusal, same_code = dict[str, object](task="hello"), None, False
    try:
        asked = protocol.read_hello(message.content)
        require_our_code(asked.code, asked.version)
        same_code = True
        settings = checked_settings(Settings.model_validate_json(asked.settings), node.work_dir)
        about["method"] = settings.method
        admit_run(settings, node)
        node.close_to_others()
        forget_device_faults()
        answer.key = SigningKey(node.records).public.hex()
    except RefusedError as error:
        refusal = error_for(error, SiteStore(node.work_dir), node)
        if not same_code:  # Every release can read a plain hello, and see that the code differs.
            about, refusal = about | {"refused": True, "error": refusal.reason}, None
    except Exception as error:
        answer.problem = error_for(error, SiteStore(node.work_dir), node).reason
    if refusal:
        reply = Message(refusal, reply_to=message)
    else:
        reply = Message(protocol.hello_content(answer), reply_to=message)
    with suppress(OSError):  # The hello has already said that the folder is unusable.
        log_sent(node.work_dir, reply, **about)
    return reply


def answer_proposal(message: Message, context: Context) -> Message:
    """Answer a proposal. In a dry run, a site that would have to ask answers with nothing."""
    node, about = Node.from_config(context.node_config), {"task": "proposal"}
    assert node
    try:
        proposal = read_part(message.content, protocol.Proposal)
        assert proposal
        about["method"] = proposal.settings.method
        reply = Message(_consent(proposal, node), reply_to=message)
        log_sent(node.work_dir, reply, **about)
    except Exception as error:
        reply = Message(error_for(error, SiteStore(node.work_dir), node), reply_to=message)
        with suppress(OSError):
            log_sent(node.work_dir, reply, **about)
    return reply


def _consent(proposal: protocol.Proposal, node: Node) -> RecordDict:
    require_our_code(proposal.code)
    settings = checked_settings(proposal.settings, node.work_dir)
    require_plain_names([*proposal.keys, *proposal.backbones])
    admit_run(settings, node)
    peers = dict.fromkeys(proposal.keys, "")
    if settings.privacy.secure_aggregation:
        keys = {name: bytes.fromhex(key) for name, key in proposal.keys.items()}
        if proposal.may_ask:  # A dry run does not wait for every site.
            check_set(node.records, node.name, keys, min_peers=node.policy.peers_needed(len(keys)))
        peers = fingerprints(keys)
    if not has_yes_to_proposal(settings, peers, proposal.backbones, node, may_ask=proposal.may_ask):
        return RecordDict()
    hardware = choose_hardware(node.device or settings.device, settings.precision)
    consent = protocol.Consent(memory=total_memory(hardware.device), device=hardware.kind)
    if settings.sites_bring_data and settings.is_private:
        consent.names_groups = own_images(node, settings).unit == "group"
    elif settings.sites_bring_data:
        consent.holdings = survey_of(node, settings)
    return with_parts({}, consent)


def require_our_code(code: str, version: str = "") -> None:
    if code != code_fingerprint():
        raise RefusedError(
            f"it runs other code than the server: FedLTF {__version__} ({code_fingerprint()}), and "
            f"not {f'{version:.20} ({code:.12})'.strip()}. Install the same release on both, and "
            "restart them with their start.sh"
        )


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


# Ray sends the app anew with each message, so in its workers only a module's values last.
_kept, _reading = KeptBuffers(), SharedReading()


def _work_in_flowers_process(message: Message, context: Context) -> Message:
    with _reading.in_use():
        return work(message, context, _kept)


app = new_app(_work_in_flowers_process)
