"""Methods in a user's config_dir. The files are those that the docs show."""

import shutil
from contextlib import suppress

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fedltf
from fedltf.runtimes.submission import restage_app, stage_app
from fedltf_core.settings import plugin_code
from tests.support.runs import (
    TINY,
    documented_methods,
    metrics_of,
    same_weights,
    settings_for,
    stopped,
    weights_of,
)
from tests.support.user_data import refusal


@pytest.fixture
def mine(tmp_path):
    return documented_methods(tmp_path)


@pytest.fixture
def folder(mine, tmp_path):
    return tmp_path / "mes méthodes" / "method"


def test_a_users_value_wins_over_the_parents_presets_and_not_over_its_own(mine, folder):
    (folder / "child.yaml").write_text("defaults: [gentle]\nprobe: {rounds: 3}", encoding="utf-16")
    quick, cpu = (settings_for(mine, "method=child", f"preset={p}") for p in ("quick", "cpu"))

    assert (quick.method, quick.phases["finetune"].lr, quick.phases["probe"].rounds) == (
        "child",
        3e-4,
        3,
    )
    assert quick.phases["pretrain"] == settings_for().phases["pretrain"]
    assert (quick.phases["finetune"].rounds, cpu.phases["finetune"].rounds) == (8, 20)


@pytest.mark.parametrize(
    "content",
    [
        "defaults: [fedltf, fedlsr, _self_]\nphases: [pretrain, train]",
        "defaults: [fedltf, fedcorr, _self_]\nphases: [pretrain, train]",
        "defaults: [finetune_ce]\n"
        "finetune: {type: own, code: gce, options: {q: 1}, reports: [belief]}",
    ],
)
def test_stage_1_can_lead_into_any_phase(mine, folder, train, content):
    (folder / "both.yaml").write_text(content)
    summary = train(mine, "method=both", "data.image_size=8").summary
    assert [phase["rounds"] for phase in summary["phases"]] == [2, 2]


def test_a_loss_without_a_gradient_fails_the_run(mine, folder, train):
    (folder / "gce.py").write_text(
        "def train(site, q): site.fit(lambda rows: 1.0 * site.labels[rows])"
    )
    with pytest.raises(fedltf.RunError, match="has no gradient"):
        train(mine, "method=gce", "model=lenet5")


def test_plain_cross_entropy_written_by_a_user_is_fedavg(mine, folder, train):
    (folder / "gce.py").write_text(
        "from torch.nn.functional import cross_entropy\n"
        "def train(site, q):\n"
        "    site.fit(lambda rows: cross_entropy(site.logits(rows), site.labels[rows], "
        "reduction='none'))\n"
        "    return {'belief': site.round / site.rounds}\n"
    )
    ours, theirs = train(mine, "method=gce", "model=lenet5"), train("method=fedavg", "model=lenet5")
    assert same_weights(weights_of(ours.folder), weights_of(theirs.folder))
    assert [line["belief"] for line in metrics_of(ours.folder)] == [0.5, 1]


def test_options_and_weigh_both_change_the_result(mine, folder, train):
    job = (mine, "method=gce", "model=lenet5")
    usual, other_q = (
        weights_of(train(*job).folder),
        weights_of(train(*job, "train.options.q=1").folder),
    )
    code = folder / "gce.py"
    code.write_text(code.read_text().partition("def weigh")[0])
    assert not same_weights(usual, other_q)
    assert not same_weights(usual, weights_of(train(*job).folder))


def test_it_resumes_with_its_memory_but_not_with_other_code(
    mine, folder, train, tmp_path, monkeypatch
):
    job = (mine, "method=gce", "model=lenet5")
    run, code = stopped(tmp_path / "run", monkeypatch, *TINY, *job, before=2), folder / "gce.py"
    source = code.read_text()
    code.write_text(source.replace("/ 2", "/ 3"))
    assert "has changed since the run began" in refusal("resume", run)

    code.write_text(source, newline="\r\n")
    assert same_weights(weights_of(fedltf.resume(run).folder), weights_of(train(*job).folder))


def test_a_staged_app_carries_the_code(mine, folder, tmp_path, monkeypatch):
    run = settings_for(mine, "method=gce")
    app = stage_app(tmp_path / "app", run, {})
    (app / "client_app/from_before_an_upgrade.py").touch()
    restage_app(app)
    assert not (app / "client_app/from_before_an_upgrade.py").exists()
    monkeypatch.setattr(plugin_code, "CONF_DIR", app / "conf")
    (folder / "gce.py").write_text("# Edited since.")
    with pytest.raises(fedltf.SettingsError, match="differs from"):
        settings_for(mine, "method=gce")
    shutil.rmtree(folder)
    assert plugin_code.load_code(run.phases["train"], None).weigh(10, {"belief": 0.4}, q=1) == 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gce.yaml", "train: [", "cannot be read as YAML"),
        ("gce.yaml", "", "must hold keys"),
        ("gce.yaml", "defaults: [fedavgg]", "derives from fedavgg"),
        ("gce.yaml", "defaults: [gce]", "no other method"),
        ("gce.yaml", "train: {rounds: 1}", "must list its phases"),
        ("gce.yaml", "phases: [data]", "cannot call a phase data"),
        ("gce.yaml", "phases: [mine]", "no block for its phase mine"),
        ("gce.yaml", "defaults: [fedavg]\ntrain: {type: own}", "lacks train.code"),
        ("gce.yaml", "defaults: [fedavg]\ntrain: {type: gce}", "The types are"),
        ("gce.yaml", "defaults: [fedavg]\ntrain: {lrr: 1}", "has train.lrr"),
        ("gce.yaml", "defaults: [fedavg]\ntrian: {rounds: 1}", "trian"),
        ("gce.yaml", "defaults: [fedavg]\ntrain: {type: own, code: lost}", "lost.py"),
        ("gce.yaml", "defaults: [fedcorr]\nphases: [finetune]", "straight after"),
        ("gce.yaml", "defaults: fedavg", "needs a list"),
        ("gce.yaml", "defaults: [fedltf]\nssl: {type: simclr}", "cannot choose the run's ssl"),
        ("gce.yaml", "defaults: [fedavg]\ndata: mnist", "cannot choose the run's data"),
        (
            "gce.yaml",
            "defaults: [fedavg]\ntrain: {type: own, code: gce, reports: [loss]}",
            "Rename it",
        ),
        ("gce.yaml", "defaults: [fedavg]\nby_preset: {papr: {}}", "Did you mean paper?"),
        ("gce.yaml", "defaults: [fedavg]\ntrain: {lr: '${train'}", "gce.yaml cannot be used"),
        ("fedavg.yaml", "a: 1", "name of a built-in method"),
        ("gce.py", "def train(:", "SyntaxError"),
        ("gce.py", "import not_there", "No module named 'not_there'"),
        ("gce.py", "def train(site): ...", "def train(site, q)"),
        ("gce.py", "def train(site, q): ...\ndef weigh(): ...", "def weigh(images, reported, q)"),
    ],
)
def test_a_faulty_file_is_refused_before_training(mine, folder, tmp_path, name, content, message):
    (folder / name).write_text(content)
    assert message in refusal("run", *TINY, mine, "method=gce", f"output_dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=gce train.options.q=high", "like 0.7"),
        ("method=gce train.options.p=1", "Did you mean train.options.q?"),
        ("method=gce aggregator=median", "cannot serve weigh"),
        ("method=gec", "Did you mean gce?"),
        ("method=fedavg", "config_dir cannot affect"),
        ("config_dir=/nowhere", "holds no method/NAME.yaml"),
    ],
)
def test_a_bad_override_is_refused(mine, overrides, message):
    assert message in refusal("run", "--dry-run", mine, *overrides.split())


WORDS = st.sampled_from(
    ["defaults", "fedavg", "phases", "train", "by_preset", "quick", "data", "${x}"]
)
TREES = st.recursive(
    WORDS | st.none() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.dictionaries(WORDS, TREES, max_size=2))
def test_any_yaml_is_a_method_or_is_refused(mine, folder, content):
    (folder / "any.yaml").write_text(yaml.safe_dump({"defaults": ["fedavg"], **content}))
    with suppress(fedltf.SettingsError):
        assert settings_for(mine, "method=any").method == "any"
