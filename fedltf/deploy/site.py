"""Keep a site's SuperNode connected, and its worker alive."""

import os
import resource
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import tomli_w

from client_app.site.approvals import Approvals
from fedltf.deploy import flower_programs
from fedltf.deploy.contact import contact
from fedltf.deploy.layout import SiteFolder
from fedltf.deploy.node_config import node_config, node_without_data
from fedltf.deploy.supervising import AFTER_CUDA_ERROR, SiteLog, say, sole_supervisor, stop_gently
from fedltf.deploy.toml_files import keep_this_start
from fedltf.processes import free_port, start
from fedltf_core.errors import DataError, readable_paths
from fedltf_core.privacy.signing import SigningKey
from fedltf_core.wire.flower_internals import SITE_ENVIRONMENT

_RETRY_SECONDS = 5


def join(folder: Path, images: Path | None, labels: Path | None) -> None:
    """Run the site until interrupted. `images` and `labels` win over site.toml."""
    site = SiteFolder.of(folder)
    config, node, server = (
        node_config(site, images, labels),
        node_without_data(site),
        site.read().server,
    )
    if not site.key.is_file():
        raise DataError(f"{site.key} is missing. Put the site's private key there.")
    if not {"data-path", "labels"} & config.keys():
        say("No images are named, so this site can only take a share of a public data set.")
    with sole_supervisor(site.path) as (environment, empty):
        with readable_paths():
            site.key.chmod(0o600)
            node.close_to_others()
            SigningKey(node.records)
            keep_this_start(
                "site", site.path, [each.resolve() for each in (images, labels) if each]
            )
        site.node_config.write_text(tomli_w.dumps(config), encoding="utf-8")
        for stale in (site.job_file, site.worker_secret):
            stale.unlink(missing_ok=True)
        site.worker_secret.touch(0o600)
        site.worker_secret.write_text(secrets.token_hex())
        environment = SITE_ENVIRONMENT | environment
        environment.setdefault("FEDLTF_CACHE", str(node.cache_folder))
        say(f"{node.name} connects to {server}. Results go to {node.work_dir}.")
        try:
            _Supervisor(site, server, environment, empty).run()
        finally:
            Approvals(node.records).withdraw()


class _Supervisor:
    """The keeper of a site's SuperNode and worker.

    The worker outlives the SuperNode's restarts, and so does the work that it has done.
    """

    def __init__(
        self, site: SiteFolder, server: str, environment: dict[str, str], empty: Path
    ) -> None:
        self._site, self._server = site, server
        self._environment, self._empty = environment, empty
        self._log, self._port = SiteLog(site.connection_file), free_port()
        self._news = os.pipe()  # From the SuperNode to the worker. It outlasts both.
        self._worker = self._start_worker()

    def run(self) -> None:
        self._log.note("connecting")
        while True:
            why = self._run_node()
            with suppress(httpx.HTTPError, OSError):  # Flower takes a wrong clock for a wrong key.
                why = contact(self._server, self._site.authority).clock_fault or why
            self._log.note("reconnecting", why)
            say(f"{why}; trying again in {_RETRY_SECONDS} s.")
            time.sleep(_RETRY_SECONDS)

    def _run_node(self) -> str:
        """Run the SuperNode until it needs starting again, and say why it does."""
        site = self._site
        self._log.fatal.clear()
        node = self._start(
            *(flower_programs.__name__, "supernode", str(self._news[1])),
            *(f"--superlink={self._server}", f"--root-certificates={site.authority}"),
            *(f"--node-config={site.node_config}", f"--auth-supernode-private-key={site.key}"),
            *(f"--port={self._port}", "--isolation=process"),
            f"--superexec-auth-secret-file={site.worker_secret}",
        )
        try:
            # It holds a whole order in memory, however large the server made it.
            with suppress(OSError, ValueError):
                most = psutil.virtual_memory().total // 2
                resource.prlimit(node.pid, resource.RLIMIT_DATA, (most, most))
            return self._await_trouble(node)
        finally:
            stop_gently(node)  # So that it signs off, and can come back at once.
            node.kill()

    def _await_trouble(self, node: "subprocess.Popen[str]") -> str:
        while node.poll() is None and not self._log.fatal:
            if (status := self._worker.poll()) is not None:
                self._worker = self._start_worker()
                if status != AFTER_CUDA_ERROR:  # The node may be awaiting its reply.
                    return "The worker has stopped, perhaps for lack of memory"
                say("The worker starts again, since CUDA has failed in it.")
            time.sleep(0.2)
        time.sleep(0.5)  # For its last lines.
        return self._log.fatal[0] if self._log.fatal else "The SuperNode has stopped"

    def _start_worker(self) -> "subprocess.Popen[str]":
        return self._start(
            "fedltf.deploy.worker", str(self._site.path), str(self._port), str(self._news[0])
        )

    def _start(self, module: str, *arguments: str) -> "subprocess.Popen[str]":
        command, pipe = [sys.executable, "-m", module, *arguments], self._log.pipe
        return start(
            command, self._environment, self._empty, stdout=pipe, stderr=pipe, pass_fds=self._news
        )
