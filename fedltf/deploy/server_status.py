"""`fedltf deploy status` at the coordinator: the server, each site, and the latest run."""

import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedltf.deploy.layout import STATE_FORMAT, ServerFolder, SiteFolder, read_state
from fedltf.deploy.submitted import SubmittedRun
from fedltf.deploy.supervising import is_supervised
from fedltf_core.events import format_duration
from fedltf_core.names import format_names
from server_app.records.run_status import read_summary


def server_status(folder: Path) -> dict[str, Any]:
    """Gather the status. docs/interface.md describes the fields."""
    server = ServerFolder.of(folder)
    running, seen = is_supervised(server.path), read_state(server.sites_file).get("sites", {})
    runs = SubmittedRun.all_of(server)
    going = [run for run in runs if not run.record.get("outcome")]
    return {
        "format_version": STATE_FORMAT,
        "role": "server",
        "running": running,
        "address": server.read().address,
        "sites": [
            {
                "name": name,
                "online": running and seen.get(name, {}).get("online", False),
                "last_seen": as_time(seen.get(name, {}).get("last_seen")),
            }
            for name in server.keys()  # noqa: SIM118
        ],
        "runs": [_run_status(run) for run in going or runs[-1:]],
        "warnings": _key_warnings(server),
    }


def _key_warnings(server: ServerFolder) -> list[str]:
    left = [name for name in server.keys() if SiteFolder(server.site_folder(name)).key.exists()]  # noqa: SIM118
    if not left or server.read().trial:
        return []
    return [
        f"The private keys of {format_names(left)} still lie on this machine, and whoever has one "
        f"can pose as that site. Once a site has its folder, delete the copy in "
        f"{server.site_folder('')}."
    ]


def _run_status(run: SubmittedRun) -> dict[str, Any]:
    record, events = run.record, list(run.events(follow=False))
    phase = ((read_summary(Path(record["folder"])) or {}).get("phases") or [{}])[-1]
    steps = [event for event in events if event.kind in ("tick", "round")]
    said = [event for event in events if event.kind != "tick"]
    return {
        "folder": record["folder"],
        "status": record.get("outcome") or ("running" if run.is_followed else "cut off"),
        "phase": phase.get("name"),
        "rounds": phase.get("rounds"),
        "step": steps[-1].text.partition("  ")[0] if steps else None,
        "done": round(steps[-1].done, 3) if steps else 0.0,
        "latest": said[-1].plain().strip().partition("\n")[0] if said else None,
    }


def server_text(status: dict[str, Any]) -> str:
    state = f"running at {status['address']}" if status["running"] else "not running"
    lines = [f"Server   {state}"]
    width = max((len(site["name"]) for site in status["sites"]), default=0)
    for site in status["sites"]:
        seen = f"last seen {ago(site['last_seen'])}" if site["last_seen"] else "never seen"
        state = "online" if site["online"] else "offline"
        lines.append(f"Site     {site['name']:{width}}  {state}, {seen}")
    for run in status["runs"]:
        lines.append(f"Run      {run['folder']}: {run['status']}")
        if run["status"] != "completed":
            lines += [f"         {run['step']}, {run['done']:.0%} of the run"] * bool(run["step"])
            lines += [f"         {run['latest']}"] * bool(run["latest"])
    lines += ["Run      none yet"] * (not status["runs"])
    return "\n".join([*lines, *(f"Warning: {each}" for each in status["warnings"])])


def as_time(timestamp: float | None) -> str | None:
    if timestamp is None:
        return None
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")


def ago(moment: str) -> str:
    return (
        f"{format_duration(max(0, time.time() - datetime.fromisoformat(moment).timestamp()))} ago"
    )
