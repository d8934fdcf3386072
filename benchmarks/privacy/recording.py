"""A coordinator that follows the protocol and keeps every message, and what it can decode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.app import Message, RecordDict

from client_app.app import app as client_app
from fedltf.runtimes.inprocess import InProcessGrid
from fedltf_core.privacy import sum_layout
from fedltf_core.privacy.masks import apply_mask, own_mask_key, recover_seed
from fedltf_core.settings.resolve import resolve_settings
from fedltf_core.wire import secure_parts as wire
from fedltf_core.wire.protocol import Models, Order, Statistics, read_order, read_result
from server_app.app import Launch, run_method


@dataclass(frozen=True)
class Exchanged:
    order: Order
    models: Models
    sent: RecordDict
    reply: RecordDict


@dataclass(frozen=True)
class Seen:
    """One round's statistics. Under secure sums, those `by_site` still have the pairs' masks."""

    order: Order
    models: Models
    by_site: dict[str, Statistics]
    total: Statistics


class _RecordingGrid(InProcessGrid):
    def __init__(self) -> None:
        super().__init__(client_app)
        self.messages: list[Exchanged] = []

    def _reply_to(self, message: Message) -> Message:
        reply = super()._reply_to(message)
        if "order" in message.content and not reply.has_error() and "lacking" not in reply.content:
            order, models = read_order(message.content)
            sent = RecordDict(dict(message.content.config_records))
            self.messages.append(Exchanged(order, models, sent, reply.content))
        return reply


def recorded_run(folder: Path, *overrides: str) -> list[Exchanged]:
    """Do a run, and return all its orders with their replies."""
    grid = _RecordingGrid()
    settings = resolve_settings([*overrides, f"output_dir={folder}"], base_dir=Path.cwd())
    run_method(grid, Launch(settings))
    return grid.messages


def rounds_of(messages: Sequence[Exchanged], task: str) -> Iterator[Seen]:
    """Decode each round of a task, from the messages alone."""
    sites = len({each.order.site for each in messages})
    starts = [number for number, each in enumerate(messages) if each.order.task == task]
    return (_decoded(messages, start, sites) for start in starts[::sites])


def first_round(messages: Sequence[Exchanged], task: str) -> Seen:
    return next(rounds_of(messages, task))


def _decoded(messages: Sequence[Exchanged], start: int, sites: int) -> Seen:
    first = messages[start]
    replies = {each.order.site: each.reply for each in messages[start : start + sites]}
    if (request := wire.read_part(first.sent, wire.UploadRequest)) is None:
        by_site = {site: read_result(reply).statistics for site, reply in replies.items()}
        names = by_site[first.order.site]
        total = {name: np.sum([each[name] for each in by_site.values()], axis=0) for name in names}
        return Seen(first.order, first.models, by_site, total)

    revealed = {}
    for each in messages[start + sites : start + 2 * sites]:
        part = wire.read_part(each.reply, wire.Revealed)
        assert part
        revealed[each.order.site] = part.shares
    summed, by_site = request.layout.zeros({}), {}
    for site, reply in replies.items():
        words = wire.read_words(reply)
        seed = recover_seed({holder: x[site] for holder, x in revealed.items()}, list(replies))
        apply_mask(words, own_mask_key(seed), subtract=True)
        summed.narrow[:] += words.narrow
        summed.wide[:] += words.wide
        by_site[site] = request.layout.read_statistics(
            sum_layout.decode_wide(words.wide[:-1], sites)
        )
    return Seen(
        first.order, first.models, by_site, request.layout.decode({}, summed, sites=sites)[1]
    )
