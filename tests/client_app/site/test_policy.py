"""A deployed site holds each run and order to its own policy."""

import hashlib
import json
from dataclasses import replace
from typing import get_args

import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fedltf
from client_app import app as client
from client_app.site.approvals import Approvals
from client_app.site.node import Node, keep_method_files
from client_app.tasks import TASKS, tasks_of
from fedltf.runtimes.submission import stage_app
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.models import ModelSpec, Network
from fedltf_core.models.pretrained import backbone as backbone_module
from fedltf_core.models.pretrained.backbone import PretrainedSpec, outside_references
from fedltf_core.settings.phases import AnyPhase
from fedltf_core.settings.resolve import resolve_settings
from fedltf_core.wire import protocol
from fedltf_core.wire.secure_parts import read_part, with_parts
from fedltf_core.wire.weights import pack
from tests.support.nodes import NAMES
from tests.support.runs import TINY, settings_for, summary_of
from tests.support.user_data import QUICK, make_classes, snapshot

pytestmark = pytest.mark.slow

JOB = ("method=fedavg", "model=lenet5", "data.holdout=0")
LENIENT = {"approve": "always", "secure_aggregation": False}


def set_policy(nodes, number, **policy):
    nodes.configs[number]["key"] = nodes.configs[number]["site"]
    nodes.configs[number]["policy"] = json.dumps(
        {k.replace("_", "-"): v for k, v in (LENIENT | policy).items()}
    )


def sent(folder):
    return [json.loads(line) for line in (folder / "sent.jsonl").read_text().splitlines()]


def order_for(nodes, *overrides, change=None, **fields):
    run = resolve_settings([*QUICK, *JOB, *overrides], base_dir=nodes.root, deployed=True)
    values = {
        "data.classes": ("bag", "boot", "trouser"),
        "partition.names": NAMES,
        **(change or {}),
    }
    usual = {"task": "prepare", "site": "north", "run_id": "run", "code": code_fingerprint()}
    model = ModelSpec("lenet5", 1, 28, values["data.classes"])
    options = {"options": {"kind": "prepare", "server_device": "cpu"}, "model": model}
    return protocol.Order(settings=run.with_values(values), **usual | options | fields)


def reply_to(nodes, order, **records):
    message = Message(RecordDict({**protocol.order_content(order), **records}), 10, "query")
    return client.app(message, Context(1, 10, nodes.configs[10], RecordDict(), {}))


def test_every_task_belongs_to_some_phase_or_to_none():
    admitted = {
        task for kind in (None, *get_args(get_args(AnyPhase)[0])) for task in tasks_of(kind)
    }

    # A fit that leaves a site out would give that site's sums away, so it is for simulations.
    assert TASKS.keys() - admitted == {"as_new_site"}


@pytest.mark.parametrize(
    ("overrides", "fields"),
    [
        ((), {"task": "spread"}),
        (("method=fedltf_plus", "model=wavelet_cnn"), {"task": "byol", "phase": "pretrain"}),
    ],
)
def test_a_site_refuses_a_task_that_its_approval_would_not_show(nodes, overrides, fields):
    reply = reply_to(nodes, order_for(nodes, *overrides, **fields))

    assert reply.error.code == protocol.REFUSED


def test_a_method_that_is_not_allowed_is_refused_before_anything_is_sent(nodes, tmp_path, capsys):
    set_policy(nodes, 11, methods=["fedltf_plus"])
    with pytest.raises(fedltf.SettingsError, match=r"south: .* allows only method=fedltf_plus"):
        nodes.train(*JOB)

    (line,) = sent(tmp_path / "south")
    assert (line["method"], line["refused"], "text" in line) == ("fedavg", True, False)
    assert "add fedavg to `methods`" in capsys.readouterr().err

    summary = summary_of(nodes.train(*JOB, "federation.min_sites=2"))
    assert [site["name"] for site in summary["sites"]] == ["north", "west"]
    opening = next(line for line in sent(tmp_path / "north") if line["task"] == "prepare")
    assert (opening["model"], opening["phases"]["train"]["rounds"]) == ("lenet5", 2)


def test_a_site_that_refused_a_run_cannot_stop_its_resume(nodes):
    set_policy(nodes, 11, methods=["fedltf_plus"])

    def interrupt(site, group):
        if group == "train-2":
            raise KeyboardInterrupt

    nodes.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        nodes.train(*JOB, "federation.min_sites=2")
    nodes.before = lambda site, group: None

    assert summary_of(nodes.resume())["status"] == "completed"


def test_a_run_does_without_a_site_that_never_answers_if_min_sites_allows(nodes):
    set_policy(nodes, 11, approve="ask")
    job = (*TINY, *JOB[:2], "data=sample", "federation.min_sites=2", "federation.join_timeout=0.5")
    assert [site["name"] for site in summary_of(nodes.train(*job))["sites"]] == ["north", "west"]


def test_a_run_on_public_data_reaches_none_of_the_sites_own(nodes):
    assert not reply_to(nodes, order_for(nodes)).has_error()
    public = {"data.type": "sample"}
    order = order_for(nodes, change=public, task="supervised", phase="train", round=1)
    weights = protocol.models_record({"network": pack(Network(order.model))})
    assert "began on this site's own images" in reply_to(nodes, order, models=weights).error.reason

    proposal = protocol.Proposal(code=code_fingerprint(), settings=order.settings, keys={})
    message = Message(with_parts({}, proposal), 10, protocol.PROPOSAL)
    reply = client.app(message, Context(1, 10, nodes.configs[10], RecordDict(), {}))
    assert read_part(reply.content, protocol.Consent).holdings is None


def test_a_backbone_too_large_for_the_machine_is_refused_as_it_is_built(monkeypatch):
    monkeypatch.setattr(backbone_module, "total_memory", lambda _: 10**6)
    with pytest.raises(fedltf.SettingsError, match="too large for this machine"):
        backbone_module.PretrainedBackbone(backbone(architecture="resnet18", arguments={}))


def test_an_allowed_name_covers_neither_other_phases_nor_other_tasks(nodes):
    set_policy(nodes, 10, methods=["fedavg"])
    disguised = order_for(nodes, "method=fedltf_plus", change={"method": "fedavg"})
    assert "phases that are not those" in reply_to(nodes, disguised).error.reason
    borrowed = order_for(nodes, task="ridge_moments", phase="train")
    assert "no part of this run" in reply_to(nodes, borrowed).error.reason
    assert not reply_to(nodes, order_for(nodes)).has_error()


def test_a_yes_holds_for_one_run_and_for_the_settings_that_were_shown(nodes, tmp_path):
    set_policy(nodes, 10, approve="ask")
    approvals = Approvals(tmp_path / "north/records")
    assert reply_to(nodes, order_for(nodes)).error.code == protocol.AWAITING_APPROVAL
    approvals.answer(*approvals.waiting(), yes=True)

    assert not reply_to(nodes, order_for(nodes, run_id="cut-off-while-preparing")).has_error()
    training = order_for(nodes, task="supervised", phase="train", round=1)
    weights = protocol.models_record({"network": pack(Network(training.model))})
    assert not reply_to(nodes, training, models=weights).has_error()
    assert not reply_to(nodes, order_for(nodes)).has_error()
    for other in (order_for(nodes, run_id="next"), order_for(nodes, "train.local_epochs=9")):
        assert reply_to(nodes, other).error.code == protocol.AWAITING_APPROVAL


def test_a_method_file_runs_only_once_its_full_digest_is_approved(nodes, tmp_path):
    from flwr.cli.build import build_fab_from_disk

    marker, folder = tmp_path / "marker", tmp_path / "conf/method"
    folder.mkdir(parents=True)
    (folder / "mine.yaml").write_text(
        "defaults: [fedavg, _self_]\ntrain: {type: own, code: test_it}"
    )
    (folder / "test_it.py").write_text(
        f"def train(site):\n    open({str(marker)!r}, 'a').write('x')\n"
        "    site.fit(lambda rows: site.logits(rows).square().sum(dim=1))\n"
    )
    digest = hashlib.sha256((folder / "test_it.py").read_bytes()).hexdigest()
    job = (*JOB, "method=mine", f"config_dir={folder.parent}")
    bundle = build_fab_from_disk(stage_app(tmp_path / "app", settings_for(*job[3:]), {}))
    for number, config in nodes.configs.items():
        keep_method_files(bundle, Node.from_config(config))
        set_policy(nodes, number, approved_code=[digest])

    set_policy(nodes, 10, approved_code=[digest[:16] + "0" * 48])
    with pytest.raises(fedltf.SettingsError, match=f"north: .* add {digest} to `approved-code`"):
        nodes.train(*job)
    assert not marker.exists()

    set_policy(nodes, 10, approved_code=[digest])
    nodes.train(*job)
    assert marker.read_text() == "x" * 6


def test_no_count_under_the_minimum_leaves_and_the_class_is_still_known(nodes, tmp_path):
    make_classes(tmp_path / "images/north", 3, start=70, kinds=["bag"], names=["rare"])
    nodes.configs[10]["min-images"] = 5

    assert summary_of(nodes.train(*JOB))["classes"] == ["bag", "boot", "rare", "trouser"]

    consent, prepare = sent(tmp_path / "north")[1:3]
    survey = json.loads(consent["text"]["Consent"]["json"])["holdings"]
    assert survey["labels"] == {"bag": 8, "boot": 8, "rare": 0, "trouser": 8}
    assert prepare["arrays"]["statistics/per_class"]["values"] == [8, 8, 0, 8]


def backbone(library="timm", features=8, **config):
    return PretrainedSpec("a", library, json.dumps(config), 32, (0.5,), (0.5,), features)


def model(**changes):
    return replace(ModelSpec("lenet5", 1, 28, ("a", "b")), **changes)


@pytest.mark.parametrize(
    "fields",
    [
        {"phase": "../../../images"},
        {"inherited_state": ("../..", 1)},
        {"run_id": ""},
        {"change": {"method": "fedavg\nPrivacy  secure sums"}},
        {"change": {"runtime": "inprocess"}},
        {"change": {"data.type": "folder"}},
        {"change": {"train.rounds": 10**9}},
        {
            "task": "supervised",
            "phase": "train",
            "change": {"train.batch_size": 2, "train.max_batches": 1},
        },
        {"model": model(image_size=10**6)},
        {"model": model(channels=10**6)},
        {"model": model(classes=tuple(map(str, range(10**5))))},
        {"model": model(pretrained=backbone(features=10**7))},
        {"model": model(pretrained=backbone(arguments={"checkpoint_path": "/a.pt"}))},
    ],
)
def test_an_order_that_reaches_too_far_is_refused(nodes, tmp_path, fields):
    nodes.configs[10]["min-images"] = 5
    assert reply_to(nodes, order_for(nodes, **fields)).error.code == protocol.REFUSED
    assert [file.name for file in (tmp_path / "north").iterdir()] == ["sent.jsonl"]


def test_no_path_of_an_order_is_read(nodes, tmp_path):
    secret = make_classes(tmp_path / "secret", 1, names=["x", "y", "z"])
    paths = {"data.test": secret, "data.path": secret, "data.reviews": tmp_path / "absent.csv"}
    reply = reply_to(nodes, order_for(nodes, change=paths))
    assert protocol.read_result(reply.content).statistics["sizes"][0] == 24


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(name=st.lists(st.sampled_from(["..", ".", "/", "\\", "a", "\0", "images"])).map("".join))
def test_no_name_in_an_order_touches_anything_outside_the_work_folder(nodes, tmp_path, name):
    def outside():
        return {
            p: x for p, x in snapshot(tmp_path).items() if tmp_path / "north" not in (p, *p.parents)
        }

    (tmp_path / "north").mkdir(exist_ok=True)
    before, frozen = outside(), {"frozen": ArrayRecord()}
    reply_to(nodes, order_for(nodes, run_id=name))
    frozen["frozen_digests"] = ConfigRecord({"encoder": name})
    assert reply_to(nodes, order_for(nodes), **frozen).error.code == protocol.REFUSED
    assert outside() == before


@pytest.mark.parametrize(
    ("spec", "keys"),
    [
        (
            backbone(architecture="resnet18", arguments={"drop_path_rate": 0.1, "num_classes": 0}),
            [],
        ),
        (backbone(architecture="hf-hub:a/b", arguments={}), ["architecture"]),
        (backbone(arguments={"pretrained_cfg_overlay": {"x": 1}}), ["pretrained_cfg_overlay"]),
        (backbone("transformers", pretrained_window_sizes=[0, 0], backbone=None), []),
        (
            backbone("transformers", inner={"use_pretrained_backbone": True}),
            ["use_pretrained_backbone"],
        ),
        (backbone("transformers", backbone="a/b"), ["backbone"]),
    ],
)
def test_a_backbone_may_name_no_file_and_no_other_model(spec, keys):
    assert outside_references(spec) == keys


def test_code_that_a_configuration_names_is_dropped_at_any_depth(monkeypatch):
    import transformers

    from fedltf_core.models.pretrained.backbone import PretrainedBackbone

    named = {"auto_map": {"AutoModel": "a/b--c.D"}, "attn_implementation": "a/kernel"}
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    spec = backbone("transformers", model_type="vit", **sizes, **named, inner=[named])
    config = PretrainedBackbone(spec).network.config
    assert isinstance(config, transformers.ViTConfig)
    assert config.inner == [{}]
    assert "a/" not in config.to_json_string()
