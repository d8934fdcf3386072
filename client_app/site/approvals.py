"""The runs that a site's operator has been asked about, and the answers. One file for each."""

import hashlib
import json
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NoReturn, Self

from pydantic import BaseModel, JsonValue

from fedltf_core.errors import AwaitingApprovalError, RefusedError
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.files import write_json
from fedltf_core.storage.migrations import migrated_approval

_VERSION = 2
_STILL_ASKED_SECONDS = 120  # A server that waits asks again every few seconds.
_MOST_WAITING = 20
_FROM_THE_IMAGES = {"channels", "white_level", "float_range"}  # Unless they are named.
_READING = {*_FROM_THE_IMAGES, "fit", "window", "unlabelled", "near_duplicates", "look_alikes"}
_WAITS = "it waits for its operator's `fedltf deploy approve`"


class Terms(BaseModel):
    """What a yes holds for. The operator is told the names of the fields that have changed.

    Attributes:
        peers: The sites, each with its fingerprint if the run has secure sums.
        backbone: One, or those among which the sites' sizes will decide.
        classes: Empty until the sites have agreed on them.
        holdout: Its share, and the seed that draws it.
        reading: The settings that could change a few images, or their folds, and leave the rest.
    """

    peers: dict[str, str]
    method: str
    backbone: list[str]
    classes: list[str]
    holdout: tuple[float, int] | None
    protection: str
    data: str
    reading: dict[str, JsonValue]

    @classmethod
    def of(
        cls,
        settings: Settings,
        peers: Mapping[str, str],
        least: int,
        *,
        backbones: Sequence[str] = (),
        classes: Sequence[str] | None = None,
    ) -> Self:
        """`least` is the minimum of images that applies."""
        # The plan may yet lower a batch size, to suit the sites' memory.
        phases = [
            phase.model_dump(mode="json", exclude={"batch_size"}) if phase.rounds else phase.type
            for phase in settings.phases.values()
        ]
        data = settings.data
        return cls(
            peers=dict(peers),
            method=digest_of([settings.method, settings.ssl.type, phases]),
            backbone=list(backbones or [settings.model.name or settings.model.type]),
            classes=list(classes or data.classes or ()),
            holdout=(data.holdout, settings.seed) if data.holdout else None,
            protection=digest_of([settings.privacy.model_dump(), least]),
            data=digest_of([data.type, settings.noise.model_dump()]),
            reading=data.model_dump(mode="json", include=_READING),
        )

    def differences(self, settled: Self) -> list[str]:
        """Name the terms of a run that go beyond these, as they stood before its plan was made."""
        within = {
            # Without secure sums, the run may go on without a site.
            "peers": not any(self.peers.values()) and settled.peers.items() <= self.peers.items(),
            "backbone": set(settled.backbone) <= set(self.backbone),
            "classes": not self.classes,
            "holdout": settled.holdout is None,  # The server's test set has taken its place.
            "reading": all(
                own == settled.reading.get(key) or (own is None and key in _FROM_THE_IMAGES)
                for key, own in self.reading.items()
            ),
        }
        return [
            name for name, own in self if own != getattr(settled, name) and not within.get(name)
        ]


class Request(BaseModel):
    """A question, and what has become of it.

    Attributes:
        terms: None for a question of an earlier release, whose answer serves no run.
        subject: A hash of what the question says of the site's own images.
        settled: The terms of the run that the yes let begin. It holds for no others from then on.
        run: The run that has used the yes up.
    """

    text: str
    terms: Terms | None
    subject: str = ""
    settled: Terms | None = None
    run: str = ""
    answer: Literal["waiting", "yes", "no"] = "waiting"

    def allows(self, terms: Terms) -> bool:
        if self.settled or not self.terms:
            return self.settled == terms
        return not self.terms.differences(terms)


class Approvals:
    """The runs that a site's operator was asked about.

    `records` is the site's folder of lasting records.
    """

    def __init__(self, records: Path) -> None:
        self._folder = records / "approvals"

    def all(self) -> dict[Path, Request]:
        """Return them, oldest first."""
        requests = {}
        for file in sorted(self._folder.glob("*.json")):
            with suppress(FileNotFoundError, ValueError):  # A damaged yes is asked for again.
                requests[file] = Request(**migrated_approval(json.loads(file.read_bytes())))
        return requests

    def granted(self) -> dict[Path, Request]:
        return {file: each for file, each in self.all().items() if each.answer == "yes"}

    def waiting(self) -> dict[Path, Request]:
        """Return the questions that a server still waits on."""
        waiting, since = {}, time.time() - _STILL_ASKED_SECONDS
        for file, request in self.all().items():
            with suppress(FileNotFoundError):
                if request.answer == "waiting" and file.stat().st_mtime > since:
                    waiting[file] = request
        return waiting

    def ask(self, request: Request) -> NoReturn:
        unanswered = [file for file, each in self.all().items() if each.answer == "waiting"]
        for file in unanswered[:-_MOST_WAITING]:  # So that a server cannot fill the disk.
            file.unlink()
        name = f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:6]}.json"
        self.write(self._folder / name, request)
        raise AwaitingApprovalError(_WAITS)

    def require_no_open_question(self, terms: Terms) -> None:
        """Raise if a run with these terms waits for its answer, or has just had a no."""
        for file, request in self.all().items():
            if request.terms == terms and request.answer == "no":
                file.unlink()
                raise RefusedError("its operator declined this run")
            if request.terms == terms and request.answer == "waiting":
                file.touch()  # Not rewritten, which could undo an answer given this instant.
                raise AwaitingApprovalError(_WAITS)

    def answer(self, file: Path, *, yes: bool) -> bool:
        """Return False if the run has ended meanwhile."""
        if request := self.waiting().get(file):
            self.write(file, request.model_copy(update={"answer": "yes" if yes else "no"}))
        return bool(request)

    def withdraw(self) -> None:
        """Drop the open questions. A run that still waits puts its own again."""
        for file in self.all().keys() - self.granted().keys():
            file.unlink(missing_ok=True)

    def write(self, file: Path, request: Request) -> None:
        write_json(file, {"format_version": _VERSION, **request.model_dump(mode="json")})


def digest_of(values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]
