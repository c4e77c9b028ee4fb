"""What a source has given a run, in a few numbers an epoch, for a resume to compare.

Checkpoints hold these checksums, so how they are made is part of the file format. It is integer
arithmetic on bytes, which every CPU does alike. A source's own arithmetic may round otherwise on
another machine, and for that case each first batch also has a sketch that rounding hardly moves.
"""

from __future__ import annotations

import array
import enum
import functools
import platform
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ranvier.core import devices, tree
from ranvier.core.contents import host_values
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.storage.arrays import Array, memory_of

# A CRC of a large batch takes about as long as a step on it, and two sums take a fifth of that.
_FOLDED_FROM = 1 << 15
_WORDS_IN_A_ROW = 509  # A prime, so that the rows of a batch do not line up with these.
_SAMPLES = 1024
_ROUNDING = 1e-4


class After(enum.IntEnum):
    """What came after the last batch that an epoch used. Asking changes some sources."""

    NOT_ASKED = 0
    BATCH = 1
    END = 2


class Reading(NamedTuple):
    """One epoch's reading of a source."""

    used: int = 0
    after: int = After.NOT_ASKED
    #: The checksums of the first batch and of all of them.
    first: int = 0
    whole: int = 0
    #: A checksum of what decides how the source's own arithmetic rounds.
    machine: int = 0
    #: A weighted sum of a sample of the first batch's values, and the norm of its terms.
    sketch: float = 0.0
    scale: float = 0.0

    def is_rounded_from(self, other: Reading) -> bool:
        """Whether the first batches differ, by no more than two machines may round apart."""
        is_close = abs(self.sketch - other.sketch) <= _ROUNDING * min(self.scale, other.scale)
        return self.machine != other.machine and self.first != other.first and is_close


class Start(NamedTuple):
    """Where a source was first opened: the arguments of `Feed.go_to`."""

    epoch: int
    iteration: int
    position: int


class SourceRecord(NamedTuple):
    """A source's passes up to some state. The last is unfinished if that is in mid-epoch."""

    start: Start
    passes: list[Reading]
    #: If only the first process's rows were read: how many there were, and their devices each.
    share: tuple[int, int] | None
    #: Whether the first batch was asked for before the run's first step.
    early: bool

    def to_tree(self) -> dict[str, Any]:
        """This record as a file holds it."""
        passes = np.array(self.passes, np.float64)
        return {
            "start": list(self.start),
            "passes": passes,
            "share": self.share,
            "early": self.early,
        }

    @classmethod
    def from_tree(cls, data: Mapping[str, Any]) -> SourceRecord:
        """The inverse of `to_tree`. Data that describes no record raises a built-in error."""
        start, share = data["start"], data["share"]
        passes = [Reading._make([*map(int, row[:5]), *row[5:]]) for row in data["passes"].tolist()]
        counts = [*start, *(n - 1 for n in share or ()), *(n for row in passes for n in row[:5])]
        if not passes or not all(type(count) is int and 0 <= count < 1 << 62 for count in counts):
            raise ValueError("its record of a source is not made of counts")
        return cls(Start(*start), passes, share and (share[0], share[1]), bool(data["early"]))


class Ledger:
    """Keeps the record of one source while a feed reads it."""

    # The pass that is open: as it was after its first batch, and how far it has come.
    _opening: Reading
    _used: int
    _after: int
    #: One for each of its steps: after an error, the state to save may be any of theirs.
    _checksums: array.array[int]

    def __init__(self, share: tuple[int, int] | None = None) -> None:
        self._share = share
        self._start: Start | None = None
        self._early = False
        self._finished: list[Reading] = []
        self._types: tuple[object, ...] = ()
        self._header = b""
        self._take_up(Reading())

    @classmethod
    def continuing(cls, record: SourceRecord) -> Ledger:
        """The ledger that has just given `record`."""
        ledger = cls(record.share)
        ledger._start, ledger._finished = record.start, record.passes[:-1]
        ledger._early = record.early
        ledger._take_up(record.passes[-1])
        return ledger

    @property
    def current(self) -> Reading:
        """The pass that was opened last, as far as it has come."""
        return self._opening._replace(used=self._used, after=self._after, whole=self._checksums[-1])

    def open(self, epoch: int, iteration: int, position: int) -> None:
        """Note that the source is opened for an epoch, or for the rest of the last one."""
        if self._start is None:
            self._start = Start(epoch, iteration, position)
        elif epoch > self._start.epoch + len(self._finished):
            self._finished.append(self.current)
            self._take_up(Reading())

    def mark_if_early(self) -> None:
        """Note that the run is about to take its first step."""
        self._early |= self._start is not None and not (self._finished or self._used)

    def ask(self, found: bool) -> None:
        """Note that the source was asked for a batch, and whether it had one."""
        self._after = After.BATCH if found else After.END

    def add(self, tensors: list[Tensor], structure: Structure) -> None:
        """Note that a step has used this batch."""
        types = (structure, *[tensor.spec for tensor in tensors])
        if types != self._types:
            self._types, self._header = types, _described(tensors, structure)
        checksum = zlib.crc32(self._header, self._checksums[-1])
        for tensor in tensors:
            values = np.ascontiguousarray(host_values(tensor))
            buffer: Any = values if values.nbytes < _FOLDED_FROM else _fold(values)
            checksum = zlib.crc32(buffer, checksum)
        if not self._used:
            machine = _machine(devices.default_device())
            self._opening = Reading(
                1, After.NOT_ASKED, checksum, checksum, machine, *_sketch(tensors)
            )
        self._used += 1
        self._after = After.NOT_ASKED
        self._checksums.append(checksum)

    def whole(self) -> SourceRecord | None:
        """The record of all that has been read."""
        passes = [*self._finished, self.current]
        return self._start and SourceRecord(self._start, passes, self._share, self._early)

    def up_to(self, epoch: int, iteration: int) -> SourceRecord | None:
        """The record as it was at that point of the run, which the feed may since have passed."""
        record = self.whole()
        if record is None:
            return None
        passes = record.passes[: max(epoch - record.start.epoch, 0)]
        used = iteration - (record.start.iteration if epoch == record.start.epoch else 0)
        if used > 0:
            checksum = self._checksums[used - self._used - 1]
            passes.append(self._opening._replace(used=used, after=After.NOT_ASKED, whole=checksum))
        elif record.early and not passes:
            passes.append(Reading(after=After.BATCH))
        return record._replace(passes=passes) if passes else None

    def _take_up(self, reading: Reading) -> None:
        self._opening, self._used, self._after = reading, reading.used, reading.after
        self._checksums = array.array("Q", [reading.whole])


@functools.cache
def _machine(device: str) -> int:
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found")
    system = platform.system(), platform.machine()
    return zlib.crc32(ascii((system, np.__version__, extensions, device)).encode())


def _sketch(tensors: list[Tensor]) -> tuple[float, float]:
    samples = [np.asarray(t).ravel()[:: t.size // _SAMPLES | 1].real.astype(float) for t in tensors]
    values = np.concatenate([np.zeros(0), *samples])
    values[~(abs(values) < 1e100)] = 0  # NaN too. The squares of the rest cannot overflow.
    terms = values * (np.arange(len(values)) * 97 % 251 - 125.5)
    with np.errstate(under="ignore"):
        return float(terms.sum()), float(np.sqrt(np.square(terms).sum()))


def _described(tensors: list[Tensor], structure: Structure) -> bytes:
    paths = tree.flatten_with_paths(structure.unflatten(tensors))[0]
    leaves = zip(paths, tensors, strict=True)
    return ascii([("/".join(map(str, p)), t.dtype.name, t.shape) for p, t in leaves]).encode()


def _fold(values: Array) -> bytes:
    """The sums of each row and each column of a table of the values' words, and what is left."""
    memory = memory_of(values)
    words = len(memory) // (8 * _WORDS_IN_A_ROW) * _WORDS_IN_A_ROW
    table = np.frombuffer(memory, np.uint64, words).reshape(-1, _WORDS_IN_A_ROW)
    return b"".join([table.sum(axis=0).data, table.sum(axis=1).data, memory[8 * words :]])
