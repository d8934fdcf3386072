"""The ServerApp: take a run from its config to its runner, holding its folder all the while."""

import json
import math
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp
from flwr.superlink.grid import HttpGrid

from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.sources import SharedReading, load_dataset
from fedltf_core.errors import FedLTFError, RunError, SettingsError
from fedltf_core.events import (
    DRY_RUN_ENDED,
    Event,
    emit,
    failure_event,
    listening,
    print_encoded,
    print_plain,
)
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.hardware import forget_device_faults, is_out_of_gpu_memory
from fedltf_core.names import format_names
from fedltf_core.settings.choices import Given
from fedltf_core.settings.gpu_memory import memory_overrides, out_of_memory
from fedltf_core.settings.plugin_code import check_code
from fedltf_core.settings.privacy import PrivacyStatement
from fedltf_core.settings.resolve import (
    PATH_KEYS,
    resolve_settings,
    resumed_settings,
    split_overrides,
)
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.feature_cache import FeatureCache
from fedltf_core.wire.protocol import Consent
from server_app.evaluation.evaluator import Evaluator
from server_app.planning.deployed import (
    chosen_settings,
    deployed_plan,
    open_backbones,
    proposed_settings,
    with_sites,
)
from server_app.planning.plan import Plan, plan_text, proposal_text
from server_app.planning.preflight import (
    check_machine,
    checked_changes,
    preflight,
    record_changes,
    resumed_plan,
)
from server_app.planning.privacy import epsilon_warnings_without_counts, refuse_too_few_peers
from server_app.private_run import PrivateRunner
from server_app.records.checkpoints import Checkpoint
from server_app.records.narration import closing_text
from server_app.records.recorder import RunRecorder, resumed_summary
from server_app.records.run_folder import RunFolder
from server_app.records.run_status import holding
from server_app.records.summary import Summary
from server_app.report.diagnostics import measure
from server_app.runner import Runner
from server_app.transport.exchange import Exchange
from server_app.transport.site_registry import (
    DeployedSiteRegistry,
    Participant,
    SimulatedSiteRegistry,
    SiteRegistry,
)

# Messages under way at once. More would only queue, each with a copy of the model.
_WINDOW = 64
app = ServerApp()
_DRY_RUN_WAITS_SECONDS = 15


@dataclass(frozen=True)
class Launch:
    """A run that is to begin, or to go on.

    Attributes:
        sites: The deployed sites to wait for.
        window: The most messages under way at once.
        given: The user's overrides, if the sites' sizes are to decide the rest.
        dry_run: Show the plan of a deployed run, and train nothing.
    """

    settings: Settings
    sites: tuple[str, ...] = ()
    window: float = math.inf
    given: Given | None = None
    dry_run: bool = False


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run one method.

    `overrides` and `resume` are the public keys of the run config. `fedltf` adds `working-dir`,
    which relative paths start from, `events`, the form in which it wants progress, `window`, and
    for a deployment its folder, the names of its `sites` and `dry-run`.
    """
    config = context.run_config
    if config.get("events") == "direct":
        run_method(grid, _launch(config, deployed=False))
        return
    with listening(print_encoded if config.get("events") == "encoded" else print_plain):
        try:
            run_method(grid, _launch(config, deployed=isinstance(grid, HttpGrid)))
        except FedLTFError as error:
            # `flwr run` exits 0 whatever happens, so the log has to say it.
            emit(failure_event(error))
            raise


def _launch(config: UserConfig, *, deployed: bool) -> Launch:
    """Resolve the settings of a new or resumed run from Flower's run config."""
    text = str(config.get("overrides", ""))
    try:
        overrides = shlex.split(text)
    except ValueError as error:
        raise SettingsError(f"The overrides {text!r} cannot be split: {error}.") from error
    given = None
    if config.get("resume"):
        settings = _resumed(config, overrides, deployed=deployed)
    elif "working-dir" in config:
        deployment = Path(str(config["deployment"])) if deployed else None
        typed = Given(split_overrides(overrides), Path(str(config["working-dir"])), deployment)
        given = typed if deployment and not typed.names_public_data else None
        settings = proposed_settings(given) if given else typed.resolved({})
    else:
        settings = _settings_under_flwr_run(overrides, deployed=deployed)
    sites = tuple(json.loads(str(config.get("sites", "[]"))))
    window = float(config.get("window", math.inf if deployed else _WINDOW))
    return Launch(settings, sites, window, given, dry_run=bool(config.get("dry-run")))


def _resumed(config: UserConfig, overrides: list[str], *, deployed: bool) -> Settings:
    folder = Path(str(config["resume"])).expanduser()
    if not folder.is_absolute() and code_fingerprint(Path.cwd()) != code_fingerprint():
        raise SettingsError(
            f"resume={folder} would start from {Path.cwd()}. Give an absolute path."
        )
    stored = RunFolder(folder).read_settings()
    if deployed != (stored.runtime == "deploy"):
        was = "on a deployment" if stored.runtime == "deploy" else "as a simulation"
        raise SettingsError(f"{folder} began {was}, and can go on only so.")
    if not deployed and "working-dir" not in config:
        overrides = [*overrides, "runtime=ray"]
    return resumed_settings(stored, overrides, folder.resolve())


def _settings_under_flwr_run(overrides: list[str], *, deployed: bool) -> Settings:
    """Resolve paths without knowing where the submitter is.

    Our working directory is that of whoever first started Flower's daemon. It is taken for the
    submitter's only if it is a checkout of this very code.
    """
    given = split_overrides(overrides)
    if given.get("runtime", "ray") != "ray":
        raise SettingsError("runtime cannot affect `flwr run`. Drop it, or use `fedltf run`.")
    if ray_keys := [key for key in given if key.startswith("ray.")]:
        raise SettingsError(
            f"{ray_keys[0]} cannot affect `flwr run`. Use `fedltf run runtime=ray`."
        )
    base_dir = Path.cwd()
    if code_fingerprint(base_dir) != code_fingerprint():
        for key in PATH_KEYS:
            if key in given and not Path(given[key]).expanduser().is_absolute():
                raise SettingsError(
                    f"{key}={given[key]} would start from {base_dir}, where Flower's daemon "
                    "was started, not from your folder. Give an absolute path."
                )
        base_dir = Path.home() / "fedltf"
    runtime = [] if deployed else ["runtime=ray"]
    return resolve_settings([*overrides, *runtime], base_dir=base_dir, deployed=deployed)


def run_method(grid: Grid, launch: Launch) -> None:
    """Run to the end. However it ends, summary.json says how."""
    settings = launch.settings
    remote = settings.federation if settings.runtime == "deploy" else None
    exchange = Exchange(
        grid,
        None,
        window=launch.window,
        remote=remote,
        packs=isinstance(grid, HttpGrid) and bool(settings.deployment),
    )
    forget_device_faults()
    try:
        with SharedReading().in_use():
            if launch.dry_run:
                emit(Event("note", f"{_dry_run(launch, exchange)}\n{DRY_RUN_ENDED}"))
            else:
                (_resume if settings.resumed else _start)(launch, exchange, time.monotonic())
    except OSError as error:
        raise RunError(
            f"The run could not read or write ({error}). Check the space and the permissions "
            f"of {settings.output_dir}."
        ) from error


def _start(launch: Launch, exchange: Exchange, started: float) -> None:
    check_machine(launch.settings)  # Before any wait for deployed sites.
    check_code(launch.settings)
    plan, registry = _plan(launch, exchange, None)
    folder = RunFolder(plan.settings.output_dir)
    with folder.claimed(plan.settings):
        _run(plan, RunRecorder(folder, _new_summary(plan), started), exchange, registry, None)


def _resume(launch: Launch, exchange: Exchange, started: float) -> None:
    folder = RunFolder(launch.settings.output_dir)
    with holding(folder.path):
        before = folder.read_summary() or {}
        if before.get("status") == "completed":
            emit(Event("note", f"{folder.path} is already complete."))
            return
        checkpoint, damaged = folder.checkpoints.latest()
        changes = checked_changes(folder.read_settings(), launch.settings, checkpoint)
        plan, registry = _plan(launch, exchange, checkpoint)
        plan.warnings.extend(record_changes(changes, folder, checkpoint))
        folder.rewind(checkpoint.record.position.lines if checkpoint else 0, plan.settings)
        saved = checkpoint.record.summary if checkpoint else None
        summary, warnings = resumed_summary(_new_summary(plan), saved, before, damaged)
        plan.warnings.extend(warnings)
        _run(plan, RunRecorder(folder, summary, started), exchange, registry, checkpoint)


def _plan(
    launch: Launch, exchange: Exchange, checkpoint: Checkpoint | None
) -> tuple[Plan, SiteRegistry | None]:
    settings = launch.settings
    if settings.runtime != "deploy":
        return resumed_plan(settings, checkpoint) if checkpoint else preflight(settings), None
    registry = DeployedSiteRegistry(exchange, settings)
    if checkpoint:
        plan = resumed_plan(settings, checkpoint)
        registry.gather([site.name for site in checkpoint.record.sites], count=0)
        return plan, registry
    consents = _consents(launch, registry)
    plan = _deployed_plan(launch, consents)
    if absent := sorted(set(launch.sites) - consents.keys()):
        plan.warnings.append(
            f"{', '.join(absent)} did not join, and will have no part in this run."
        )
    return plan, registry


def _consents(launch: Launch, registry: DeployedSiteRegistry) -> dict[str, Consent]:
    """Wait for the sites, and then for their yes. A dry run does neither."""
    settings = launch.settings
    counted = "partition.sites" in settings.named or not settings.sites_bring_data
    hellos = registry.gather(
        settings.partition.names or launch.sites,
        count=settings.partition.sites if counted else settings.federation.min_sites or 2,
        at_most=_DRY_RUN_WAITS_SECONDS * launch.dry_run,
    )
    names = launch.sites if launch.dry_run else hellos
    refuse_too_few_peers(settings, [Participant(name, trainable=1, labelled=1) for name in names])
    for warning in epsilon_warnings_without_counts(settings, len(names)):
        emit(Event("warning", warning))
    if not hellos:
        return {}
    backbones = open_backbones(launch.given, settings)
    proposed = with_sites(settings, hellos)
    return registry.propose(proposed, hellos, backbones, may_ask=not launch.dry_run)


def _deployed_plan(launch: Launch, consents: Mapping[str, Consent]) -> Plan:
    settings = launch.settings
    if launch.given:
        settings = chosen_settings(launch.given, settings, consents)
        chosen = [
            each
            for each in settings.overrides or ()
            if each.partition("=")[0] not in launch.given.overrides
        ]
        emit(Event("note", f"Chosen for these sites: {shlex.join(chosen)}\n"))
    return deployed_plan(settings, consents)


def _dry_run(launch: Launch, exchange: Exchange) -> str:
    settings = launch.settings
    check_machine(settings)
    check_code(settings)
    consents = _consents(launch, DeployedSiteRegistry(exchange, settings))
    if silent := sorted(set(launch.sites) - consents.keys()):
        return (
            f"{proposal_text(settings, open_backbones(launch.given, settings))}\n"
            f"The rest depends on the images of {format_names(silent, 20)}. A site tells nothing "
            "of those unless it is online, and has said yes to such a run.\n"
        )
    plan = _deployed_plan(launch, consents)
    return plan_text(plan) + "".join(f"Warning: {each}\n" for each in plan.warnings)


def _new_summary(plan: Plan) -> Summary:
    return Summary(
        method=plan.settings.method,
        classes=list(plan.model.classes),
        predicts=plan.model.predicts,
        privacy=PrivacyStatement.of(plan.settings),
        sites=plan.sites,
        hardware=str(plan.hardware),
    )


def _run(
    plan: Plan,
    recorder: RunRecorder,
    exchange: Exchange,
    registry: SiteRegistry | None,
    checkpoint: Checkpoint | None,
) -> None:
    settings, folder = plan.settings, recorder.folder
    exchange.spool_parent = settings.output_dir
    cache = FeatureCache(cache_folder(), plan.model) if settings.backbone_is_frozen else None
    evaluator = Evaluator(recorder, plan.test, plan.loss_samples, plan.hardware.device, cache)
    with recorder.recording(tensorboard=settings.tensorboard), _gpu_memory_explained(settings):
        _record_plan(plan, recorder)
        registry = registry or SimulatedSiteRegistry(exchange, settings.federation)
        runner = PrivateRunner if settings.is_private else Runner
        runner(plan, recorder, evaluator, exchange, registry, checkpoint).run()
    folder.clear_resume_files()
    if settings.report.draw:
        _draw_report(plan, recorder, evaluator)
    deployed = settings.runtime == "deploy"
    emit(Event("note", closing_text(recorder.summary, folder.path, deployed=deployed)))


@contextmanager
def _gpu_memory_explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_gpu_memory(error):
            raise
        raise out_of_memory("The server", settings, memory_overrides(settings)) from error


def _record_plan(plan: Plan, recorder: RunRecorder) -> None:
    folder = recorder.folder
    plan.inventory.write(folder.inventory)
    if plan.fingerprint:
        plan.fingerprint.write(folder.fingerprint)
    if plan.settings.data.reviews and plan.reviews is not None:
        folder.keep_reviews(plan.reviews)
    if plan.problems:
        folder.write_problems(plan.problems)
    emit(Event("note", plan_text(plan)))
    for warning in plan.warnings:
        recorder.warn(warning)


def _draw_report(plan: Plan, recorder: RunRecorder, evaluator: Evaluator) -> None:
    """The run is complete on disk by now, so nothing that goes wrong here can cost it."""
    folder = recorder.folder
    emit(Event("tick", "Drawing the report", 1.0))
    try:
        from server_app.report.run_report import write_report  # Matplotlib is slow to import.

        try:
            dataset = load_dataset(plan.settings.data)
            predicted = evaluator.test.predicted(plan.network)
            features = evaluator.test.known_features()
            measure(folder, plan.settings, dataset, plan.hardware.device, predicted, features)
        finally:
            write_report(folder)
    except Exception as error:
        recorder.summary.report_error = f"{error!r:.200}"
        recorder.warn(
            f"The report could not be drawn in full ({recorder.summary.report_error}). The model "
            f"is saved. To try again: fedltf report {shlex.quote(str(folder.path))}"
        )
        with suppress(OSError):
            folder.write_summary(recorder.summary)
