"""`fedltf deploy status` at a site: its connection, its job, and what it has sent."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from client_app.site.approvals import Approvals
from client_app.site.node import SENT_LOG, Node
from client_app.site.secure_runs import latest_peers
from fedltf.deploy.layout import STATE_FORMAT, SiteFolder, read_state
from fedltf.deploy.node_config import node_without_data
from fedltf.deploy.server_status import ago, as_time
from fedltf.deploy.supervising import is_supervised
from fedltf_core.privacy.account import spent_by_run, spent_epsilon, spent_unit
from fedltf_core.privacy.peers import accepted_peers, keys_code, own_fingerprint
from fedltf_core.privacy.signing import has_signing_key
from fedltf_core.settings.policy import USUAL_PEERS
from fedltf_core.settings.privacy import PROMISES

_LATEST_SHOWN = 5


def site_status(folder: Path) -> dict[str, Any]:
    """Gather the status. docs/interface.md describes the fields."""
    site = SiteFolder.of(folder)
    node, running = node_without_data(site), is_supervised(site.path)
    connection = read_state(site.connection_file) if running else {}
    job = read_state(site.job_file) if running else {}
    return {
        "format_version": STATE_FORMAT,
        "role": "site",
        "running": running,
        "name": node.name,
        "server": site.read().server,
        "connection": {
            "state": connection.get("state", "stopped"),
            "reason": connection.get("reason") or None,
            "since": as_time(connection.get("since")),
        },
        "policy": {
            **node.policy.model_dump(mode="json"),
            "min-peers": node.policy.peers_needed(len(latest_peers(node.records)) or USUAL_PEERS),
            "min-images": node.min_images,
        },
        "job": job | {"time": as_time(job["time"])} if job else None,
        "awaiting_approval": len(Approvals(node.records).waiting()),
        "sent": _sent(node.work_dir / SENT_LOG),
        "privacy": _privacy(node),
    }


def _privacy(node: Node) -> dict[str, Any]:
    """No key is made here, since the folder may still be on the coordinator's machine."""
    records, delta, accepted = node.records, node.policy.delta, accepted_peers(node.records)
    peers = accepted | (latest := latest_peers(records))
    return {
        "fingerprint": own_fingerprint(records) if has_signing_key(records) else None,
        "code": keys_code(latest) if latest else None,
        "peers": [
            {"name": name, "fingerprint": each, "accepted": accepted.get(name) == each}
            for name, each in sorted(peers.items())
            if name != node.name
        ],
        "epsilon_spent": spent_epsilon(records, delta),
        "delta": delta,
        "unit": spent_unit(records),
        "runs": [
            {"run": each.run_id, "epsilon": each.epsilon, "unit": each.unit}
            for each in spent_by_run(records, delta)
        ],
    }


def _sent(log: Path) -> list[dict[str, Any]]:
    """Sum the current log up by run. A refusal before a run has a name is an entry of its own."""
    runs: dict[object, dict[str, Any]] = {}
    with suppress(FileNotFoundError), log.open(encoding="utf-8") as lines:
        for number, text in enumerate(lines):
            with suppress(ValueError):  # A kill may have cut a line short.
                line = json.loads(text)
                if not (line.get("run") or line.get("refused")):
                    continue
                fresh = {"run": line.get("run"), "replies": 0, "bytes": 0, "refused": None}
                run = runs.setdefault(line.get("run") or number, fresh)
                run |= {"method": line.get("method"), "time": line["time"]}
                run["replies"] += line.get("task") != "progress"
                run["bytes"] += sum(array["bytes"] for array in line.get("arrays", {}).values())
                run["refused"] = line["error"] if line.get("refused") else run["refused"]
    return list(runs.values())


def site_text(status: dict[str, Any]) -> str:
    connection, policy, job = status["connection"], status["policy"], status["job"]
    state = connection["state"] + (
        f", since {ago(connection['since'])}" if connection["since"] else ""
    )
    lines = [
        f"Site     {status['name']}",
        f"Server   {status['server']}: {state}"
        + f". {connection['reason']}" * bool(connection["reason"]),
        f"Policy   {', '.join(policy['methods']) or 'any method'}, "
        f"min-images {policy['min-images']}, approve {policy['approve']}",
    ]
    lines += _privacy_lines(status["privacy"], policy)
    if job and job.get("run"):
        step = (
            f"{job['phase']} round {job['round']}, {job['task']}" if job["phase"] else job["task"]
        )
        lines.append(f"Job      {job['run']}: {step}")
    elif job:
        lines.append("Job      the opening of a run")
    if job:
        done = f", {job['done']:.0%} done" * (0 < job["done"] < 1)
        lines.append(f"         {job['activity']}{done}, as of {ago(job['time'])}")
    if status["awaiting_approval"]:
        lines.append("Waiting  A run waits for `fedltf deploy approve` on this folder.")
    for run in status["sent"][-_LATEST_SHOWN:]:
        if run["refused"]:
            lines.append(f"Refused  {run['run'] or 'a run'}, {ago(run['time'])}: {run['refused']}")
        else:
            amount = f"{run['replies']} replies, {run['bytes'] / 1e6:.1f} MB"
            lines.append(f"Sent     {run['run']}: {amount}, the last {ago(run['time'])}")
    return "\n".join(lines + ["Sent     nothing for any run"] * (not status["sent"]))


def _privacy_lines(privacy: dict[str, Any], policy: dict[str, Any]) -> list[str]:
    lines = [f"Key      {privacy['fingerprint'] or 'made when the site first starts'}"]
    lines += [f"Code     {privacy['code']}, for the sites of the latest run"] * bool(
        privacy["code"]
    )
    for peer in privacy["peers"]:
        state = "accepted" if peer["accepted"] else "never confirmed"
        lines.append(f"Peer     {peer['fingerprint']}  {peer['name']}, {state}")
    if policy["secure-aggregation"]:
        lines.append(f"Demands  secure sums over {policy['min-peers']} sites or more")
    if (most := policy["max-epsilon"]) or privacy["runs"]:
        spent = f"epsilon {privacy['epsilon_spent']:.4g}" + (f" of {most:g}" if most else "")
        lines.append(f"Spent    {spent}, at delta {privacy['delta']:g}, by the runs with noise")
        lines.append(f"         {PROMISES[privacy['unit']]}")
    return lines
