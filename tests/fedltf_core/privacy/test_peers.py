"""A site's signing key, the peers that it accepts, and the one set of each run."""

import pytest

from fedltf_core.errors import DataError, LaterFormatError
from fedltf_core.privacy import peers
from fedltf_core.privacy.peers import SecureSumError, join_set
from fedltf_core.privacy.signing import SigningKey, fingerprint


@pytest.fixture
def sites(tmp_path):
    return {name: SigningKey(tmp_path / name).public for name in "abcd"}


def test_a_fingerprint_is_the_start_of_the_keys_sha_256():
    # `head -c 32 /dev/zero | sha256sum`
    assert fingerprint(bytes(32)) == "6668-7aad-f862-bd77-6c8f-c18b-8e9f-8e20"


def test_a_site_keeps_its_key_where_only_it_can_read(tmp_path, sites):
    assert peers.own_fingerprint(tmp_path / "a") == peers.fingerprints(sites)["a"]
    assert len(set(sites.values())) == 4
    assert [file.stat().st_mode & 0o777 for file in (tmp_path / "a").iterdir()] == [0o600]


def test_the_code_covers_every_name_and_key_in_any_order(sites):
    others = (dict(reversed(sites.items())), sites | {"c": bytes(32)}, sites | {"e": bytes(32)})
    swapped = sites | {"a": sites["b"], "b": sites["a"]}

    code, *rest = (peers.keys_code(peers.fingerprints(x)) for x in (sites, *others, swapped))

    assert [each == code for each in rest] == [True, False, False, False]
    assert len(code.replace("-", "")) == 20


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda sites: sites.pop("d"), "another set of sites, which differs in d"),
        (lambda sites: sites.update(e=bytes(32)), "differs in e"),
        (lambda sites: sites.update(c=bytes(32)), "differs in c"),
        (lambda sites: sites.update(a=bytes(32)), "does not have the signing key of a"),
        (lambda sites: sites.update(e=sites["b"]), "the same signing key"),
        (lambda sites: [sites.pop(name) for name in "cd"], "at least 3 sites, and the run has 2"),
    ],
)
def test_a_site_joins_one_set_in_a_run(tmp_path, sites, change, cause):
    join_set(tmp_path / "a", "run", "a", sites, min_peers=3)
    change(other := dict(sites))

    with pytest.raises(SecureSumError, match=cause):
        join_set(tmp_path / "a", "run", "a", other, min_peers=3)
    join_set(tmp_path / "a", "run", "a", sites, min_peers=3)


@pytest.mark.parametrize(
    ("content", "error"), [("{", DataError), ('{"format_version": 2}', LaterFormatError)]
)
def test_an_unreadable_record_of_a_set_does_not_pass_for_none(tmp_path, sites, content, error):
    join_set(tmp_path / "a", "run", "a", sites, min_peers=3)
    next(tmp_path.rglob("set.json")).write_text(content)

    with pytest.raises(error):
        join_set(tmp_path / "a", "run", "a", sites, min_peers=3)


def test_a_task_keeps_the_weights_of_its_first_sum_in_a_run(tmp_path):
    for run, task, total in (
        ("run", "a", 9),
        ("run", "a", 9),
        ("run", "b", None),
        ("next", "a", 8),
    ):
        peers.hold_weighting(tmp_path, run, task, total)

    for task, total in (("a", 8), ("a", None), ("b", 9)):
        with pytest.raises(SecureSumError, match=f"added up {task} with other weights"):
            peers.hold_weighting(tmp_path, "run", task, total)
