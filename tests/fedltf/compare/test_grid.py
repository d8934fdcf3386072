"""Which runs a sweep asks for."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedltf
from fedltf.compare.experiment import EXPERIMENTS, Experiment, key_of, published_figures
from fedltf.compare.grid import read_sweep, split_values
from fedltf.compare.report import write_sweep_report
from fedltf.compare.results import Result, latex, markdown, results_csv, table_notes, tables
from fedltf.compare.runs import Run, label_of
from fedltf_core.settings.catalogue import described_in
from fedltf_core.storage.page import PageTable
from server_app.records.run_folder import RunFolder
from tests.support.backbones import timm_model
from tests.support.runs import TINY
from tests.support.user_data import read_csv, refusal

NAMES = list(described_in(EXPERIMENTS))


def swept(command):
    sweep = read_sweep(command.split())
    return [label_of(sweep, cell) for cell in sweep.cells]


@given(
    st.lists(st.text(st.characters(exclude_characters='"'), min_size=1), min_size=1, unique=True)
)
def test_quoted_values_come_back_whole(values):
    assert split_values("key", ",".join(f'"{value}"' for value in values)) == values


@given(st.text("ab,[]'\" ", min_size=1))
def test_any_list_is_split_or_refused(text):
    try:
        values = split_values("key", text)
    except fedltf.SettingsError:
        return
    assert values
    assert all(value and value in text for value in values)


def test_a_comma_in_a_list_of_names_or_in_a_folder_does_not_sweep(tmp_path):
    (folder := tmp_path / "cats, dogs").mkdir()
    assert split_values("data.path", str(folder)) == [str(folder)]
    assert split_values("data.classes", "cat,dog") == ["cat,dog"]
    assert split_values("noise.map", "[a:b,b:a],[a:c]") == ["[a:b,b:a]", "[a:c]"]


def test_an_override_goes_to_the_runs_that_it_can_affect_and_equal_runs_are_one():
    assert swept("method=fedavg,fedltf ssl=byol,simclr train.lr=0.1") == [
        "method=fedavg",
        "method=fedltf ssl=byol",
        "method=fedltf ssl=simclr",
    ]
    assert swept("noise=none,symmetric noise.rate=0.2,0.20") == [
        "noise=none",
        "noise=symmetric noise.rate=0.2",
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("method=fedavg,fedprox probe.lr=1", "probe.lr cannot affect any of these runs"),
        ("method=fedavg,fedavgg", "Did you mean fedavg?"),
        ("noise.rate=0.2,2", "noise.rate=2 is not allowed"),
        ("seed=0,", "an empty value"),
        ("experiment=table9", "The choices are"),
        ("experiment=table4 noise=symmetric noise.rate=0.4", "has no run with all of"),
        ("experiment=table4 noise=symmetric noise.rate=0.4,0.7", "no run with noise.rate=0.4"),
        ("experiment=table3 protocol=linear finetune.lr=1", "cannot affect any"),
        ("protocol=lineer", "Did you mean linear?"),
    ],
)
def test_a_bad_sweep_is_refused_whole(command, message):
    assert message in refusal("compare", *command.split())


def test_the_same_command_finds_the_same_folder():
    first, again, other = (
        read_sweep(c.split()).folder
        for c in ("seed=0,1 noise=none", "noise=none seed=0,1", "seed=0")
    )
    assert first == again != other


def test_a_value_that_an_experiment_has_narrows_it_and_another_replaces():
    assert swept("experiment=table4 method=fedavg,fedprox noise.rate=0.40") == [
        "method=fedavg noise=asymmetric noise.rate=0.40",
        "method=fedprox noise=asymmetric noise.rate=0.40",
    ]


def test_every_named_sweep_resolves_and_each_published_figure_has_one_cell():
    found, sizes = Counter(), {}
    for name in NAMES:
        path = ["data.path=/clothing"] * (name == "table5")
        sweep = read_sweep([f"experiment={name}", "preset=paper", *path])
        cells = [cell for cell in sweep.cells if cell.published]
        sizes[name] = len(sweep.cells)
        found.update(key_of(sweep.experiment.source, c.settings, c.protocol) for c in cells)
        assert all(cell.comparable for cell in cells)
        assert len(sweep.cells) == len(sweep.experiment.cells)

    assert found == dict.fromkeys(published_figures(), 1)
    assert len(found) == 335 - 3
    assert (sizes["table1"], sizes["feddual_table4"], sizes["feddual_table5"]) == (128, 180, 180)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("preset=paper seed=1 device=cpu", "[85.64]"),
        ("preset=paper finetune.rounds=5", "[85.64†]"),
        ("preset=paper model=lenet5", "[85.64†]"),
        ("preset=quick", "[85.64†]"),
    ],
)
def test_a_published_figure_is_comparable_only_with_the_papers_settings(change, shown):
    cell = "experiment=table2 data=cifar10 method=fedltf noise=symmetric noise.rate=0.3"
    sweep = read_sweep(f"{cell} {change}".split())
    results = [Result(Run(sweep.cells[0], ""), "completed", 80.0)]
    assert f"80.00 (n=1) {shown}" in tables(sweep, results)[0].rows[0]
    assert ("Not comparable" in " ".join(table_notes(results))) == ("†" in shown)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_cell_of_each_named_sweep_runs_and_is_reported(name, tmp_path):
    last = Experiment.named(name).cells[-1]
    sized = ("data", "data.train_images", "partition.sites", "report.tsne_images")
    narrowed = [f"{key}={value}" for key, value in last.items() if key not in sized]
    if "model.name" in last:  # No test reaches the hub.
        timm_model("test_resnet", tmp_path / "backbone")
        narrowed += [f"model.name={tmp_path / 'backbone'}", "finetune.rounds=1"]
    small = ["data=sample", "data.image_size=8", "partition.sites=5", "data.test_images=12"]
    sweep = read_sweep([f"experiment={name}", *TINY, *narrowed, *small, f"output_dir={tmp_path}"])
    cell, panels = sweep.cells[-1], sweep.experiment.panels

    _, folder = fedltf.run(
        *cell.overrides, f"report.draw={bool(panels)}", f"output_dir={tmp_path / 'run'}"
    )
    result = Result.of(
        Run(replace(cell, values=cell.values | {"protocol": ""}), "last", RunFolder(folder))
    )
    write_sweep_report(sweep, [result])

    assert result.status == "completed"
    assert (tmp_path / "report.html").read_text().count("<svg") >= len(panels)


def test_a_swept_value_stays_text_in_a_spreadsheet(tmp_path):
    sweep = read_sweep(["noise=asymmetric", "noise.map=[a:b],[b:a]"])
    run = Run(
        replace(sweep.cells[0], values={"noise.map": "=1+1"}), "", error=fedltf.RunError("@x")
    )
    (tmp_path / "results.csv").write_text(results_csv(sweep, [Result.of(run)]))
    row = read_csv(tmp_path / "results.csv")[0]
    assert (row["noise.map"], row["error"]) == ("'=1+1", "'@x")


@given(st.text())
def test_no_text_can_add_a_cell_or_a_row_to_a_table(text):
    table = [PageTable(["a", "b"], [[text, "1"]])]
    in_latex = latex(table, []).split("\\hline\n")[2].replace("\\&", "")
    in_markdown = markdown(table, []).split("---: |\n")[1].replace("\\\\", "").replace("\\|", "")
    assert (in_latex.count("&"), in_latex.count("\\\\"), in_latex.count("\n")) == (1, 1, 1)
    assert (in_markdown.count("|"), in_markdown.strip().count("\n")) == (3, 0)
