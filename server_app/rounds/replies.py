"""Decide, one at a time, which of a round's replies count."""

from collections.abc import Iterable, Iterator, Mapping

from flwr.app import Message

from fedltf_core.wire.codecs import Bf16DeltaCodec
from fedltf_core.wire.protocol import Report
from server_app.rounds.round import Outcome, Round
from server_app.transport.reply_checks import (
    NOT_FINITE,
    ArraySpec,
    Expected,
    RefusedReply,
    checked_report,
)
from server_app.transport.site_registry import Site


def accepted_reports(
    step: Round,
    replies: Iterable[tuple[Site, Message]],
    outcome: Outcome,
    *,
    sent: Mapping[str, ArraySpec],
    labelled_only: bool,
    half_precision: bool,
) -> Iterator[tuple[Site, Report]]:
    """Yield the reports that hold what the round declares, and note every reply in `outcome`.

    Args:
        sent: The arrays that went out, which those that come back must match.
        labelled_only: Whether the task counts only the images that have a label.
    """
    models = {} if step.read_only else sent
    encoded = step.models if half_precision and not step.read_only else {}
    codecs = {name: Bf16DeltaCodec.of(module) for name, module in encoded.items()}
    for site, reply in replies:
        images = site.images(labelled_only=labelled_only)
        outcome.images_asked += images
        try:
            report = checked_report(
                reply, Expected(images, models, step.outputs.statistics, codecs)
            )
        except RefusedReply as refusal:
            outcome.left_out[site.name] = str(refusal)
            if refusal.code == NOT_FINITE:
                outcome.diverged.append(site.name)
            continue
        outcome.counted.append(site.name)
        outcome.warnings += [f"{site.name}: {note}." for note in report.notes]
        outcome.images_counted += report.images
        outcome.by_site[site.name] = {
            name: report.statistics[name] for name in step.outputs.per_site
        }
        yield site, report
