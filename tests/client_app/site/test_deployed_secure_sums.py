"""What deployed sites let out in a run with secure sums, and what they refuse."""

import json

import numpy as np
import pytest

import fedltf
from fedltf_core.errors import RunError
from fedltf_core.privacy.peers import own_fingerprint
from fedltf_core.privacy.signing import fingerprint
from fedltf_core.storage.reviews import Review, append_reviews
from fedltf_core.wire import secure_parts as wire
from fedltf_core.wire.protocol import read_result
from tests.support.nodes import NAMES, Nodes, simulated
from tests.support.runs import EIGHT_PX, same_weights, summary_of, weights_of
from tests.support.secure_sums import SECURE, Tap
from tests.support.user_data import KINDS

pytestmark = pytest.mark.slow

FEDAVG = (EIGHT_PX, "method=fedavg", "model=lenet5", "train.rounds=1", SECURE)
PLUS = (EIGHT_PX, "method=fedltf_plus", "model=lenet5", "pretrain.rounds=0", SECURE)


@pytest.fixture
def tap(monkeypatch):
    return Tap(monkeypatch, Nodes)


def spot_check_at(nodes, *numbers):
    for number in numbers:
        file = nodes.root / f"{number}-reviews.csv"
        nodes.configs[number]["reviews"] = str(file)
        paths = [f"bag/scan{8 * (number - 10) + n}.png" for n in range(3)]
        append_reviews(file, [Review(path, "bag", "", "spot_check") for path in paths])


def test_the_first_order_about_data_has_the_set_of_sites(nodes, tap):
    nodes.train(*FEDAVG)

    calls = [call for call, _ in tap.replies if call.order.site == "north"]
    assert [call.order.task for call in calls[:2]] == [wire.KEYS_TASK, "prepare"]
    assert {name: fingerprint(key) for name, key in calls[1].part(wire.SiteSet).sites.items()} == {
        name: own_fingerprint(nodes.root / name / "records") for name in NAMES
    }
    assert not list(nodes.root.glob("*/runs/*/state"))


def test_only_the_listed_fields_leave_a_site_unmasked(nodes, tap):
    spot_check_at(nodes, 10, 11, 12)

    summary = summary_of(
        nodes.train(*PLUS, "data.holdout=0.25", "federation.min_images=2", "finetune.rounds=1")
    )

    told, masked = set(), []
    for call, reply in tap.replies:
        content = reply.content
        if "report" in content:
            report = read_result(content)
            fields = [*report.statistics, *report.models, *report.notes]
            told |= {(call.order.task, x) for x in fields + ["digest"] * bool(report.data_digest)}
            assert set(content) == {"report", "models", "statistics"}
        elif upload := wire.read_part(content, wire.Upload):
            assert (set(content), upload.notes) == ({"Upload", "masked"}, [])
            masked.append(wire.read_words(content))
        else:
            assert set(content) in ({"Keys"}, {"Revealed"}, {"lacking"})
    assert told == {("prepare", "sizes"), ("prepare", "min_images"), ("prepare", "digest")}
    assert set(wire.Upload.model_fields) == {"images", "notes", "shares", "next_key"}
    # Unmasked, a whole part is a small number, and so are most of the narrow words.
    assert all(abs(words.wide.view(np.int64)).min() > 2**20 for words in masked)
    narrow = np.concatenate([words.narrow for words in masked])
    assert np.histogram(narrow, 4, (0, 2**32))[0] / len(narrow) == pytest.approx(0.25, abs=0.02)
    tasks = {call.order.task for call, _, _ in tap.answers(wire.Upload)}
    assert {"count_labels", "holdout", "training_agreement", "spot_check", "corrected"} < tasks
    assert (summary["reviewed"], summary["spot_check"]["images"]) == (9, 9)
    assert json.loads((nodes.root / "run" / "diagnostics.json").read_text())["given_counts"] == {
        "All sites": [24, 24, 24]
    }
    (hello,) = (
        json.loads(x)
        for x in (nodes.root / "west" / "sent.jsonl").read_text().splitlines()
        if '"task": "proposal"' in x
    )
    assert json.loads(hello["text"]["Consent"]["json"])["holdings"]["labels"] == dict.fromkeys(
        KINDS, 0
    )


def test_a_score_that_too_few_sites_add_to_stays_masked_and_its_notes_stay_at_the_site(nodes, tap):
    spot_check_at(nodes, 10, 11)
    nodes.configs[12] |= {"min-images": 6, "policy": '{"approve": "always"}'}

    summary = summary_of(nodes.train(*FEDAVG))

    assert (summary["spot_check"], summary["holdout_agreement"]) == (None, None)
    assert "Only 2 of the sites have anything to add in scoring its spot" in summary["warnings"][-2]
    assert "to add in counting its scores" in summary["warnings"][-1]
    assert len(tap.answers(wire.Revealed)) == 2 * 3  # The label counts, and the round.
    assert "held-out images; raise" in next(nodes.root.glob("west/runs/*/notes.txt")).read_text()
    assert "held-out images; raise" not in " ".join(summary["warnings"])


def test_a_run_is_refused_if_the_sites_have_too_few_images_between_them(nodes):
    nodes.configs[12]["min-images"] = 100

    with pytest.raises(fedltf.SettingsError, match="between them, and the minimum is 100"):
        nodes.train(*FEDAVG)


def without(record):
    def act(call):
        del call.message.content[record]
        return call.deliver()

    return act


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (without("UploadRequest"), "answers ridge_moments only as part of a secure sum"),
        (without("SiteSet"), "does not name the run's set"),
    ],
)
def test_a_site_refuses_an_order_that_would_single_it_out(nodes, tap, act, reason):
    tap.once("south", "ridge_moments", act)

    with pytest.raises(RunError, match=f"south: .*{reason}"):
        nodes.train(*PLUS)


def test_a_run_with_patience_outlasts_lost_replies_and_gives_the_simulated_model(nodes, tap):
    for task in ("supervised", wire.UNMASK_TASK):
        tap.once("south", task, lambda call: call.deliver() and call.error(4, "the reply is gone"))

    folder = nodes.train(*FEDAVG, "federation.patience=60")

    assert tap.all_faults_happened
    assert [part.cause for _, part, _ in tap.answers(wire.Declined)] == ["used_key"]
    assert same_weights(weights_of(folder), weights_of(simulated(nodes, *FEDAVG).folder))
