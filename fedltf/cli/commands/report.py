"""`fedltf report`: draw a run's report again."""

import sys

from fedltf.cli.arguments import RunPath
from fedltf.cli.exits import exit_codes
from fedltf_core.errors import DataError
from fedltf_core.events import listening, printable


def report(folder: RunPath) -> None:
    """Write a run's report.html again."""
    with exit_codes():
        from fedltf.review.spot_check import spot_check_of
        from fedltf_core.storage.page import REPORT_FILE
        from server_app.records.run_folder import RunFolder
        from server_app.report.redraw import draw_again

        run = RunFolder(folder.expanduser().resolve())
        try:
            with listening(lambda event: print(event.plain(), file=sys.stderr)):
                draw_again(run, spot_check_of(run))
        except OSError as error:
            raise DataError(
                f"{run.path} cannot be written ({error.strerror}). Copy it to where you may write."
            ) from error
        print(printable(str(run.path / REPORT_FILE)))
