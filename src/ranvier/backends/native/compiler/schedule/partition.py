"""Cutting runs of kernels into chunks that stay in cache and that threads can share.

Neighbouring kernels form one region when each chunk of rows needs only the same chunk of the
kernels before. That is what fuses a softmax, a normalisation or attention: their intermediate
results shrink to one chunk per thread. A chunk holds whole results, so no sum changes its order.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import (
    Block,
    Branch,
    Loop,
    Nest,
    Program,
    Region,
    walk,
)
from ranvier.backends.native.compiler.schedule.views import Buffer, Row, View, along

# In the cycles of `Kernel.cycles`: the least work that pays for a hand-over to another core, and
# the work above which smaller chunks, which even out the threads' loads, cost nothing.
_LEAST_CYCLES = 16_000
_AMPLE_CYCLES = 400_000
_LARGE_CYCLES = 200_000  # A chunk too long for the other threads to wait for.

_CACHED_BYTES = 192 << 10  # What one kernel should touch in one chunk.
_CORE_BYTES = 1 << 20  # About the size of a core's own cache.
_CYCLES_PER_MOVED_BYTE = 2
# Rows over which a product spreads the cost of reading its shared operand: the fewest for the sake
# of the threads, and for that of the cache.
_DOT_ROWS = 64
_AMPLE_DOT_ROWS = 128
_FEW_ROWS = 8
_STREAMED_BYTES_PER_CYCLE = 2
_VECTOR = 16
_MOST_STAGES = 64

_Weigh: TypeAlias = Callable[[Kernel], int]


def partition(program: Program, threads: int) -> None:
    """Replace each run of kernels that is large enough with a region."""
    users: collections.Counter[Buffer] = collections.Counter()
    for instruction in walk(program.body):
        if isinstance(instruction, Branch):
            users[instruction.condition.buffer.storage] += 1
        elif isinstance(instruction, Loop):
            users.update(instruction.reads & {c.current.storage for c in instruction.carries})
        else:
            for buffer in instruction.reads | instruction.writes:
                users[buffer] += 1
                while isinstance(buffer, Row):
                    buffer = buffer.parent.storage
                    users[buffer] += 1
    _partition_block(program.body, threads, users)


def _partition_block(block: Block, threads: int, users: collections.Counter[Buffer]) -> None:
    result: Block = []
    weigh = _weigher(block)
    group = _Group(threads, weigh)
    for instruction in block:
        if isinstance(instruction, Nest):
            is_local = isinstance(instruction, Loop) and _stays_on_one_core(instruction)
            for inner in instruction.blocks:
                _partition_block(inner, 1 if is_local else threads, users)
        if isinstance(instruction, Kernel):
            instruction = _with_best_axis_first(instruction.arranged(), threads, weigh)
            if group.admit(instruction) or group.set_aside(instruction):
                continue
        result += group.finish(users)
        group = _Group(threads, weigh)
        if not (isinstance(instruction, Kernel) and group.admit(instruction)):
            result.append(instruction)
    block[:] = result + group.finish(users)


def _weigher(block: Block) -> _Weigh:
    """The cycles of a kernel of `block`, or those of fetching its weights if that takes longer."""
    weights = {b for each in walk(block) if isinstance(each, Kernel) for b in _thin_weights(each)}
    weights -= {buffer for each in block for buffer in each.writes}
    if sum(buffer.size for buffer in weights) <= _CORE_BYTES:
        return lambda kernel: kernel.cycles

    def weigh(kernel: Kernel) -> int:
        streamed = 0 if weights.isdisjoint(_thin_weights(kernel)) else kernel.bytes
        return max(kernel.cycles, streamed // _STREAMED_BYTES_PER_CYCLE)

    return weigh


def _thin_weights(kernel: Kernel) -> list[Buffer]:
    """The factor with a product's columns, if it serves so few rows that memory sets the pace."""
    if not (kernel.is_dot and kernel.shape and kernel.reduction):
        return []
    if math.prod(kernel.shape[axis] for axis in _row_axes(kernel)) > _FEW_ROWS:
        return []
    panels = [f.view for f in kernel.reduction.factors if f.changes_along(len(kernel.shape) - 1)]
    return [view.buffer.storage for view in panels if view.buffer]


def _stays_on_one_core(loop: Loop) -> bool:
    """Whether threads would spend more on passing the loop's weights about than they save.

    Every thread reads all of a product's right-hand side, and each rewrites a part of it. With few
    rows in a batch, that is slower than one thread wherever the cores share no cache.
    """
    if any(isinstance(instruction, Nest) for instruction in loop.body):
        return False
    kernels = [instruction for instruction in loop.body if isinstance(instruction, Kernel)]
    factors = {v.buffer.storage for k in kernels for v in _shared_factors(k) if v.buffer}
    moved = sum(buffer.size for buffer in factors & {c.current.storage for c in loop.carries})
    cycles = sum(kernel.cycles for kernel in kernels)
    return moved <= _CORE_BYTES and cycles < moved * _CYCLES_PER_MOVED_BYTE


def _shared_factors(kernel: Kernel) -> list[View]:
    """The factors of a product that every chunk of it reads whole."""
    if not (kernel.is_dot and kernel.shape and kernel.reduction):
        return []
    return [factor.view for factor in kernel.reduction.factors if not factor.changes_along(0)]


def _row_axes(kernel: Kernel) -> list[int]:
    """The axes of a product along which the factor that has its columns stays the same."""
    last = len(kernel.shape) - 1
    factors = kernel.reduction.factors if kernel.is_dot and kernel.reduction else []
    panels = [factor for factor in factors if factor.changes_along(last)]
    return [a for a in range(last) if any(not panel.changes_along(a) for panel in panels)]


def _with_best_axis_first(kernel: Kernel, threads: int, weigh: _Weigh) -> Kernel:
    """Chunks run along the first axis. Put another there if that would leave threads idle."""
    free = [axis for axis in range(len(kernel.shape)) if axis not in kernel.ordered]
    if weigh(kernel) < 2 * _LEAST_CYCLES or threads == 1 or not free:
        return kernel

    row_axes = _row_axes(kernel)

    def balance(axis: int) -> float:
        is_last = axis == len(kernel.shape) - 1
        pieces = math.ceil(kernel.shape[axis] / (_VECTOR if is_last else 1))
        if is_last and _thin_weights(kernel):
            pieces = kernel.shape[axis] // (4 * _VECTOR) or 1  # Memory is slow to read in slivers.
        if axis in row_axes and math.prod(kernel.shape[a] for a in row_axes) < 8 * threads:
            pieces = 1  # With so few rows, each thread would read the whole shared operand.
        return min(0.8, pieces / (math.ceil(pieces / threads) * threads))

    best = max(free, key=balance)
    if best == 0:
        return kernel
    if best == len(kernel.shape) - 1:
        # The last axis must stay last for the vectors, so only whole blocks of it move.
        extent = kernel.shape[best]
        widths = (w for w in (4 * _VECTOR, 2 * _VECTOR, _VECTOR) if extent >= w * threads)
        width = next((w for w in widths if extent % w == 0), None)
        if width is None:
            return kernel
        shape = (extent // width, *kernel.shape[:-1], width)
        return kernel.reindex(shape, [(best, width), *along(*range(best + 1))])
    order = [best, *[axis for axis in range(len(kernel.shape)) if axis != best]]
    return kernel.reindex(tuple(kernel.shape[axis] for axis in order), along(*order))


class _Group:
    """Kernels whose first axes divide into `units` parts, none of which needs another."""

    def __init__(self, threads: int, weigh: _Weigh) -> None:
        self.threads, self.weigh = threads, weigh
        self.kernels: list[Kernel] = []
        self.units = 0
        self.cycles = 0
        self.written: set[Buffer] = set()
        # For each buffer, the bytes that the units share out in order, or None if they overlap.
        self.spans: dict[Buffer, int | None] = {}
        # Small kernels that run before and after these, and what the later ones touch.
        self.before: list[Kernel] = []
        self.after: list[Kernel] = []
        self.read_after: set[Buffer] = set()
        self.written_after: set[Buffer] = set()

    def _must_wait(self, kernel: Kernel) -> bool:
        touches_result = not self.written_after.isdisjoint(kernel.reads | kernel.writes)
        return touches_result or not self.read_after.isdisjoint(kernel.writes)

    def set_aside(self, kernel: Kernel) -> bool:
        """Move a small kernel, such as the loss's mean, out of the way so that the run goes on."""
        if self.weigh(kernel) >= _LEAST_CYCLES // 8:
            return False
        is_free = self.written.isdisjoint(kernel.reads) and kernel.writes.isdisjoint(self.spans)
        if is_free and not self._must_wait(kernel):
            self.before.append(kernel)
        else:
            self.after.append(kernel)
            self.read_after |= kernel.reads
            self.written_after |= kernel.writes
        return True

    def admit(self, kernel: Kernel) -> bool:
        """Add `kernel`, if it can run chunk by chunk with the others."""
        is_full = len(self.kernels) == _MOST_STAGES
        if is_full or not kernel.shape or 0 in kernel.ordered or self._must_wait(kernel):
            return False
        units = math.gcd(self.units, kernel.shape[0])
        # Whichever side has more work must keep enough units for the threads.
        needed = kernel.shape[0] if self.weigh(kernel) > self.cycles else self.units
        if units < min(4 * self.threads, needed):
            return False
        spans: dict[Buffer, int | None] = {}
        for step, buffer, view, shape in kernel.accesses():
            span = None if step.is_indirect else _span(view, shape, step.dtype.itemsize)
            earlier = spans.get(buffer, self.spans.get(buffer, span))
            spans[buffer] = span if span == earlier else None
        written = self.written | kernel.writes
        if any(spans[buffer] is None for buffer in written & spans.keys() & self.spans.keys()):
            return False
        self.kernels.append(kernel)
        self.units, self.written, self.cycles = units, written, self.cycles + self.weigh(kernel)
        self.spans.update(spans)
        return True

    def finish(self, users: collections.Counter[Buffer]) -> Block:
        """The region that runs these kernels, or just the kernels if one chunk is best."""
        if parts := self._even_and_odd():
            regions = [each for part in parts for each in self._alone(part, users)]
            return [*self.before, *regions, *self.after]
        size = self._chunk_size() if self.kernels else 0
        if size == self.units:
            return [*self.before, *self.kernels, *self.after]
        inside = collections.Counter(b for k in self.kernels for b in k.reads | k.writes)
        for buffer in self.written & {b for kernel in self.kernels for b in kernel.reads}:
            span = self.spans[buffer]
            is_temporary = buffer.slot is None and not isinstance(buffer, Row)
            if span and is_temporary and inside[buffer] == users[buffer]:
                buffer.is_private, buffer.size = True, span // self.units * size
        rest = self.units % size
        stages = [self._chunk(kernel, size, size) for kernel in self.kernels]
        last = [self._chunk(kernel, size, rest) for kernel in self.kernels if rest]
        is_self_contained = all(self.spans[buffer] for buffer in self.written)
        region = Region(math.ceil(self.units / size), stages, last, is_self_contained)
        return [*self.before, region, *self.after]

    def _even_and_odd(self) -> list[Kernel]:
        """A lone kernel in two parts, if its units are few and large and would leave threads idle.

        Threads share the first part evenly, and the units left over along another axis.
        """
        odd, is_few = self.units % self.threads, self.threads < self.units < 8 * self.threads
        if len(self.kernels) != 1 or not odd or not is_few:
            return []
        (kernel,), even = self.kernels, self.units - odd
        if self.cycles < self.units * _LARGE_CYCLES or kernel.reads & kernel.writes:
            return []
        rest = _with_best_axis_first(kernel.narrow(even, odd).arranged(), self.threads, self.weigh)
        can_share = rest.shape and rest.shape[0] % self.threads == 0
        return [kernel.narrow(0, even), rest] if can_share else []

    def _alone(self, kernel: Kernel, users: collections.Counter[Buffer]) -> Block:
        group = _Group(self.threads, self.weigh)
        return group.finish(users) if group.admit(kernel) else [kernel]

    def _chunk_size(self) -> int:
        """How many units go in one chunk."""
        cycles = self.cycles
        threads = max(1, min(self.threads, cycles // _LEAST_CYCLES))
        wanted = threads * min(4, math.ceil(cycles / threads / _AMPLE_CYCLES)) if threads > 1 else 1
        if len(self.kernels) > 1:
            for_cache = max(kernel.bytes for kernel in self.kernels) // _CACHED_BYTES
            # Products prefer taller chunks, but only many of them keep the threads evenly busy.
            enough = max(8 * threads, self._most_chunks(_AMPLE_DOT_ROWS))
            wanted = max(wanted, min(for_cache, enough))
        most = self._most_chunks(_DOT_ROWS)
        chunks = max(threads, min(wanted, most) // threads * threads)
        size = math.ceil(self.units / chunks)
        if size > 8 * _VECTOR:
            return min(self.units, math.ceil(size / _VECTOR) * _VECTOR)
        # A short last chunk needs kernels of its own, which doubles the time to compile.
        divisors = [n for n in range(size, (size - 1) // 2, -1) if self.units % n == 0]
        even = (n for n in divisors if 3 * n > 2 * size and self.units // n % threads == 0)
        many = (n for n in divisors if self.units // n >= 8 * threads)
        return self._evened(next(even, next(many, size)), threads, most)

    def _evened(self, size: int, threads: int, most: int) -> int:
        """`size`, or a smaller one if the busiest thread then has less to do."""
        most = min(most, self.cycles // _LARGE_CYCLES)
        smaller = [n for n in range(size - 1, 0, -1) if self.units % n == 0]
        sizes = [size, *[n for n in smaller if self.units // n <= most]]
        return min(sizes, key=lambda n: min(self.units, n * math.ceil(self.units / (n * threads))))

    def _most_chunks(self, dot_rows: int) -> int:
        """The number of chunks beyond which one of the larger kernels runs slower."""
        share = self.cycles // (2 * len(self.kernels))
        return min(_most_chunks(k, dot_rows) for k in self.kernels if self.weigh(k) >= share)

    def _chunk(self, kernel: Kernel, size: int, units: int) -> Kernel:
        """`kernel` for `units` of them, where chunks start `size` units apart."""
        rows = kernel.shape[0] // self.units

        def drifting(view: View) -> View:
            is_private = view.buffer is not None and view.buffer.storage.is_private
            return view if is_private else view._replace(drift=view.strides[0] * rows * size)

        shape = (rows * units, *kernel.shape[1:])
        return dataclasses.replace(kernel.map_views(drifting), shape=shape).arranged()


def _span(view: View, shape: tuple[int, ...], item_size: int) -> int | None:
    """The bytes that the first axis covers, if each of its steps keeps to its own stretch."""
    first, last = view.reach((1, *shape[1:]))
    return view.strides[0] * shape[0] * item_size if 0 <= first <= last < view.strides[0] else None


def _most_chunks(kernel: Kernel, dot_rows: int) -> int:
    """The number of chunks beyond which `kernel` runs slower."""
    if len(kernel.shape) == 1 and not (kernel.reduction and kernel.reduction.in_lanes):
        return max(1, kernel.size // _VECTOR) if kernel.cycles > _LEAST_CYCLES else kernel.size
    if shared := _shared_factors(kernel):
        sizes = zip(kernel.shape, shared[0].strides, strict=False)
        rows = math.prod(size for size, stride in sizes if not stride)
        is_cached = shared[0].buffer and shared[0].buffer.storage.size <= _CORE_BYTES // 2
        return rows // (dot_rows if is_cached else 3 * _DOT_ROWS)
    return kernel.shape[0]
