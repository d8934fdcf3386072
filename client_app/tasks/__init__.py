"""What a site can be asked to do, by the name that an order gives.

A task takes a Job and returns a Report. A phase whose rounds are all alike uses its `type`.
"""

from collections.abc import Callable

from client_app.job import Job
from client_app.objectives import OBJECTIVES
from client_app.tasks import (
    calibrate,
    close,
    corrected,
    counts,
    finetune,
    plugin,
    prepare,
    pretrain,
    probe,
    release,
    ridge,
    scoring,
    supervised,
)
from client_app.tasks.baselines import coteaching, fedcorr, feddual, fedlsr, fednoro
from fedltf_core.wire.protocol import Report

TASKS: dict[str, Callable[[Job], Report]] = {
    "prepare": prepare.prepare,
    "count_labels": counts.count_labels,
    **dict.fromkeys(OBJECTIVES, pretrain.pretrain),
    "calibrate": calibrate.calibrate,
    "moments": probe.feature_moments,
    "probe": probe.probe,
    "finetune": finetune.finetune,
    **{f"ridge_{name}": ridge.answer_probe for name in ridge.QUESTIONS},
    "ridge_curves": ridge.count_fold_scores,
    "as_new_site": ridge.score_as_new_site,
    "corrected": corrected.train_corrected,
    "supervised": supervised.supervised,
    "fedprox": supervised.fedprox,
    "symmetric_ce": supervised.symmetric_ce,
    "coteaching": coteaching.coteaching,
    "fedlsr": fedlsr.fedlsr,
    "fedcorr_preprocess": fedcorr.train_and_measure_lid,
    "relabel_worst": fedcorr.relabel_worst,
    "fedcorr_finetune": fedcorr.train_on_corrected,
    "relabel_all": fedcorr.relabel_all,
    "fedcorr_train": fedcorr.train_on_corrected,
    "fednoro_warmup": fednoro.train_logit_adjusted,
    "class_losses": fednoro.class_losses,
    "fednoro_train": fednoro.train_with_distillation,
    "feddual": feddual.feddual,
    "own": plugin.run_plugin,
    "holdout": scoring.score_holdout,
    "spot_check": scoring.score_spot_check,
    "training_agreement": scoring.score_training_sample,
    "alone": scoring.train_alone,
    "curves": release.count_scores,
    "spread": release.sum_spread,
    "distances": release.count_distances,
    "close": close.close,
}
