"""Flower's own command line, pointed at one SuperLink on this machine."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from fedltf.processes import flower_environment, start


@dataclass(frozen=True)
class FlowerCli:
    home: Path

    @classmethod
    def create(cls, home: Path, port: int, authority: Path | None = None) -> "FlowerCli":
        """Write a Flower home for the connection. Without an `authority` it is not encrypted."""
        trust = (
            f"root-certificates = {toml_value(str(authority))}" if authority else "insecure = true"
        )
        home.mkdir(parents=True, exist_ok=True)
        (home / "config.toml").write_text(
            '[superlink]\ndefault = "own"\n'
            f'[superlink.own]\naddress = "127.0.0.1:{port}"\n{trust}\n',
            encoding="utf-8",
        )
        return cls(home)

    def start(self, *arguments: str) -> "subprocess.Popen[str]":
        environment = flower_environment(self.home)
        return start(
            ["flwr", *arguments],
            environment,
            self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def output_of(self, *arguments: str, patience: float = 60) -> str:
        with self.start(*arguments) as process:
            try:
                return process.communicate(timeout=patience)[0]
            except subprocess.TimeoutExpired:
                process.kill()
                return "Flower gave no answer."


def toml_value(value: str | int) -> str:
    """A JSON string is also a TOML string, but for one character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
