"""Have the sites add something up, so that the server can read only the total.

A sum takes two exchanges: the masked uploads, and then the shares that unmask their total. The
keys for the next sum travel with each upload. If a site is lost before its upload is in, the
others' stay unreadable for good, and a new attempt starts with new keys.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from flwr.app import Message, RecordDict

from fedltf_core.errors import DivergedError, RunError
from fedltf_core.events import Event, emit
from fedltf_core.privacy.peers import SecureSumError
from fedltf_core.privacy.secret_files import BinaryModel
from fedltf_core.privacy.sum_layout import SumLayout, buffer_spans
from fedltf_core.privacy.sum_protocol import MaskedSum, SignedKey, require_signed_keys
from fedltf_core.wire import secure_parts as wire
from fedltf_core.wire.protocol import (
    TASK_FAILED,
    Models,
    Statistics,
    models_record,
    order_content,
)
from fedltf_core.wire.weights import parameter_masks
from server_app.transport.exchange import NO_NODE, Exchange
from server_app.transport.query import Federation, Query
from server_app.transport.reply_checks import by_cause, error_text
from server_app.transport.site_registry import Participant

PartT = TypeVar("PartT", bound=BinaryModel)
ResultT = TypeVar("ResultT")

_ATTEMPTS = 5
_DIVERGED = "so training diverged; lower this phase's lr"
_LAST_TRANSPORT_ERROR = 100  # Codes up to here are Flower's, or say that no reply came.


@dataclass(frozen=True)
class Total:
    """A sum, the sites that had something to add to it, and the sites' notes."""

    models: Models
    statistics: Statistics
    contributors: list[str]
    notes: dict[str, list[str]]


class TooFewContributorsError(RunError):
    """The sum would tell too much of the few sites in it, so it stays masked."""


@dataclass
class _Failures:
    """By site, why an exchange gave nothing. Only `refused` and `diverged` end the run."""

    lost: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    diverged: dict[str, str] = field(default_factory=dict)
    overflowed: dict[str, str] = field(default_factory=dict)


class SecureSums:
    """The server's side of a run's secure sums.

    `signing_keys` is the checkpoint's: the run's set of sites, with each key in hexadecimal.
    """

    def __init__(
        self, federation: Federation, exchange: Exchange, signing_keys: dict[str, str]
    ) -> None:
        self._federation, self._exchange, self._signing_keys = federation, exchange, signing_keys
        self._next_keys: dict[str, SignedKey] = {}
        self.min_peers = 0  # The most that any site asks for.

    def open(self) -> None:
        """Fix the run's set of sites, unless a checkpoint has."""
        if not self._signing_keys:
            self._attempts("making its keys", self._gather_keys)

    def with_set(self, content: RecordDict) -> RecordDict:
        """Add the run's set of sites to an order."""
        return wire.with_parts(content, wire.SiteSet(sites=self._set))

    def add_up(self, query: Query, sites: Sequence[Participant]) -> Total:
        """Return the total, or raise RunError. Nothing of a failed attempt can be read.

        `sites` are those that have something to add. All get the first one's options, since a
        site refuses to unmask a sum whose orders differed.
        """
        first, layout = (sites or self._federation.sites)[0], _layout(query, sites)

        def attempt(failures: _Failures) -> Total | None:
            nonlocal layout
            total = self._attempt(query, first, layout, failures)
            if failures.overflowed and not (layout.wide or failures.diverged):
                layout = layout.model_copy(update={"wide": True})
            else:
                for site, cause in failures.overflowed.items():
                    failures.diverged[site] = f"{cause}, {_DIVERGED}"
            return total

        return self._attempts(query.doing, attempt)

    @property
    def _set(self) -> dict[str, bytes]:
        return {name: bytes.fromhex(key) for name, key in self._signing_keys.items()}

    def _attempts(self, doing: str, attempt: Callable[[_Failures], ResultT | None]) -> ResultT:
        registry, names = self._federation.registry, [site.name for site in self._federation.sites]
        lost: dict[str, str] = {}
        for _ in range(_ATTEMPTS):
            registry.await_sites(names, len(names))
            if away := [name for name in names if registry.node_of(name) == NO_NODE]:
                lost = dict.fromkeys(away, "it is not connected")
                break
            if lost:
                emit(Event("note", f"Starting a new attempt at {doing}. {by_cause(lost)}"))
            result = attempt(failures := _Failures())
            if failed := failures.refused or failures.diverged:
                who = "Every site" if len(failed) == len(names) else "A site"
                kind = RunError if failures.refused else DivergedError
                raise kind(f"{who} failed in {doing}. {by_cause(failed)}")
            if result is not None:
                return result
            lost = failures.lost or failures.overflowed
        raise RunError(
            f"A secure sum needs every site, and some failed in {doing}. {by_cause(lost)} Bring "
            "them back, and resume the run."
        )

    def _gather_keys(self, failures: _Failures) -> dict[str, SignedKey] | None:
        federation, known = self._federation, self._set
        replies = self._send(
            lambda site: order_content(federation.order(wire.KEYS_TASK, site)),
            timeout=federation.settings.round_timeout,
        )
        answers = {site.name: keys for site, keys, _ in _parts(replies, wire.Keys, failures)}
        if len(answers) < len(federation.sites):
            return None
        known = known or {name: keys.signing_key for name, keys in answers.items()}
        for name, keys in answers.items():
            self._keep_next_key(name, keys.next_key, known, failures)
        self._signing_keys.update({name: key.hex() for name, key in known.items()})
        self.min_peers = max(keys.min_peers for keys in answers.values())
        return self._next_keys

    def _keep_next_key(
        self, site: str, key: SignedKey, sites: Mapping[str, bytes], failures: _Failures
    ) -> None:
        try:
            require_signed_keys({site: key}, self._federation.run_id, sites)
            self._next_keys[site] = key
        except SecureSumError as error:
            failures.refused[site] = f"{error}; restore its records, or start a new run"

    def _attempt(
        self, query: Query, first: Participant, layout: SumLayout, failures: _Failures
    ) -> Total | None:
        names = sorted(self._signing_keys)
        if len(self._next_keys) < len(names) and (
            not self._gather_keys(failures) or failures.refused
        ):
            return None
        keys, self._next_keys = self._next_keys, {}
        sent = wire.flat_arrays(query.models) if layout.buffers else {}
        masked = MaskedSum(names, layout.zeros(sent))
        notes = self._upload(
            query, first, wire.UploadRequest(layout=layout, keys=keys), masked, failures
        )
        if len(notes) < len(names) or failures.refused:
            return None
        if len(contributors := masked.contributors) < self.min_peers:
            raise TooFewContributorsError(
                f"Only {len(contributors)} of the sites have anything to add in {query.doing}, "
                f"and a secure sum needs {self.min_peers}."
            )
        self._unmask(query, keys, masked, failures)
        if not masked.can_unmask or failures.refused:
            self._next_keys = {}  # A site that lost this attempt's secrets has lost its key too.
            return None
        try:
            models, statistics = layout.decode(sent, masked.unmask(), sites=len(names))
        except SecureSumError as error:
            raise RunError(
                f"The secure sum failed in {query.doing}: {error}. Check the sites' "
                "installations, and resume the run."
            ) from error
        return Total(wire.as_models(models), statistics, contributors, notes)

    def _upload(
        self,
        query: Query,
        first: Participant,
        part: wire.UploadRequest,
        masked: MaskedSum,
        failures: _Failures,
    ) -> dict[str, list[str]]:
        """Add up the uploads as they come, and return the notes of each site that made one."""
        sites, notes = self._set, {}
        parts = wire.with_parts({}, wire.SiteSet(sites=sites), part)  # One copy serves all sites.
        models = models_record(query.models)
        replies = self._send(
            lambda site: RecordDict(
                {**order_content(query.order(self._federation, site, first), models), **parts}
            ),
            timeout=query.timeout,
            upload=query,
        )
        for site, upload, content in _parts(replies, wire.Upload, failures):
            query.on_reply()
            try:
                if (images := query.images(site)) != upload.images:
                    raise SecureSumError(f"the reply counts {upload.images} images, not {images}")
                masked.add(site.name, wire.read_words(content), upload.shares)
            except SecureSumError as error:
                failures.refused[site.name] = str(error)
            except (KeyError, TypeError, ValueError, EOFError, MemoryError) as error:
                failures.refused[site.name] = f"the reply cannot be read ({error!r:.200})"
            else:
                notes[site.name] = upload.notes
                self._keep_next_key(site.name, upload.next_key, sites, failures)
        return notes

    def _unmask(
        self,
        query: Query,
        keys: Mapping[str, SignedKey],
        masked: MaskedSum,
        failures: _Failures,
    ) -> None:
        def content(site: Participant) -> RecordDict:
            part = wire.UnmaskRequest(key=keys[site.name].key, shares=masked.shares_for(site.name))
            order = self._federation.order(wire.UNMASK_TASK, site)
            return self.with_set(wire.with_parts(order_content(order), part))

        replies = self._send(content, timeout=query.timeout)
        for site, revealed, _ in _parts(replies, wire.Revealed, failures):
            try:
                masked.add_revealed(site.name, revealed.shares)
            except SecureSumError as error:
                failures.refused[site.name] = str(error)

    def _send(
        self,
        content: Callable[[Participant], RecordDict],
        *,
        timeout: float | None,
        upload: Query | None = None,
    ) -> Iterator[tuple[Participant, Message]]:
        sites, node_of = self._federation.sites, self._federation.registry.node_of
        message = upload.message if upload else partial(Message, message_type="query")
        messages = ((site.name, message(content(site), node_of(site.name))) for site in sites)
        replies = self._exchange.replies(messages, upload.frozen if upload else None, timeout)
        return zip(sites, replies, strict=True)


def _layout(query: Query, sites: Sequence[Participant]) -> SumLayout:
    buffers = {}
    for name, module in query.returned.items():
        masks = parameter_masks(module)  # Integer arrays have none: they are all counters.
        for dtype, array in query.models[name].items():
            spans = buffer_spans(masks[dtype]) if dtype in masks else [(0, len(array))]
            buffers[f"{name}/{dtype}"] = spans
    return SumLayout(
        statistics=dict(query.statistics),
        buffers=buffers,
        total_images=query.images(*sites) if query.averaged else None,
    )


def _parts(
    replies: Iterable[tuple[Participant, Message]], kind: type[PartT], failures: _Failures
) -> Iterator[tuple[Participant, PartT, RecordDict]]:
    """Yield the replies that hold this part, and note in `failures` why the others do not."""
    for site, reply in replies:
        if reply.has_error():
            lost = TASK_FAILED != reply.error.code <= _LAST_TRANSPORT_ERROR
            (failures.lost if lost else failures.refused)[site.name] = error_text(reply)
            continue
        try:
            declined, part = (wire.read_part(reply.content, x) for x in (wire.Declined, kind))
        except (KeyError, ValueError):
            declined = part = None
        if isinstance(part, kind):
            yield site, part, reply.content
        elif isinstance(declined, wire.Declined):
            _note_declined(site.name, declined, failures)
        else:
            failures.refused[site.name] = "the reply cannot be read; check its installation"


def _note_declined(site: str, declined: wire.Declined, failures: _Failures) -> None:
    if declined.cause == "used_key":
        failures.lost[site] = "it no longer has its key for this attempt"
    elif declined.cause == "overflow":
        failures.overflowed[site] = (
            f"{declined.output:.80} has values too large for the sum's words"
        )
    else:
        failures.diverged[site] = f"{declined.output:.80} has non-finite values, {_DIVERGED}"
