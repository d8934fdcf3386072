"""What holds for every method and objective."""

import copy
import math
import os
from functools import cache, partial
from itertools import count

import pytest
import torch
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as MessageProto
from torch import nn

import fedltf
from client_app.tasks import TASKS
from fedltf.runtimes.inprocess import InProcessGrid
from fedltf_core.settings.catalogue import choices
from fedltf_core.training.loop import Optimiser, RowLearner, train_locally
from fedltf_core.wire.weights import digest
from server_app.records.checkpoints import Checkpoints
from tests.support.runs import metrics_of, settings_for, weights_of
from tests.support.user_data import QUICK, make_classes

pytestmark = pytest.mark.slow

METHODS = [f"method={name}" for name in choices("method")]
VARIANTS = METHODS + [f"ssl={name}" for name in choices("ssl") if name != "byol"]
SMALL = (
    *(*QUICK, "data.image_size=8", "partition.sites=3"),
    *("data.train_images=90", "data.test_images=20"),
)
# Each differs from one of the rest only in a loss, or joins options that the rest have apart.
ALIKE = (
    *("fedltf_no_kd", "fedltf_no_vr", "fedltf_stage2", "finetune_ce", "symmetric_ce", "moco_v1"),
    *("fedcoravg", "fedpknn", "fedknn", "fedknn_pretrain", "fedtwinknn", "simclr"),
    *("fedltf_label_correction", "fedprox", "fedpcores", "fedcores", "simsiam", "fedavg"),
)
KINDS = [variant for variant in VARIANTS if variant.partition("=")[2] not in ALIKE]
NEEDS = {
    # These sites have about three images of each class.
    "method=fedltf_plus": ("federation.min_images=2",),
    # A network so little trained is sure of nothing, so the usual threshold changes no label.
    "method=fedltf_label_correction": ("finetune.relabel_above=0.1",),
    # The proximal term is zero in a round's first step, so there must be a second.
    **dict.fromkeys(("method=fedavg", "method=fedprox"), ("train.batch_size=8",)),
}
# These hand state from round to round in many ways, so they are stopped in every one.
INTRICATE = ("method=fedcorr", "method=fednoro", "method=fedtwinknn_pretrain", "method=fedltf_plus")


def fingerprint(folder):
    return digest({name: tensor.numpy() for name, tensor in weights_of(folder).items()})


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    @cache
    def run(variant):
        overrides = (*SMALL, variant, *NEEDS.get(variant, ()), "federation.fraction=0.6")
        return overrides, fedltf.run(*overrides, f"output_dir={tmp_path_factory.mktemp('run')}")

    return run


def test_all_finish_and_no_two_give_the_same_weights(smoke):
    by_weights = {}
    for variant in VARIANTS:
        _, (summary, folder) = smoke(variant)
        assert summary["status"] == "completed"
        assert all(math.isfinite(line["loss"]) for line in metrics_of(folder))
        assert by_weights.setdefault(fingerprint(folder), variant) == variant


def in_a_new_process(reply_to):
    """Answer each message in a child that then ends, as a deployed site does."""

    def forked(grid, message):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                with open(writing, "wb") as pipe:
                    pipe.write(message_to_proto(reply_to(grid, message)).SerializeToString())
            finally:
                os._exit(0)
        os.close(writing)
        with open(reading, "rb") as pipe:
            content = pipe.read()
        os.waitpid(child, 0)
        return message_from_proto(MessageProto.FromString(content))

    return forked


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("variant", KINDS)
def test_each_ends_the_same_with_new_site_processes_and_stops_on_the_way(
    smoke, tmp_path, monkeypatch, variant
):
    overrides, straight = smoke(variant)
    honest, stopped_at = Checkpoints.save, set()

    def stop_once_before_saving(self, checkpoint):
        number = checkpoint.record.position.number
        if number not in stopped_at and (variant in INTRICATE or number % 3 == 2):
            stopped_at.add(number)
            raise KeyboardInterrupt
        honest(self, checkpoint)

    def trains(message):
        return message.metadata.message_type == "train"

    here = InProcessGrid._reply_to
    there = in_a_new_process(here)
    monkeypatch.setattr(
        InProcessGrid, "_reply_to", lambda g, m: (there if trains(m) else here)(g, m)
    )
    monkeypatch.setattr(Checkpoints, "save", stop_once_before_saving)
    for attempt in count():
        try:
            fedltf.resume(tmp_path) if attempt else fedltf.run(*overrides, f"output_dir={tmp_path}")
            break
        except KeyboardInterrupt:
            continue

    assert attempt > (len(metrics_of(tmp_path)) if variant in INTRICATE else 0)
    assert fingerprint(tmp_path) == fingerprint(straight.folder)
    assert [line["loss"] for line in metrics_of(tmp_path)] == [
        line["loss"] for line in metrics_of(straight.folder)
    ]


@pytest.fixture(scope="module")
def odd_sites(tmp_path_factory):
    root = tmp_path_factory.mktemp("odd")
    make_classes(root / "ordinary", count=4)
    make_classes(root / "one class", count=4, start=10, kinds=["bag"])
    make_classes(root / "one image", count=1, start=20, kinds=["boot"])
    return root


@pytest.mark.parametrize("variant", KINDS)
def test_a_site_with_one_class_or_one_image_counts_in_every_round(odd_sites, tmp_path, variant):
    told = ["train.forget_rate=0.5"] * (variant == "method=coteaching")
    told += ["federation.min_images=1"] * (variant == "method=fedltf_plus")
    data = ("data=sites", f"data.path={odd_sites}", "data.holdout=0", "data.image_size=8")

    summary, _ = fedltf.run(*QUICK, *data, variant, *told, f"output_dir={tmp_path}")

    assert summary["counted_share"] == 1
    assert all(tensor.isfinite().all() for tensor in weights_of(tmp_path).values())


def test_fedcorr_goes_on_without_a_site_only_while_the_quorum_allows(tmp_path, monkeypatch):
    asked = []

    def fails_at_one_site(honest, job):
        if job.order.site == "site-01":
            asked.append(job.order.task)
            raise MemoryError
        return honest(job)

    for task in ("fedcorr_preprocess", "fedcorr_finetune", "relabel_all", "fedcorr_train"):
        monkeypatch.setitem(TASKS, task, partial(fails_at_one_site, TASKS[task]))
    with pytest.raises(fedltf.RunError, match=r"pass 1/2, turn ./3\. site-01: Memory.*min_sites"):
        fedltf.run(*SMALL, "method=fedcorr", f"output_dir={tmp_path}")

    summary, _ = fedltf.resume(tmp_path, "federation.min_sites=2")

    assert [site["rounds_missed"] for site in summary["sites"]] == [0, 4, 0]
    assert summary["sites"][1]["judged_noisy"] is None
    assert "relabel_all" in asked
    assert "fedcorr_finetune" not in asked  # It was never measured, so it is not taken for clean.


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_one_of_two_networks_may_sit_out_the_first_step(optimizer):
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    steps, before = iter([[first], [], [first, second]]), second.bias.item()
    settings = settings_for("method=fedavg", "train.batch_size=2", f"train.optimizer={optimizer}")

    train_locally(
        RowLearner(
            nn.ModuleList([first, second]),
            lambda rows: sum((each.bias for each in next(steps)), torch.zeros(2)),
        ),
        images=6,
        settings=settings.phases["train"].model_copy(update={"lr": 0.1, "weight_decay": 0}),
        round_number=1,
        generator=torch.Generator(),
    )

    assert second.bias.item() == pytest.approx(before - 0.1, abs=1e-6)


@pytest.mark.parametrize(
    ("overrides", "theirs"),
    [
        ("train.optimizer=adam", torch.optim.Adam),
        ("train.momentum=0.9", partial(torch.optim.SGD, momentum=0.9)),
        ("train.momentum=0", torch.optim.SGD),
    ],
)
def test_the_optimiser_steps_as_pytorchs_classes_do(overrides, theirs):
    settings = settings_for("method=fedavg", "train.weight_decay=0.1", overrides).phases["train"]
    inputs, first = torch.randn(5, 4, 3), nn.Linear(3, 2)
    second = copy.deepcopy(first)
    ours = Optimiser(first, settings, 0.05)
    reference = theirs(second.parameters(), 0.05, weight_decay=0.1, fused=True)

    for batch in inputs:
        for layer, optimiser in ((first, ours), (second, reference)):
            layer(batch).square().sum().backward()
            optimiser.step()
        reference.zero_grad()

    assert torch.equal(first.weight, second.weight)
