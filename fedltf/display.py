"""Render a run's events: a progress bar on a terminal, plain lines anywhere else."""

import sys
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from fedltf_core.events import Event, format_duration, print_plain


class Display:
    """Shows events while it is entered. With `quiet`, only warnings, which go to stderr."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet = quiet
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._animated = sys.stdout.isatty() and not self._console.is_dumb_terminal and not quiet
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.fields[left]}  {task.fields[latest]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
            refresh_per_second=2,
            disable=not self._animated,
        )
        self._task = self._bar.add_task("", total=1, left="", latest="")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._animated:
            self._bar.stop()

    def show(self, event: Event) -> None:
        if event.kind == "warning":
            print(event.plain(), file=sys.stderr, flush=True)
        elif self._animated and event.kind in ("tick", "round"):
            self._move_bar(event)
        elif self._animated:
            self._bar.stop()
            self._console.print(event.plain(), soft_wrap=True)
        elif not self._quiet:
            print_plain(event)

    def show_progress(self, event: Event) -> None:
        """Show an event of a command whose result is its standard output."""
        if event.kind == "tick":
            self.show(event)
        else:
            print(event.plain(), file=sys.stderr, flush=True)

    def _move_bar(self, event: Event) -> None:
        self._bar.start()
        activity, *metrics = event.text.split("  ")
        left = "" if event.seconds_left is None else f"{format_duration(event.seconds_left)} left"
        self._bar.update(self._task, description=activity, completed=event.done, left=left)
        if metrics:
            self._bar.update(self._task, latest=metrics[-1])
