"""Plan a new or a resumed run, and refuse all that can be refused before training starts."""

import math
import os
import shutil
from dataclasses import replace

import torch

from fedltf_core.data.checks import check_dataset, problems_text
from fedltf_core.data.dataset import NO_LABEL, Dataset
from fedltf_core.data.shares import Share, label_space, split_among_sites
from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import DataError, SettingsError
from fedltf_core.hardware import Hardware, choose_hardware, has_bf16, total_memory
from fedltf_core.models import uninitialised_network
from fedltf_core.models.online import OnlineNetwork
from fedltf_core.models.pretrained.blocks import split_network
from fedltf_core.names import naming_files
from fedltf_core.settings.gpu_memory import memory_keys
from fedltf_core.settings.phases import CorrectedSettings, PretrainSettings
from fedltf_core.settings.plugin_code import check_code
from fedltf_core.settings.relevance import refuse_what_findings_lack
from fedltf_core.settings.schema import Settings
from fedltf_core.training.memory import check_classes_fit, weight_bytes, with_batches_that_fit
from fedltf_core.wire.protocol import KEPT_ROUNDS
from fedltf_core.wire.weights import unpack
from server_app.evaluation.evaluator import loss_samples
from server_app.planning.first_model import first_model, with_interpolation
from server_app.planning.plan import AS_GIVEN, Plan
from server_app.planning.privacy import check_secure_sums, epsilon_warnings, refuse_too_few_peers
from server_app.planning.reuse import STAGE1, Stage1Fingerprint, reuse, source_of
from server_app.records.checkpoints import Checkpoint
from server_app.records.recorder import require_tensorboard
from server_app.records.run_folder import Inventory, RunFolder
from server_app.records.run_status import refuse_used_folder
from server_app.records.summary import SiteSummary
from server_app.transport.reply_checks import refuse_unreachable_quorum
from server_app.transport.site_registry import Participant

Changes = dict[str, tuple[object, object]]  # By key, the value before and the value now.


def check_machine(settings: Settings) -> Hardware:
    """Make the checks that need no data, and return the device and precision to use."""
    if not settings.resumed:
        refuse_used_folder(settings.output_dir)
    if settings.tensorboard:
        require_tensorboard()
    return choose_hardware(settings.device, settings.precision)


def preflight(settings: Settings, memory: int | None = None, *, needs_disk: bool = True) -> Plan:
    """Plan a run on data that this machine can read.

    Args:
        memory: Bytes on the smallest site's device, if the sites are other machines.
        needs_disk: Whether to check that the run's folder has room.
    """
    check_machine(settings)
    settings = with_interpolation(settings)
    dataset = load_dataset(settings.data)
    review = check_dataset(dataset, settings)
    if review.refusal:
        raise DataError(review.refusal)
    sites = [_site_summary(name, share) for name, share in review.shares.items()]
    settings = review.settings
    if settings.is_private and dataset.train.groups is not None:
        settings = settings.with_values({"data.names_groups": True})
    plan = finished_plan(settings, dataset, sites, memory=memory)
    if needs_disk:
        require_disk(plan)
    warnings = [*review.warnings, *plan.warnings]
    warnings += epsilon_warnings(
        plan.settings,
        dataset.train,
        review.shares,
        classes=len(dataset.classes),
        features=plan.network.features,
    )
    if review.problems:
        text = f"The data has problems ({len(review.problems):,}), which problems.csv lists."
        warnings.append(naming_files(text, problems_text(review.problems)))
    notes = [*review.notes, *plan.notes]
    fingerprint = Stage1Fingerprint.of(
        plan.settings, plan.model, plan.network, dataset.train, review.shares
    )
    reused = None
    if source := source_of(settings):
        reused = reuse(source, fingerprint, str(plan.hardware))
        notes.append(f"Stage 1 is taken from {source}.")
        warnings += reused.warnings
    return replace(
        plan,
        loss_samples=loss_samples(dataset.train, review.shares),
        fingerprint=fingerprint,
        reused=reused,
        problems=review.problems,
        reviews=review.reviews,
        notes=notes,
        warnings=warnings,
    )


def finished_plan(
    settings: Settings, dataset: Dataset, sites: list[SiteSummary], *, memory: int | None
) -> Plan:
    """Add the model to data and sites that are settled, and check that it all fits."""
    if not dataset.target.exclusive:
        refuse_what_findings_lack(settings, is_private=settings.is_private)
    hardware = choose_hardware(settings.device, settings.precision)
    least = 1 if settings.privacy.secure_aggregation else settings.federation.min_images
    counted = [Participant(s.name, s.trainable, s.labelled, None, least) for s in sites]
    members = uncounted_sites(sites) if settings.is_private else counted
    refuse_too_few_sites(settings, members)
    if settings.is_private and settings.sites_bring_data:
        sites = [
            SiteSummary(name=s.name, images=None, unlabelled=None, held_out=None) for s in sites
        ]
    label_space(dataset.classes, settings)  # Deployed sites would find a wrong map only later.
    check_code(settings)
    first = first_model(settings, dataset.target, dataset.preprocessing)
    model, network = first.spec, first.network
    for phase in settings.phases_of(CorrectedSettings).values():
        if phase.rounds and phase.blocks:
            split_network(network, phase.blocks)  # It refuses a backbone that cannot be cut there.
    largest = max(site.images or 0 for site in sites)
    warnings = check_classes_fit(
        len(model.classes),
        network.features,
        memory=min(memory or math.inf, total_memory(torch.device("cpu"))),
        largest_site=largest,
    )
    settings, notes = with_batches_that_fit(
        settings,
        network,
        model,
        memory=memory or total_memory(hardware.device),
        largest_site=largest,
    )
    warnings += check_secure_sums(settings, members)
    partition = settings.partition.type if dataset.train.sites is None else AS_GIVEN
    plan = Plan(
        settings, hardware, model, network, sites, dataset.test, Inventory.of(dataset), partition
    )
    warnings += [*first.warnings, *_machine_warnings(settings, hardware)]
    return replace(plan, notes=[*first.notes, *notes], warnings=warnings)


def uncounted_sites(sites: list[SiteSummary]) -> list[Participant]:
    """Return the sites of a private run, which tell no count. Each takes part, and counts as 1."""
    return [Participant(site.name, trainable=1, labelled=1) for site in sites]


def refuse_too_few_sites(settings: Settings, sites: list[Participant]) -> None:
    """Refuse a run in which some phase would have too few sites with enough images."""
    eligible = {
        name: sum(
            (site.trainable if phase.self_supervised else site.labelled) >= site.min_images
            for site in sites
        )
        for name, phase in settings.phases.items()
        if phase.rounds or phase.self_supervised  # Stage 1 always calibrates.
    }
    if not all(eligible.values()) and (least := max(site.min_images for site in sites)) > 1:
        raise SettingsError(
            f"No site has enough labelled images to take part: the largest has "
            f"{max(site.labelled for site in sites)}, and the minimum is as high as {least}. Lower "
            "federation.min_images or the sites' own min-images, or use fewer sites."
        )
    refuse_unreachable_quorum(settings, eligible)


def _site_summary(name: str, share: Share) -> SiteSummary:
    return SiteSummary(
        name=name,
        images=len(share.rows),
        unlabelled=int(((share.given_labels == NO_LABEL) & ~share.held_out).sum()),
        held_out=int(share.held_out.sum()),
        noise_rate=share.noise_rate,
    )


def require_disk(plan: Plan) -> None:
    """Refuse a disk with no room for the checkpoints, and simulated sites' models and features."""
    settings, network = plan.settings, plan.network
    sites = [] if settings.runtime == "deploy" else plan.sites
    largest = state = weight_bytes(network)
    for phase in settings.phases_of(PretrainSettings).values():
        if phase.rounds:
            with torch.device("meta"):
                largest = weight_bytes(OnlineNetwork(network, phase, settings.ssl))
            # FedEMA keeps all that travels and a target; the others a target at most.
            state = largest * (2 if settings.ssl.type == "fedema" else 1)
    frozen = (1 + len(sites)) * len(settings.phases) * weight_bytes(network)
    needed = frozen + (KEPT_ROUNDS + 1) * (len(sites) * state + 3 * largest)
    needed += 4 * network.features * sum(site.images or 0 for site in sites)
    existing = next(
        path for path in (settings.output_dir, *settings.output_dir.parents) if os.path.exists(path)
    )
    if existing.is_dir() and needed > (free := shutil.disk_usage(existing).free):
        raise SettingsError(
            f"The run needs about {needed / 1e9:.2f} GB in {existing}, which has "
            f"{free / 1e9:.2f} GB free. Free some space, or name another output_dir."
        )


def fallback_warnings(hardware: Hardware) -> list[str]:
    return [f"{hardware.fallback}."] if hardware.fallback else []


def _machine_warnings(settings: Settings, hardware: Hardware) -> list[str]:
    warnings = fallback_warnings(hardware)
    if hardware.bf16 and not has_bf16(hardware.device):
        warnings.append("This device only emulates bf16. precision=auto would be faster.")
    if settings.preset == "paper" and hardware.device.type == "cpu":
        warnings.append("preset=paper takes days without a GPU. preset=cpu is made for a CPU.")
    return warnings + execution_warnings(settings, hardware)


def execution_warnings(settings: Settings, hardware: Hardware) -> list[str]:
    """Say which of `execution`'s keys gain nothing. Other machines' devices are not known here."""
    if settings.runtime == "deploy" or settings.ray.address:
        return []
    warnings = settings.execution.warnings_on(hardware.device.type)
    if settings.execution.lanes > 1 and settings.runtime != "inprocess":  # After a resume.
        warnings.append("execution.lanes has no effect on Ray, which has ray.workers.")
    return warnings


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


def checked_changes(stored: Settings, settings: Settings, checkpoint: Checkpoint | None) -> Changes:
    """Refuse a change to a phase that is over, of which config.yaml would then be untrue."""
    before, now = memory_keys(stored), memory_keys(settings)
    changes = {key: (value, now[key]) for key, value in before.items() if now[key] != value}
    for name in list(settings.phases)[: checkpoint.record.position.phase if checkpoint else 0]:
        if f"{name}.batch_size" in changes:
            raise SettingsError(f"{name}.batch_size cannot change, as {name} is over. Drop it.")
    return changes


def record_changes(changes: Changes, folder: RunFolder, checkpoint: Checkpoint | None) -> list[str]:
    """Keep stage 1 from being reused for what it no longer is, and return what to warn of."""
    key = f"{STAGE1}.batch_size"
    if key in changes and checkpoint and (found := Stage1Fingerprint.read(folder.fingerprint)):
        earlier = f"{found.facts[key]}, then " if checkpoint.record.position.steps else ""
        facts = found.facts | {key: f"{earlier}{changes[key][1]}"}
        found.model_copy(update={"facts": facts}).write(folder.fingerprint)
    return [f"The run goes on with {key}={now}, not {was}." for key, (was, now) in changes.items()]
