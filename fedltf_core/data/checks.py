"""The checks on partitioned data that `fedltf check` prints and every run makes first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fedltf_core.data.dataset import Dataset, Problem, Remarks
from fedltf_core.data.partition import MIN_IMAGES_PER_SITE
from fedltf_core.data.reviewed import ReviewedImages, reviews_for
from fedltf_core.data.shares import Share, group_numbers, split_among_sites
from fedltf_core.data.user_data.listing import MAX_UNREADABLE
from fedltf_core.errors import IdleOverrideError
from fedltf_core.names import format_names
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.reviews import Review
from fedltf_core.storage.spreadsheet import as_path, as_text, csv_text


@dataclass(frozen=True)
class DataCheck:
    """What the checks found in partitioned data.

    `settings` suit the data. `refusal` says why a run cannot use it, if that is so.
    """

    settings: Settings
    shares: dict[str, Share]
    problems: list[Problem]
    warnings: list[str]
    refusal: str | None
    notes: list[str]
    reviews: list[Review] = field(default_factory=list)


def check_dataset(dataset: Dataset, settings: Settings) -> DataCheck:
    """Partition the data among the sites, and collect its problems and warnings."""
    problems, warnings = list(dataset.remarks.problems), list(dataset.remarks.warnings)
    notes = list(dataset.remarks.notes)
    refusal = too_many_unreadable(dataset.remarks) or _nothing_to_learn(dataset)
    if not len(dataset.train) or len(dataset.classes) < 2:
        return DataCheck(settings, {}, problems, warnings, refusal, notes)
    _refuse_idle_overrides(dataset, settings)
    settings = _with_sites_that_fit(dataset, settings)
    reviewed = ReviewedImages.of(dataset, reviews := reviews_for(settings))
    notes, warnings = notes + reviewed.notes(), warnings + reviewed.warnings()
    shares = split_among_sites(dataset, settings, reviews=reviewed)
    if dataset.train.files is not None:
        counts = {name: dataset.target.per_class(s.given_labels) for name, s in shares.items()}
        tested = dataset.target.per_class(dataset.test.labels)
        warnings += class_warnings(counts, tested, real_sites=dataset.train.sites is not None)
        problems += [
            Problem(name, "empty class: no site has an image of it")
            for name in dataset.classes
            if not any(site[name] for site in counts.values())
        ]
        problems += [
            Problem(name, f"tiny site: fewer than {MIN_IMAGES_PER_SITE} images")
            for name, share in shares.items()
            if len(share.rows) < MIN_IMAGES_PER_SITE
        ]
    return DataCheck(settings, shares, problems, warnings, refusal, notes, reviews)


def class_warnings(
    by_site: Mapping[str, Mapping[str, int]], tested: Mapping[str, int], *, real_sites: bool
) -> list[str]:
    """Warn of classes that only one real site has, or only the test set.

    `by_site` and `tested` count images by class name, at each site and in the test set.
    """
    sites_with = {name: [site for site in by_site if by_site[site].get(name)] for name in tested}
    warnings = []
    at_one_site = [f"{name} ({sites[0]})" for name, sites in sites_with.items() if len(sites) == 1]
    if at_one_site and real_sites and len(by_site) > 1:
        warnings.append(
            f"Only one site has the class {format_names(at_one_site)}. If that is another "
            "site's class under another name, rename it."
        )
    if unseen := [name for name, sites in sites_with.items() if tested[name] and not sites]:
        warnings.append(
            f"No site has the test class {format_names(unseen)}, so its test images cannot be "
            "got right. Check its name, or take it out of the test set."
        )
    return warnings


def too_many_unreadable(remarks: Remarks) -> str | None:
    """Return the reason to refuse the data, if there is one."""
    unreadable = [problem for problem in remarks.problems if problem.unreadable]
    if len(unreadable) <= MAX_UNREADABLE * remarks.files:
        return None
    return (
        f"{len(unreadable):,} of {remarks.files:,} images are missing or unreadable, which is "
        f"over {MAX_UNREADABLE:.0%}: {problems_text(unreadable)}. Repair or remove them; "
        "`fedltf check` with the same overrides lists them all."
    )


def problems_text(problems: Sequence[Problem]) -> str:
    return format_names([f"{each.path} ({each.problem})" for each in problems], 5)


def problems_csv(problems: Sequence[Problem]) -> str:
    rows = ([as_path(each.path), as_text(each.problem)] for each in problems)
    return csv_text(["path", "problem"], rows)


def _nothing_to_learn(dataset: Dataset) -> str | None:
    present = [name for name, n in dataset.target.per_class(dataset.train.labels).items() if n]
    if len(present) > 1 or dataset.train.files is None:
        return None
    has = f"only the class {present[0]}" if present else "no labelled image"
    return (
        f"The training data has {has}, and a classifier needs two classes. Check that data.path "
        "names the folder just above the class folders, or the table's labels and splits."
    )


def _refuse_idle_overrides(dataset: Dataset, settings: Settings) -> None:
    for key in settings.named:
        if key.partition(".")[0] == "partition" and dataset.train.sites is not None:
            cause = "the table's site column says who holds what"
        elif key == "data.test_images" and not len(dataset.test):
            cause = "there is no test set"
        else:
            continue
        raise IdleOverrideError(f"{key} cannot affect this run: {cause}. Drop it.", key)


def _with_sites_that_fit(dataset: Dataset, settings: Settings) -> Settings:
    """Lower a preset's number of sites for user data that is too small for it."""
    train = dataset.train
    if train.sites is not None:
        sites = len(set(train.sites))
    elif train.files is None or settings.fixes("partition.sites"):
        return settings
    else:
        groups = len(train) if train.groups is None else int(group_numbers(train).max()) + 1
        images_per_site = MIN_IMAGES_PER_SITE * (1 if settings.partition.type == "iid" else 3)
        sites = max(1, min(settings.partition.sites, groups, len(train) // images_per_site))
    return settings.with_values({"partition.sites": sites})
