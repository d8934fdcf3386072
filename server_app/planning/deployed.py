"""The plan of a new run on deployed sites, from what each says of its data."""

import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fedltf_core.data.checks import class_warnings, problems_text, too_many_unreadable
from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.sources import load_dataset
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.data.user_data.findings import spellings_of
from fedltf_core.data.user_data.labels import LabelRules, class_list, mark_warnings, order_notes
from fedltf_core.data.user_data.preprocessing import (
    choose_preprocessing,
    combined_stats,
    depth_warnings,
)
from fedltf_core.data.user_data.survey import survey_data
from fedltf_core.errors import DataError
from fedltf_core.events import listening
from fedltf_core.names import format_names, misspelt_class, naming_files
from fedltf_core.settings.choices import FIRST_CHOICES, Given
from fedltf_core.settings.schema import Settings
from fedltf_core.targets import means_no_finding
from fedltf_core.wire.protocol import Consent, DataSurvey
from server_app.planning.backbone import Sizes, candidates, with_model
from server_app.planning.first_model import with_interpolation
from server_app.planning.plan import Plan
from server_app.planning.preflight import finished_plan, preflight, require_disk
from server_app.records.summary import SiteSummary

_MOST_STRAYS = 8


def proposed_settings(given: Given) -> Settings:
    """Choose as `fedltf train` does, for sites whose images are yet to be counted."""
    with listening(lambda _: None):  # `chosen_settings` says why.
        return given.resolved(with_model(FIRST_CHOICES, given, Sizes()))


def open_backbones(given: Given | None, proposed: Settings) -> list[str]:
    """List the backbones among which the sites' sizes will decide, if they will."""
    is_open = given and "model.name" not in given.overrides and not proposed.is_private
    names = [each.name for each in candidates(proposed)]
    return (
        names[names.index(proposed.model.name) :]
        if is_open and proposed.model.name in names
        else []
    )


def chosen_settings(given: Given, proposed: Settings, consents: Mapping[str, Consent]) -> Settings:
    """Choose again, now from the sites' sizes and devices. A private run is told no size."""
    surveys = [(each.holdings, each.device) for each in consents.values() if each.holdings]
    if not surveys:
        return proposed
    sizes = Sizes(
        machines=[(survey.images, device) for survey, device in surveys],
        labelled=sum(survey.images for survey, _ in surveys),  # Secure sums hide the counts.
        tested=len(survey_data(proposed.data, ImageCache(cache_folder())).test),
        longer_side=combined_stats([survey.traits for survey, _ in surveys]).longer_side,
    )
    findings = {"data.findings": "true"} if any(x.findings for x, _ in surveys) else {}
    return given.resolved(with_model(FIRST_CHOICES | findings, given, sizes))


def with_sites(settings: Settings, names: Collection[str]) -> Settings:
    return settings.with_values({"partition.sites": len(names), "partition.names": tuple(names)})


def deployed_plan(settings: Settings, consents: Mapping[str, Consent]) -> Plan:
    """Agree on the classes and the preprocessing, from what each site says of its data."""
    settings, memory = with_sites(settings, consents), min(x.memory for x in consents.values())
    if not settings.sites_bring_data:
        return preflight(settings, memory=memory)

    settings = with_interpolation(settings)
    surveys = {name: each.holdings or DataSurvey() for name, each in consents.items()}
    spellings = Counter[str]()
    for each in surveys.values():
        spellings.update(each.labels)  # Adding would drop those whose count is withheld.
    on_server = survey_data(settings.data, ImageCache(cache_folder()))
    test, rules = on_server.test, LabelRules(settings.data)
    findings = on_server.findings or any(each.findings for each in surveys.values())
    for name, each in surveys.items():
        if findings and not each.findings and each.labels and set(each.labels) <= {"0", "1"}:
            raise DataError(
                f"This run learns findings, and the labels of {name} are only 0 and 1. Write them "
                "there with the finding's name, as in Edema=1 and Edema=0."
            )
    classes = class_list(
        {
            label: count
            for label, count in spellings.items()
            if not (rules.means_no_label(label) or (findings and means_no_finding(label)))
        },
        spellings_of((entry.label for entry in test), findings=findings),
        settings.data,
        fixed=settings.data.classes,
    )
    warnings = [*on_server.warnings, *mark_warnings(classes.names, settings.data)]
    if len(classes.names) < 2:
        raise DataError(
            f"The sites have no class but {format_names(classes.names) or 'none'}, and a "
            "classifier needs two. Check that each data-path names the folder just above the "
            "class folders."
        )
    held = {name: set(map(classes.key, each.labels)) for name, each in surveys.items()}
    present = {site: {n: classes.key(n) in held[site] for n in classes.names} for site in held}
    if not settings.data.classes:
        _refuse_stray_classes(present, classes.names, share_a_list=not findings)
    preprocessing = choose_preprocessing(
        settings.data, combined_stats([each.traits for each in surveys.values()])
    )
    shared: dict[str, object] = {
        "data.classes": classes.names,
        "data.findings": findings,
        "data.channels": preprocessing.channels,
        "data.white_level": preprocessing.white_level,
        "data.float_range": preprocessing.float_range,
    }
    if settings.is_private and all(each.names_groups for each in consents.values()):
        shared["data.names_groups"] = True
    if test and not settings.holds_out_beside_a_test_set:
        shared["data.holdout"] = 0
    # A pretrained backbone takes a named size for its own, and so must not see this one yet.
    settings = settings.with_values(shared)
    sized = settings.with_values({"data.image_size": preprocessing.image_size})
    dataset = load_dataset(sized.data)
    if refusal := too_many_unreadable(dataset.remarks):
        raise DataError(f"data.test: {refusal}")
    warnings += depth_warnings(
        {name: each.usual_white for name, each in surveys.items()}, preprocessing
    )
    tested = dataset.target.per_class(dataset.test.labels)
    if not settings.is_private:  # Its sites do not say which classes they have.
        warnings += class_warnings(present, tested, real_sites=True)
    if problems := dataset.remarks.problems:
        warnings.append(naming_files("The test set has problems.", problems_text(problems)))
    sites = [SiteSummary(name=name, images=each.images) for name, each in surveys.items()]
    plan = finished_plan(settings, dataset, sites, memory=memory)
    require_disk(plan)
    return replace(
        plan,
        settings=plan.settings.with_values({"data.image_size": preprocessing.image_size}),
        partition="each with its own data",
        notes=[
            *classes.merges,
            *on_server.notes,
            *order_notes(classes.names, settings.data) * (not findings),
            *plan.notes,
        ],
        warnings=[*warnings, *plan.warnings],
    )


def _refuse_stray_classes(
    present: Mapping[str, Mapping[str, bool]], classes: Sequence[str], *, share_a_list: bool
) -> None:
    """Stop for a site's class that is probably the other sites' class under another name.

    It is spelt nearly alike, or the site lacks one that all the others have while they agree on
    the rest. `present` marks the classes of each site.
    """
    holders = {name: {site for site, own in present.items() if own[name]} for name in classes}
    have_a_list = share_a_list and any(len(sites) == len(present) for sites in holders.values())
    strays, meant = [], set[str]()
    for name, sites in sorted(holders.items(), key=lambda each: len(each[1])):
        if not 0 < len(sites) < len(present) or name in meant:
            continue
        commoner = [x for x in classes if len(holders[x]) >= len(sites) and holders[x] - sites]
        apart = [x for x in commoner if not holders[x] & sites]
        likely = [x] if (x := misspelt_class(name, commoner if len(sites) == 1 else apart)) else []
        if not likely and have_a_list and len(sites) == 1:
            likely = [x for x in apart if len(holders[x]) == len(present) - 1]
        if likely:
            meant.update(likely)
            theirs = format_names(sorted(holders[likely[0]] - sites))
            strays.append(
                f"The class {name!r} is only at {format_names(sorted(sites))}, and is probably "
                f"{' or '.join(map(repr, likely[:3]))} of {theirs}."
            )
    if strays:
        listed = ",".join(f'"{name}"' if "," in name else name for name in classes)
        raise DataError(
            f"{' '.join(strays[:_MOST_STRAYS])} Have the site rename it, and run again. If they "
            f"really are different classes, add {shlex.quote(f'data.classes={listed}')}"
        )
