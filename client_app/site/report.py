"""A site's own report.html: what joining gave it, its classes, and the mistakes on its images."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fedltf_core.arrays import Pixels
from fedltf_core.metrics import ClassCounts, compare_accuracies, wilson_interval
from fedltf_core.storage.page import (
    RECALL,
    REPORT_FILE,
    PageTable,
    Section,
    decimals_for,
    interval_cell,
    interval_text,
    percent,
    write_page,
)
from fedltf_core.storage.suspects import Suspect, thumbnail
from fedltf_core.wire.protocol import Comparison

LEFT_OUT_FILE = "not-trained-on.csv"
_MOST_CONFUSIONS, _MOST_MISTAKES, _EXAMPLES = 10, 5, 8


class Mistake(NamedTuple):
    """Images with one label that the shared model gives one other class, and some thumbnails."""

    label: int
    predicted: int
    images: int
    examples: list[str]


def mistakes_of(images: Pixels, rows: Tensor, labels: Tensor, predicted: Tensor) -> list[Mistake]:
    """Return the commonest. `labels` and `predicted` are the `rows`' choices, by question."""
    by_pair = defaultdict(list)
    triples = torch.stack([rows[:, None].expand_as(labels), labels, predicted], dim=2)
    for row, label, other in triples[(labels != predicted) & (labels >= 0)].tolist():
        by_pair[label, other].append(row)
    commonest = sorted(by_pair.items(), key=lambda each: -len(each[1]))[:_MOST_MISTAKES]
    return [
        Mistake(*pair, len(found), [thumbnail(images, row) for row in found[:_EXAMPLES]])
        for pair, found in commonest
    ]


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
    own_share: float,
    mistakes: Sequence[Mistake],
    left_out: int,
    has_run_report: bool,
) -> None:
    """Write the page. It shows a few images, and stays at the site.

    Args:
        classes: The target's choices.
        suspects: One for each of the site's images, or of their findings.
        noise_range: The share of wrong labels, as fractions.
        held_out: The shared model against the site's held-out labels.
        spot_check: The same against the answers of its spot check.
        comparison: On the test set if `on_test_set`, and otherwise on those held-out labels.
        own_share: How much the site's own layer makes up of the model that it has chosen.
        left_out: How many images LEFT_OUT_FILE names.
    """
    heading, gain = _gain(site, comparison, held_out, on_test_set=on_test_set)
    links = [("The labels that look wrong", "suspects.html")]
    links += [(f"The images that were not trained on ({left_out:,})", LEFT_OUT_FILE)] * bool(
        left_out
    )
    links += [("The whole run's report", f"../../{REPORT_FILE}")] * has_run_report
    sections = [
        gain,
        Section("", [_choice(own_share)] * bool(comparison), links=links),
        _classes(classes, suspects, held_out),
        _mistakes(classes, mistakes),
        _confusions(suspects, noise_range),
    ]
    if spot_check.images:
        right = percent(spot_check.accuracy, decimals_for(spot_check.images))
        text = (
            f"The shared model gets {right} of this site's "
            f"{spot_check.images:,} spot-checked labels right. The 95% interval is "
            f"{interval_text(spot_check.interval, 0)}."
        )
        sections.insert(1, Section("Spot check", [text]))
    write_page(folder, f"FedLTF report: {site}", heading, sections)


def _gain(
    site: str, comparison: Comparison | None, held_out: ClassCounts, *, on_test_set: bool
) -> tuple[str, Section]:
    if comparison is None:
        text = (
            "There is no comparison with training alone. That needs several sites, a method with a "
            "last layer that is fitted apart, and images of this site that were kept for scoring."
        )
        if not held_out.images:
            return f"The labels of {site}", Section("", [text])
        agreement = percent(held_out.accuracy, decimals_for(held_out.groups))
        score = (
            f"The shared model agrees with {agreement} of the "
            f"{held_out.images:,} labels that {site} held out."
        )
        return score, Section(
            "", [f"The 95% interval is {interval_text(held_out.interval, 0)}.", text]
        )
    images, alone, shared = comparison.images, comparison.alone, comparison.federated
    groups, digits = comparison.groups, decimals_for(comparison.groups)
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
        f"Both were scored on the same {images:,} test images of this site."
        if on_test_set
        else f"Both were scored against {images:,} of this site's labels, each held out of "
        "training for that. Some of those may be wrong, which lowers both scores."
    )
    rows = [
        [name, percent(score, digits), interval_cell(intervals[score])]
        for name, score in (
            ("The shared model", shared),
            ("Trained on this site alone", alone),
        )
    ]
    heading = (
        f"{site} gets {percent(shared, digits)} from the shared model, and "
        f"{percent(alone, digits)} alone."
    )
    table = PageTable(["Model", "Score", "95% interval"], rows)
    return heading, Section("", [f"{verdict} {evidence}"], tables=[table])


def _choice(own_share: float) -> str:
    model = {0.0: "the shared model", 1.0: "the model that this site trained alone"}.get(
        own_share,
        f"a blend that is {own_share:.0%} this site's own, and otherwise the shared model",
    )
    why = " That did best on this site's images. It never leaves the site." if own_share else ""
    return f"On this page's folder, `fedltf predict` uses {model}.{why}"


def _mistakes(classes: Sequence[str], mistakes: Sequence[Mistake]) -> Section:
    text = (
        "Here the shared model disagrees with the label, and either may be wrong. This page holds "
        "copies of the images; guard it as you guard them."
    )
    pictures = [
        (f"Labelled {classes[x.label]}, taken for {classes[x.predicted]}: {x.images:,}", x.examples)
        for x in mistakes
    ]
    return Section("The commonest mistakes", [text] * bool(mistakes), pictures=pictures)


def _classes(classes: Sequence[str], suspects: Sequence[Suspect], held_out: ClassCounts) -> Section:
    given = Counter(each.given for each in suspects)
    flagged = Counter(each.given for each in suspects if each.flagged)
    rows = [
        [
            name,
            f"{given[name]:,}",
            f"{flagged[name]:,}",
            f"{int(scored):,}" if held_out.images else "",
            percent(100 * correct / scored, decimals_for(scored)) if scored else "",
            interval_cell(held_out.recall_interval(number)) if scored else "",
        ]
        for number, (name, (scored, _, correct)) in enumerate(
            zip(classes, held_out.counts.T.tolist(), strict=True)
        )
    ]
    header = ["Class", "Images", "Flagged", "Scored", "Recall", "95% interval"]
    return Section(
        "Classes",
        [RECALL] * bool(held_out.images),
        tables=[PageTable(header, rows).without_blank_columns()],
    )


def _confusions(suspects: Sequence[Suspect], noise_range: tuple[float, float] | None) -> Section:
    pairs = Counter((each.given, each.suggested) for each in suspects if each.flagged)
    texts = [f"Labels that are flagged, and shown in suspects.html: {pairs.total():,}."]
    if unlabelled := sum(not each.given for each in suspects):
        texts.append(f"Labels that are missing, for which it has a suggestion: {unlabelled:,}.")
    if noise_range:
        low, high = noise_range
        texts.append(f"Between {low:.0%} and {high:.0%} of this site's labels may be wrong.")
    texts.append("To keep or correct them, run `fedltf review` on this page's folder.")
    rows = [[*pair, f"{count:,}"] for pair, count in pairs.most_common(_MOST_CONFUSIONS)]
    tables = [PageTable(["Labelled", "Looks like", "Images"], rows, text_columns=2)] if rows else []
    return Section("Labels that look wrong", [" ".join(texts)], tables=tables)
