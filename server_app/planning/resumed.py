"""The plan of a run that goes on from a checkpoint."""

from fedltf_core.data.shares import split_among_sites
from fedltf_core.data.sources import load_dataset
from fedltf_core.models import uninitialised_network
from fedltf_core.settings.plugins.code import check_code
from fedltf_core.settings.schema import Settings
from fedltf_core.wire.weights import unpack
from server_app.evaluation.scorer import loss_samples
from server_app.planning.plan import AS_GIVEN, Plan
from server_app.planning.preflight import check_machine, execution_warnings, fallback_warnings
from server_app.planning.secure_sums import refuse_too_few_peers
from server_app.records.checkpoints import Checkpoint
from server_app.records.inventory import Inventory
from server_app.records.run_folder import RunFolder


def resumed_plan(settings: Settings, checkpoint: Checkpoint) -> Plan:
    """Take everything from the checkpoint but the test set, so that no hub is needed again."""
    check_code(settings)
    refuse_too_few_peers(settings, checkpoint.record.sites)
    record, dataset = checkpoint.record, load_dataset(settings.data)
    inventory = Inventory.of(dataset)
    inventory.require_same_as(RunFolder(settings.output_dir).inventory)
    network = uninitialised_network(record.model)
    unpack(checkpoint.arrays["network"], network.head if checkpoint.backbone else network)
    if checkpoint.backbone:
        unpack(checkpoint.backbone, network.backbone)
    hardware = check_machine(settings)
    return Plan(
        settings,
        hardware,
        record.model,
        network,
        record.summary.sites,
        dataset.test,
        inventory,
        "as before" if dataset.train.sites is None else AS_GIVEN,
        {}
        if settings.sites_bring_data
        else loss_samples(dataset.train, split_among_sites(dataset, settings)),
        warnings=[*fallback_warnings(hardware), *execution_warnings(settings, hardware)],
    )
