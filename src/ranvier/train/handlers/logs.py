"""Logs of the history, in CSV and for TensorBoard.

A log is a view of `state.history`. Each run writes it afresh from the state it starts with and
then appends to it, so wherever the last run was killed no row is doubled or missing. That loses
nothing as long as the history has all that the log held, which is checked first. For the same
reason a write that fails is no cause to stop a run: the next one that works makes up for it.
"""

from __future__ import annotations

import abc
import csv
import dataclasses
import io
import itertools
import os
import struct
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ranvier.core import lazy, tracing
from ranvier.core.errors import ArgumentError, MissingExtraError
from ranvier.storage.atomic import write_atomically
from ranvier.storage.errors import accessing, interpreting, quoted
from ranvier.system.files import delete_unless_open
from ranvier.train.events import OPENED
from ranvier.train.handlers.base import Handler, Listener, Rank, RunContext, at_epoch_end
from ranvier.train.record import StateRecord

Row: TypeAlias = Mapping[str, float]
#: A row as a log keeps it: the text of each figure, by the log's name for it.
Entry: TypeAlias = dict[str, str]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# A write may wait seconds before it fails, so the pause before the next is a multiple of that.
_PAUSE_PER_FAILURE = 10
_SHORTEST_PAUSE = 1.0
_EVENT_FILES = "events.out.tfevents.{}.ranvier"
# A record of an event file is its length, a checksum of that, its bytes, and a checksum of those.
_CHECKSUM_BYTES = 4
_RECORD_HEAD = struct.Struct(f"<Q{_CHECKSUM_BYTES}x")


class LogFile(abc.ABC):
    """A log in one format, as one run writes it."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # A handler may change the working directory.

    @abc.abstractmethod
    def open(self) -> list[Entry] | None:
        """Make sure of the place, and give the epochs logged there, or None if it has no log."""

    @abc.abstractmethod
    def entry(self, row: Row) -> Entry:
        """What `open` would find of `row`."""

    @abc.abstractmethod
    def rewrite(self, history: Sequence[Row]) -> None:
        """Replace what is there."""

    @abc.abstractmethod
    def append(self, state: StateRecord) -> None:
        """Add the epoch that has just ended."""


@dataclasses.dataclass(eq=False, repr=False)
class Log(Handler):
    """Keeps the history at `path`."""

    path: Path
    format: Callable[[Path], LogFile]

    rank = Rank.REPORT

    def attach(self, run: RunContext) -> Iterable[Listener]:
        file = self.format(self.path)
        writer = _Writer(file, self.format)
        run.resources.callback(writer.close)

        def begin(state: StateRecord) -> None:
            with accessing(self.path, "write the log"):
                found = file.open()
            if not run.options.overwrite:
                own = [file.entry(row) for row in state.history[: len(found or ())]]
                self._require_own(found, own, run.is_resumed)
                # A place that has never taken a log is more likely a mistake than busy.
                (writer.update if found or run.is_resumed else writer.write)(state)
            elif run.folder is not None:  # A resume must not find the old log with its checkpoint.
                run.folder.on_superseding.append(writer.update)

        return [Listener(OPENED, begin), *at_epoch_end(writer.update)]

    def _require_own(self, found: list[Entry] | None, own: list[Entry], is_resumed: bool) -> None:
        # A resume from an older checkpoint than the log's last epoch makes the same epochs again.
        if found == own or (found and own and is_resumed and found[: len(own)] == own):
            return
        holds = "something other than a log" if found is None else "epochs that this run lacks"
        raise ArgumentError(
            f"The log {quoted(self.path)} would be lost: it holds {holds}. Give this run a path of "
            "its own, move what is there, or start afresh with overwrite=True."
        )


class _Writer:
    """Keeps one run's log up to date, or catches up once it can."""

    def __init__(self, file: LogFile, format: Callable[[Path], LogFile]) -> None:
        self._file = file
        self._format = format
        #: How many epochs the file holds, or None if it has to be written afresh.
        self._written: int | None = None
        #: The whole history, while the file lacks some of it.
        self._owed: Sequence[Row] | None = None
        self._next_try = 0.0

    def write(self, state: StateRecord) -> None:
        """Bring the file up to `state`, or raise."""
        written, self._written = self._written, None  # A write that fails may leave half a row.
        with accessing(self._file.path, "write the log"):
            if written is None:
                self._file.rewrite(state.history)
            elif written < state.epoch:
                self._file.append(state)
        self._written, self._owed = state.epoch, None

    def update(self, state: StateRecord) -> None:
        """Bring the file up to `state` if that can be done now."""
        started = time.monotonic()
        if started < self._next_try:
            self._owed = state.history
            return
        try:
            self.write(state)
        except OSError as error:
            is_news, self._owed = self._owed is None, state.history
            if (waited := time.monotonic() - started) * _PAUSE_PER_FAILURE > _SHORTEST_PAUSE:
                self._next_try = started + waited * (1 + _PAUSE_PER_FAILURE)
            if is_news:
                _warn(f"{error} The run goes on, and the log gets its epochs once it can.")

    def close(self) -> None:
        """Write what is still owed: to the log, or else beside it."""
        if self._owed is None:
            return
        path = self._file.path
        try:
            self._file.rewrite(self._owed)
        except OSError:
            others = (path.with_name(f"{path.stem}-{n}{path.suffix}") for n in itertools.count(1))
            spare = next(other for other in others if not os.path.lexists(other))
            try:
                self._format(spare).rewrite(self._owed)
                place = quoted(spare)
            except OSError:
                place = "state.history, and in the run's checkpoints if it has any"
            _warn(f"The log {quoted(path)} still cannot be written. All its epochs are in {place}.")


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=tracing.user_level())


class CsvFile(LogFile):
    """A CSV file with a row for each epoch."""

    _columns: dict[str, None]

    def open(self) -> list[Entry] | None:
        if not self.path.is_file():  # It is new, or such as a terminal, with nothing to lose.
            self._touch()
            return []
        with self.path.open(newline="", encoding="utf-8", errors="replace") as file:
            try:
                rows = csv.reader(file)
                first, *names = next(rows, ["epoch"]) or [""]
                cells = list(rows) if first == "epoch" else None
            except csv.Error:
                return None
        if cells is None or any(len(row) > 1 + len(names) for row in cells):
            return None
        return [{n: c for n, c in zip(names, row[1:], strict=False) if c} for row in cells]

    def entry(self, row: Row) -> Entry:
        return {_heading(name): str(value) for name, value in row.items()}

    def rewrite(self, history: Sequence[Row]) -> None:
        self._columns = {name: None for row in history for name in row}
        header = ["epoch", *map(_heading, self._columns)]
        content = _lines([header, *(self._cells(*pair) for pair in enumerate(history, 1))])
        self._touch()
        if self.path.is_file():
            write_atomically(self.path, content)
        else:
            self._add(content)

    def append(self, state: StateRecord) -> None:
        if state.metrics.keys() <= self._columns.keys() and self.path.exists():
            self._add(_lines([self._cells(state.epoch, state.metrics)]))
        else:
            self.rewrite(state.history)

    def _cells(self, epoch: int, row: Row) -> list[object]:
        return [epoch, *(row.get(name, "") for name in self._columns)]

    def _touch(self) -> None:
        """Make the file. If it is locked this fails at once, where replacing it would wait."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._add(b"")

    def _add(self, content: bytes) -> None:
        with self.path.open("ab") as file:
            file.write(content)


def _lines(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _heading(name: str) -> str:
    """`name` as a cell that no reader takes for the first column's, or for a formula."""
    if name == "epoch":
        return "epoch (metric)"
    name = name.encode(errors="replace").decode()
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name


class TensorBoardFolder(LogFile):
    """A folder with an event file, which has a point for each metric and epoch."""

    _file: Path

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # tensorboardX's SummaryWriter queues events for a thread, and a kill loses them.
        try:
            with lazy.importing():
                from tensorboardX.proto.event_pb2 import Event, SessionLog
                from tensorboardX.record_writer import masked_crc32c
                from tensorboardX.summary import scalar
        except ImportError as error:
            raise MissingExtraError.of("Logging to TensorBoard", "tensorboard") from error
        self._event, self._scalar, self._checksum = Event, scalar, masked_crc32c
        self._restart = SessionLog(status=SessionLog.START)  # Makes it drop the points it has.

    def open(self) -> list[Entry] | None:
        self.path.mkdir(parents=True, exist_ok=True)
        epochs: dict[int, Entry] = {}
        for path in self._event_files():
            with interpreting(path):
                for event in map(self._event.FromString, _records(path.read_bytes())):
                    if event.step:
                        epochs.setdefault(event.step, {}).update(_points(event.summary))
        return [epochs.get(epoch, {}) for epoch in range(1, max(epochs, default=0) + 1)]

    def entry(self, row: Row) -> Entry:
        return dict(point for figure in row.items() for point in _points(self._scalar(*figure)))

    def rewrite(self, history: Sequence[Row]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        old = self._event_files()
        # A TensorBoard that is watching moves on only to a file whose name sorts later.
        self._file = self.path / _EVENT_FILES.format(f"{time.time():.6f}")
        start = [{"file_version": "brain.Event:2"}, {"step": 0, "session_log": self._restart}]
        self._write([*start, *(e for pair in enumerate(history, 1) for e in self._events(*pair))])
        for path in old:
            delete_unless_open(path)  # That TensorBoard may still have it.

    def append(self, state: StateRecord) -> None:
        if self._file.exists():
            self._write(self._events(state.epoch, state.metrics))
        else:
            self.rewrite(state.history)

    def _event_files(self) -> list[Path]:
        return sorted(self.path.glob(_EVENT_FILES.format("*")))

    def _events(self, epoch: int, row: Row) -> list[dict[str, object]]:
        return [{"step": epoch, "summary": self._scalar(*figure)} for figure in row.items()]

    def _write(self, events: Iterable[Mapping[str, object]]) -> None:
        """Add records in one write, so that a kill leaves no half of an epoch."""
        parts = []
        for fields in events:
            record = self._event(wall_time=time.time(), **fields).SerializeToString()
            for part in (struct.pack("<Q", len(record)), record):
                parts += [part, struct.pack("<I", self._checksum(part))]
        with self._file.open("ab") as file:
            file.write(b"".join(parts))


def _records(content: bytes) -> Iterator[bytes]:
    """The whole records of an event file. A kill may have cut the last one short."""
    start = 0
    while start + _RECORD_HEAD.size <= len(content):
        (length,) = _RECORD_HEAD.unpack_from(content, start)
        first = start + _RECORD_HEAD.size
        start = first + length + _CHECKSUM_BYTES
        if start <= len(content):
            yield content[first : first + length]


def _points(summary: Any) -> list[tuple[str, str]]:
    return [(value.tag, str(value.simple_value)) for value in summary.value]
