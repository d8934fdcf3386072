"""The real server and workers, joined by a link that loses messages."""

import io
import json
import time
import zipfile
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from flwr.app import Context, Error, Message, RecordDict

import fedltf
from client_app.privacy_gate import EXACT_SUMS
from client_app.tasks import TASKS
from fedltf.deploy import worker
from fedltf.deploy.layout import SiteFolder, read_state
from fedltf_core.events import report_progress
from fedltf_core.privacy.releases import CENTRE
from fedltf_core.wire.flower_internals import Task
from server_app.transport import delivery, exchange, site_registry
from tests.support.deployment import init
from tests.support.gpus import CUDA_FULL, NO_KERNEL
from tests.support.nodes import NAMES, Nodes, simulated
from tests.support.private_runs import PRIVATE
from tests.support.runs import metrics_of, same_weights, summary_of, weights_of
from tests.support.secure_sums import SECURE
from tests.support.user_data import make_sites

pytestmark = pytest.mark.slow

JOB = ("method=fedavg", "model=lenet5", "data.holdout=0")
PATIENT = (*JOB, "federation.patience=30")


class Workers(Nodes):
    """`fault` says what becomes of a message: None, "order lost", "reply lost" or "offline"."""

    def __init__(self, root):
        super().__init__(root)
        self.fault, self.away_until = lambda site, message: None, {}
        folder = init(root / "fed", "--trial", "--site", *NAMES, server="localhost")
        self.sites = {name: SiteFolder(folder / "sites" / name) for name in NAMES}
        self.workers = {name: worker.Worker(site) for name, site in self.sites.items()}
        for site in self.sites.values():
            file = site.path / "site.toml"
            text = file.read_text().replace("aggregation = true", "aggregation = false")
            file.write_text(text.replace("min-images = 5", "min-images = 1"))
            site.job_file.parent.mkdir()
        zipfile.ZipFile(bundle := io.BytesIO(), "w").close()
        self._bundle = bundle.getvalue()

    def get_nodes(self):
        nodes = [SimpleNamespace(node_id=n, name=c["site"]) for n, c in self.configs.items()]
        return [node for node in nodes if self.away_until.get(node.name, 0) < time.monotonic()]

    def pull_messages(self, message_ids):
        return [reply for reply in super().pull_messages(message_ids) if reply]

    def _reply_to(self, message):
        config = self.configs[message.metadata.dst_node_id]
        if (fault := self.fault(config["site"], message)) == "offline":
            return Message(Error(5, "node unavailable"), reply_to=message)
        if fault == "order lost":
            return None
        task = Task(message, Context(1, 2, config, RecordDict(), {}), self._bundle)
        reply = self.workers[config["site"]].answer(task)
        return None if fault == "reply lost" else reply


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "_PATIENCE_SECONDS", 60)  # Keeps the sites in order.
    monkeypatch.setattr(worker, "_ANSWER_WITHIN_SECONDS", 60)
    monkeypatch.setattr(delivery, "_PING_AFTER_SECONDS", 0)
    monkeypatch.setattr(exchange, "_LOOK_AHEAD_SECONDS", 0.01)
    for module in (exchange, site_registry):
        monkeypatch.setattr(module, "NOTE_SECONDS", 0.1)
    make_sites(tmp_path / "images", NAMES, count=4)
    return Workers(tmp_path)


def tasks_done(folder):
    lines = (folder / "sent.jsonl").read_text().splitlines()
    return Counter(json.loads(line)["task"] for line in lines)


def once(faults):
    """Apply each fault to the first message of its site and group, or type."""
    return lambda site, message: faults.pop(
        (site, message.metadata.group_id or message.metadata.message_type), None
    )


def test_lost_orders_and_replies_go_again_and_no_work_is_done_twice(nodes, tmp_path):
    faults = {
        ("north", "query.hello"): "reply lost",
        ("south", "query"): "order lost",
        ("north", "train-1"): "order lost",
        ("west", "train-2"): "reply lost",
    }
    nodes.fault = once(faults)

    folder = nodes.train(*PATIENT)

    assert not faults
    assert same_weights(weights_of(folder), weights_of(simulated(nodes, *JOB).folder))
    assert {tasks_done(tmp_path / name)["supervised"] for name in NAMES} == {2}


def go_offline(nodes, seconds):
    def fault(site, message):
        if (site, message.metadata.group_id) == ("south", "train-2") and not nodes.away_until:
            nodes.away_until[site] = time.monotonic() + seconds
            return "offline"

    nodes.fault = fault


def test_a_run_waits_for_a_site_and_says_who_and_for_how_long(nodes, capsys):
    go_offline(nodes, 2.5)
    assert summary_of(nodes.train(*PATIENT))["counted_share"] == 1
    assert "Waiting for south: it has not been connected for 0:01" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("federation.patience=0", "south: its node went offline"),
        ("federation.join_timeout=1", "south: .* past federation.patience"),
        ("federation.round_timeout=3", "south: no reply within 3 s"),
    ],
)
def test_patience_has_an_end_and_a_named_timeout_wins(nodes, override, message):
    go_offline(nodes, 1000)
    with pytest.raises(fedltf.RunError, match=message):
        nodes.train(*JOB, "federation.patience=1000", override, join_timeout=None)


def test_a_named_min_sites_goes_on_without_waiting(nodes):
    go_offline(nodes, 1000)
    job = (*JOB, "federation.patience=1000", "federation.min_sites=2")
    with pytest.MonkeyPatch.context() as patch:  # The wait for a site's last chance of the model.
        patch.setattr(
            site_registry.DeployedSiteRegistry, "await_sites", lambda self, *_: self._look()
        )
        folder = nodes.train(*job, join_timeout=None)
    assert [line["sites"] for line in metrics_of(folder)] == [list(NAMES), ["north", "west"]]


def test_an_order_that_is_always_lost_ends_the_run(nodes):
    nodes.fault = lambda site, message: (
        "order lost" if (site, message.metadata.message_type) == ("west", "train") else None
    )
    with pytest.raises(fedltf.RunError, match="west: its order or reply was lost 10 times"):
        nodes.train(*PATIENT)


def test_a_long_task_shows_its_progress_and_survives_the_workers_restart(
    nodes, tmp_path, monkeypatch, capsys
):
    expected, honest, polls = simulated(nodes, *JOB), TASKS["supervised"], []

    def slow(job):
        if (job.order.site, job.order.round) == ("west", 2):
            while len(polls) < 6:
                report_progress("making features", 0.25)
                time.sleep(0.01)
        return honest(job)

    def fault(site, message):
        if (site, message.metadata.group_id) == ("west", "train-2"):
            monkeypatch.setattr(worker, "_ANSWER_WITHIN_SECONDS", 0.1)
            polls.append(message.metadata.message_type)
            if len(polls) == 3:
                nodes.workers[site].drop_jobs(-1)
        else:
            monkeypatch.setattr(worker, "_ANSWER_WITHIN_SECONDS", 60)

    monkeypatch.setitem(TASKS, "supervised", slow)
    nodes.fault = fault

    folder = nodes.train(*JOB)

    assert same_weights(weights_of(folder), weights_of(expected.folder))
    assert polls[:5] == ["train", "query.poll", "query.poll", "train", "query.poll"]
    assert "Waiting for west: making features, 25% done" in capsys.readouterr().out
    assert tasks_done(tmp_path / "west")["supervised"] == 2  # The dropped one never finished.


def test_a_private_run_hears_nothing_of_how_far_a_site_has_come(nodes, tmp_path, monkeypatch):
    honest, polled = EXACT_SUMS[CENTRE], Counter()

    def slow(job):
        while polled[job.order.site] < 2:
            report_progress("making features", 0.25)
            time.sleep(0.01)
        return honest(job)

    def fault(site, message):
        polled[site] += message.metadata.group_id == "probe-1"
        monkeypatch.setattr(worker, "_ANSWER_WITHIN_SECONDS", 0.2 if polled[site] == 1 else 60)

    monkeypatch.setitem(EXACT_SUMS, CENTRE, slow)
    nodes.fault = fault
    nodes.train(*PRIVATE)

    lines = map(json.loads, (tmp_path / "west/sent.jsonl").read_text().splitlines())
    said = [line["text"] for line in lines if line["task"] == "progress"]
    assert said == [{"busy": {"doing": "at work"}}]


def test_a_secure_sum_outlasts_a_lost_upload_and_a_worker_that_restarts(nodes):
    job, faults = (
        (*JOB, SECURE),
        {("north", "train-1"): "reply lost", ("west", "train-2"): "reply lost"},
    )
    lose = once(faults)

    def fault(site, message):
        if site == "west" and message.metadata.message_type == "query.ping" and not faults:
            nodes.workers[site].drop_jobs(-1)  # Its key is spent, and its upload is gone.
        return lose(site, message)

    nodes.fault = fault
    folder = nodes.train(*job, "federation.patience=30")

    assert not faults
    assert same_weights(weights_of(folder), weights_of(simulated(nodes, *job).folder))


@pytest.mark.parametrize(
    ("error", "state", "restarts"),
    [
        (None, "finished", False),
        (OSError("disk full"), "failed", False),
        (CUDA_FULL, "failed", False),
        (NO_KERNEL, "failed", True),
    ],
)
def test_a_site_shows_how_its_part_ended_and_only_a_cuda_error_needs_a_new_worker(
    nodes, monkeypatch, error, state, restarts
):
    honest = TASKS["supervised"]

    def task(job):
        if error and job.order.site == "south":
            raise error
        return honest(job)

    monkeypatch.setitem(TASKS, "supervised", task)
    with pytest.raises(fedltf.RunError) if error else nullcontext():
        nodes.train(*JOB)
    for each in nodes.workers.values():
        each.drop_jobs(-1)

    north, south = (read_state(nodes.sites[name].job_file)["activity"] for name in NAMES[:2])
    assert (north, south) == ("stopped" if error else "finished", state)
    assert [each.has_cuda_failed for each in nodes.workers.values()] == [False, restarts, False]
