"""Logs of the history, in CSV and for TensorBoard.

A log is a view of `state.history`. Each run writes it afresh from the state it starts with and
then appends to it, so wherever the last run was killed no row is doubled or missing.
"""

from __future__ import annotations

import csv
import dataclasses
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ranvier.core.errors import MissingExtraError
from ranvier.storage.errors import accessing
from ranvier.train.events import OPENED, Handler, Listener, Rank, at_epoch_end
from ranvier.train.state import State

if TYPE_CHECKING:
    from ranvier.train.runner import Run

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_EVENT_FILES = "events.out.tfevents.{}.ranvier"


@dataclasses.dataclass(eq=False, repr=False)
class CsvLog(Handler):
    """A CSV file with a row for each epoch."""

    path: Path

    rank = Rank.REPORT

    def attach(self, run: Run) -> Iterable[Listener]:
        columns: dict[str, None] = {}
        path = self.path.absolute()  # A handler may change the working directory.

        def write(mode: str, rows: Iterable[Iterable[object]]) -> None:
            with accessing(self.path, "write the log"):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open(mode, newline="", encoding="utf-8", errors="replace") as file:
                    csv.writer(file).writerows(rows)

        def cells(epoch: int, row: Mapping[str, float]) -> list[object]:
            return [epoch, *(row.get(name, "") for name in columns)]

        def rewrite(state: State) -> None:
            columns.update((name, None) for row in state.history for name in row)
            header = ["epoch", *map(_heading, columns)]
            write("w", [header, *(cells(*pair) for pair in enumerate(state.history, 1))])

        def append(state: State) -> None:
            if state.metrics.keys() <= columns.keys():
                write("a", [cells(state.epoch, state.metrics)])
            else:
                rewrite(state)

        return [Listener(OPENED, rewrite), *at_epoch_end(append)]


def _heading(name: str) -> str:
    """`name` as a cell that no reader takes for the first column's, or for a formula."""
    if name == "epoch":
        return "epoch (metric)"
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name


@dataclasses.dataclass(eq=False, repr=False)
class TensorBoardLog(Handler):
    """A TensorBoard event file with a point for each metric and epoch."""

    folder: Path

    rank = Rank.REPORT

    def attach(self, run: Run) -> Iterable[Listener]:
        # tensorboardX's SummaryWriter queues events for a thread, and a kill loses them.
        try:
            from tensorboardX.proto.event_pb2 import Event, SessionLog
            from tensorboardX.record_writer import RecordWriter
            from tensorboardX.summary import scalar
        except ImportError as error:
            raise MissingExtraError.of("Logging to TensorBoard", "tensorboard") from error

        with accessing(self.folder, "write the log in"):
            self.folder.mkdir(parents=True, exist_ok=True)
            for old in self.folder.glob(_EVENT_FILES.format("*")):
                old.unlink()
            # A TensorBoard that is watching moves on only to a file whose name sorts later.
            name = _EVENT_FILES.format(f"{time.time():.6f}")
            writer = RecordWriter(str(self.folder.absolute() / name))
        run.resources.callback(writer.close)

        def write(events: Iterable[Mapping[str, object]]) -> None:
            with accessing(self.folder, "write the log in"):
                for fields in events:
                    writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
                writer.flush()

        def write_row(epoch: int, row: Mapping[str, float]) -> None:
            write({"step": epoch, "summary": scalar(*figure)} for figure in row.items())

        def rewrite(state: State) -> None:
            restart = SessionLog(status=SessionLog.START)  # Makes it drop the points it has.
            write([{"file_version": "brain.Event:2"}, {"step": 0, "session_log": restart}])
            for epoch, row in enumerate(state.history, 1):
                write_row(epoch, row)

        append = at_epoch_end(lambda state: write_row(state.epoch, state.metrics))
        return [Listener(OPENED, rewrite), *append]
