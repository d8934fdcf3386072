"""Whole runs with differential privacy. Their noise is real, so no test rests on a close score."""

import json
import shlex
import shutil

import numpy as np
import pytest
from safetensors import safe_open

import fedltf
from fedltf_core.data.public.sample import read_sample
from fedltf_core.events import listening
from fedltf_core.privacy import account
from fedltf_core.privacy.account import spent_epsilon
from fedltf_core.privacy.probe import PrivateProbe
from fedltf_core.privacy.releases import SUMS, site_sigmas
from fedltf_core.settings.groups import PrivacySettings
from fedltf_core.settings.privacy import PROMISES
from fedltf_core.storage.migrations import migrated_checkpoint
from fedltf_core.storage.model_file import read_spec
from tests.support.nodes import NAMES
from tests.support.private_runs import FROZEN, PRIVATE, RecordedNodes, released
from tests.support.runs import EIGHT_PX, TINY, same_weights, stopped, summary_of, weights_of
from tests.support.user_data import QUICK, all_suspects, cli, make_classes, refusal

SECURE = "privacy.secure_aggregation=true"
SMALL = (*TINY, *FROZEN, EIGHT_PX, "partition.sites=3", "privacy.epsilon=2")

pytestmark = pytest.mark.slow


def test_a_private_model_learns_and_says_what_its_run_protected(train, capsys):
    summary, folder = train(
        *("method=fedltf_plus", "finetune.rounds=0", EIGHT_PX, "partition.sites=3", "noise=none"),
        *("data.train_images=600", "privacy.epsilon=200", "privacy.delta=1e-6", SECURE),
    )

    stated = {"secure_aggregation": True, "epsilon": 200, "delta": 1e-6}
    stated |= {"unit": "image", "promise": PROMISES["image"]}
    words = "secure aggregation; differential privacy, epsilon 200 and delta 1e-06"
    assert summary["test_accuracy"] > 45
    assert summary["privacy"] == stated
    assert capsys.readouterr().out.count(f"Privacy  {words}") == 2  # The plan, and the end.
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["privacy"]) == stated
        assert file.metadata()["format_version"] == "3"
        assert not any(key.startswith("calibration") for key in file.metadata())
    assert read_spec(folder).privacy.epsilon == 200
    model, test = fedltf.load_model(folder), read_sample().test
    truths = np.array(model.classes)[test.labels[:300]]
    assert (model.predict(test.images[:300]) == truths).mean() > 0.45
    assert len(all_suspects(folder)) == 600


def test_a_report_states_the_protection(train):
    _, folder = train(*SMALL, "report.draw=true", "report.tsne_images=0", "probe.learn_noise=false")

    assert "differential privacy, epsilon 2 and" in (folder / "report.html").read_text()
    assert 1.9 < spent_epsilon(folder / "sites/site-00/records", 1e-5) < 2  # It needs no votes.


def test_a_run_without_privacy_says_so(finished):
    assert finished.summary["privacy"] == {
        "secure_aggregation": False,
        "epsilon": None,
        "unit": None,
        "promise": None,
        "delta": None,
    }


@pytest.mark.parametrize(("before", "sums"), [(2, ()), (3, (SECURE,))])
def test_a_resume_neither_draws_nor_spends_again(tmp_path, monkeypatch, before, sums):
    draws, honest = [], account.with_noise
    monkeypatch.setattr(account, "with_noise", lambda *given: draws.append(1) or honest(*given))
    folder = stopped(tmp_path / "run", monkeypatch, *SMALL, *sums, before=before)
    twin = shutil.copytree(folder, tmp_path / "twin")

    summary, _ = fedltf.resume(folder, quiet=True)

    assert (summary["status"], len(draws)) == ("completed", 3 * 7)
    assert [spent_epsilon(each, 1e-5) for each in folder.glob("sites/*/records")] == [2] * 3
    if before == 3:  # Every release had been drawn, so there is only one way to go on.
        assert same_weights(weights_of(folder), weights_of(fedltf.resume(twin, quiet=True).folder))


def test_a_deployed_run_goes_on_after_its_sites_lost_their_work_folders(tmp_path, monkeypatch):
    nodes, honest = RecordedNodes(tmp_path), PrivateProbe.solve
    monkeypatch.setattr(PrivateProbe, "solve", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        nodes.train(*PRIVATE)
    monkeypatch.setattr(PrivateProbe, "solve", honest)
    for name in NAMES:
        shutil.rmtree(tmp_path / name / "runs")

    assert summary_of(nodes.resume())["status"] == "completed"
    replies = [reply for _, reply in nodes.messages["north"] if "statistics" in reply.content]
    first, again = (each["by_label"] for each in map(released, replies) if "by_label" in each)
    assert np.array_equal(first, again)
    assert spent_epsilon(tmp_path / "north/records", 1e-5) == 2


def test_deployed_sites_share_the_noise_of_a_secure_sum(tmp_path, monkeypatch):
    sigmas, honest = set(), account.with_noise
    monkeypatch.setattr(
        account, "with_noise", lambda x, sigma: sigmas.add(sigma) or honest(x, sigma)
    )
    nodes = RecordedNodes(tmp_path)

    summary = summary_of(nodes.train(*PRIVATE, SECURE))

    whole = site_sigmas(SUMS, PrivacySettings(epsilon=2), None)["by_label"]
    assert min(sigmas) == pytest.approx(whole / 2**0.5)
    assert [site["images"] for site in summary["sites"]] == [None] * 3
    for name in NAMES:
        assert spent_epsilon(tmp_path / name / "records", 1e-5) == 2
        assert "statistics/" not in (tmp_path / name / "sent.jsonl").read_text()


def test_a_deployed_run_in_the_clear_says_so_at_its_start(tmp_path):
    events = []
    with listening(events.append):
        RecordedNodes(tmp_path).train(*FROZEN, EIGHT_PX, "federation.min_images=1")

    plan = next(each.text for each in events if each.text.startswith("Method"))
    assert "Privacy  none" in plan
    assert "reach the coordinator in the clear" in plan


@pytest.mark.parametrize("model", ["model=lenet5", "model=pretrained"])
def test_a_dry_run_warns_when_epsilon_is_too_small_for_the_images(tmp_path, model):
    def said(epsilon):
        overrides = (*SMALL, model, "data.train_images=3000", f"output_dir={tmp_path / 'run'}")
        return cli("run", "--dry-run", *overrides, f"privacy.epsilon={epsilon}").output

    assert "Warning: privacy.epsilon=0.5 is too small for about 3,000 labelled" in said(0.5)
    assert "epsilon 20 and delta" in (enough := said(20))
    assert "too small" not in enough


def test_train_says_what_to_name_and_then_runs(tmp_path):
    images = make_classes(tmp_path / "images", 4)
    given = [*QUICK, "model=lenet5", "privacy.epsilon=2", f"output_dir={tmp_path / 'run'}"]

    added = shlex.split(refusal("train", images, *given).splitlines()[-1])
    summary, folder = fedltf.train(images, *given, *added)

    assert added == ["data.classes=bag,boot,trouser", "data.channels=1", "data.image_size=28"]
    assert (summary["privacy"]["epsilon"], len(all_suspects(folder))) == (2, 12)


def test_a_checkpoint_without_the_noisy_count_takes_it_from_the_metrics(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"ridge": 2.0, "noisy_images": 238.5}\n')
    record = json.dumps({"position": {}, "summary": {"even_classes": True}})

    _, migrated = migrated_checkpoint({}, record, tmp_path)

    assert json.loads(migrated)["position"] == {"noisy_images": 238.5}
