"""method=fedltf_plus as a whole. test_methods.py has what holds for every method."""

import numpy as np
import pytest

import fedltf
from client_app.tasks import TASKS
from fedltf_core.data.public.sample import read_sample
from tests.support.runs import (
    EIGHT_PX,
    FULL_SIZE,
    metrics_of,
    same_weights,
    settings_for,
    weights_of,
)
from tests.support.user_data import (
    QUICK,
    all_suspects,
    make_classes,
    make_sites,
    pictures,
    refusal,
    save,
)

pytestmark = pytest.mark.slow

PLUS, PROBE_ONLY = "method=fedltf_plus", "finetune.rounds=0"
LARGER = (PLUS, PROBE_ONLY, "data.train_images=2000", "data.test_images=1000")


@pytest.fixture
def run(tmp_path):
    folders = (tmp_path / f"run-{number}" for number in range(9))
    return lambda *overrides: fedltf.run(*QUICK, PLUS, f"output_dir={next(folders)}", *overrides)


def overhear(monkeypatch, task):
    """Keep each site's report of a task."""
    reports, honest = {}, TASKS[task]

    def noted(job):
        reports[job.order.site] = honest(job)
        return reports[job.order.site]

    monkeypatch.setitem(TASKS, task, noted)
    return reports


def test_it_takes_its_own_network_unless_one_is_named():
    def network(*overrides):
        settings = settings_for(PLUS, *overrides)
        return settings.model.type, settings.phases["pretrain"].rounds

    assert network() == network("preset=cpu") == ("wavelet_cnn", 0)
    assert network("model=small_cnn") == ("small_cnn", 12)
    assert network("preset=paper") == ("resnet18", 100)
    assert settings_for().model.type == "small_cnn"


def test_at_the_papers_size_it_augments_and_refreshes_but_can_share_stage_1_with_fedltf():
    ours, theirs = settings_for(PLUS, "preset=paper").phases, settings_for("preset=paper").phases

    assert ours["finetune"].refresh
    assert ours["finetune"].augment.is_on
    assert ours["pretrain"] == theirs["pretrain"]


def test_one_way_noise_is_corrected_in_the_probe_and_found_in_the_suspects(train):
    noise, sample = (FULL_SIZE, "noise=asymmetric", "noise.rate=0.4"), read_sample()

    learnt, plain = (
        train(*LARGER, *noise),
        train(*LARGER, *noise, "probe.learn_noise=false", "probe.balance=false"),
    )

    assert learnt.summary["test_accuracy"] > plain.summary["test_accuracy"] + 3
    wrong = [
        row
        for row in all_suspects(learnt.folder)
        if row["given_label"] != sample.classes[sample.train.labels[int(row["path"][6:])]]
    ]
    assert np.mean([row["flagged"] == "true" for row in wrong]) > 0.7
    assert all(site["estimated_noise_range"][1] > 0 for site in plain.summary["sites"])


def test_a_transition_matrix_for_each_site_pays_if_they_differ_in_noise(train):
    small = (*LARGER, "data.image_size=16")
    mixed = ("noise=per_site", "noise.exact=true", "noise.rate=0.75", "noise.least=0.9")

    weighed = train(*small, *mixed)
    alike = train(*small, *mixed, "probe.weigh_sites=false")
    assert weighed.summary["test_accuracy"] > alike.summary["test_accuracy"] + 1


def test_the_test_set_and_the_noise_settings_change_no_weight(run, tmp_path):
    data = ("data=sites", f"data.path={make_sites(tmp_path / 'sites')}", EIGHT_PX)
    tests = (make_classes(tmp_path / f"test{start}", 3, start) for start in (50, 60))
    first = run(*data, f"data.test={next(tests)}")
    second = run(*data, f"data.test={next(tests)}", "noise=pairflip", "noise.rate=0")

    assert same_weights(weights_of(first.folder), weights_of(second.folder))


def test_a_class_or_a_site_under_the_minimum_is_in_no_sum(run, tmp_path, monkeypatch):
    root = make_sites(tmp_path / "sites", count=8)
    for number in range(4):
        save(root / f"north/rare/{number}.png", pictures("bag")[70 + number].T)
    save(root / "north/_unlabelled/new.png", pictures("boot")[80])
    make_classes(root / "tiny", count=1, start=40)
    sums, trained = overhear(monkeypatch, "ridge_moments"), overhear(monkeypatch, "corrected")
    data = ("data=sites", f"data.path={root}", "data.holdout=0", EIGHT_PX)

    summary, folder = run(*data)

    rare = summary["classes"].index("rare")
    assert sums.keys() == trained.keys() == {"north", "south"}
    sent = sums["north"].statistics
    assert (sent["labels"].sum(), sent["labels"][:, rare].sum()) == (24, 0)
    warnings = " ".join(summary["warnings"])
    assert "No label of tiny" in warnings
    assert "it saw none of rare" in warnings
    rows = {row["path"]: row for row in all_suspects(folder)}
    assert rows["north/_unlabelled/new.png"]["suggested_label"] == "boot"
    assert [rows[f"north/rare/{number}.png"]["flagged"] for number in range(4)] == ["false"] * 4
    assert len(rows) == 56

    run(*data, "federation.min_images=1", "probe.balance=false")
    assert sums["north"].statistics["labels"][:, rare].sum() == 4
    assert "the largest has 28" in refusal("run", *QUICK, PLUS, *data, "federation.min_images=29")


def test_a_stop_while_the_sites_close_changes_no_suspect(train, tmp_path, monkeypatch):
    straight, honest = train(PLUS, EIGHT_PX), TASKS["close"]

    def stopping(job):
        honest(job)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setitem(TASKS, "close", stopping)
        train(PLUS, EIGHT_PX)

    assert all_suspects(fedltf.resume(tmp_path / "run-1").folder) == all_suspects(straight.folder)


@pytest.mark.parametrize(
    "task", ["ridge_moments", "ridge_gradient", "ridge_calibration", "ridge_noise"]
)
def test_the_run_goes_on_without_a_site_in_any_step_of_the_probe(train, monkeypatch, task):
    honest = TASKS[task]

    def failing(job):
        if job.order.site == "site-01":
            raise MemoryError
        return honest(job)

    monkeypatch.setitem(TASKS, task, failing)

    summary, folder = train(PLUS, EIGHT_PX, "federation.min_sites=3")

    probe, *finetune = metrics_of(folder)
    assert (list(probe["left_out"]), len(probe["sites"])) == (["site-01"], 3)
    assert [len(line["sites"]) for line in finetune] == [4, 4]
    for site in summary["sites"]:
        low, high = site["estimated_noise_range"]
        assert low <= site["noise_rate"] <= high < 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("aggregator=median", "aggregator.phases=pretrain,finetune"),
        ("probe.lr=0.1", "cannot affect this run"),
        ("finetune.alpha=0 finetune.beta=0", "leave no loss"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(fedltf.SettingsError, match=message):
        settings_for(PLUS, *overrides.split())


def test_a_rare_class_that_every_site_withholds_is_learnt_in_fine_tuning(run, tmp_path):
    for number, name in enumerate(("north", "south")):
        make_classes(tmp_path / "sites" / name, 100, 100 * number, kinds=["bag", "boot"])
        make_classes(tmp_path / "sites" / name, 4, 4 * number, kinds=["trouser"])
    data = ("data=sites", f"data.path={tmp_path / 'sites'}", "data.holdout=0", "data.image_size=16")

    _, folder = run(*data, "finetune.max_batches=null")

    def found(model):
        return fedltf.load_model(model).predict(pictures("trouser")[500:]).count("trouser")

    assert found(folder / "checkpoints/probe.safetensors") < 50 < found(folder)


@pytest.mark.parametrize(
    ("task", "name", "value"),
    [("ridge_moments", "labels", -1), ("ridge_gradient", "gradient", 1e300)],
)
def test_a_site_whose_sums_cannot_be_is_left_out(train, monkeypatch, task, name, value):
    honest = TASKS[task]

    def forging(job):
        report = honest(job)
        if job.order.site == "site-01":
            report.statistics[name].fill(value)
        return report

    monkeypatch.setitem(TASKS, task, forging)

    _, folder = train(PLUS, PROBE_ONLY, EIGHT_PX, "federation.min_sites=3")

    assert "cannot be right" in metrics_of(folder)[0]["left_out"]["site-01"]
    assert all(each.isfinite().all() for each in weights_of(folder).values())
