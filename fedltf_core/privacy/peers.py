"""Whom a site adds up with: the peers that it has accepted, and what each run is held to.

`records` is the site's folder of lasting records, and a set maps names to public signing keys.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from fedltf_core.errors import RefusedError
from fedltf_core.names import format_names
from fedltf_core.privacy.secret_files import BinaryModel, first_written, read_secret, write_secret
from fedltf_core.privacy.signing import Key, SigningKey, fingerprint

_ACCEPTED = "peers.json"


class SecureSumError(RefusedError):
    """A message breaks the protocol of secure sums, or a site's terms for them."""


class _Accepted(BinaryModel):
    fingerprints: dict[str, str]


class _Weighting(BinaryModel):
    total_images: int | None


class _RunSet(BinaryModel):
    run_id: str
    sites: dict[str, Key]


def own_fingerprint(records: Path) -> str:
    """Return the fingerprint that the site's peers should see. It makes the key if need be."""
    return fingerprint(SigningKey(records).public)


def fingerprints(sites: Mapping[str, bytes]) -> dict[str, str]:
    return {name: fingerprint(sites[name]) for name in sorted(sites)}


def accepted_peers(records: Path) -> dict[str, str]:
    """Return the accepted fingerprints, by site."""
    accepted = read_secret(records / _ACCEPTED, _Accepted)
    return accepted.fingerprints if accepted else {}


def keys_code(peers: Mapping[str, str]) -> str:
    """Give one code for all the sites' fingerprints, to be read out on a call.

    It can be short because it is slow: a forger would have to try about 2**40 sets of keys.
    """
    listed = json.dumps(sorted(peers.items())).encode()
    code = hashlib.scrypt(listed, salt=b"fedltf sites", n=2**15, r=8, p=1, maxmem=2**26, dklen=10)
    return code.hex("-", 2)


def accept_peers(records: Path, peers: Mapping[str, str]) -> None:
    """Accept these fingerprints, by site. Each replaces any earlier one of that site."""
    write_secret(records / _ACCEPTED, _Accepted(fingerprints={**accepted_peers(records), **peers}))


def check_set(records: Path, site: str, sites: Mapping[str, bytes], *, min_peers: int) -> None:
    """Refuse a set that lacks the site's own key, repeats a key, or is too small."""
    if sites.get(site) != SigningKey(records).public:
        raise SecureSumError(
            f"the run's set of sites does not have the signing key of {site}; if the site has "
            "lost its records, start a new run"
        )
    if len(set(sites.values())) < len(sites):
        raise SecureSumError("two of the run's sites have the same signing key; each needs its own")
    if len(sites) < min_peers:
        raise SecureSumError(
            f"it takes part in sums over at least {min_peers} sites, and the run has {len(sites)}. "
            "Add sites, or ask it to lower `min-peers` in its site.toml"
        )


def join_set(
    records: Path, run_id: str, site: str, sites: Mapping[str, bytes], *, min_peers: int
) -> None:
    """Check a run's set, and hold the site to it: two sums that differ by a site give it away."""
    check_set(records, site, sites, min_peers=min_peers)
    first = first_written(_file(records, run_id, "set"), _RunSet(run_id=run_id, sites=dict(sites)))
    if changed := sorted({name for name, _ in first.sites.items() ^ sites.items()}):
        raise SecureSumError(
            f"the run began with another set of sites, which differs in {format_names(changed)}; "
            "start a new run"
        )


def hold_weighting(records: Path, run_id: str, task: str, total_images: int | None) -> None:
    """Hold a task to the weights of its first sum in the run, as a SumLayout states them."""
    file = _file(records, run_id, f"weighting-{_hashed(task)}")
    if first_written(file, _Weighting(total_images=total_images)).total_images != total_images:
        raise SecureSumError(
            f"the run has added up {task} with other weights before, and two such sums give a site "
            "away; start a new run"
        )


def _file(records: Path, run_id: str, name: str) -> Path:
    return records / "secure-sums" / _hashed(run_id) / f"{name}.json"


def _hashed(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]
