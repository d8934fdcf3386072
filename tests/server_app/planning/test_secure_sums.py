"""What is refused before a run with secure sums starts."""

import pytest

from fedltf_core.errors import SettingsError
from fedltf_core.settings.catalogue import choices
from fedltf_core.settings.resolve import resolve_settings
from server_app.planning.preflight import preflight
from server_app.strategies import strategy_for
from server_app.transport.query import Federation
from server_app.transport.site_registry import Participant
from tests.support.runs import TINY, documented_methods
from tests.support.secure_sums import SECURE, SMALL


@pytest.fixture
def plan(tmp_path):
    return lambda *more: preflight(
        resolve_settings([*TINY, *SMALL, SECURE, *more], base_dir=tmp_path)
    )


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("aggregator=median", "own weights for aggregator=median. Choose aggregator=mean"),
        ("method=fedavg aggregator=trimmed_mean", "own weights for aggregator=trimmed_mean"),
        ("method=fedavg aggregator=krum aggregator.faulty=0", "own weights for aggregator=krum"),
        ("method=fednoro", "loss on each class. Choose another method"),
        ("method=fedcorr", "reads each site's weights"),
        ("federation.fraction=0.7", "samples the sites"),
        ("federation.half_precision=true", "half_precision cannot serve"),
        ("federation.min_sites=2", "lets a round go on without a site"),
        ("partition.sites=1", "at least 2 sites with images, and the run has 1"),
    ],
)
def test_what_needs_single_replies_is_refused_with_the_reason(plan, overrides, reason):
    with pytest.raises(SettingsError, match=reason):
        plan(*overrides.split())


@pytest.mark.parametrize("method", choices("method"))
def test_a_method_is_refused_just_if_one_of_its_rounds_reads_a_single_reply(tmp_path, method):
    overrides = [*TINY, *SMALL, f"method={method}", "federation.fraction=1"]
    run = preflight(resolve_settings(overrides, base_dir=tmp_path))
    federation = Federation(
        run.settings, run.model, run.network, [Participant("a", 9, 9)], None, ""
    )
    rounds = [x for name in run.settings.phases for x in strategy_for(name, federation).rounds]
    reads = any(x.outputs.per_site or x.outputs.models == "per_site" for x in rounds)

    assert reads == any(phase.reads_each_site for phase in run.settings.phases.values())


def test_a_users_method_is_refused_only_if_it_weighs_the_replies(plan, tmp_path):
    config_dir = documented_methods(tmp_path)
    (code,) = tmp_path.glob("*/method/*.py")

    with pytest.raises(SettingsError, match="reads each site's numbers"):
        plan(config_dir, f"method={code.stem}")

    code.write_text(code.read_text().replace("def weigh", "def unused"))
    assert plan(config_dir, f"method={code.stem}").settings.privacy.secure_aggregation


def test_no_part_of_the_probe_is_turned_off(plan):
    assert plan("method=fedltf_plus", "model=lenet5").settings.phases["probe"].weigh_sites


@pytest.mark.parametrize("sites", [2, 3])
def test_a_sum_of_two_sites_is_warned_of(plan, sites):
    warnings = " ".join(plan(f"partition.sites={sites}").warnings)

    assert ("hides neither from the other" in warnings) == (sites == 2)
