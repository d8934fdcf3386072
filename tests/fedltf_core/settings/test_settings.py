from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from hypothesis import given
from hypothesis import strategies as st

from client_app.tasks import TASKS
from fedltf_core.data.partition import PARTITIONS
from fedltf_core.data.public.catalogue import PUBLIC_DATA
from fedltf_core.data.shares import NOISE_MODELS
from fedltf_core.data.user_data.layouts import LAYOUTS
from fedltf_core.errors import SettingsError
from fedltf_core.models import BACKBONES
from fedltf_core.settings.blocks import leaves
from fedltf_core.settings.catalogue import GROUPS, choices
from fedltf_core.settings.groups import LABEL_SETS
from fedltf_core.settings.resolve import split_overrides
from fedltf_core.settings.schema import Settings
from server_app.aggregators import AGGREGATORS
from server_app.planning.plan import phases_text
from tests.support.runs import ROOT, settings_for

EVERY_CHOICE = [f"{group}={choice}" for group in GROUPS for choice in choices(group)]
NEEDS = {f"data={name}": [f"data.{'labels' if name == 'table' else 'path'}=x"] for name in LAYOUTS}
KEYS = sorted(leaves(settings_for().as_written()))


@pytest.mark.parametrize("choice", EVERY_CHOICE)
def test_every_choice_resolves_is_described_and_survives_the_wire(choice):
    group, _, name = choice.partition("=")
    settings = settings_for(choice, *NEEDS.get(choice, ()))

    chosen = getattr(settings, group)
    assert getattr(chosen, "type", chosen) == name
    assert choices(group)[name]
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


def test_conf_and_the_tables_offer_the_same_names():
    assert choices("model").keys() == {"pretrained", *BACKBONES}
    assert choices("noise").keys() == NOISE_MODELS.keys()
    assert choices("partition").keys() == PARTITIONS.keys()
    assert choices("aggregator").keys() == AGGREGATORS.keys()
    assert choices("data").keys() == {"sample", *PUBLIC_DATA, *LAYOUTS, *LABEL_SETS}
    assert choices("ssl").keys() <= TASKS.keys()


def test_the_default_is_fedltf_on_the_sample_with_half_the_labels_wrong():
    settings = settings_for()
    assert list(settings.phases) == ["pretrain", "probe", "finetune"]
    assert (settings.preset, settings.data.type, settings.partition.sites) == (
        "quick",
        "sample",
        10,
    )
    assert (settings.noise.type, settings.noise.rate) == ("symmetric", 0.5)
    assert settings.output_dir.parent == Path("/somewhere/runs")


def test_the_paper_preset_is_the_papers():
    settings = settings_for("preset=paper")
    rows = [
        (p.rounds, p.local_epochs, p.batch_size, p.optimizer, p.lr, p.schedule, p.weight_decay)
        for p in [
            *settings.phases.values(),
            settings_for("preset=paper", "method=fedavg").phases["train"],
        ]
    ]
    assert rows == [
        (100, 5, 128, "sgd", 0.03, "cosine", 5e-4),
        (20, 5, 512, "adam", 0.1, "constant", 0),
        (50, 5, 512, "adam", 1e-3, "constant", 0),
        (100, 5, 128, "sgd", 0.01, "constant", 5e-4),
    ]
    assert (settings.model.type, settings.partition.sites) == ("resnet18", 20)
    pretrain = settings.phases["pretrain"]
    assert [pretrain.lr_in_round(1), pretrain.lr_in_round(51)] == pytest.approx([0.03, 0.015])


@pytest.mark.parametrize("preset", choices("preset"))
def test_a_derived_method_gets_the_presets_values(preset):
    whole = settings_for(f"preset={preset}").phases
    derived = settings_for(f"preset={preset}", "method=fedltf_stage2").phases
    assert derived == {name: whole[name] for name in ("pretrain", "probe")}


def test_what_the_user_names_wins_over_the_preset_in_any_order():
    named = [
        "data=mnist",
        "model=lenet5",
        "partition=dirichlet",
        "partition.sites=3",
        "probe.rounds=7",
    ]
    for overrides in ([*named, "preset=paper"], ["preset=paper", *named]):
        settings = settings_for(*overrides)
        assert (settings.data.type, settings.model.type) == ("mnist", "lenet5")
        assert (settings.partition.sites, settings.phases["probe"].rounds) == (3, 7)


@pytest.mark.parametrize("name", ["./é", "1e3", "a=b", "my run", "${seed}", "[x],y", "it's"])
def test_a_path_is_taken_as_typed(name):
    assert settings_for(f"output_dir={name}").output_dir == Path("/somewhere") / name


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("noise.rat=0.4", "Did you mean noise.rate?"),
        ("metod=fedavg", "Did you mean method?"),
        ("method=FedAVG", "Did you mean fedavg?"),
        ("model=resnet", "The choices are lenet5, pretrained, resnet18"),
        ("probe.optimizer=adamw", "Did you mean adam?"),
        ("runtime=rey", "Did you mean ray?"),
        ("device=gpu", "The choices are auto, cpu, cuda"),
        ("noise.rate=1.5", "noise.rate=1.5 is not allowed. It should be less than or equal to 1"),
        ("noise.rate=null", "cannot be null"),
        ("probe.lr=nan", "probe.lr=nan is not allowed"),
        ("probe.rounds=-1", "probe.rounds=-1 is not allowed"),
        ("probe.rounds=1.5", "valid integer"),
        ("pretrain.batch_size=1", "greater than or equal to 2"),
        ("pretrain.augment.flip=2", "pretrain.augment.flip=2 is not allowed"),
        ("federation.fraction=0", "greater than 0"),
        ("seed", "key=value"),
        ("runtime=ray device=cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("finetune.alpha=0 finetune.beta=0", "leave no loss"),
        ("probe.rounds=1 probe.schedule=cosine", "needs probe.rounds above 1"),
        ("probe=3", "probe.rounds"),
        ("noise.type=none", "Write noise=NAME"),
        ("partition.alpha=0.1", "needs partition=classes or partition=dirichlet"),
        ("noise=none noise.rate=0.2", "noise=per_site, noise=symmetric. Add that"),
        ("data.path=x", "data=mnist"),
        ("train.lr=0.1", "method=fedavg"),
        ("method=fedavg pretrain.rounds=3", "method=fedltf"),
        ("method=fedltf_stage2 finetune.lr=0.1", "method=fedltf"),
        ("method=fedavg ssl=byol", "a pretrain phase"),
        ("pretrain.rounds=0 pretrain.lr=0.1", "needs pretrain.rounds above 0"),
        ("finetune.momentum=0.5", "needs finetune.optimizer=sgd"),
        ("pretrain.augment.hue=0.1", "colour images"),
        ("noise=asymmetric noise.blocks=true", "needs data=cifar100"),
        ("finetune.beta=0 finetune.temperature=4", "needs finetune.beta above 0"),
        ("method=coteaching data=folder data.path=x", "train.forget_rate=0.2"),
        ("method=coteaching data=cifar10n noise=symmetric", "must be told"),
        ("method=fedcorr aggregator=momentum", "Set aggregator.phases=finetune,train"),
        ("method=fedcorr aggregator=median", "Set aggregator.phases=train"),
        ("method=fednoro aggregator=krum", "Set aggregator.phases=warmup"),
        ("method=finetune_ce finetune.beta=1", "need a teacher"),
        ("method=symmetric_ce train.alpha=0 train.beta=0", "leave no loss"),
        ("method=fedcoravg train.who=mutual", "train.selector=none"),
        ("method=fedcores train.features=pretrained", "needs train.selector=knn"),
        ("method=fedknn train.features=pretrained", "has no encoder"),
        ("method=fedknn_pretrain pretrain.rounds=0", "has no encoder"),
        ("method=fedknn train.beta=1", "needs train.selector=cores"),
        ("method=fedcores train.pull=1", "needs train.who=mutual"),
        ("method=fedlsr train.form=paper train.entropy_weight=1", "needs train.form=code"),
        ("ssl.temperature=0.1", "needs ssl=moco_v1 or ssl=moco_v2 or ssl=simclr"),
        ("ssl=simclr pretrain.target_momentum=0.9", "a slow copy"),
        ("ssl=fedema pretrain.reset_target=true", "needs ssl=byol"),
        ("ssl=moco_v2 pretrain.hidden_width=8", "other than MoCo"),
        ("noise=per_site noise.most=0.2", "noise.least=0.5 is above"),
        ("noise=andc data=sites data.path=x", "already at sites"),
        ("noise=asymmetric data=folder data.path=x", "noise.map=cat:dog"),
    ],
)
def test_a_bad_override_is_refused_with_its_remedy(overrides, message):
    with pytest.raises(SettingsError) as refusal:
        settings_for(*overrides.split())
    assert message in str(refusal.value)


@given(st.from_regex(r"[a-z][a-z_.]*", fullmatch=True), st.text(min_size=1))
def test_an_override_splits_at_its_first_equals_sign(key, value):
    assert split_overrides([f"{key}=first", f"{key}={value}"]) == {key: value}


@given(st.sampled_from([*KEYS, *GROUPS]), st.text() | st.floats().map(str) | st.integers().map(str))
def test_any_value_resolves_or_is_refused_by_its_key(key, value):
    try:
        outcome = settings_for(f"{key}={value}")
    except SettingsError as refusal:
        outcome = str(refusal)
    assert isinstance(outcome, Settings) or key in outcome


def test_it_can_be_called_from_a_hydra_application(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert settings_for().method == "fedltf"
        assert compose("theirs").answer == 42


def test_the_docs_name_every_setting():
    page = "".join(
        (ROOT / "docs" / name).read_text()
        for name in ("settings.md", "methods.md", "fedltf-plus.md")
    )
    runs = [
        ("data=cifar10n", "noise=asymmetric", "partition=dirichlet", "model=pretrained"),
        ("data=table", "data.labels=x", "aggregator=krum"),
        *((choice,) for choice in EVERY_CHOICE if not choice.startswith("data=")),
    ]
    names = {
        key.rpartition(".")[2] for run in runs for key in leaves(settings_for(*run).as_written())
    }
    assert [
        name for name in names - {"type", "phases", "overrides"} if f"{name}`" not in page
    ] == []


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        ("noise.rate=0.3", 0.3),
        ("noise=none", 0),
        ("noise=per_site", 0.4 * 0.75),
        ("train.forget_rate=0.1", 0.1),
        ("data=folder data.path=x train.forget_rate=0.2", 0.2),
    ],
)
def test_coteaching_is_told_the_nominal_rate_unless_given_another(overrides, told):
    phase = settings_for("method=coteaching", *overrides.split()).phases["train"]
    assert phase.forget_rate == pytest.approx(told)


def test_the_plan_totals_the_local_epochs_and_owns_up_to_what_a_method_is_told():
    assert "Total local epochs: 850, of which 100 train only" in phases_text(
        settings_for("preset=paper")
    )
    text = phases_text(settings_for("preset=paper", "method=coteaching"))
    assert "Total local epochs: 500.\ncoteaching is told the noise rate" in text


def test_keeping_the_better_phase_needs_two_phases_that_classify():
    assert not settings_for().keep_better_phase
    assert settings_for("method=fedltf_plus", "keep_better_phase=true").keep_better_phase
    for one_phase in ("method=fedavg", "method=fedltf_stage2", "finetune.rounds=0"):
        with pytest.raises(SettingsError, match="two phases that train a classifier"):
            settings_for(one_phase, "keep_better_phase=true")
