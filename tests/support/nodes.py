"""Deployed sites in this process."""

import itertools
import json
import threading
from pathlib import Path
from types import SimpleNamespace

from flwr.app import Context, RecordDict

import fedltf
from client_app import app as client
from client_app.site.approvals import Approvals
from fedltf.deploy.layout import SiteFolder
from fedltf.deploy.node_config import node_config
from fedltf.deploy.site_status import site_status
from fedltf.deploy.worker import Worker
from fedltf.runtimes.inprocess import InProcessGrid
from fedltf_core.settings.choices import Given
from fedltf_core.settings.resolve import resolve_settings, resumed_settings, split_overrides
from fedltf_core.wire.flower_internals import Task
from server_app.app import Launch, run_method
from server_app.planning.deployed import proposed_settings
from server_app.records.run_folder import RunFolder
from tests.support.deployment import init
from tests.support.user_data import (
    QUICK,
)

NAMES = ("north", "south", "west")


class Nodes(InProcessGrid):
    """The real ClientApp behind several node configs. `before` may upset a message's delivery."""

    def __init__(self, root):
        super().__init__(client.app)
        self.root, self.before, self._one_at_a_time = (
            root,
            lambda site, group: None,
            threading.Lock(),
        )
        self.configs = {
            number: {
                "site": name,
                "data-path": str(root / "images" / name),
                "work-dir": str(root / name),
            }
            for number, name in enumerate(NAMES, start=10)
        }

    def get_nodes(self):
        names = {n: config.get("key", f"key-{n}") for n, config in self.configs.items()}
        return [SimpleNamespace(node_id=number, name=name) for number, name in names.items()]

    def _reply_to(self, message):
        config = self.configs[message.metadata.dst_node_id]
        self.before(config["site"], message.metadata.group_id)
        with self._one_at_a_time:
            return self._app(message, Context(1, 2, config, RecordDict(), {}))

    def train(self, *overrides, join_timeout=30):
        limit = [f"federation.join_timeout={join_timeout}"] if join_timeout else []
        settings = resolve_settings(
            [*QUICK, "output_dir=run", "federation.prepare_timeout=120", *limit, *overrides],
            base_dir=self.root,
            deployed=True,
        )
        run_method(self, Launch(settings, NAMES))
        return settings.output_dir

    def resume(self, *overrides):
        folder = self.root / "run"
        run_method(
            self, Launch(resumed_settings(RunFolder(folder).read_settings(), overrides, folder))
        )
        return folder


def simulated(nodes, *overrides):
    data = (
        "data=sites",
        f"data.path={nodes.root / 'images'}",
        f"output_dir={nodes.root / 'simulated'}",
    )
    return fedltf.run(*QUICK, *data, *overrides)


class Deployed(Nodes):
    """The folders of `deploy init`, each with its real worker, and an operator at every site.

    `asked` has the questions by site, and `answers` says who says no, or nothing (None).
    """

    def __init__(self, root, *options, names=NAMES):
        super().__init__(root)
        self.folder = init(root / "fed", *options, "--site", *names, server="127.0.0.1")
        self.sites = {name: SiteFolder(self.folder / "sites" / name) for name in names}
        self.workers = {name: Worker(site) for name, site in self.sites.items()}
        self.configs = {
            number: {**node_config(site, root / "images" / name, None), "key": name}
            for number, (name, site) in enumerate(self.sites.items(), start=10)
        }
        self.asked, self.answers = {name: [] for name in names}, {}
        self._runs = itertools.count()

    def edit(self, old, new, *names):
        for name in names or self.sites:
            file = self.sites[name].path / "site.toml"
            assert old in file.read_text()
            file.write_text(file.read_text().replace(old, new))

    def sent(self, name):
        lines = (self.sites[name].work_dir / "sent.jsonl").read_text().splitlines()
        return list(map(json.loads, lines))

    def status(self, name):
        return site_status(self.sites[name].path)

    def questions(self):
        """Return what each site has been asked since the last call, on one line."""
        asked = {n: " ".join(" ".join(x).split()) for n, x in self.asked.items() if x}
        assert all(len(each) <= 1 for each in self.asked.values())
        self.asked = {name: [] for name in self.sites}
        return asked

    def _reply_to(self, message):
        config = self.configs[message.metadata.dst_node_id]
        name, approvals = config["site"], Approvals(Path(config["site-dir"], "records"))
        self.before(name, message.metadata.group_id)
        with self._one_at_a_time:
            for file, request in approvals.waiting().items():
                if (yes := self.answers.get(name, True)) is not None:
                    self.asked[name].append(request.text)
                    approvals.answer(file, yes=yes)
            task = Task(message, Context(1, 2, config, RecordDict(), {}), b"")
            return self.workers[name].answer(task)

    def train(self, *overrides, dry_run=False):
        """Do as `fedltf deploy run` does."""
        typed = [*QUICK[1:], f"output_dir=run-{next(self._runs)}", *overrides]
        given = Given(split_overrides(typed), self.root, self.folder / "server")
        launch = Launch(proposed_settings(given), tuple(self.sites), given=given, dry_run=dry_run)
        run_method(self, launch)
        return launch.settings.output_dir
