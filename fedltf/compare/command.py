"""Carry out a sweep, or say what that would take."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from fedltf.compare.grid import Cell, Sweep
from fedltf.compare.report import verdict, write_sweep_report
from fedltf.compare.results import (
    Result,
    headline_metric,
    latex,
    markdown,
    results_csv,
    table_notes,
    tables,
)
from fedltf.compare.runs import Run, label_of, plan_run, threads_for, train_all
from fedltf.display import Display
from fedltf.saved_model.evaluation_protocols import PROTOCOLS
from fedltf_core.data.sources import SharedReading, must_fetch
from fedltf_core.errors import RunError
from fedltf_core.events import Event, emit, format_duration, format_table, listening
from fedltf_core.hardware import keep_freed_memory
from fedltf_core.models.pretrained.fetch import is_cached
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings
from fedltf_core.storage.files import write_json, write_text
from fedltf_core.storage.page import REPORT_FILE, percent
from server_app.planning.plan import Plan
from server_app.planning.reuse import STAGE1, finished_stage1
from server_app.records.run_status import holding, refuse_used_folder
from server_app.rounds import INFERENCE_COST

_SWEEP_FILE = "sweep.json"
_TIMED_PIXELS, _TIMED_STEPS = 32 * 32 * 32, 3
_SECONDS_PER_MESSAGE = 0.03
_CLOSING_PASSES = 4  # The suspects are scored on four shifts of each image.


def run_sweep(sweep: Sweep, jobs: int) -> None:
    """Train the runs that are not finished, and write the results. Raises RunError if any fails."""
    with _displaying(sweep):
        with SharedReading().in_use():
            runs = [plan_run(sweep, cell)[0] for cell in _cells_with_progress(sweep)]
        if all(run.error for run in runs):
            raise runs[0].error or RunError()
        try:
            sweep.folder.mkdir(parents=True, exist_ok=True)
            with holding(sweep.folder):
                _train(sweep, runs, jobs)
        except OSError as error:
            raise RunError(
                f"{sweep.folder} could not be written ({error}). Check its space and permissions, "
                "and run the same command again."
            ) from error
    if failed := [run for run in runs if run.error]:
        raise RunError(
            f"{len(failed)} of {len(runs)} runs failed; results.csv says why. "
            "The same command tries them again."
        )


def describe_sweep(sweep: Sweep, jobs: int) -> None:
    """Print each run with its state and its estimated time."""
    rows, times, unknown, estimator = [], [0.0], 0, Estimator()
    with _displaying(sweep), _threads(threads_for(jobs)), SharedReading().in_use():
        fingerprints = [finished_stage1(each) for each in sweep.folder.glob("*/")]
        for cell in _cells_with_progress(sweep):
            if (fetched := must_fetch(cell.settings)) and not (
                fetched == cell.settings.model.name and is_cached(fetched)
            ):
                rows.append([label_of(sweep, cell), f"downloads {fetched}", "?"])
                unknown += 1
                continue
            run, plan = plan_run(sweep, cell)
            if plan is None or run.status == "completed":
                rows.append([run.label, "would fail" if run.error else "completed", "-"])
                if run.error:
                    emit(Event("warning", f"{run.label}: {run.error}"))
                continue
            shares_stage1 = bool(
                plan.reused or (run.fingerprint and run.fingerprint in fingerprints)
            )
            fingerprints.append(run.fingerprint)
            seconds = estimator.seconds(plan, cell.protocol, shares_stage1=shares_stage1)
            times.append(seconds)
            state = "resumes" if run.status == "unfinished" else "new"
            rows.append(
                [run.label, state + ", shares stage 1" * shares_stage1, format_duration(seconds)]
            )
        rest = f", without the {unknown} that need a download" if unknown else ""
        total = format_duration(max(*times, sum(times) / jobs))
        ending = f"{len(rows)} runs into {sweep.folder}. Estimated time: about {total}{rest}."
        _note(format_table(["Run", "State", "Time"], rows), ending, "Dry run: nothing was trained.")


def _train(sweep: Sweep, runs: Sequence[Run], jobs: int) -> None:
    write_json(sweep.folder / _SWEEP_FILE, {"overrides": sweep.typed, "keys": sweep.keys})
    to_do = [run for run in runs if run.needs_work]
    finished = sum(run.status == "completed" for run in runs)
    _note(f"{len(runs)} runs in {sweep.folder}; {finished} are finished already.")

    def write_results() -> list[Result]:
        results = [Result.of(run) for run in runs]
        write_text(sweep.folder / "results.csv", results_csv(sweep, results))
        return results

    def ended(run: Run) -> None:
        write_results()
        if run.error:
            emit(Event("warning", f"{run.label} failed: {run.error}"))
            return
        _, metric = headline_metric([result := Result.of(run)])
        warnings = len(run.summary["warnings"])
        warned = f"  (warnings in its summary.json: {warnings})" * bool(warnings)
        took = format_duration(result.seconds or 0)
        _note(f"{run.label}  {percent(metric(result))}  {took}{warned}")

    write_results()
    for run in runs:
        if run.error:
            ended(run)
    try:
        train_all(to_do, sweep.folder, jobs, ended)
    except KeyboardInterrupt as stop:
        with suppress(OSError):
            write_results()
        stop.add_note("The same command goes on from here.")
        raise
    _write_tables_and_report(sweep, write_results())


def _write_tables_and_report(sweep: Sweep, results: Sequence[Result]) -> None:
    shown, notes = tables(sweep, results), table_notes(results)
    write_text(sweep.folder / "results.md", markdown(shown, notes))
    write_text(sweep.folder / "results.tex", latex(shown, notes))
    where = [f"Results  {sweep.folder / 'results.csv'}, beside results.md and results.tex"]
    try:
        write_sweep_report(sweep, results)
        where.append(f"Report   {sweep.folder / REPORT_FILE}")
    except Exception as error:
        emit(Event("warning", f"The report could not be drawn ({error!r:.200})."))
    first = format_table(shown[0].header, shown[0].rows)
    _note("", *filter(None, [shown[0].title]), first, *notes, "", verdict(sweep, results), *where)


@contextmanager
def _displaying(sweep: Sweep) -> Iterator[None]:
    refuse_used_folder(sweep.folder)
    with Display(quiet=False) as display, listening(display.show):
        yield


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cells_with_progress(sweep: Sweep) -> Iterator[Cell]:
    for number, cell in enumerate(sweep.cells):
        emit(Event("tick", "Checking the runs", number / len(sweep.cells)))
        yield cell


def _note(*lines: str) -> None:
    emit(Event("note", "\n".join(lines)))


class Estimator:
    """Times each network once, however many runs of a sweep use it."""

    def __init__(self) -> None:
        self._timings: dict[object, float] = {}

    def seconds(self, plan: Plan, protocol: str | None, *, shares_stage1: bool) -> float:
        """Estimate one run.

        Args:
            protocol: The evaluation protocol that follows the run, if any.
            shares_stage1: Whether stage 1 is taken from another run, and so costs nothing.
        """
        settings, site_images = plan.settings, [site.trainable for site in plan.sites]
        images = sum(site_images)
        passes, messages = _CLOSING_PASSES * INFERENCE_COST * images, 0.0
        for name, phase in settings.phases.items():
            if shares_stage1 and name == STAGE1:
                continue
            work = phase.workload(site_images, len(plan.test), settings.federation.fraction)
            passes += work.trained + INFERENCE_COST * work.inferred
            messages += work.messages
        if protocol:
            rule, overrides = PROTOCOLS[protocol], [f"preset={settings.preset}", NO_RUN_FOLDER]
            phase = resolve_settings(overrides, base_dir=settings.output_dir).phases[rule.phase]
            passes += phase.workload([round(rule.share * images)], 0, 1).trained
        return passes * self._seconds_per_image(plan) + messages * _SECONDS_PER_MESSAGE

    def _seconds_per_image(self, plan: Plan) -> float:
        """Return the seconds that training takes for one image."""
        key = plan.settings.model, plan.model.preprocessing, plan.hardware
        if key not in self._timings:
            keep_freed_memory()
            hardware, times = plan.hardware, []
            network = hardware.place(copy.deepcopy(plan.network)).train()
            on_gpu = hardware.device.type != "cpu"
            batch = max(2, _TIMED_PIXELS // plan.model.image_size**2) * (4 if on_gpu else 1)
            pixels = torch.rand(batch, *plan.model.preprocessing.shape, device=hardware.device)
            for _ in range(_TIMED_STEPS):
                began = time.perf_counter()
                hardware.forward(network, pixels).mean().backward()
                pixels.sum().item()  # Waits for a GPU.
                times.append(time.perf_counter() - began)
            self._timings[key] = min(times) / batch
        return self._timings[key]
