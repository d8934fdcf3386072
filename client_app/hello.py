"""A run's opening: which code runs here and, at a deployed site, whether it takes part."""

from contextlib import suppress

from flwr.app import Context, Message, RecordDict

from client_app.error_replies import error_for
from client_app.site.admission import admit_run
from client_app.site.folder import SiteStore
from client_app.site.node import Node
from client_app.site.order_checks import checked_settings, require_plain_names
from client_app.site.questions import has_yes_to_proposal
from client_app.site.sent_log import log_sent
from client_app.site.sources import own_images, survey_of
from fedltf_core import __version__
from fedltf_core.devices import forget_device_faults
from fedltf_core.errors import RefusedError, SettingsError
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.hardware import choose_hardware, total_memory
from fedltf_core.privacy.peers import check_set, fingerprints
from fedltf_core.privacy.signing import SigningKey
from fedltf_core.settings.schema import Settings
from fedltf_core.wire import protocol
from fedltf_core.wire.secure_sums import read_part, with_parts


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


def consider(message: Message, context: Context) -> Message:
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
