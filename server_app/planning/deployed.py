"""The plan of a new run on deployed sites, from what each says of its data."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from fedltf_core.data.checks import class_warnings, per_class, problems_text, too_many_unreadable
from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.sources import load_dataset
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.data.user_data.labels import LabelRules, class_list, mark_warnings
from fedltf_core.data.user_data.preprocessing import (
    choose_preprocessing,
    combined_stats,
    depth_warnings,
)
from fedltf_core.data.user_data.survey import survey_data
from fedltf_core.errors import DataError
from fedltf_core.names import format_names, naming_files
from fedltf_core.settings.schema import Settings
from fedltf_core.wire.protocol import DataSurvey, Hello
from server_app.planning.first_model import with_interpolation
from server_app.planning.plan import Plan
from server_app.planning.preflight import finished_plan, preflight, require_disk
from server_app.records.summary import SiteSummary


def deployed_plan(settings: Settings, hellos: Mapping[str, Hello]) -> Plan:
    """Agree on the classes and the preprocessing, from what each site says of its data."""
    memory = min(hello.memory for hello in hellos.values())
    shared: dict[str, object] = {"partition.sites": len(hellos), "partition.names": tuple(hellos)}
    if not settings.sites_bring_data:
        return preflight(settings.with_values(shared), memory=memory)

    settings = with_interpolation(settings)
    surveys = {name: hello.holdings or DataSurvey() for name, hello in hellos.items()}
    spellings = Counter[str]()
    for each in surveys.values():
        spellings.update(each.labels)  # Adding would drop those whose count is withheld.
    on_server = survey_data(settings.data, ImageCache(cache_folder()))
    test, rules = on_server.test, LabelRules(settings.data)
    joined = chain(on_server.several_labels, *(each.several_labels for each in surveys.values()))
    classes = class_list(
        {label: count for label, count in spellings.items() if not rules.means_no_label(label)},
        {entry.label for entry in test},
        settings.data,
        fixed=settings.data.classes,
        several_labels=[label for label in joined if not rules.means_no_label(label)],
    )
    warnings = [*on_server.warnings, *mark_warnings(classes.names, settings.data)]
    if len(classes.names) < 2:
        raise DataError(
            f"The sites have no class but {format_names(classes.names) or 'none'}, and a "
            "classifier needs two. Check that each data-path names the folder just above the "
            "class folders."
        )
    preprocessing = choose_preprocessing(
        settings.data, combined_stats([each.traits for each in surveys.values()])
    )
    shared |= {
        "data.classes": classes.names,
        "data.channels": preprocessing.channels,
        "data.white_level": preprocessing.white_level,
        "data.float_range": preprocessing.float_range,
    }
    if test and not settings.holds_out_beside_a_test_set:
        shared["data.holdout"] = 0
    # A pretrained backbone takes a named size for its own, and so must not see this one yet.
    settings = settings.with_values(shared)
    sized = settings.with_values({"data.image_size": preprocessing.image_size})
    dataset = load_dataset(sized.data)
    if refusal := too_many_unreadable(dataset.findings):
        raise DataError(f"data.test: {refusal}")
    warnings += depth_warnings(
        {name: each.usual_white for name, each in surveys.items()}, preprocessing
    )
    held = {name: set(map(classes.key, each.labels)) for name, each in surveys.items()}
    present = {site: {n: classes.key(n) in held[site] for n in classes.names} for site in held}
    tested = per_class(dataset.test.labels, classes.names)
    if not settings.is_private:  # Its sites do not say which classes they have.
        warnings += class_warnings(present, tested, real_sites=True)
    if problems := dataset.findings.problems:
        warnings.append(naming_files("The test set has problems.", problems_text(problems)))
    sites = [SiteSummary(name=name, images=each.images) for name, each in surveys.items()]
    plan = finished_plan(settings, dataset, sites, memory=memory)
    require_disk(plan)
    return replace(
        plan,
        settings=plan.settings.with_values({"data.image_size": preprocessing.image_size}),
        partition="each with its own data",
        notes=[*classes.merges, *on_server.notes, *plan.notes],
        warnings=[*warnings, *plan.warnings],
    )
