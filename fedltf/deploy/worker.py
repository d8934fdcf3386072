"""A site's worker: it stays in memory, and runs the FedLTF that is installed here."""

import os
import resource
import select
import sys
import time
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import httpx
import torch
from flwr.app import ArrayRecord, Error, Message, RecordDict

from client_app.app import app
from client_app.error_replies import describe_without_paths
from client_app.site.approvals import Approvals
from client_app.site.node import Node, keep_method_files, log_sent
from fedltf.deploy.flower_programs import RUN_ID_BYTES
from fedltf.deploy.layout import SiteFolder, write_state
from fedltf.deploy.node_config import current_policy
from fedltf.deploy.supervising import AFTER_CUDA_ERROR, LOST_REPLY, say
from fedltf_core.errors import DataError
from fedltf_core.events import Activity, watching
from fedltf_core.hardware import keep_freed_memory, total_memory
from fedltf_core.storage.files import private_folder
from fedltf_core.wire import protocol
from fedltf_core.wire.flower_internals import (
    PING,
    POLL,
    Task,
    TaskQueue,
    busy_content,
    read_request_id,
)

_ANSWER_WITHIN_SECONDS, _LOOK_ANYWAY_SECONDS = 10.0, 2.0
_UNWANTED_AFTER_SECONDS, _IDLE_AFTER_SECONDS = 60, 900
_SHARE_OF_MEMORY = 0.9
_AFTER_AN_ERROR = {protocol.REFUSED: "refused", protocol.AWAITING_APPROVAL: "waiting for approval"}
_FOREIGN_APP = (
    "it refuses the run, as it runs only the FedLTF that it has installed, and nothing from a "
    "bundle. Submit the run with `fedltf deploy run`, from the same release"
)


class _Abandoned(BaseException):
    """Passes through the ClientApp, which makes a reply of any Exception."""


@dataclass
class _Job:
    """One order. `about` names its run, task, phase and round."""

    request_id: str
    about: dict[str, object]
    records: Path
    reply: "Future[Message]" = field(init=False)
    asked_at: float = 0.0
    abandoned: bool = False
    activity: str = "starting"
    done: float = 0.0

    def note_progress(self, activity: Activity, done: float) -> None:
        if self.abandoned:
            raise _Abandoned
        self.activity, self.done = activity, done

    @property
    def error_code(self) -> int | None:
        """That of its reply, if it has one that is an error."""
        if not self.reply.done():
            return None
        if self.reply.exception():
            return protocol.TASK_FAILED
        return reply.error.code if (reply := self.reply.result()).has_error() else None

    @property
    def state(self) -> str:
        """What the site's operator is told."""
        is_done, code = self.reply.done(), self.error_code
        if self.abandoned and not self.was_last:
            return "stopped"
        if code is not None:
            return _AFTER_AN_ERROR.get(code, "failed")
        if is_done:
            return "finished" if self.was_last else "waiting for the server"
        return self.activity

    @property
    def was_last(self) -> bool:
        """Whether its reply has ended the site's part in the run."""
        if (code := self.error_code) is not None:
            is_abandoned = isinstance(self.reply.exception(), _Abandoned)
            return code != protocol.AWAITING_APPROVAL and not is_abandoned
        return self.reply.done() and self.about["task"] == "close"

    @property
    def doing(self) -> str:
        """What the server is told. A share that is done would give a count of images away."""
        if self.about.get("private"):
            return "at work"
        return f"{self.activity}, {self.done:.0%} done" if self.done else self.activity


class Worker:
    """Answers every message within seconds, while one thread does the orders in turn.

    It keeps each run's latest reply, so one that was lost on its way is not computed again.
    """

    def __init__(self, site: SiteFolder) -> None:
        self.has_cuda_failed = False
        self._site = site
        self._thread = ThreadPoolExecutor(1)
        self._jobs: dict[int, _Job] = {}  # By Flower's id of the run.
        self._shown: _Job | None = None

    def answer(self, task: Task) -> Message:
        """Return the reply to a message, or say that it is not ready."""
        message = task.message
        kind, run = message.metadata.message_type, message.metadata.run_id
        request_id = read_request_id(message.content) if message.has_content() else ""
        if kind == PING:
            return Message(RecordDict(), reply_to=message)
        refusal = ""
        try:
            task.context.node_config = {**task.context.node_config, **current_policy(self._site)}
        except DataError as error:
            say(f"This site refuses every run. {error}")
            refusal = "it refuses every run, as its site.toml has a fault. Its log says which"
        node = Node.from_config(task.context.node_config)
        assert node
        if not request_id and kind != protocol.HELLO:
            say("This site refused a run of another app, or of another release.")
            refusal = _FOREIGN_APP
        if refusal:
            reply = Message(Error(protocol.REFUSED, refusal), reply_to=message)
            log_sent(node.work_dir, reply, task="")
            return reply
        job = self._jobs.get(run)
        if not (job and request_id and job.request_id == request_id):
            if kind == POLL:
                unknown = Error(protocol.UNKNOWN_REQUEST, "it no longer has that order")
                return Message(unknown, reply_to=message)
            job = self._start(task, node, request_id)
        job.asked_at = time.monotonic()
        self.drop_jobs(_UNWANTED_AFTER_SECONDS)
        is_done = wait([job.reply], _ANSWER_WITHIN_SECONDS).done
        self._show(job)
        if is_done:
            self.has_cuda_failed |= job.error_code == protocol.CUDA_FAILED
            return _readdressed(job.reply, message)
        reply = Message(busy_content(job.doing), reply_to=message)
        with suppress(OSError):  # The order's own reply will fail, and say why.
            log_sent(node.work_dir, reply, **job.about | {"task": "progress"})
        return reply

    def drop_jobs(self, unasked_seconds: float) -> bool:
        """Abandon the jobs of runs that have stopped asking, and say whether there were any."""
        since = time.monotonic() - unasked_seconds
        unwanted = [run for run, job in self._jobs.items() if job.asked_at < since]
        for run in unwanted:
            self.end_run(run)
        return bool(unwanted)

    def end_run(self, run: int) -> None:
        """Abandon the run's job, and take back what it has asked the operator."""
        if not (job := self._jobs.pop(run, None)):
            return
        job.abandoned = True
        if job.error_code == protocol.AWAITING_APPROVAL or not job.reply.done():
            self._thread.submit(Approvals(job.records).withdraw)  # Once the job has let go.
        if job is self._shown:
            self._show(job)

    def _start(self, task: Task, node: Node, request_id: str) -> _Job:
        run = task.message.metadata.run_id
        if earlier := self._jobs.get(run):
            earlier.abandoned = True
        if not (earlier and node.method_files.is_dir()):  # Once for a run, unless they are lost.
            with suppress(OSError, zipfile.BadZipFile):  # A method that needs one is then refused.
                private_folder(node.method_files)
                keep_method_files(task.bundle, node)
        self._jobs[run] = job = _Job(request_id, _about(task.message), node.records)

        def carry_out() -> Message:
            if job.abandoned:
                raise _Abandoned
            job.activity = "at work"
            with watching(job.note_progress):
                return app(task.message, task.context)

        job.reply = self._thread.submit(carry_out)
        self._show(job)
        return job

    def _show(self, job: _Job) -> None:
        self._shown = job
        done = 1.0 if job.state == "finished" else round(job.done, 2) * (job.state == job.activity)
        with suppress(OSError):
            write_state(
                self._site.job_file, **job.about, activity=job.state, done=done, time=time.time()
            )


def _about(message: Message) -> dict[str, object]:
    try:
        order, _ = protocol.read_order(RecordDict({**message.content, "models": ArrayRecord()}))
    except (KeyError, ValueError):  # A hello, or what the ClientApp will refuse.
        return {"task": "hello"}
    place = {"task": order.task, "phase": order.phase, "round": order.round}
    run = {"run": order.run_id, "method": order.settings.method}
    return {**run, "private": order.settings.is_private, **place}


def _readdressed(reply: "Future[Message]", asking: Message) -> Message:
    try:
        kept = reply.result()
    except Exception as error:  # Flower's own, for a type of message that the app lacks.
        return Message(Error(protocol.TASK_FAILED, describe_without_paths(error)), reply_to=asking)
    if kept.has_error():
        return Message(kept.error, reply_to=asking)
    return Message(kept.content, reply_to=asking)


def _limit_memory() -> None:
    """Make an order that asks for too much fail, before the system ends some process for it."""
    if not torch.cuda.is_available():  # CUDA maps far more than it uses.
        most = int(_SHARE_OF_MEMORY * total_memory(torch.device("cpu")))
        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))


def serve(site: SiteFolder, port: int, news: int) -> None:
    """Work for the SuperNode on that port, through its restarts. `news` is a pipe from it."""
    _limit_memory()
    for library in ("timm", "transformers.modeling_utils"):
        with suppress(ImportError):
            import_module(library)  # It takes seconds, which the first run would wait for.
    queue, worker = TaskQueue(port, site.worker_secret.read_bytes()), Worker(site)
    while not worker.has_cuda_failed:
        has_news = select.select([news], [], [], _LOOK_ANYWAY_SECONDS)[0]
        if ended := has_news and int.from_bytes(os.read(news, RUN_ID_BYTES)):
            worker.end_run(ended)
        if ended or worker.drop_jobs(_IDLE_AFTER_SECONDS):
            keep_freed_memory(False)
            torch.cuda.empty_cache()
        try:
            with queue.next_task() as task:
                if task:
                    task.reply = worker.answer(task)
            del task
        except httpx.ConnectError:  # The SuperNode is starting.
            continue
        except Exception as error:
            # The SuperNode would wait for this reply for ever, so its supervisor restarts it.
            print(f"{LOST_REPLY}: {error!r}", file=sys.stderr, flush=True)
            time.sleep(1)
    os._exit(AFTER_CUDA_ERROR)  # Only a new process can use CUDA again.


if __name__ == "__main__":
    # Nothing that an order names may be fetched from a hub, or unpickled.
    os.environ.update(HF_HUB_OFFLINE="1", TORCH_FORCE_WEIGHTS_ONLY_LOAD="1")
    serve(SiteFolder(Path(sys.argv[1])), *map(int, sys.argv[2:]))
