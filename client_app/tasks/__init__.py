"""What a site can be asked to do, by name."""

from collections.abc import Callable

from client_app.job import Job
from client_app.tasks import byol, calibrate, finetune, holdout, lifecycle, probe, supervised
from fedltf_core.protocol import Report

TASKS: dict[str, Callable[[Job], Report]] = {
    "prepare": lifecycle.prepare,
    "byol": byol.byol,
    "calibrate": calibrate.calibrate,
    "moments": probe.feature_moments,
    "probe": probe.probe,
    "finetune": finetune.finetune,
    "supervised": supervised.supervised,
    "holdout": holdout.score_holdout,
    "close": lifecycle.close,
}
