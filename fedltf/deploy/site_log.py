"""Pass on the log of a site's processes, and read from it how the connection stands."""

import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

from fedltf.deploy.state_files import write_state

LOST_REPLY = "Failed to push task output"  # Flower's words, which our worker uses too.
AFTER_CUDA_ERROR = 3  # The worker's exit status.
# Flower's eight lines for each message, which sent.jsonl records better.
_ROUTINE = re.compile(r"INFO\S* ?\S*: +($|\[RUN |Receiv(ing:|ed succ)|Sending:|Sent succ)")
# Lines after which the SuperNode has to start again, and what each means.
_FATAL_LINES = {
    "Failed to activate SuperNode": "The server refused this key. That is usual for a minute "
    "after a crash; otherwise the coordinator has to add it",
    # After a freeze, it would wait for ever for the rest of that reply, and look alive.
    LOST_REPLY: "The SuperNode has lost a reply",
}
_STATES = {
    "SuperNode ID:": "connected",
    "Connection successful": "connected",
    "Connection attempt failed": "unreachable",
}


class SiteLog:
    """Processes write to `pipe`. `fatal` gathers the reasons to start the SuperNode again."""

    def __init__(self, state_file: Path) -> None:
        self.fatal: list[str] = []
        self._state_file, self._state = state_file, ("", "")
        reading, self.pipe = os.pipe()
        threading.Thread(target=self._read, args=(reading,), daemon=True).start()

    def note(self, state: str, reason: str = "") -> None:
        """Record the state of the connection, for `deploy status`."""
        if (state, reason) != self._state:
            self._state = state, reason
            with suppress(OSError):
                write_state(self._state_file, state=state, reason=reason, since=time.time())

    def _read(self, pipe: int) -> None:
        with open(pipe, encoding="utf-8", errors="replace") as lines:
            for line in (each for each in lines if not _ROUTINE.search(each)):
                with suppress(OSError):  # The terminal has been closed.
                    print(line, end="", flush=True)
                self.fatal.extend(why for text, why in _FATAL_LINES.items() if text in line)
                for state in (state for text, state in _STATES.items() if text in line):
                    self.note(state)
