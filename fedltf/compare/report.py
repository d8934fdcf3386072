"""A sweep's report.html."""

import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from fedltf.compare.grid import Sweep
from fedltf.compare.results import (
    Result,
    grouped,
    headline_metric,
    mean_and_deviation,
    table_notes,
    tables,
)
from fedltf_core.storage.page import Chart, PageTable, Section, percent, write_page
from server_app.records.run_folder import Diagnostics, RunFolder
from server_app.report import figures
from server_app.report.figures import (
    drawing,
    legend_below,
    legend_height,
    series_style,
    short_label,
)

_CONDITION_KEYS = ("data", "partition", "noise")
_LONGEST_NAME = 44


def write_sweep_report(sweep: Sweep, results: Sequence[Result]) -> None:
    about = [f"{sweep.experiment.description}."] * bool(sweep.experiment.name)
    presets = ", ".join(dict.fromkeys(cell.settings.preset for cell in sweep.cells))
    done = sum(each.status == "completed" for each in results)
    about.append(f"{done} of {len(results)} runs completed, at preset {presets}.")
    charts = _against_noise(sweep, results) or _ranking(sweep, results)
    sections = [
        Section("", [" ".join(about)], charts),
        Section("Results", [" ".join(table_notes(results))], tables=tables(sweep, results)),
        Section("Side by side", charts=_panels(sweep, results)),
        _runs(results),
        Section("Repeat it", command=shlex.join(["fedltf", "compare", *sweep.typed])),
    ]
    write_page(sweep.folder, "FedLTF comparison", verdict(sweep, results), sections)


def verdict(sweep: Sweep, results: Sequence[Result]) -> str:
    """Name the best variant, over only the conditions in which all variants have a score."""
    name, metric = headline_metric(results)
    if not (scored := [each for each in results if metric(each) is not None]):
        return "No run has a score."
    variant_keys = [k for k in sweep.keys if k != "seed" and k.split(".")[0] not in _CONDITION_KEYS]
    others = [key for key in sweep.keys if key not in variant_keys]
    by_variant = grouped(scored, variant_keys)
    common = set.intersection(*(set(grouped(group, others)) for group in by_variant.values()))
    if len(by_variant) == 1 or not common:
        scores = sorted(metric(each) or 0 for each in scored)
        if scores[0] == scores[-1]:
            return f"{name} was {scores[0]:.2f}%."
        return f"{name} ran from {scores[0]:.2f}% to {scores[-1]:.2f}%."
    means = {
        _name(variant_keys, values): spread[0]
        for values, group in by_variant.items()
        if (
            spread := mean_and_deviation(
                [each for each in group if each.values_of(others) in common], metric
            )
        )
    }
    first, second, *_ = sorted(means, key=lambda variant: -means[variant])
    conditions = len(grouped(results, others))
    scope = ""
    if len(common) < conditions:
        scope = (
            f" That is over the {len(common)} of {conditions} conditions in which all have a score."
        )
    if round(means[first] - means[second], 2) == 0:
        top = f"{first} and {second} tie for the highest mean {name.lower()}, {means[first]:.2f}%."
        return top + scope
    return (
        f"{first} has the highest mean {name.lower()}, {means[first]:.2f}%; "
        f"{second} is next, with {means[second]:.2f}%.{scope}"
    )


def _wrapped(text: str, width: int) -> str:
    """Break a name between its settings, so that no value is cut out of it."""
    words = " ".join(short_label(word, width) for word in text.split())
    return textwrap.fill(words, width, break_on_hyphens=False)


def _name(keys: Sequence[str], values: Sequence[str]) -> str:
    pairs = zip(keys, values, strict=True)
    return " ".join(v if k in ("method", "ssl") else f"{k}={v}" for k, v in pairs if v)


def _against_noise(sweep: Sweep, results: Sequence[Result]) -> list[Chart]:
    """Chart accuracy against the noise rate, once for each data set, partition and noise."""
    keys = [key for key in sweep.keys if key not in ("seed", "noise.rate")]
    condition_keys = [key for key in keys if key.split(".")[0] in _CONDITION_KEYS]
    variant_keys = [key for key in keys if key not in condition_keys]
    not_noise = [key for key in condition_keys if not key.startswith("noise")]
    name, metric = headline_metric(results)
    scored = [each for each in results if metric(each) is not None]
    clean = [each for each in scored if each.run.cell.settings.noise.type == "none"]
    style_order = list(grouped(scored, variant_keys))
    charts: list[Chart] = []
    noisy = [each for each in scored if each.run.cell.settings.noise.type != "none"]
    for values, group in grouped(noisy, condition_keys).items():
        # Clean labels are the start of every kind of noise.
        group += [
            each for each in clean if each.values_of(not_noise) == group[0].values_of(not_noise)
        ]
        if len({_rate(each) for each in group}) < 2:
            continue
        series = grouped(group, variant_keys)
        names = [
            _wrapped(_name(variant_keys, v) or line[0].run.cell.settings.method, _LONGEST_NAME)
            for v, line in series.items()
        ]
        chart = Chart(
            f"accuracy-by-noise-{len(charts) + 1}",
            ": ".join(filter(None, [f"{name} against noise rate", _name(condition_keys, values)])),
            "A bar is one sample deviation over the seeds." if "seed" in sweep.keys else "",
        )
        with drawing(chart, 2.9 + legend_height(names)) as axes:
            handles = []
            for variant, line in series.items():
                rates = sorted({_rate(each) for each in line})
                spreads = [
                    mean_and_deviation([r for r in line if _rate(r) == at], metric) for at in rates
                ]
                means, deviations, _ = zip(*filter(None, spreads), strict=True)
                handles.append(
                    axes.errorbar(
                        rates, means, deviations, **series_style(style_order.index(variant))
                    )
                )
            axes.set(xlabel="Noise rate", ylabel=f"{name} (%)")
            legend_below(axes, handles, names)
        charts.append(chart)
    return charts


def _rate(result: Result) -> float:
    return result.run.cell.settings.noise.rate


def _ranking(sweep: Sweep, results: Sequence[Result]) -> list[Chart]:
    """Chart the runs in order of accuracy, for a sweep whose noise rate does not vary."""
    keys, (name, metric) = [key for key in sweep.keys if key != "seed"], headline_metric(results)
    spreads = [
        (_name(keys, values), spread)
        for values, group in grouped(results, keys).items()
        if (spread := mean_and_deviation(group, metric))
    ]
    if len(spreads) < 2:
        return []
    spreads.sort(key=lambda each: each[1][0])
    means, deviations, _ = zip(*(spread for _, spread in spreads), strict=True)
    names = [_wrapped(text, _LONGEST_NAME * 2 // 3) for text, _ in spreads]
    lines = max(len(each.splitlines()) for each in names)
    with drawing(chart := Chart("accuracy", name), 0.8 + 0.18 * lines * len(names)) as axes:
        places = range(len(spreads))
        axes.errorbar(means, places, xerr=deviations, **{**series_style(0), "linestyle": ""})
        axes.set_yticks(places, names)
        axes.set(xlabel=f"{name} (%)", ylim=(-0.5, len(spreads) - 0.5))
        axes.grid(axis="y", color="0.9")
    return [chart]


def _panels(sweep: Sweep, results: Sequence[Result]) -> list[Chart]:
    """Draw the figures that an experiment names, for the first seed of each run."""
    charts: list[Chart] = []
    done = [each for each in results if each.status == "completed"]
    for first, *_ in grouped(done, [key for key in sweep.keys if key != "seed"]).values():
        assert first.run.folder is not None
        for kind in sweep.experiment.panels:
            charts += [
                replace(
                    each,
                    name=f"{each.name}-{first.run.folder.path.name}",
                    title=f"{each.title}: {first.run.label}",
                )
                for each in _figures_of(first.run.folder, kind)
                if each
            ]
    return charts


def _figures_of(folder: RunFolder, kind: str) -> Sequence[Chart | None]:
    diagnostics, classes = Diagnostics.of(folder), folder.summary().classes
    if kind == "features":
        return [figures.tsne(each, classes) for each in diagnostics.embeddings[-1:]]
    if kind == "sites":
        return figures.site_maps(diagnostics, classes)
    draw = {"losses": figures.clean_against_corrupted, "accuracy": figures.accuracy_by_round}[kind]
    return [draw(folder.read_metrics())]


def _runs(results: Sequence[Result]) -> Section:
    name, metric = headline_metric(results)
    rows = [
        [r.run.label, r.run.folder.path.name if r.run.folder else "", r.status, percent(metric(r))]
        for r in results
    ]
    texts = ["Each run's folder has a report of its own."]
    if any(each.status == "failed" for each in results):
        texts.append("results.csv says why a run failed.")
    table = PageTable(["Run", "Folder", "Status", name], rows, text_columns=2)
    return Section("Runs", [" ".join(texts)], tables=[table])
