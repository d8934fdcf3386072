"""A deployment of real processes, with nobody watching."""

import json
import os
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

import fedltf
from fedltf.deploy.layout import ServerFolder
from fedltf.deploy.setup import make_node_key
from fedltf.processes import FlowerCli, free_port, stop_processes_of
from fedltf_core.wire.flower_internals import is_key_registered
from tests.support.deployment import Started, eventually, init, serving, tunnel_to
from tests.support.runs import BIN, command, metrics_of, same_weights, summary_of, weights_of
from tests.support.secure_sums import SECURE
from tests.support.user_data import QUICK, cli, make_sites

pytestmark = pytest.mark.slow

FOREIGN_APP = """
import pathlib, os
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

pathlib.Path({markers!r}, pathlib.Path(os.environ["FLWR_HOME"]).parents[1].name).touch()
server = ServerApp()
client = ClientApp()

@server.main()
def main(grid, context):
    messages = [Message(RecordDict(), node, "train") for node in grid.get_node_ids()]
    for reply in grid.send_and_receive(messages):
        print("Answer:", reply.error.reason)
"""
FOREIGN_PROJECT = """
project = { name = "foreign", version = "1.0.0" }
tool.flwr.app = { publisher = "a", components = { serverapp = "a:server", clientapp = "a:client" } }
"""


def status(folder):
    return json.loads(cli("deploy", "status", folder, "--json").stdout)


def control_answer(port, uid):
    """Ask the server for its runs, over a socket that belongs to that account."""
    with socket.socket() as plain:
        os.fchown(plain.fileno(), uid, -1)
        plain.connect(("127.0.0.1", port))
        with closing(HTTPConnection("127.0.0.1")) as connection:
            connection.sock = ssl._create_unverified_context().wrap_socket(plain)
            headers = {"content-type": "application/protobuf"}
            connection.request("POST", "/v1/control/list-runs", b"", headers)
            return connection.getresponse().status


def test_a_run_waits_for_approval_outlasts_its_terminal_and_a_restart_and_no_bundle_runs(tmp_path):
    images, port, tunnels = make_sites(tmp_path / "images", count=8), free_port(), []
    options = ("--site", "north", "south", "--control-port", free_port())
    folder = init(tmp_path / "fed", *options, server=f"127.0.0.2:{port}")  # One that is proxied.
    north, south, server = folder / "sites/north", folder / "sites/south", ServerFolder.of(folder)
    policy = north / "site.toml"
    policy.write_text(policy.read_text().replace('"on-change"', '"ask"'))
    job = (*QUICK, "method=fedavg", "model=lenet5", "train.rounds=6", "data.holdout=0")

    with ExitStack() as stack:
        stack.callback(cli, "deploy", "stop", folder)
        tunnel = stack.enter_context(serving(tunnel_to(("127.0.0.2", port), tunnels)))
        proxy = f"http://127.0.0.1:{tunnel}"
        unproxied = {"no_proxy": "", "NO_PROXY": "127.0.0.2", "https_proxy": "http://127.0.0.1:1"}
        proxied = {"no_proxy": "", "NO_PROXY": "", "https_proxy": proxy, "http_proxy": proxy}
        first = stack.enter_context(closing(Started(server.path / "start.sh")))
        first.wait_for("Ready")
        stack.enter_context(closing(Started(north / "start.sh", images / "north", **unproxied)))
        stack.enter_context(closing(Started(south / "start.sh", images / "south", **proxied)))

        arguments = [BIN / "fedltf", "deploy", "run", folder, *job, "output_dir=run"]
        terminal = subprocess.Popen(arguments, cwd=tmp_path, start_new_session=True)
        eventually(lambda: status(north)["awaiting_approval"])
        os.killpg(terminal.pid, signal.SIGHUP)
        assert terminal.wait(timeout=60) == -signal.SIGHUP
        assert "holdings" not in (north / "work/sent.jsonl").read_text()
        eventually(
            lambda: (
                "for its operator's `fedltf deploy approve`" in cli("deploy", "logs", folder).stdout
            )
        )
        asked = command(BIN / "fedltf", "deploy", "check", south, cwd=tmp_path, **proxied)
        assert (asked.returncode, asked.stdout.count(" ok ")) == (0, 7), asked.stdout + asked.stderr
        for site in (north, south):
            eventually(lambda site=site: status(site)["awaiting_approval"])
            approval = cli("deploy", "approve", site, input="y\n")
            assert "for 6 rounds, masked: the network's weights" in approval.stdout

        eventually(lambda: (status(folder)["runs"][0]["rounds"] or 0) >= 1)
        first.process.kill()
        stop_processes_of(server.flwr_home)
        assert len(metrics_of(tmp_path / "run")) < 6
        stack.enter_context(closing(Started(server.path / "start.sh"))).wait_for("Ready")
        log = cli("deploy", "logs", folder, "--follow").stdout
        assert "train round 6/6" in log, log

        (app := tmp_path / "foreign").mkdir()
        (markers := tmp_path / "markers").mkdir()
        (app / "a.py").write_text(FOREIGN_APP.format(markers=str(markers)))
        (app / "pyproject.toml").write_text(FOREIGN_PROJECT)
        control = FlowerCli.create(tmp_path / "home", server.read().control_port, server.authority)
        said = control.output_of("run", str(app), "--stream", timeout=180)
        assert said.count("Answer: it refuses the run") == 2, said
        assert [marker.name for marker in markers.iterdir()] == ["server"]

        make_node_key(tmp_path / "stranger.key")
        assert not is_key_registered(
            f"127.0.0.2:{port}", north / "ca.crt", tmp_path / "stranger.key"
        )
        eventually(lambda: all(site["online"] for site in status(folder)["sites"]))
        at_server, at_site = status(folder), status(south)
        assert "completed" in cli("deploy", "status", folder).stdout
        assert "Refused  a run" in cli("deploy", "status", south).stdout

        detached = cli("deploy", "run", folder, *job, f"output_dir={tmp_path / 'next'}", "--detach")
        assert detached.exit_code == 0
        eventually(lambda: status(north)["awaiting_approval"])  # One yes serves one run.
        assert "Stopped" in cli("deploy", "stop", folder).stdout
        assert status(folder)["runs"][0]["status"] == "interrupted"
        # Sooner than a question lapses by itself.
        eventually(lambda: not status(north)["awaiting_approval"], seconds=60)
        assert status(north)["job"]["activity"] == "stopped"

        if os.geteuid() == 0:  # Only root can act as another account.
            answers = [control_answer(server.read().control_port, uid) for uid in (0, 65534)]
            assert answers == [200, 403]

    simulated = fedltf.run(
        *job, SECURE, "data=sites", f"data.path={images}", f"output_dir={tmp_path / 's'}"
    )
    assert same_weights(weights_of(tmp_path / "run"), weights_of(simulated.folder))
    assert len(summary_of(tmp_path / "run")["resumes"]) == 1
    assert [(run["status"], run["rounds"]) for run in at_server["runs"]] == [("completed", 6)]
    assert (at_site["connection"]["state"], at_site["job"]["task"]) == ("connected", "close")
    assert at_site["sent"][0]["replies"] >= 8
    assert set(tunnels) == {f"127.0.0.2:{port}"}
    assert not status(south)["running"]
