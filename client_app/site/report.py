"""A site's own report.html: what joining gave it, its classes, and its likely confusions."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedltf_core.metrics import ClassCounts, compare_accuracies, wilson_interval
from fedltf_core.storage.page import (
    Section,
    Table,
    interval_cell,
    interval_text,
    percent,
    write_page,
)
from fedltf_core.storage.suspects import Suspect
from fedltf_core.wire.options import Comparison

_MOST_CONFUSIONS = 10


def write_site_report(
    folder: Path,
    site: str,
    classes: Sequence[str],
    *,
    suspects: Sequence[Suspect],
    noise_range: tuple[float, float] | None,
    held_out: ClassCounts,
    spot_check: ClassCounts,
    comparison: Comparison | None,
    on_test_set: bool,
) -> None:
    """Write the page. It names no image.

    Args:
        suspects: One for each of the site's images.
        noise_range: The share of wrong labels, as fractions.
        held_out: The shared model against the site's held-out labels.
        spot_check: The same against the answers of its spot check.
        comparison: On the test set if `on_test_set`, and otherwise on those held-out labels.
    """
    heading, gain = _gain(site, comparison, held_out, on_test_set=on_test_set)
    sections = [gain, _classes(classes, suspects, held_out), _confusions(suspects, noise_range)]
    if spot_check.images:
        text = (
            f"The shared model gets {percent(spot_check.accuracy, 1)} of this site's "
            f"{spot_check.images:,} spot-checked images right. The 95% interval is "
            f"{interval_text(spot_check.interval)}."
        )
        sections.insert(1, Section("Spot check", [text]))
    write_page(folder, f"FedLTF report: {site}", heading, sections)


def _gain(
    site: str, comparison: Comparison | None, held_out: ClassCounts, *, on_test_set: bool
) -> tuple[str, Section]:
    if comparison is None:
        text = (
            "There is no comparison with training alone. That needs several sites, a method with a "
            "probe, and images that this site held out or, in a simulation, a test set."
        )
        if not held_out.images:
            return f"The labels of {site}", Section("", [text])
        score = (
            f"The shared model agrees with {percent(held_out.accuracy, 1)} of the "
            f"{held_out.images:,} labels that {site} held out."
        )
        return score, Section(
            "", [f"The 95% interval is {interval_text(held_out.interval)}.", text]
        )
    images, alone, shared = comparison.images, comparison.alone, comparison.federated
    groups = comparison.groups
    intervals = {score: wilson_interval(score / 100 * groups, groups) for score in (alone, shared)}
    if (sign := compare_accuracies(shared, alone, groups)) > 0:
        verdict = "Joining clearly helped this site."
    elif sign < 0:
        verdict = (
            "This site did clearly better alone. Its images or labels may differ from the rest."
        )
    else:
        verdict = "With this many images, the difference could be chance."
    evidence = (
        f"Both were scored on the same {images:,} test images."
        if on_test_set
        else f"Both were scored against {images:,} of this site's labels, each held out of "
        "training for that. Some of those may be wrong, which lowers both scores."
    )
    rows = [
        [name, percent(score, 1), interval_cell(intervals[score])]
        for name, score in (
            ("The shared model", shared),
            ("Trained on this site alone", alone),
        )
    ]
    heading = (
        f"{site} gets {percent(shared, 1)} from the shared model, and {percent(alone, 1)} alone."
    )
    table = Table(["Model", "Score", "95% interval"], rows)
    return heading, Section("", [f"{verdict} {evidence}"], tables=[table])


def _classes(classes: Sequence[str], suspects: Sequence[Suspect], held_out: ClassCounts) -> Section:
    given = Counter(each.given for each in suspects)
    flagged = Counter(each.given for each in suspects if each.flagged)
    rows = [
        [
            name,
            f"{given[name]:,}",
            f"{flagged[name]:,}",
            f"{int(scored):,}" if held_out.images else "",
            percent(100 * correct / scored, 1) if scored else "",
            interval_cell(held_out.recall_interval(number)) if scored else "",
        ]
        for number, (name, (scored, _, correct)) in enumerate(
            zip(classes, held_out.counts.T.tolist(), strict=True)
        )
    ]
    header = ["Class", "Images", "Flagged", "Held out", "Recall", "95% interval"]
    return Section("Classes", tables=[Table(header, rows).without_blank_columns()])


def _confusions(suspects: Sequence[Suspect], noise_range: tuple[float, float] | None) -> Section:
    pairs = Counter((each.given, each.suggested) for each in suspects if each.flagged)
    texts = [f"Labels that are flagged, and shown in suspects.html: {pairs.total():,}."]
    if unlabelled := sum(not each.given for each in suspects):
        texts.append(f"Images without a label, for which it suggests one: {unlabelled:,}.")
    if noise_range:
        low, high = noise_range
        texts.append(f"Between {low:.0%} and {high:.0%} of this site's labels look wrong.")
    texts.append("To keep or correct them, run `fedltf review` on this page's folder.")
    rows = [[*pair, f"{count:,}"] for pair, count in pairs.most_common(_MOST_CONFUSIONS)]
    tables = [Table(["Labelled", "Looks like", "Images"], rows, text_columns=2)] if rows else []
    return Section("Likely confusions", [" ".join(texts)], tables=tables)
