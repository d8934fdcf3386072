import json
import shlex
import shutil
from xml.etree import ElementTree

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedltf
from server_app.records.run_folder import RunFolder
from server_app.report import diagnostics
from server_app.report import figures as maps
from server_app.report.run_report import lacks_report
from tests.support.browser import opened_cleanly
from tests.support.runs import ROOT, TINY, metrics_of, same_weights, stopped, summary_of, weights_of
from tests.support.user_data import cli, make_classes, make_sites, refusal, rows_for, write_table

CLASSES = ("<img src=x>", "=1+1", "_$a_b$ & 猫")
SITES = ("<marquee>", "=SUM(A1)", "n" * 90)
DRAWN = ("report.draw=true", "data.image_size=8")


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    root = tmp_path_factory.mktemp("reported")
    for position, site in enumerate(SITES):
        make_classes(root / "my images" / site, 8, start=8 * position, names=CLASSES)
    make_classes(root / "test", 5, start=50, names=CLASSES)
    data = ("data=sites", f"data.path={root / 'my images'}", f"data.test={root / 'test'}")
    return fedltf.run(
        "preset=smoke", *DRAWN, *data, "noise=symmetric", f"output_dir={root / 'run'}"
    )


@pytest.mark.slow
def test_the_report_opens_offline_on_a_phone_and_names_stay_text(reported):
    with opened_cleanly(reported.folder / "report.html") as page:
        assert f"{reported.summary['test_accuracy']:.0f}%" in page.inner_text("h1")
        cells = page.locator("td").all_inner_texts()
        in_figures = page.locator("svg text").all_text_contents()
        overflowing = page.evaluate(
            "[...document.querySelectorAll('.table')].filter(t => t.scrollWidth > t.clientWidth)"
        )

    assert {*CLASSES, *SITES} <= set(cells)
    assert {*CLASSES, *SITES[:2]} <= set(in_figures)
    assert overflowing == []


def test_every_figure_is_an_svg_file_too_and_no_image_is_named(reported):
    figures = {file.stem: ElementTree.parse(file) for file in reported.folder.glob("figures/*.svg")}
    page = (reported.folder / "report.html").read_text()

    assert figures.keys() == {
        *("accuracy", "loss", "clean-and-corrupted", "confusion", "coverage", "time"),
        *("sites-by-given-label", "sites-by-true-label", "tsne-pretrain", "tsne-finetune"),
    }
    assert page.count("<svg") == len(figures)
    assert "scan" not in page + (reported.folder / "diagnostics.json").read_text()


def test_the_figures_rest_on_the_runs_own_numbers(reported):
    found = json.loads((reported.folder / "diagnostics.json").read_text())
    right = sum(row[number] for number, row in enumerate(found["confusion"]))

    assert 100 * right / 15 == pytest.approx(reported.summary["test_accuracy"], abs=0.01)
    assert [sum(row) for row in found["confusion"]] == [5, 5, 5]
    assert (
        list(found["true_counts"].values())
        == [[8, 8, 8]] * 3
        != list(found["given_counts"].values())
    )
    assert [each["phases"] for each in found["embeddings"]] == [["pretrain", "probe"], ["finetune"]]


def test_the_command_in_the_report_repeats_the_run(reported, tmp_path):
    page = (reported.folder / "report.html").read_text()
    _, *arguments = shlex.split(
        ElementTree.fromstring(page[page.rindex("<pre>") : page.rindex("</pre>") + 6]).text
    )

    assert cli(*arguments, "report.draw=false", f"output_dir={tmp_path}").exit_code == 0
    assert same_weights(weights_of(tmp_path), weights_of(reported.folder))


def test_wrong_labels_cost_more_than_right_ones_and_clean_data_has_neither(train):
    short = ("method=fedavg", "data.image_size=8", "train.rounds=12", "train.batch_size=8")
    last = metrics_of(train(*short, "noise.rate=0.3").folder)[-1]
    assert last["corrupted_loss"] > last["clean_loss"] + 0.3
    assert "corrupted_loss" not in metrics_of(train(*short, "noise=none").folder)[-1]


@pytest.mark.parametrize("broken", [(diagnostics, "_tsne"), (maps, "confusion")])
def test_a_failure_to_draw_loses_nothing_and_the_report_can_be_drawn_later(
    train, monkeypatch, broken
):
    with monkeypatch.context() as patch:
        patch.setattr(*broken, lambda *_: 1 / 0)
        summary, folder = train(*DRAWN, "method=fedavg", "report.tsne_images=10")

    assert summary["status"] == "completed"
    assert "ZeroDivisionError" in summary["warnings"][-1]
    assert len(fedltf.load_model(folder).classes) == 10
    assert cli("report", folder).stdout == f"{folder / 'report.html'}\n"
    assert "Features after train" in (folder / "report.html").read_text()


def test_without_a_test_set_the_report_speaks_of_agreement(tmp_path):
    data = ("data=sites", f"data.path={make_sites(tmp_path / 'images')}", "data.holdout=0.3")
    _, folder = fedltf.run(
        "preset=smoke", "method=fedavg", *DRAWN, *data, f"output_dir={tmp_path / 'run'}"
    )
    page = (folder / "report.html").read_text()
    assert "of labels that it has not seen" in page
    assert "<th>Holdout agreement</th>" in page
    assert "accuracy" not in page.lower()


def test_a_stored_run_gets_a_report_before_and_after_it_ends(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/v1/stopped", tmp_path / "run")
    assert cli("report", folder).exit_code == 0
    assert "was interrupted" in (folder / "report.html").read_text()

    fedltf.resume(folder)

    page = (folder / "report.html").read_text()
    assert "Sites by given label" in page
    assert "did not record its command" in page
    assert "Name the folder of a run" in refusal("report", tmp_path)


def test_tensorboard_has_each_round_once_after_a_resume(tmp_path, monkeypatch):
    job = (*TINY, "method=fedavg", "model=lenet5", "tensorboard=true")
    (theirs := tmp_path / "tensorboard" / "notes.txt").parent.mkdir()
    theirs.write_text("kept")
    fedltf.resume(stopped(tmp_path, monkeypatch, *job, before=2))
    assert theirs.read_text() == "kept"

    log = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [(each.step, each.value) for each in log.Scalars("train/loss")] == [
        (line["round"], pytest.approx(line["loss"])) for line in metrics_of(tmp_path)
    ]
    assert log.Scalars("test_accuracy")[-1].value == summary_of(tmp_path)["test_accuracy"]


def test_a_true_label_that_is_no_class_breaks_neither_the_report_nor_evaluation(tmp_path):
    rows = [
        {**row, "true_label": row["label"]} for row in rows_for(make_classes(tmp_path / "images"))
    ]
    rows[0]["true_label"] = "none of them"
    data = ("data=table", f"data.labels={write_table(tmp_path / 'images/labels.csv', rows)}")
    job = ("preset=smoke", "method=fedavg", *DRAWN, *data, f"output_dir={tmp_path / 'run'}")
    summary, folder = fedltf.run(*job)
    test = f"data.test={make_classes(tmp_path / 'test', 2, start=50)}"

    assert (folder / "figures/sites-by-true-label.svg").is_file(), summary["warnings"]
    assert "on 41 images" in cli("evaluate", folder, *data).stdout
    assert "trained on 41 images" in cli("evaluate", folder, "--protocol", "linear", test).stdout


def test_a_run_that_was_stopped_as_it_drew_is_known_to_lack_its_report(reported, tmp_path):
    folder = RunFolder(shutil.copytree(reported.folder, tmp_path / "run"))
    assert not lacks_report(folder)
    (folder.path / "report.html").unlink()
    assert lacks_report(folder)
