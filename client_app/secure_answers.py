"""Answer the orders of a run with secure sums: a task's results leave masked, or not at all."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from flwr.app import RecordDict

from client_app.job import Job
from fedltf_core.privacy.peers import (
    SecureSumError,
    hold_weighting,
    join_set,
)
from fedltf_core.privacy.signing import transcript
from fedltf_core.privacy.sum_layout import NotFiniteError, SumLayout
from fedltf_core.privacy.sum_protocol import SumSite, UsedKeyError
from fedltf_core.storage.files import write_text
from fedltf_core.wire import secure_parts as wire
from fedltf_core.wire.protocol import TaskResult, read_frozen, result_content
from fedltf_core.wire.weights import digest

RunTask = Callable[[Job], TaskResult]
# The only tasks that are answered outside a sum, and the statistics that each may tell.
TOLD_IN_THE_CLEAR = {"prepare": ("sizes", "min_images"), "alone": (), "close": ()}


def answer_with_secure_sums(job: Job, content: RecordDict, run_task: RunTask) -> RecordDict:
    """Answer an order whose `content` the job was made from."""
    order, root = job.order, job.folder.root
    records = job.node.records if job.node else root / "records"
    site = SumSite(order.site, order.run_id, records, root / "state" / ".secure-sums")
    if order.task == wire.KEYS_TASK:
        public, min_peers = (
            site.signing_key.public,
            job.policy.peers_needed(order.settings.partition.sites),
        )
        keys = wire.Keys(signing_key=public, next_key=site.new_key(), min_peers=min_peers)
        return wire.with_parts({}, keys)
    if (named := wire.read_part(content, wire.SiteSet)) is None:
        raise SecureSumError("the order does not name the run's set of sites")
    min_peers = job.policy.peers_needed(len(named.sites))
    join_set(records, order.run_id, order.site, named.sites, min_peers=min_peers)
    job.peers = len(named.sites)
    try:
        if unmask := wire.read_part(content, wire.UnmaskRequest):
            # Each site adds only its part of the noise, so the sum needs them all.
            least = job.peers if order.settings.is_private else min_peers
            shares = site.reveal(named.sites, unmask.key, unmask.shares, min_contributors=least)
            return wire.with_parts({}, wire.Revealed(shares=shares))
        if request := wire.read_part(content, wire.UploadRequest):
            return _upload(job, content, run_task, site, named.sites, request)
    except UsedKeyError:
        return wire.with_parts({}, wire.Declined(cause="used_key"))
    if order.task not in TOLD_IN_THE_CLEAR:
        raise SecureSumError(f"it answers {order.task} only as part of a secure sum")
    result, told = run_task(job), TOLD_IN_THE_CLEAR[order.task]
    statistics = {name: values for name, values in result.statistics.items() if name in told}
    return result_content(replace(result, models={}, statistics=statistics))


def _upload(
    job: Job,
    content: RecordDict,
    run_task: RunTask,
    site: SumSite,
    sites: Mapping[str, bytes],
    request: wire.UploadRequest,
) -> RecordDict:
    _refuse_own_weights(job, request.layout)
    hold_weighting(site.records, site.run_id, job.order.task, request.layout.total_images)
    site.check_keys(sites, request.keys)
    layout, sent = request.layout, wire.flat_arrays(job.models.weights)
    subject = _subject(job, content, layout)  # Before the task, which may train them in place.
    if job.order.phase and not job.order.settings.is_private and job.has_too_few_images:
        result, own = TaskResult(len(job.train_set)), None
    else:
        result = run_task(job)
        own = wire.flat_arrays(result.models), result.statistics
    try:
        words = layout.encode(sent, own, images=result.images, sites=len(sites))
    except (NotFiniteError, OverflowError) as error:
        # Said openly, before any unmasking. If the site masked zeros instead, the sum of the
        # next attempt would differ from this one's by exactly its vector.
        finite = isinstance(error, OverflowError)
        declined = wire.Declined(cause="overflow" if finite else "not_finite", output=str(error))
        return wire.with_parts({}, declined)
    has_values = bool(layout.total_images) or any(x.any() for x in result.statistics.values())
    shares = site.mask(
        words, sites, request.keys, subject=subject, contributes=own is not None and has_values
    )
    upload = wire.Upload(
        images=result.images, notes=_told_notes(job, result), shares=shares, next_key=site.new_key()
    )
    return wire.upload_content(upload, words)


def _refuse_own_weights(job: Job, layout: SumLayout) -> None:
    # Scaled down and rounded at each site, the total would no longer have all the noise.
    if layout.total_images and job.order.settings.is_private:
        raise SecureSumError("it adds its noisy sums up as they are, and takes no mean of them")


def _subject(job: Job, content: RecordDict, layout: SumLayout) -> bytes:
    """Hash what all sites must have been sent alike, so that none can be singled out."""
    models = [f"{name} {digest(weights)}" for name, weights in sorted(job.models.weights.items())]
    frozen = [f"frozen {name} {each}" for name, each in sorted(read_frozen(content)[0].items())]
    order = wire.common_order(content)
    return transcript("subject", order, layout.model_dump_json(), *models, *frozen)


def _told_notes(job: Job, result: TaskResult) -> list[str]:
    """A round's notes are about lost files. A score's are about small classes, and stay here."""
    if job.order.phase:
        return result.notes
    file = job.folder.root / "notes.txt"
    lines = file.read_text("utf-8").splitlines() if file.exists() else []
    if new := [line for note in result.notes if (line := f"This site: {note}.") not in lines]:
        write_text(file, "".join(f"{line}\n" for line in [*lines, *new]))
    return []
