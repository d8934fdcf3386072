"""`fedltf report`: draw a run's report again."""

import sys
from pathlib import Path

from fedltf_core.data.sources import load_dataset, must_download
from fedltf_core.errors import DataError, FedLTFError
from fedltf_core.events import Event, emit, listening, printable
from fedltf_core.hardware import choose_hardware
from server_app.ledger import NOT_DRAWN
from server_app.report.diagnostics import Diagnostics, measure
from server_app.report.of_run import write_report
from server_app.report.page import REPORT_FILE
from server_app.run_folder import RunFolder


def report_run(path: Path) -> None:
    folder = RunFolder(path.expanduser().resolve())
    try:
        with listening(lambda event: print(event.plain(), file=sys.stderr)):
            draw_again(folder)
    except OSError as error:
        raise DataError(
            f"{folder.path} cannot be written ({error.strerror}). Copy it to where you may write."
        ) from error
    print(printable(str(folder.path / REPORT_FILE)))


def lacks_report(folder: RunFolder) -> bool:
    """Say whether a completed run was stopped as it drew. A failure would have left a warning."""
    failed = any(text.startswith(NOT_DRAWN) for text in folder.summary().warnings)
    drawn = Diagnostics.of(folder).measured and (folder.path / REPORT_FILE).is_file()
    return folder.read_settings().report.draw and not (drawn or failed)


def draw_again(folder: RunFolder) -> None:
    settings, summary = folder.read_settings(), folder.summary()
    if summary.status == "completed" and not Diagnostics.of(folder).measured:
        try:
            if must_download(settings.data):
                raise DataError(f"{settings.data.type} is not on this machine.")
            dataset = load_dataset.__wrapped__(settings.data)
            if list(dataset.classes) != summary.classes:
                raise DataError("Its classes have changed.")
            measure(folder, settings, dataset, choose_hardware("auto", "fp32").device)
        except FedLTFError as error:
            emit(Event("warning", f"The figures that need the run's data are left out. {error}"))
    write_report(folder)
