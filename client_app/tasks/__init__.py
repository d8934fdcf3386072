"""What a site can be asked to do, by the name that an order gives.

A family of methods has its tasks in a file named as in settings/phases/.
"""

from collections.abc import Callable

from client_app.job import Job
from client_app.objectives import OBJECTIVES
from client_app.tasks import (
    baselines,
    close,
    fedcorr,
    feddual,
    fedltf,
    fedltf_plus,
    fednoro,
    plugin,
    prepare,
    scoring,
)
from fedltf_core.privacy.releases import RELEASES
from fedltf_core.settings import phases
from fedltf_core.wire.protocol import TaskResult
from fedltf_core.wire.secure_parts import KEYS_TASK, UNMASK_TASK

Tasks = dict[str, Callable[[Job], TaskResult]]

_OUTSIDE_PHASES: Tasks = {
    "prepare": prepare.prepare,
    "count_labels": prepare.count_labels,
    "holdout": scoring.score_holdout,
    "spot_check": scoring.score_spot_check,
    "training_agreement": scoring.score_training_sample,
    "alone": scoring.train_alone,
    "curves": scoring.count_scores,
    "spread": scoring.sum_spread,
    "distances": scoring.count_distances,
    "close": close.close,
}
_BY_PHASE: dict[type[phases.Phase], Tasks] = {
    phases.PretrainSettings: {
        **dict.fromkeys(OBJECTIVES, fedltf.pretrain),
        "calibrate": fedltf.calibrate,
    },
    phases.ProbeSettings: {"moments": fedltf.feature_moments, "probe": fedltf.probe},
    phases.FinetuneSettings: {"finetune": fedltf.finetune},
    phases.RidgeSettings: {
        **{f"ridge_{name}": fedltf_plus.answer_probe for name in fedltf_plus.QUESTIONS},
        "ridge_curves": fedltf_plus.count_fold_scores,
    },
    phases.CorrectedSettings: {"corrected": fedltf_plus.train_corrected},
    phases.SupervisedSettings: {"supervised": baselines.supervised},
    phases.FedProxSettings: {"fedprox": baselines.fedprox},
    phases.SymmetricSettings: {"symmetric_ce": baselines.symmetric_ce},
    phases.CoteachingSettings: {"coteaching": baselines.coteaching},
    phases.FedLsrSettings: {"fedlsr": baselines.fedlsr},
    phases.FedCorrPreprocessSettings: {
        "fedcorr_preprocess": fedcorr.train_and_measure_lid,
        "relabel_worst": fedcorr.relabel_worst,
    },
    phases.FedCorrFinetuneSettings: {
        "fedcorr_finetune": fedcorr.train_on_corrected,
        "relabel_all": fedcorr.relabel_all,
    },
    phases.FedCorrTrainSettings: {
        "fedcorr_train": fedcorr.train_on_corrected,
        "relabel_all": fedcorr.relabel_all,
    },
    phases.FedNoRoWarmupSettings: {"fednoro_warmup": fednoro.train_logit_adjusted},
    phases.FedNoRoSettings: {
        "class_losses": fednoro.class_losses,
        "fednoro_train": fednoro.train_with_distillation,
    },
    phases.FedDualSettings: {"feddual": feddual.feddual},
    phases.PluginSettings: {"own": plugin.run_plugin},
}
# A fit that leaves a site out gives that site's sums away.
_SIMULATED_ONLY: Tasks = {"as_new_site": fedltf_plus.score_as_new_site}

TASKS: Tasks = {
    name: task
    for tasks in (_OUTSIDE_PHASES, *_BY_PHASE.values(), _SIMULATED_ONLY)
    for name, task in tasks.items()
}


def tasks_of(kind: type[phases.Phase] | None) -> tuple[str, ...]:
    """List what a deployed site answers in a kind of phase or, for None, outside any."""
    if kind is None:
        return (*_OUTSIDE_PHASES, KEYS_TASK, UNMASK_TASK)
    return (*_BY_PHASE[kind], *(RELEASES if kind.has_private_form else ()))
