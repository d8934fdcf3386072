"""What a site can be asked to do, by name."""

from collections.abc import Callable

from client_app.job import Job
from client_app.tasks.byol import byol
from client_app.tasks.calibrate import calibrate
from client_app.tasks.finetune import finetune
from client_app.tasks.lifecycle import close, prepare
from client_app.tasks.probe import probe
from client_app.tasks.supervised import supervised
from fedltf_core.protocol import Report

TASKS: dict[str, Callable[[Job], Report]] = {
    "prepare": prepare,
    "byol": byol,
    "calibrate": calibrate,
    "probe": probe,
    "finetune": finetune,
    "supervised": supervised,
    "close": close,
}
