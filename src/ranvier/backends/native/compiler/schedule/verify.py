"""Checks that a program is sound, which share no reasoning with the stages that made it.

They cannot see offsets that are computed at run time, which `lower_indexed` clamps.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import (
    Block,
    Branch,
    Carry,
    Elimination,
    Fence,
    Loop,
    Nest,
    Program,
    Region,
    Routine,
    walk,
)
from ranvier.backends.native.compiler.schedule.slabs import Slabs
from ranvier.backends.native.compiler.schedule.views import Buffer, Padded, Row


class UnsoundError(AssertionError):
    """A fault in the compiler."""


def verify(program: Program, stage: str) -> None:
    """Raise unless `program`, which `stage` has left, is sound."""
    try:
        _check_program(program)
    except UnsoundError as error:
        error.add_note(f"The stage {stage} left this program, with an {program}")
        raise


def _check_program(program: Program) -> None:
    memory = _Memory(program)
    memory.run(program.body)
    memory.hand_over(program.state, "the end")
    for result in program.results:
        memory.read(_Access.of_whole(result), "the end")
    for instruction in walk(program.body):
        if isinstance(instruction, Kernel):
            _check_kernel(instruction, ())
        elif isinstance(instruction, Region):
            _check_region(instruction, repeats=False)
        elif isinstance(instruction, Loop) and instruction.lone_region:
            _check_region(instruction.lone_region, repeats=True)
    if program.arena_size:
        _Arena(program, program.scratch_offset).run(program.body)


def _require(holds: object, work: object, fault: str) -> None:
    if not holds:
        raise UnsoundError(f"{work} {fault}")


class _Access(NamedTuple):
    """The bytes from `start` to `end` of a buffer, named as it was before any shared its memory."""

    buffer: Buffer
    start: int
    end: int
    is_store: bool = False
    is_indirect: bool = False
    drift: tuple[int, ...] = ()

    @classmethod
    def of_whole(cls, buffer: Buffer) -> _Access:
        return cls(buffer, 0, buffer.size)


def _accesses(kernel: Kernel, chunks: Sequence[range] = ()) -> Iterator[_Access]:
    for step, _, view, shape in kernel.accesses():
        if step.op == "prefetch":  # It never faults, and nothing sees what it finds.
            continue
        assert view.buffer is not None
        (first, last), size = view.reach(shape), step.dtype.itemsize
        for drift, places in zip(view.drift, chunks, strict=False):
            low, high = sorted([drift * places[0], drift * places[-1]])
            first, last = first + low, last + high
        if isinstance(padded := view.buffer, Padded) and padded.is_in_strips:
            _require(kernel.padded is padded, kernel, "uses a padded image that lies nowhere")
            _require(0 <= first <= last < padded.spec.size, kernel, "reaches outside its padding")
            first, last = padded.start, padded.start + math.prod(padded.source_shape) - 1
        start, end, drifts = first * size, (last + 1) * size, tuple(d * size for d in view.drift)
        yield _Access(view.buffer, start, end, step.op == "store", step.is_indirect, drifts)


class _Memory:
    """Follows a program, to see that each read finds the value that was meant for it."""

    def __init__(self, program: Program) -> None:
        self._read_only = set(program.arguments) - {carry.current for carry in program.state}
        self._rounds: dict[Buffer, int] = {}
        # The first and last byte written in each storage, and the buffers that have lain there.
        self._written = {buffer: (0, buffer.size) for buffer in program.arguments}
        self._tenants = collections.defaultdict(
            frozenset, {b: frozenset([b]) for b in self._written}
        )
        self._replaced: set[Buffer] = set()

    def run(self, block: Block) -> None:
        for each in block:
            match each:
                case Kernel():
                    self._kernel(each, list(_accesses(each)))
                case Region():
                    self._region(each)
                case Loop():
                    self._loop(each)
                case Branch():
                    buffer, offset = each.condition
                    self.read(_Access(buffer, offset, offset + 1), each)
                    self._branch(each)
                case Elimination():
                    self._elimination(each)
                case Routine() if not isinstance(each, Fence):
                    for buffer, offset in each.inputs:
                        self.read(_Access(buffer, offset, offset + bool(buffer.size)), each)
                    for buffer in each.outputs:
                        self._write(_Access.of_whole(buffer), each)

    def read(self, access: _Access, work: object) -> None:
        if access.start == access.end:
            return
        storage, start, end = self._locate(access, work)
        first, last = self._written.get(storage, (0, 0))
        is_written = first < last if access.is_indirect else first <= start and end <= last
        _require(is_written, work, "reads what has not been written")
        _require(access.buffer not in self._replaced, work, "reads what has been overwritten")
        self._tenants[access.buffer.storage] |= {access.buffer}

    def hand_over(self, carries: list[Carry], work: object) -> None:
        """Read each next value, unless a region has already copied it, chunk by chunk."""
        for carry in carries:
            if not carry.next.storage.is_private:
                self.read(_Access.of_whole(carry.next), work)

    def _write(self, access: _Access, work: object) -> None:
        storage, start, end = self._locate(access, work)
        _require(storage not in self._read_only, work, "writes to an argument")
        start, end = (0, storage.size) if access.is_indirect else (start, end)
        first, last = self._written.get(storage, (start, end))
        self._written[storage] = min(first, start), max(last, end)
        self._replaced |= self._tenants[access.buffer.storage]
        self._replaced.discard(access.buffer)
        self._tenants[access.buffer.storage] |= {access.buffer}

    def _locate(self, access: _Access, work: object) -> tuple[Buffer, int, int]:
        """The storage, and the bytes of it that are touched in all the rounds of the loops."""
        storage, start, end = access.buffer.storage, access.start, access.end
        while isinstance(storage, Row):
            last = storage.step * (self._rounds[storage.counter] - 1)
            storage, start, end = storage.parent.storage, start + min(last, 0), end + max(last, 0)
        _require(0 <= start <= end <= storage.size, work, "reaches outside its buffer")
        return storage, start, end

    def _kernel(self, kernel: Kernel, accesses: list[_Access]) -> None:
        stores = [access for access in accesses if access.is_store]
        # Along ordered axes, it may read what it has just written.
        for access in stores if kernel.ordered else ():
            if access.buffer.whole in self._written:
                self._write(access, kernel)
        for access in accesses:
            if not access.is_store:
                self.read(access, kernel)
        for access in stores:
            self._write(access, kernel)

    def _region(self, region: Region) -> None:
        whole, inner = region.grid[0] - bool(region.last), [*map(range, region.grid[1:])]
        for place, stage in enumerate(region.stages):
            accesses = list(_accesses(stage, [range(whole), *inner]))
            if region.last:
                accesses += _accesses(region.last[place], [range(whole, whole + 1), *inner])
            self._kernel(stage, accesses)
        for buffer in region.writes:
            if buffer.is_private:
                del self._written[buffer]

    def _elimination(self, work: Elimination) -> None:
        *triangles, (matrices, start) = work.inputs
        scale, rows = work.batch * work.dtype.itemsize, work.layout.rows
        for buffer, offset in triangles:
            self.read(_Access(buffer, offset, offset + scale * Slabs(rows, rows).size), work)
            is_apart = buffer.storage is not matrices.storage
            _require(is_apart, work, "overwrites what it has still to read")
        self.read(_Access(matrices, start, start + scale * work.layout.size), work)
        is_in_place = matrices.storage is work.outputs[0].storage and not start
        _require(is_in_place, work, "does not work in place")
        for buffer in work.outputs:
            self._write(_Access.of_whole(buffer), work)

    def _loop(self, loop: Loop) -> None:
        carried = {carry.current for carry in loop.carries}
        for buffer in carried:
            self.read(_Access.of_whole(buffer), loop)
        older = set().union(*self._tenants.values()) - self._replaced - carried
        self._rounds[loop.control] = loop.length or 0
        self.run(loop.test)
        if loop.length is None:
            self.read(_Access.of_whole(loop.control), loop)
        self.run(loop.body)
        self.hand_over(loop.carries, loop)
        self._replaced -= carried
        for kernel in _kernels([loop]) if older & self._replaced else ():
            for access in _accesses(kernel):  # The next round reads these again.
                if access.buffer in older and not access.is_store:
                    _require(
                        access.buffer not in self._replaced,
                        kernel,
                        "reads what has been overwritten",
                    )

    def _branch(self, branch: Branch) -> None:
        before = self._written.copy(), self._tenants.copy(), self._replaced.copy()
        self.run(branch.if_true)
        written, tenants, replaced = self._written, self._tenants, self._replaced
        self._written, self._tenants, self._replaced = before
        self.run(branch.if_false)
        self._written = {b: span for b, span in self._written.items() if b in written}
        for storage, buffers in tenants.items():
            self._tenants[storage] |= buffers
        self._replaced |= replaced


def _kernels(block: Block) -> Iterator[Kernel]:
    for each in walk(block):
        if isinstance(each, Kernel | Region):
            yield from each.stages if isinstance(each, Region) else [each]


def _check_kernel(kernel: Kernel, grid: Sequence[int]) -> None:
    """No index or chunk writes an element that another, running at once, writes or reads."""
    for step, storage, view, shape in kernel.accesses():
        if step.op != "store":
            continue
        is_shared = not storage.is_private
        ordered = [axis in kernel.ordered for axis in range(len(shape))]
        axes = [*map(_Axis, map(abs, view.strides), shape, ordered)]
        for drift, count in itertools.zip_longest(
            view.drift, grid if is_shared else (), fillvalue=0
        ):
            axes.append(_Axis(abs(drift), count, False))
        _require(
            _are_apart(sorted(a for a in axes if a.size > 1)), kernel, "writes an element twice"
        )
        for reader, other, read, _ in kernel.accesses():
            if other is storage and read.buffer is not view.buffer and reader.op != "prefetch":
                is_same = read._replace(buffer=None) == view._replace(buffer=None)
                _require(is_same, kernel, "overwrites what it has still to read")


class _Axis(NamedTuple):
    stride: int
    size: int
    is_ordered: bool


def _are_apart(axes: Sequence[_Axis]) -> bool:
    """Whether indices that differ along an axis that is not ordered reach different elements."""
    if all(axis.is_ordered for axis in axes):
        return True
    if len(axes) == 1:
        return axes[0].stride > 0
    spans = [axis.stride * (axis.size - 1) for axis in axes]
    for cut in reversed(range(1, len(axes))):
        if sum(spans[:cut]) < math.gcd(*[axis.stride for axis in axes[cut:]]):
            return _are_apart(axes[:cut]) and _are_apart(axes[cut:])
    return False


def _check_region(region: Region, *, repeats: bool) -> None:
    """What passes between stages, or between the rounds of a loop, stays in its own chunk."""
    users = collections.defaultdict(list)
    for stage in region.stages:
        _check_kernel(stage, (region.grid[0] - bool(region.last), *region.grid[1:]))
        for access in _accesses(stage):
            users[access.buffer.storage].append((stage, access))
    for storage in region.writes:
        stages, accesses = zip(*users[storage], strict=True)
        if not storage.is_private and (repeats or len(set(stages)) > 1):
            drift = accesses[0].drift
            is_local = len(drift) == 1 and all(
                not a.is_indirect and a.drift == drift and 0 <= a.start < a.end <= drift[0]
                for a in accesses
            )
            _require(is_local, stages[-1], "touches what another chunk writes")


class _Arena:
    """Follows a program, to see that no temporary is used after another has taken its bytes."""

    def __init__(self, program: Program, size: int, *, private: bool = False) -> None:
        self._program, self._size, self._private = program, size, private
        self._live: set[Buffer] = set()
        self._evicted: set[Buffer] = set()

    def run(self, block: Block) -> None:
        for each in block:
            touched = each.reads | each.writes
            if isinstance(each, Nest):
                # These last from one round to the next.
                kept = touched & self._live
                if isinstance(each, Loop):
                    kept |= {each.control, *[row.whole for row in each.rows]} & touched
                self._use(kept, each)
                for inner in each.blocks:
                    self.run(inner)
                self._use(kept if isinstance(each, Loop) else (), each)
                continue
            self._use(touched, each)
            if isinstance(each, Region):
                _Arena(self._program, self._program.scratch_size, private=True).run([*each.stages])

    def _use(self, buffers: Iterable[Buffer], work: object) -> None:
        temporaries = {
            b
            for b in buffers
            if b.slot is None and not isinstance(b, Row) and b.is_private == self._private
        }
        for new in temporaries - self._live:
            start, end = new.offset, new.offset + new.size
            _require(0 <= start <= end <= self._size, work, "reaches outside the arena")
            under = {b for b in self._live if b.offset < end and start < b.offset + b.size}
            self._evicted |= under
            self._live -= under
            self._live.add(new)
        _require(temporaries.isdisjoint(self._evicted), work, "uses bytes that another buffer has")
