"""Showing progress: a line for each epoch and, on a terminal, a bar with the time left."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ranvier.core import lazy
from ranvier.core.errors import printable
from ranvier.train.record import StateRecord

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

_SECONDS_BETWEEN_DRAWS = 0.1
_SECONDS_BETWEEN_PLAIN_LINES = 30.0


class Progress:
    """The display of one run.

    Epochs may take microseconds, so output is flushed, and the bar drawn, ten times a second.
    """

    def __init__(self, epochs: int | None, steps_per_epoch: int | None) -> None:
        self._epochs = epochs
        self._of_epochs = "" if epochs is None else f"/{epochs}"
        self._steps_per_epoch = steps_per_epoch
        self._on_terminal = sys.stdout is not None and sys.stdout.isatty()
        self._lines_above_bar: list[str] = []
        self._bar: Bar | None = None
        self._drawn = self._written = time.perf_counter()
        self._longest_epoch = 0

    def add_epoch(self, epoch: int, steps: int, figures: Mapping[str, float]) -> None:
        """Write the line of an epoch that has ended. It needs no state, so it holds up no call."""
        self._longest_epoch = max(self._longest_epoch, steps)
        self._write(f"epoch {epoch}{self._of_epochs}  {_figures(figures)}")

    def show(self, state: StateRecord) -> None:
        """Bring the display up to date with `state`, if that is due."""
        now = time.perf_counter()
        if now - self._drawn < _SECONDS_BETWEEN_DRAWS:
            return
        self._drawn = now
        if self._on_terminal:
            self._draw_bar(state)
        elif now - self._written >= _SECONDS_BETWEEN_PLAIN_LINES:
            self._write(f"{self._position(state)}  {_figures(state.metrics)}")
        self._flush()

    def hide(self) -> None:
        """Write what is left, and take the bar away."""
        self._flush()
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _write(self, line: str) -> None:
        self._written = time.perf_counter()
        # A metric's name that a log file's code page lacks must not end the run.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        line = line.encode(encoding, "backslashreplace").decode(encoding)
        if self._bar is None:
            print(f"{line}\n", end="")
        else:
            self._lines_above_bar.append(line)

    def _flush(self) -> None:
        if self._bar is not None and self._lines_above_bar:
            self._bar.console.out("\n".join(self._lines_above_bar), highlight=False)
            self._lines_above_bar.clear()
        print(end="", flush=True)

    def _position(self, state: StateRecord) -> str:
        epoch = state.epoch + 1 if state.iteration else max(state.epoch, 1)
        return f"epoch {epoch}{self._of_epochs}  step {state.step}"

    def _draw_bar(self, state: StateRecord) -> None:
        per_epoch = self._steps_per_epoch or self._longest_epoch
        total = self._epochs * per_epoch if self._epochs and per_epoch else None
        done = state.epoch * per_epoch + min(state.iteration, per_epoch)
        position, figures = self._position(state), _figures(state.metrics)
        if self._bar is None:
            self._bar = _new_bar()
            self._task = self._bar.add_task(position, total=total, completed=done, figures=figures)
            self._bar.start()
        else:
            self._bar.update(
                self._task, description=position, total=total, completed=done, figures=figures
            )
            self._bar.refresh()


def _new_bar() -> Bar:
    with lazy.importing():  # It is slow to import, and a short run needs no bar.
        from rich import console, progress, table

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn(
            "{task.fields[figures]}", markup=False, table_column=table.Column(overflow="ellipsis")
        ),
        console=console.Console(emoji=False),
        auto_refresh=False,
        transient=True,
    )


def _figures(metrics: Mapping[str, float]) -> str:
    return printable("  ".join([f"{name} {value:.4g}" for name, value in metrics.items()]))
