"""Draw a run's report again, from its folder and, if it is still there, its data."""

from fedltf_core.data.sources import load_dataset, must_download
from fedltf_core.errors import DataError, FedLTFError
from fedltf_core.events import Event, emit
from fedltf_core.hardware import choose_hardware
from fedltf_core.storage.page import REPORT_FILE
from server_app.records.diagnostics import Diagnostics
from server_app.records.run_folder import RunFolder
from server_app.records.summary import SpotCheckSummary
from server_app.report.diagnostics import measure
from server_app.report.run_report import write_report


def lacks_report(folder: RunFolder) -> bool:
    """Say whether a completed run was stopped as it drew, and did not fail to."""
    failed = folder.summary().report_error is not None
    drawn = Diagnostics.of(folder).measured and (folder.path / REPORT_FILE).is_file()
    return folder.read_settings().report.draw and not (drawn or failed)


def draw_again(folder: RunFolder, spot_check: SpotCheckSummary | None = None) -> None:
    settings, summary = folder.read_settings(), folder.summary()
    if summary.status == "completed" and not Diagnostics.of(folder).measured:
        try:
            if must_download(settings.data):
                raise DataError(f"{settings.data.type} is not on this machine.")
            dataset = load_dataset(settings.data)
            if list(dataset.classes) != summary.classes:
                raise DataError("Its classes have changed.")
            measure(folder, settings, dataset, choose_hardware("auto", "fp32").device)
        except FedLTFError as error:
            emit(Event("warning", f"The figures that need the run's data are left out. {error}"))
    write_report(folder, spot_check)
