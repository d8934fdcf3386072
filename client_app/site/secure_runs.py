"""Hold each run with secure sums to the peers and the rules that it began with."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from client_app.site.node import Node, min_images
from fedltf_core.errors import RefusedError
from fedltf_core.privacy.peers import fingerprints, join_set
from fedltf_core.privacy.secret_files import BinaryModel, read_secret, write_secret
from fedltf_core.storage.migrations import as_sites_recorded_it
from fedltf_core.wire.protocol import Order

_DECIDE_THE_READING = {"data", "noise", "partition", "seed", "keep_better_phase"}


class _Run(BinaryModel):
    """`rules` is a hash of the settings that decide which images are in the run's sums."""

    peers: dict[str, str]
    rules: str


class _SecureRuns(BinaryModel):
    runs: dict[str, _Run]


def enter_secure_run(order: Order, sites: Mapping[str, bytes], node: Node) -> None:
    """Record a new run, or refuse one that has changed. `sites` has each site's signing key."""
    least = node.policy.peers_needed(len(sites))
    join_set(node.records, order.run_id, order.site, sites, min_peers=least)
    fewest = 1 if order.settings.is_private else min_images(order.settings, node)
    run = _Run(peers=fingerprints(sites), rules=f"{reading_digest(order)} {fewest}")
    if order.run_id not in (earlier := _runs(node.records)):
        write_secret(_file(node.records), _SecureRuns(runs=earlier | {order.run_id: run}))
    elif earlier[order.run_id] != run:
        raise RefusedError(
            "this run began there with another min-images or way to read the images, and two "
            "sums that differ so give the site away. Put that back, or start a new run"
        )


def peers_of(order: Order, node: Node) -> dict[str, str]:
    """Return the run's sites, with their fingerprints if it has secure sums."""
    if order.settings.privacy.secure_aggregation:
        return _runs(node.records)[order.run_id].peers
    return dict.fromkeys(order.settings.partition.names or (), "")


def reading_digest(order: Order) -> str:
    """Hash the settings that decide how a site reads its images. A run may not change them."""
    fitted = {"model": {"thresholds"}}
    # Without defaults, so that a key which a later release adds leaves the hash as it is.
    parts = as_sites_recorded_it(
        order.settings.model_dump(mode="json", include=_DECIDE_THE_READING, exclude_defaults=True),
        order.model_dump(mode="json", include={"model"}, exclude=fitted, exclude_defaults=True)[
            "model"
        ],
    )
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def latest_peers(records: Path) -> dict[str, str]:
    """Return the fingerprints of the sites in the latest run with secure sums."""
    return next((run.peers for run in reversed(_runs(records).values())), {})


def _runs(records: Path) -> dict[str, _Run]:
    stored = read_secret(_file(records), _SecureRuns)
    return stored.runs if stored else {}


def _file(records: Path) -> Path:
    return records / "secure-runs.json"
