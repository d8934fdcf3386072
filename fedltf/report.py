"""`fedltf report`: draw a run's report again."""

import sys
from pathlib import Path

from fedltf_core.errors import DataError
from fedltf_core.events import listening, printable
from server_app.records.run_folder import RunFolder
from server_app.report.page import REPORT_FILE
from server_app.report.redraw import draw_again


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
