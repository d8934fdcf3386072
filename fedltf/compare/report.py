"""A sweep's report.html."""

import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from fedltf.compare.grid import Sweep
from fedltf.compare.results import Result, grouped, headline, spread_of, table_notes, tables
from server_app.records.run_folder import RunFolder
from server_app.report import curves, maps
from server_app.report.canvas import Chart, drawing, label, legend_below, legend_height, look
from server_app.report.diagnostics import Diagnostics
from server_app.report.page import Section, Table, percent, write_page

_ONE_PICTURE_EACH = ("data", "partition", "noise")
_LONGEST_NAME = 44


def write_sweep_report(sweep: Sweep, results: Sequence[Result]) -> None:
    about = [f"{sweep.experiment.description}."] * bool(sweep.experiment.name)
    presets = ", ".join(dict.fromkeys(cell.settings.preset for cell in sweep.cells))
    done = sum(each.status == "completed" for each in results)
    about.append(f"{done} of {len(results)} runs completed, at preset {presets}.")
    pictures = _against_noise(sweep, results) or _ranking(sweep, results)
    sections = [
        Section("", [" ".join(about)], pictures),
        Section("Results", [" ".join(table_notes(results))], tables=tables(sweep, results)),
        Section("Side by side", pictures=_panels(sweep, results)),
        _runs(results),
        Section("Repeat it", command=shlex.join(["fedltf", "compare", *sweep.typed])),
    ]
    write_page(sweep.folder, "FedLTF comparison", verdict(sweep, results), sections)


def verdict(sweep: Sweep, results: Sequence[Result]) -> str:
    """Rank the rivals only over the conditions in which all of them have a score."""
    name, measure = headline(results)
    if not (scored := [each for each in results if measure(each) is not None]):
        return "No run has a score."
    rivals = [k for k in sweep.keys if k != "seed" and k.split(".")[0] not in _ONE_PICTURE_EACH]
    others = [key for key in sweep.keys if key not in rivals]
    by_rival = grouped(scored, rivals)
    met = set.intersection(*(set(grouped(some, others)) for some in by_rival.values()))
    if len(by_rival) == 1 or not met:
        scores = sorted(measure(each) or 0 for each in scored)
        if scores[0] == scores[-1]:
            return f"{name} was {scores[0]:.2f}%."
        return f"{name} ran from {scores[0]:.2f}% to {scores[-1]:.2f}%."
    means = {
        _name(rivals, values): spread[0]
        for values, some in by_rival.items()
        if (spread := spread_of([each for each in some if each.values_of(others) in met], measure))
    }
    first, second, *_ = sorted(means, key=lambda rival: -means[rival])
    conditions = len(grouped(results, others))
    scope = ""
    if len(met) < conditions:
        scope = (
            f" That is over the {len(met)} of {conditions} conditions in which all have a score."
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
    words = " ".join(label(word, width) for word in text.split())
    return textwrap.fill(words, width, break_on_hyphens=False)


def _name(keys: Sequence[str], values: Sequence[str]) -> str:
    pairs = zip(keys, values, strict=True)
    return " ".join(v if k in ("method", "ssl") else f"{k}={v}" for k, v in pairs if v)


def _against_noise(sweep: Sweep, results: Sequence[Result]) -> list[Chart]:
    keys = [key for key in sweep.keys if key not in ("seed", "noise.rate")]
    apart = [key for key in keys if key.split(".")[0] in _ONE_PICTURE_EACH]
    rivals = [key for key in keys if key not in apart]
    not_noise = [key for key in apart if not key.startswith("noise")]
    name, measure = headline(results)
    scored = [each for each in results if measure(each) is not None]
    clean = [each for each in scored if each.run.cell.settings.noise.type == "none"]
    looks = list(grouped(scored, rivals))
    pictures: list[Chart] = []
    noisy = [each for each in scored if each.run.cell.settings.noise.type != "none"]
    for values, some in grouped(noisy, apart).items():
        # Clean labels are the start of every kind of noise.
        some += [
            each for each in clean if each.values_of(not_noise) == some[0].values_of(not_noise)
        ]
        if len({_rate(each) for each in some}) < 2:
            continue
        series = grouped(some, rivals)
        names = [
            _wrapped(_name(rivals, v) or own[0].run.cell.settings.method, _LONGEST_NAME)
            for v, own in series.items()
        ]
        picture = Chart(
            f"accuracy-by-noise-{len(pictures) + 1}",
            ": ".join(filter(None, [f"{name} against noise rate", _name(apart, values)])),
            "A bar is one sample deviation over the seeds." if "seed" in sweep.keys else "",
        )
        with drawing(picture, 2.9 + legend_height(names)) as axes:
            handles = []
            for rival, own in series.items():
                rates = sorted({_rate(each) for each in own})
                spreads = [spread_of([r for r in own if _rate(r) == at], measure) for at in rates]
                means, deviations, _ = zip(*filter(None, spreads), strict=True)
                handles.append(axes.errorbar(rates, means, deviations, **look(looks.index(rival))))
            axes.set(xlabel="Noise rate", ylabel=f"{name} (%)")
            legend_below(axes, handles, names)
        pictures.append(picture)
    return pictures


def _rate(result: Result) -> float:
    return result.run.cell.settings.noise.rate


def _ranking(sweep: Sweep, results: Sequence[Result]) -> list[Chart]:
    """Stands in where the noise rate does not vary."""
    keys, (name, measure) = [key for key in sweep.keys if key != "seed"], headline(results)
    spreads = [
        (_name(keys, values), spread)
        for values, some in grouped(results, keys).items()
        if (spread := spread_of(some, measure))
    ]
    if len(spreads) < 2:
        return []
    spreads.sort(key=lambda each: each[1][0])
    means, deviations, _ = zip(*(spread for _, spread in spreads), strict=True)
    names = [_wrapped(text, _LONGEST_NAME * 2 // 3) for text, _ in spreads]
    lines = max(len(each.splitlines()) for each in names)
    with drawing(picture := Chart("accuracy", name), 0.8 + 0.18 * lines * len(names)) as axes:
        places = range(len(spreads))
        axes.errorbar(means, places, xerr=deviations, **{**look(0), "linestyle": ""})
        axes.set_yticks(places, names)
        axes.set(xlabel=f"{name} (%)", ylim=(-0.5, len(spreads) - 0.5))
        axes.grid(axis="y", color="0.9")
    return [picture]


def _panels(sweep: Sweep, results: Sequence[Result]) -> list[Chart]:
    """Draw the figures that an experiment names, for the first seed of each run."""
    pictures: list[Chart] = []
    done = [each for each in results if each.status == "completed"]
    for first, *_ in grouped(done, [key for key in sweep.keys if key != "seed"]).values():
        assert first.run.folder is not None
        for kind in sweep.experiment.panels:
            pictures += [
                replace(
                    each,
                    name=f"{each.name}-{first.run.folder.path.name}",
                    title=f"{each.title}: {first.run.label}",
                )
                for each in _figures_of(first.run.folder, kind)
                if each
            ]
    return pictures


def _figures_of(folder: RunFolder, kind: str) -> Sequence[Chart | None]:
    found, classes = Diagnostics.of(folder), folder.summary().classes
    if kind == "features":
        return [maps.tsne(each, classes) for each in found.embeddings[-1:]]
    if kind == "sites":
        return maps.site_maps(found, classes)
    draw = {"losses": curves.clean_against_corrupted, "accuracy": curves.accuracy_by_round}[kind]
    return [draw(folder.read_metrics())]


def _runs(results: Sequence[Result]) -> Section:
    name, measure = headline(results)
    rows = [
        [r.run.label, r.run.folder.path.name if r.run.folder else "", r.status, percent(measure(r))]
        for r in results
    ]
    texts = ["Each run's folder has a report of its own."]
    if any(each.status == "failed" for each in results):
        texts.append("results.csv says why a run failed.")
    table = Table(["Run", "Folder", "Status", name], rows, text_columns=2)
    return Section("Runs", [" ".join(texts)], tables=[table])
