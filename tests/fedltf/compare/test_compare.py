"""Sweeps, with their real worker processes."""

import json
import re
import shutil
import subprocess
import time
from contextlib import suppress
from statistics import fmean, stdev

import psutil
import pytest

import fedltf
from tests.support.browser import opened_cleanly
from tests.support.runs import BIN, TINY, same_weights, summary_of, weights_of
from tests.support.user_data import QUICK, cli, make_classes, pictures, read_csv, refusal, save

pytestmark = pytest.mark.slow

SMALL = (*TINY, "precision=fp32", "data.image_size=8", "data.train_images=120")
EIGHT = ("noise=symmetric,pairflip", "noise.rate=0.1,0.2,0.3,0.4")
NAMES = ("=1+1", "<marquee>", "a_b & 5% {c}|\\d")


def compare(folder, *overrides, exit_code=0):
    result = cli("compare", *overrides, f"output_dir={folder}")
    assert result.exit_code == exit_code, result.output
    return result


def rows_in(folder):
    return read_csv(folder / "results.csv")


def times_of(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("*/summary.json")}


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    compare(folder := tmp_path_factory.mktemp("eight"), *SMALL, *EIGHT, "--jobs", 2)
    return folder


def test_eight_noise_settings_train_stage_1_once_and_end_as_lone_runs_do(eight, train):
    rows = rows_in(eight)
    summaries = [summary_of(eight / row["folder"]) for row in rows]

    assert list(rows[0])[:5] == ["noise", "noise.rate", "status", "test_accuracy", "seconds"]
    assert [bool(each["phases"][0]["reused_from"]) for each in summaries] == [False] + [True] * 7
    assert [float(row["test_accuracy"]) for row in rows] == [s["test_accuracy"] for s in summaries]
    assert float(rows[7]["seconds"]) > summaries[7]["seconds"]
    alone = train(*SMALL, "noise=pairflip", "noise.rate=0.4")
    assert same_weights(weights_of(eight / rows[7]["folder"]), weights_of(alone.folder))


def test_run_again_it_skips_what_is_finished_and_a_dry_run_says_so(eight):
    before = times_of(eight)
    assert "8 are finished already" in compare(eight, *SMALL, *EIGHT).stdout

    plan = compare(
        eight, *SMALL, "noise.rate=0.1,0.5", "noise=symmetric", "seed=0,1", "--dry-run"
    ).stdout

    states = [re.split(r"\s\s+", line)[1] for line in plan.splitlines()[1:5]]
    assert states == ["completed", "new", "new, shares stage 1", "new, shares stage 1"]
    assert re.search(r"4 runs into .* about \d+:\d\d", plan)
    assert times_of(eight) == before


def test_another_precision_does_not_share_stage_1(eight):
    assert "shares" not in compare(eight, *SMALL, "precision=bf16", "--dry-run").stdout


def test_a_killed_worker_and_then_a_killed_sweep_end_with_the_same_results(eight, tmp_path):
    three = (*SMALL, "noise=symmetric", "noise.rate=0.1,0.2,0.3")

    def worker_at_work(sweep, rate):
        while not any(file.stat().st_size for file in tmp_path.glob(f"*-{rate}-*/metrics.jsonl")):
            assert sweep.poll() is None
            time.sleep(0.005)
        (worker := psutil.Process(sweep.pid).children()[0]).suspend()
        return worker

    with subprocess.Popen([BIN / "fedltf", "compare", *three, f"output_dir={tmp_path}"]) as sweep:
        try:
            worker_at_work(sweep, 0.1).kill()
            orphan = worker_at_work(sweep, 0.2)
        finally:
            sweep.kill()
    orphan.resume()
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while orphan.status() != psutil.STATUS_ZOMBIE:  # In a container nothing may reap it.
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert [row["status"] for row in rows_in(tmp_path)] == ["failed", "pending", "pending"]
    assert "Its process died" in rows_in(tmp_path)[0]["error"]

    compare(tmp_path, *three)

    for ours, theirs in zip(rows_in(tmp_path), rows_in(eight), strict=False):
        assert (ours["status"], ours["test_accuracy"]) == ("completed", theirs["test_accuracy"])
        assert same_weights(
            weights_of(tmp_path / ours["folder"]), weights_of(eight / theirs["folder"])
        )
    resumed = [len(summary_of(tmp_path / row["folder"])["resumes"]) for row in rows_in(tmp_path)]
    assert resumed == [1, 1, 0]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A sweep of class maps with awkward names, over seeds, and with runs that diverge."""
    root = tmp_path_factory.mktemp("awkward")
    make_classes(root / "images/train", 10, names=NAMES)
    make_classes(root / "images/test", 5, start=50, names=NAMES)
    overrides = (
        *(*QUICK, "data=folder", f"data.path={root / 'images'}", "data.image_size=8", "seed=0,1"),
        *("noise=asymmetric", f"noise.map=[{NAMES[0]}:{NAMES[1]}],[{NAMES[2]}:{NAMES[0]}]"),
        *("method=fedavg", "partition.sites=2", "noise.rate=0.2,0.9", "train.lr=0.1,1e38"),
    )
    return root / "sweep", overrides, compare(root / "sweep", *overrides, exit_code=1)


def test_a_failed_run_is_marked_and_the_sweep_goes_on(awkward):
    folder, _, result = awkward
    assert [row["status"] for row in rows_in(folder)] == ["completed", "failed"] * 8
    assert all("diverged" in row["error"] for row in rows_in(folder)[1::2])
    assert "8 of 16 runs failed" in result.stderr


def test_the_tables_give_mean_deviation_and_n_and_names_stay_text(awkward):
    folder = awkward[0]
    markdown, latex = ((folder / f"results.{kind}").read_text() for kind in ("md", "tex"))
    seeds = [float(row["test_accuracy"]) for row in rows_in(folder)[0::8]]

    assert f"| 0.1 | {fmean(seeds):.2f} ± {stdev(seeds):.2f} (n=2) |" in markdown
    assert f"0.1 & {fmean(seeds):.2f} $\\pm$ {stdev(seeds):.2f} (n=2) &" in latex
    assert "| 1e38 | failed |" in markdown
    assert r"=1+1:\<marquee\>" in markdown
    assert r"a_b \& 5% {c}\|\\d" in markdown
    assert r"=1+1:\textless{}marquee\textgreater{}" in latex
    assert r"a\_b \& 5\% \{c\}\textbar{}\textbackslash{}d" in latex
    files = folder.glob("*/sites/*/suspects.csv")
    labels = {row["given_label"] for file in files for row in read_csv(file)}
    assert labels == {"'=1+1", *NAMES[1:]}


def test_the_sweeps_report_opens_offline_on_a_phone(awkward):
    with opened_cleanly(awkward[0] / "report.html") as page:
        assert page.inner_text("h1").startswith("Test accuracy ")
        assert "Noise rate" in page.locator("svg text").all_text_contents()
        assert f"{NAMES[0]}:{NAMES[1]}" in page.inner_text("figure b")


def test_a_run_on_changed_data_is_not_taken_for_finished(awkward, tmp_path):
    folder, overrides, _ = awkward
    image = folder.parent / "images/test" / NAMES[0] / "scan50.png"
    assert "completed" in compare(folder, *overrides, "--dry-run").stdout
    shutil.copy2(image, tmp_path / "kept.png")
    save(image, pictures("bag")[99])
    try:
        assert "completed" not in compare(folder, *overrides, "--dry-run").stdout
    finally:
        shutil.copy2(tmp_path / "kept.png", image)


def test_a_named_sweep_runs_its_protocols_on_one_stage_1(tmp_path):
    compare(
        tmp_path, "experiment=table3", *SMALL, "data=sample", "partition=iid", "finetune.rounds=5"
    )
    rows = rows_in(tmp_path)
    assert [(row["protocol"], row["status"]) for row in rows] == [
        (name, "completed") for name in ("linear", "semi", "finetune")
    ]
    alone = cli(
        "evaluate", tmp_path / rows[1]["folder"], "--protocol", "semi", "finetune.rounds=5"
    ).stdout
    assert f"Test accuracy {float(rows[1]['test_accuracy']):.2f}%" in alone
    stored = json.loads((tmp_path / rows[1]["folder"] / "evaluation.json").read_text())
    assert f"loss {stored['loss']:.3f}" in alone


def test_nothing_is_written_if_no_run_can_start_or_the_folder_holds_a_run(tmp_path, finished):
    assert "cannot fill" in refusal(
        "compare", *SMALL, "partition.sites=50,60", f"output_dir={tmp_path / 'x'}"
    )
    assert not (tmp_path / "x").exists()
    assert "already holds a run" in refusal("compare", *SMALL, f"output_dir={finished.folder}")
    assert fedltf.load_model(finished.folder).classes
