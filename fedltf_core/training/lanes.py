"""Lanes: several sites' work in one process, each on a CUDA stream of its own.

A lane is a thread, but only one thread runs at a time, and a lane gives way only between training
steps. What overlaps is the work that they have queued on the GPU. So no task needs a lock, nothing
disturbs a capture, and each lane can have the global random generators to itself.
"""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

import torch

from fedltf_core.events import watching

ResultT = TypeVar("ResultT")

_STEPS_AHEAD = 32  # Enough to keep a stream busy while another lane reads or writes files.
_current: contextvars.ContextVar["_Lane | None"] = contextvars.ContextVar("lane", default=None)


def lane_number() -> int:
    """Number the caller's lane from 1. It is 0 outside any lane."""
    return lane.number if (lane := _current.get()) else 0


def step_queued() -> None:
    """Let the other lanes go on, if this one is far ahead of its GPU. On a CPU, always."""
    if lane := _current.get():
        lane.keep_pace(_STEPS_AHEAD)


def await_steps() -> None:
    """Let the other lanes go on until this one's steps are done, since a read would block all."""
    if lane := _current.get():
        lane.keep_pace(0)


class Lanes(Generic[ResultT]):
    """A pool of lanes.

    Does work ahead of its turn. It never holds more unclaimed results than it has lanes.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self._lanes = [_Lane(number, device) for number in range(1, count + 1)]
        self._running: dict[str, _Lane] = {}
        self._results: dict[str, ResultT] = {}

    def result(self, key: str, work: Mapping[str, Callable[[], ResultT]]) -> ResultT:
        """Return `work[key]()`. The rest is what will be asked for next, in that order.

        Work that was begun, and is no longer in `work`, is abandoned.
        """
        if (self._running.keys() | self._results.keys()) - work.keys():
            self.abandon()
        while key not in self._results:
            idle = [lane for lane in self._lanes if lane not in self._running.values()]
            for each in (key, *work):
                begun = self._running.keys() | self._results.keys()
                if idle and each not in begun and (each == key or len(begun) < len(self._lanes)):
                    self._running[each] = lane = idle.pop(0)
                    lane.assign(partial(self._do, each, work[each]))
            for each, lane in list(self._running.items()):
                lane.take_turn()
                if not lane.is_busy:
                    del self._running[each]
        return self._results.pop(key)

    def abandon(self) -> None:
        """Stop all work at its next step, and forget the results."""
        for lane in self._running.values():
            lane.abandon()
        self._running.clear()
        self._results.clear()

    def close(self) -> None:
        self.abandon()
        for lane in self._lanes:
            lane.close()

    def _do(self, key: str, work: Callable[[], ResultT]) -> None:
        self._results[key] = work()


class _Abandoned(BaseException):
    """Unwinds a lane's work. It is no Exception, so that a site does not report it as a failure."""


class _Lane:
    """A thread with a CUDA stream of its own.

    The thread lasts as long as the run, because a graph may use its cuBLAS workspace.
    """

    def __init__(self, number: int, device: torch.device) -> None:
        self.number = number
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._generators = _Generators(self._stream.device if self._stream else device)
        self._steps: deque[torch.cuda.Event] = deque()
        self._work: Callable[[], None] | None = None
        self._error: BaseException | None = None
        # These only wake a thread. Unlike a Condition, Ctrl-C cannot leave them half changed.
        self._to_lane, self._to_caller = SimpleQueue[None](), SimpleQueue[None]()
        self._has_turn = self._abandoned = self._closed = False
        self._thread = threading.Thread(
            target=self._serve, args=(torch.get_num_threads(),), name=f"lane-{number}", daemon=True
        )
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._work is not None

    def assign(self, work: Callable[[], None]) -> None:
        self._work, self._abandoned = partial(contextvars.copy_context().run, self._do, work), False

    def take_turn(self) -> None:
        """Run the lane until it gives way or is done, and raise what its work raised."""
        self._has_turn = True
        self._to_lane.put(None)
        while self._has_turn:
            with suppress(Empty):  # A wait without end can miss a signal.
                self._to_caller.get(timeout=0.1)
        error, self._error = self._error, None
        if error and not self._abandoned:
            raise error

    def abandon(self) -> None:
        """After Ctrl-C the lane may still have its turn, and this then waits for its end."""
        self._abandoned = True
        while self.is_busy or self._has_turn:
            self.take_turn()

    def close(self) -> None:
        self._closed = True
        self._to_lane.put(None)
        self._thread.join()

    def keep_pace(self, steps_ahead: int) -> None:
        """Give way until no more than so many of the steps so far are unfinished."""
        if self._stream is None:
            self._give_way()
            return
        self._steps.append(self._stream.record_event())
        while len(self._steps) > steps_ahead:
            step = self._steps.popleft()
            while not step.query():
                self._give_way()

    def _serve(self, threads: int) -> None:
        torch.set_num_threads(threads)  # The number of threads changes the rounding.
        while self._await_turn():
            try:
                if self._work:
                    self._work()
            except BaseException as error:
                self._error = error
            self._work = None
            self._end_turn()

    def _do(self, work: Callable[[], None]) -> None:
        _current.set(self)
        self._steps.clear()
        self._stop_if_abandoned()
        stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with self._generators, stream, watching(lambda *_: self._stop_if_abandoned()):
            try:
                work()
            finally:
                if self._stream:  # Another stream may now reuse what this one has read.
                    self._stream.synchronize()

    def _give_way(self) -> None:
        self._generators.swap()
        self._end_turn()
        self._await_turn()
        self._generators.swap()
        self._stop_if_abandoned()

    def _await_turn(self) -> bool:
        self._to_lane.get()
        while not (self._has_turn or self._closed):
            self._to_lane.get()
        return not self._closed

    def _end_turn(self) -> None:
        self._has_turn = False
        self._to_caller.put(None)

    def _stop_if_abandoned(self) -> None:
        if self._abandoned:
            raise _Abandoned


class _Generators:
    """A second state for each global generator, from which dropout and the like draw."""

    def __init__(self, device: torch.device) -> None:
        self._cpu_state, self._gpu = torch.get_rng_state(), None
        if device.type == "cuda":
            torch.cuda.init()
            self._gpu = torch.cuda.default_generators[device.index]
            self._gpu_state = self._gpu.clone_state()

    def __enter__(self) -> None:
        self.swap()

    def __exit__(self, *_: object) -> None:
        self.swap()

    def swap(self) -> None:
        waiting, self._cpu_state = self._cpu_state, torch.get_rng_state()
        torch.set_rng_state(waiting)
        if self._gpu is not None:
            # By reference: a graph draws from the state that was in place when it was recorded.
            waiting_on_gpu, self._gpu_state = self._gpu_state, self._gpu.graphsafe_get_state()
            self._gpu.graphsafe_set_state(waiting_on_gpu)
