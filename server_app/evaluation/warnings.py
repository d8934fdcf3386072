"""What a person must be told of a finished model."""

from fedltf_core.metrics import ClassCounts
from fedltf_core.names import format_names
from fedltf_core.settings.schema import Settings
from server_app.records.summary import Regression, Summary


def regression_warning(regression: Regression, settings: Settings) -> str:
    """Name the phase that did harm, the likely cause, and the better model."""
    phase, better = regression.phase, regression.better_phase
    measure = "balanced agreement" if regression.balanced else "agreement"
    lr = getattr(settings.phases[phase], "lr", None)
    cause = f" The usual cause is too high a learning rate ({phase}.lr={lr:g})" if lr else ""
    if cause and regression.labels == "held-out":
        cause += f", or so many {phase}.rounds that it learns the wrong labels"
    result = (
        f"So the result is the model of {better}."
        if regression.handed_over
        else f"The better model is checkpoints/{better}.safetensors in the run's folder."
    )
    harm = "diverged"
    if regression.labels:
        harm = (
            f"made the model worse: its {measure} with the {regression.labels} labels fell from "
            f"{regression.better_agreement:.1f}% to {regression.agreement:.1f}%"
        )
    return f"{phase} {harm}. {result}{cause}{'; lower that.' if cause else ''}"


def class_warnings(summary: Summary, counts: ClassCounts) -> list[str]:
    """Warn of classes that the model neglects, or that the score leaves out."""
    counts = counts.of_classes(summary.target.class_choices)
    never, unscored = (
        [summary.classes[number] for number in numbers]
        for numbers in (counts.never_predicted, counts.unscored)
    )
    weak = [
        f"{each.name} ({each.recall:.0f}%)"
        for each in summary.per_class or ()
        if each.name in summary.weak_classes and each.name not in never
    ]
    # After a phase that did harm, more images or more training would be the wrong advice.
    harmed = summary.regression is not None and not summary.regression.handed_over
    warnings = []
    if never:
        advice = "" if harmed else " Give it more images, or longer training."
        warnings.append(f"The model never predicts {format_names(never)}.{advice}")
    if weak:
        advice = "" if harmed else " Check those labels, and add images of that kind."
        warnings.append(
            f"The recall of {format_names(weak)} is far below the other classes'.{advice}"
        )
    if unscored and summary.test_accuracy is None and summary.scored_by == "folds":
        warnings.append(
            f"Not scored, and not checked for wrong labels: {format_names(unscored)}. Such a class "
            "has too few images, or all are in one group. Add images of other examples."
        )
    elif unscored:
        warnings.append(
            f"No scored image is of the class {format_names(unscored)}, so the score ignores it."
        )
    return warnings
