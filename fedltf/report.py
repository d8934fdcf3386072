"""`fedltf report`: draw a run's report again."""

import sys
from pathlib import Path

from fedltf_core.data.sources import load_dataset, must_download
from fedltf_core.errors import DataError, FedLTFError
from fedltf_core.events import printable
from fedltf_core.hardware import choose_hardware
from server_app.report.diagnostics import Diagnostics, measure
from server_app.report.of_run import write_report
from server_app.report.page import REPORT_FILE
from server_app.run_folder import RunFolder


def report_run(path: Path) -> None:
    folder = RunFolder(path.expanduser().resolve())
    settings, summary = folder.read_settings(), folder.summary()
    try:
        if summary.status == "completed" and not Diagnostics.of(folder).measured:
            try:
                if must_download(settings.data):
                    raise DataError(f"{settings.data.type} is not on this machine.")
                dataset = load_dataset.__wrapped__(settings.data)
                if list(dataset.classes) != summary.classes:
                    raise DataError("Its classes have changed.")
                measure(folder, settings, dataset, choose_hardware("auto", "fp32").device)
            except FedLTFError as error:
                said = f"Warning: The figures that need the run's data are left out. {error}"
                print(printable(said), file=sys.stderr)
        write_report(folder)
    except OSError as error:
        raise DataError(
            f"{folder.path} cannot be written ({error.strerror}). Copy it to where you may write."
        ) from error
    print(printable(str(folder.path / REPORT_FILE)))
