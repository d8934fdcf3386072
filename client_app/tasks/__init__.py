"""What a site can be asked to do, by name."""

from collections.abc import Callable

from client_app.job import Job
from client_app.objectives import OBJECTIVES
from client_app.tasks import (
    calibrate,
    corrected,
    finetune,
    holdout,
    lifecycle,
    plugin,
    pretrain,
    probe,
    ridge,
    supervised,
)
from client_app.tasks.baselines import coteaching, fedcorr, feddual, fedlsr, fednoro
from fedltf_core.wire.protocol import Report

TASKS: dict[str, Callable[[Job], Report]] = {
    "prepare": lifecycle.prepare,
    **dict.fromkeys(OBJECTIVES, pretrain.pretrain),
    "calibrate": calibrate.calibrate,
    "moments": probe.feature_moments,
    "probe": probe.probe,
    "finetune": finetune.finetune,
    "ridge_sums": ridge.send_sums,
    "ridge_trial": ridge.try_strengths,
    "confusion": ridge.tally_confusion,
    "opinion": ridge.form_opinion,
    "corrected": corrected.train_corrected,
    "supervised": supervised.supervised,
    "fedprox": supervised.fedprox,
    "symmetric_ce": supervised.symmetric_ce,
    "coteaching": coteaching.coteaching,
    "fedlsr": fedlsr.fedlsr,
    "fedcorr_preprocess": fedcorr.take_turn,
    "relabel_worst": fedcorr.relabel_worst,
    "fedcorr_finetune": fedcorr.train_on_corrected,
    "relabel_all": fedcorr.relabel_all,
    "fedcorr_train": fedcorr.train_on_corrected,
    "fednoro_warmup": fednoro.train_adjusted,
    "class_losses": fednoro.class_losses,
    "fednoro_train": fednoro.train_robustly,
    "feddual": feddual.feddual,
    "own": plugin.run_plugin,
    "holdout": holdout.score_holdout,
    "close": lifecycle.close,
}
