"""Take a run from its settings to its runner, holding its folder all the while."""

import math
import time
from dataclasses import dataclass

from flwr.serverapp import Grid

from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import RunError
from fedltf_core.events import Event, emit
from fedltf_core.settings.schema import Settings
from server_app.planning.plan import Plan
from server_app.planning.plans import deployed_plan, resumed_plan
from server_app.planning.preflight import check_machine, preflight
from server_app.records.checkpoints import Checkpoint
from server_app.records.recorder import RunRecorder
from server_app.records.run_folder import RunFolder
from server_app.records.run_lock import holding
from server_app.runner import Runner
from server_app.transport.exchange import Exchange
from server_app.transport.site_registry import (
    DeployedSiteRegistry,
    SimulatedSiteRegistry,
    SiteRegistry,
)


@dataclass(frozen=True)
class Launch:
    """`sites` names the deployed sites to wait for, and `window` caps the messages under way."""

    settings: Settings
    sites: tuple[str, ...] = ()
    window: float = math.inf


def run_method(grid: Grid, launch: Launch) -> None:
    """Run to the end. However it ends, summary.json says how."""
    settings = launch.settings
    exchange = Exchange(grid, None, window=launch.window, remote=settings.runtime == "deploy")
    try:
        (_resume if settings.resumed else _start)(launch, exchange, time.monotonic())
    except OSError as error:
        raise RunError(
            f"The run could not read or write ({error}). Check the space and the permissions "
            f"of {settings.output_dir}."
        ) from error
    finally:
        load_dataset.cache_clear()


def _start(launch: Launch, exchange: Exchange, started: float) -> None:
    check_machine(launch.settings)  # Before any wait for deployed sites.
    plan, registry = _plan(launch, exchange, None)
    folder = RunFolder(plan.settings.output_dir)
    with folder.claimed(plan.settings):
        _run(plan, RunRecorder(plan, folder, started), exchange, registry, None)


def _resume(launch: Launch, exchange: Exchange, started: float) -> None:
    folder = RunFolder(launch.settings.output_dir)
    with holding(folder.path):
        before = folder.read_summary() or {}
        if before.get("status") == "completed":
            emit(Event("note", f"{folder.path} is already complete."))
            return
        checkpoint, damaged = folder.checkpoints.latest()
        plan, registry = _plan(launch, exchange, checkpoint)
        folder.rewind(checkpoint.record.position.lines if checkpoint else 0, plan.settings)
        recorder = RunRecorder(plan, folder, started)
        recorder.go_on_from(checkpoint.record if checkpoint else None, before, damaged)
        _run(plan, recorder, exchange, registry, checkpoint)


def _plan(
    launch: Launch, exchange: Exchange, checkpoint: Checkpoint | None
) -> tuple[Plan, SiteRegistry | None]:
    settings = launch.settings
    if settings.runtime != "deploy":
        return resumed_plan(settings, checkpoint) if checkpoint else preflight(settings), None
    registry = DeployedSiteRegistry(exchange, settings.federation)
    if checkpoint:
        plan = resumed_plan(settings, checkpoint)
        registry.gather([site.name for site in checkpoint.record.sites], count=0, survey=False)
        return plan, registry
    counted = "partition.sites" in settings.named or not settings.sites_bring_data
    hellos = registry.gather(
        settings.partition.names or launch.sites,
        count=settings.partition.sites if counted else settings.federation.min_sites or 2,
        survey=settings.sites_bring_data,
    )
    plan = deployed_plan(settings, hellos)
    if absent := sorted(set(launch.sites) - hellos.keys()):
        plan.warnings.append(
            f"{', '.join(absent)} did not join, and will have no part in this run."
        )
    return plan, registry


def _run(
    plan: Plan,
    recorder: RunRecorder,
    exchange: Exchange,
    registry: SiteRegistry | None,
    checkpoint: Checkpoint | None,
) -> None:
    exchange.spool_parent = plan.settings.output_dir
    with recorder.kept():
        registry = registry or SimulatedSiteRegistry(exchange, plan.settings.federation)
        Runner(plan, recorder, exchange, registry, checkpoint).run()
