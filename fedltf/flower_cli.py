"""Flower's own command line, pointed at one SuperLink on this machine."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from fedltf.processes import flower_environment, start


@dataclass(frozen=True)
class FlowerCli:
    """Runs `flwr` with its own Flower home, whose default connection is that SuperLink."""

    home: Path

    @classmethod
    def create(cls, home: Path, port: int, authority: Path | None = None) -> "FlowerCli":
        """Write a Flower home for the connection. Without an `authority` it is not encrypted."""
        trust = {"root-certificates": str(authority)} if authority else {"insecure": True}
        superlink = {"default": "fedltf", "fedltf": {"address": f"127.0.0.1:{port}", **trust}}
        home.mkdir(parents=True, exist_ok=True)
        (home / "config.toml").write_text(tomli_w.dumps({"superlink": superlink}), encoding="utf-8")
        return cls(home)

    def start(self, *arguments: str) -> "subprocess.Popen[str]":
        """Start `flwr`, with all its output in one pipe."""
        environment = flower_environment(self.home)
        return start(
            ["flwr", *arguments],
            environment,
            self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def output_of(self, *arguments: str, timeout: float = 60) -> str:
        """Run `flwr` for at most `timeout` seconds, and return what it printed."""
        with self.start(*arguments) as process:
            try:
                return process.communicate(timeout=timeout)[0]
            except subprocess.TimeoutExpired:
                process.kill()
                return "Flower gave no answer."
