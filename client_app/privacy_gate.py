"""The one way out of a site in a private run: a release from its account, or a constant.

No count, hash, note or score passes, and no error's text that the images could have shaped.

The probe's exact sums are here too, so that only the gate, which adds the noise, calls them.
An order gives a centre or a last layer, and no weights: every group counts once.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from client_app.job import Job
from client_app.site.secure_runs import reading_digest
from client_app.tasks.close import close
from client_app.tasks.prepare import write_counts
from client_app.tasks.scoring import keep_fit_alone
from fedltf_core.data.user_data.preprocessing import choose_preprocessing
from fedltf_core.errors import RefusedError, RunError
from fedltf_core.images.preprocessing import ImageStats
from fedltf_core.privacy import bounded_sums
from fedltf_core.privacy.account import AccountTerms, RunAccount
from fedltf_core.privacy.bounded_sums import Sums
from fedltf_core.privacy.releases import CENTRE, SUMS, VOTES
from fedltf_core.settings.privacy import Unit, private_run_conflict
from fedltf_core.storage.files import atomic_write
from fedltf_core.wire.protocol import Order, ProbeOptions, TaskResult

_IMAGES = 1  # What every result counts.


def centre_sums(job: Job) -> Sums:
    features, _, groups = _labelled(job)
    return bounded_sums.centre_sums(features, groups)


def ridge_sums(job: Job) -> Sums:
    centre = torch.tensor(job.options(ProbeOptions).centre, dtype=torch.float64)
    return bounded_sums.ridge_sums(*_labelled(job), centre, len(job.order.model.classes))


@torch.no_grad()
def vote_sums(job: Job) -> Sums:
    features, labels, groups = _labelled(job)
    head = job.models.head(features.shape[1]).cpu()
    return bounded_sums.vote_sums(features, labels, groups, head.weight, head.bias)


def _labelled(job: Job) -> tuple[Tensor, Tensor, Tensor]:
    """Return the training set's features, shape (images, features), its labels and its groups.

    Only named groups count. Whether two images look alike can depend on the other files.
    """
    data = job.data
    if len(data):
        features = job.frozen.features().cpu()
    else:  # A blank image gives the width, so that a site without images answers as any other.
        blank = np.zeros((1, *job.order.model.preprocessing.shape), np.uint8)
        features = job.hardware.outputs(job.frozen.encoder(), blank)
    rows = slice(data.labelled)
    return features[rows], data.labels[rows], data.probe_labels.named_groups[rows]


EXACT_SUMS: dict[str, Callable[[Job], Sums]] = {
    CENTRE: centre_sums,
    SUMS: ridge_sums,
    VOTES: vote_sums,
}


def private_result(job: Job) -> TaskResult:
    """Carry out an order of a run with `privacy.epsilon`, or refuse it before any image is read."""
    order = job.order
    _refuse_what_is_not_covered(order)
    records = job.node.records if job.node else job.folder.root / "records"
    terms = AccountTerms(
        privacy=order.settings.privacy, peers=job.peers, reading=reading_digest(order)
    )
    (account := RunAccount(records, order.run_id, terms, job.policy)).open()
    # A hash in the order would be a guess at the data, for the site to confirm.
    job.order = order.model_copy(update={"data_digest": None})
    job.one_at_a_time = True
    _claim_folder(job)

    def exact_sums() -> tuple[Sums, Unit]:
        with _errors_kept_here(job):
            return EXACT_SUMS[order.task](job), "group" if job.data.named_groups else "image"

    if order.task in EXACT_SUMS:
        return TaskResult(_IMAGES, statistics=account.release(order.task, exact_sums))
    if order.task == "prepare":
        with _errors_kept_here(job):
            # A resume keeps the list of images. To say that it has changed would be a release.
            write_counts(job)
    else:
        _close(job)
    return TaskResult(_IMAGES)


def require_still_private(job: Job) -> None:
    """Refuse an order that drops `privacy.epsilon`, and would find a private run's images."""
    if not job.order.settings.is_private and job.folder.private_mark.exists():
        raise RefusedError("this run began there with privacy.epsilon. Start a new run")


def _refuse_what_is_not_covered(order: Order) -> None:
    if conflict := private_run_conflict(order.settings):
        raise RefusedError(conflict.rstrip("."))
    if order.task not in ("prepare", "close", *EXACT_SUMS):
        raise RefusedError(f"it does not answer {order.task:.40} in a run with privacy.epsilon")
    if (data := order.settings.data).file_by_file:
        # Otherwise a task would fail on just those images that the model has no place for.
        named = choose_preprocessing(data, ImageStats(0, False, 0))
        if (order.model.classes, order.model.preprocessing) != (data.classes, named):
            raise RefusedError("the model's classes or preprocessing are not the settings'")


def _claim_folder(job: Job) -> None:
    """Use no list of images but one that this very run made, under its own rules."""
    folder, name = job.folder, job.order.run_id.encode(errors="backslashreplace")
    is_claimed = folder.private_mark.exists()
    if is_claimed and folder.private_mark.read_bytes() != name:
        raise RefusedError("another run has the same folder there. Start a new run")
    if not (is_claimed and folder.manifest.exists()):
        folder.forget_images()
        with atomic_write(folder.private_mark) as temporary:
            temporary.write_bytes(name)


@contextmanager
def _errors_kept_here(job: Job) -> Iterator[None]:
    """Replace an error by one whose text is fixed. Whoever simulates has the images anyway."""
    try:
        yield
    except Exception as error:
        if not job.node:
            raise
        print(f"Error: {error}", file=sys.stderr, flush=True)
        raise RunError("it could not do the task; the site's errors.log has the cause") from error


def _close(job: Job) -> None:
    """The server needs nothing of this task, so it does not even hear whether it failed."""
    for step in (_fit_alone, close):
        try:
            step(job)
        except Exception as error:
            if not job.node:
                raise
            print(f"Error: the site's results are incomplete: {error}", file=sys.stderr, flush=True)
            with suppress(OSError):
                job.folder.log_error(traceback.format_exc())
    job.folder.clear_working_files()  # Also after a failure, which the next order could else see.


def _fit_alone(job: Job) -> None:
    """Other runs have a task for this, whose score the server hears."""
    data = job.data
    if job.order.settings.partition.sites > 1 and data.labelled > 1 and len(data.held_out_rows()):
        keep_fit_alone(job)
