"""Runs of kernels that are cut along their first axes, so that each chunk goes through them all.

Neighbouring kernels form one region when each chunk of rows needs only the same chunk of the
kernels before. That is what fuses a softmax, a normalisation or attention: their intermediate
results shrink to one chunk per thread.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from ranvier.backends.native.compiler.schedule.formula import views_of
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.partition import cost
from ranvier.backends.native.compiler.schedule.partition.cost import CORE_BYTES, VECTOR
from ranvier.backends.native.compiler.schedule.partition.grid import Plan, chunk_of
from ranvier.backends.native.compiler.schedule.program import Block, Region
from ranvier.backends.native.compiler.schedule.views import Buffer, Row, View
from ranvier.core.spec import Shape

# In the cycles of `Kernel.cycles`: the least work that pays for a hand-over to another core, and
# the work above which smaller chunks, which even out the threads' loads, cost nothing.
LEAST_CYCLES = 16_000
_AMPLE_CYCLES = 400_000
_LARGE_CYCLES = 200_000  # A chunk too long for the other threads to wait for.

_CACHED_BYTES = 192 << 10  # What one kernel should touch in one chunk.
# Rows over which a product spreads the cost of reading its shared operand: the fewest for the sake
# of the threads, and for that of the cache.
_DOT_ROWS = 64
_AMPLE_DOT_ROWS = 128
_MOST_STAGES = 64
_MOST_PIECES = 32
# The least that a chunk has of two kernels between products, if it goes through them in pieces.
_ROWS_TO_DIVIDE = 8
_BYTES_TO_DIVIDE = 2 * CORE_BYTES


class Setting(NamedTuple):
    """What is the same for all the kernels of a block."""

    threads: int
    users: collections.Counter[Buffer]  # How many instructions of the program touch each buffer.
    cached: set[Buffer]  # What every core has in its cache.
    weigh: Callable[[Kernel], int]  # A first guess at a kernel's cycles.


class Run:
    """Kernels whose first axes divide into `units` parts, none of which needs another."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.threads = setting, setting.threads
        self.kernels: list[Kernel] = []
        self.units = 0
        self.cycles = 0
        self.written: set[Buffer] = set()
        # For each buffer, the bytes that the units share out in order, or None if they overlap.
        self.spans: dict[Buffer, int | None] = {}

    def admit(self, kernel: Kernel) -> bool:
        """Add `kernel`, if it can run chunk by chunk with the others."""
        if len(self.kernels) == _MOST_STAGES or not kernel.shape or 0 in kernel.ordered:
            return False
        if _is_flat(kernel) and kernel.reduction and kernel.reduction.is_quantized:
            return False  # A chunk could be one column, and only tiles multiply bytes.
        units, cycles = math.gcd(self.units, kernel.shape[0]), self.setting.weigh(kernel)
        # Whichever side has more work must keep enough units for the threads.
        needed = kernel.shape[0] if cycles > self.cycles else self.units
        is_even = units >= 8 and units % self.threads == 0
        if units < min(4 * self.threads, needed) and not is_even:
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
        self.units, self.written, self.cycles = units, written, self.cycles + cycles
        self.spans.update(spans)
        return True

    @property
    def is_self_contained(self) -> bool:
        """Whether a chunk reads nothing that another writes, however often each of them runs."""
        return all(self.spans[buffer] for buffer in self.written)

    def build(self, size: int) -> Block:
        """The region whose chunks have `size` units, or just the kernels if that is all of them."""
        if size == self.units:
            return [*self.kernels]
        for buffer, span in self._private.items():
            buffer.is_private, buffer.size = True, span // self.units * size

        stages: list[Kernel] = []
        last: list[Kernel] = []
        for _, group in itertools.groupby(self.kernels, lambda k: self._is_divisible(k, size)):
            stretch = list(group)
            pieces, inner = self._pieces(stretch, size), self._only_in(stretch)
            for buffer in inner:
                buffer.size //= pieces
            for chunk, units in ((stages, size), (last, self.units % size)):
                chunk += [
                    self._piece(kernel, size, units, (number, pieces), inner)
                    for number in range(pieces if units else 0)
                    for kernel in stretch
                ]
        return [Region((math.ceil(self.units / size),), stages, last, self.is_self_contained)]

    def _is_divisible(self, kernel: Kernel, size: int) -> bool:
        """Whether it has many rows in a chunk, is no product, and writes them to new memory."""
        if kernel.is_dot or self._shape(kernel, size)[0] < _ROWS_TO_DIVIDE:
            return False
        written = [view.buffer for view in views_of(kernel.stores) if view.buffer]
        return all(b is b.whole and not b.is_state and self.spans[b] for b in written)

    def _pieces(self, stretch: list[Kernel], size: int) -> int:
        """In how many pieces a chunk goes through kernels that lie between products.

        A product wants tall chunks, however wide they are. A softmax of its results does not.
        """
        touched = sorted(kernel.bytes * size // self.units for kernel in stretch)[-2:]
        is_large = len(stretch) > 1 and touched[0] >= _BYTES_TO_DIVIDE
        if not (is_large and self._is_divisible(stretch[0], size)):
            return 1
        most = min(_MOST_PIECES, touched[1] // _CACHED_BYTES)
        common = math.gcd(*[self._shape(k, math.gcd(size, self.units))[0] for k in stretch])
        return max(count for count in range(1, most + 1) if common % count == 0)

    def _piece(
        self, kernel: Kernel, size: int, units: int, piece: tuple[int, int], inner: set[Buffer]
    ) -> Kernel:
        """`kernel` for one of some pieces of a chunk, which all use the same `inner` buffers."""
        (number, pieces), (rows, *others) = piece, self._shape(kernel, units)
        shape = (rows // pieces, *others)

        def moved(view: View) -> View:
            if view.buffer is not None and view.buffer.storage in inner:
                return view
            return view._replace(offset=view.offset + number * shape[0] * view.strides[0])

        kernel, step = kernel.map_views(moved) if number else kernel, self._shape(kernel, size)[0]
        return chunk_of(kernel, [(0, step)], shape)

    def _only_in(self, stretch: list[Kernel]) -> set[Buffer]:
        """The private buffers that no kernel outside `stretch` touches."""
        inside = collections.Counter(b for k in stretch for b in k.reads | k.writes)
        return {b for b in inside if b in self._private and inside[b] == self.setting.users[b]}

    def plan(self, size: int, repeats: int = 1) -> Plan:
        """`build`, with its cost. If its chunks are repeated, they are handed over only once."""
        hand_over = cost.hand_over(math.ceil(self.units / size), self.threads) / repeats
        return Plan(sum(self.shares(size)) + hand_over, lambda: self.build(size))

    def shares(self, size: int) -> list[float]:
        """The cycles that the busiest thread spends in each kernel, with chunks of `size` units."""
        chunks, claim = self.units / size, cost.CLAIM_CYCLES / len(self.kernels)
        stages = [(self._shape(k, size), c) for k, c in zip(self.kernels, self._costs, strict=True)]
        fits = sum(costs.bytes(shape) for shape, costs in stages) <= CORE_BYTES
        rounds, in_turn = cost.rounds(chunks, self.threads), chunks / self.threads if fits else 1
        return [
            rounds * (costs.cycles(shape) - costs.saved(shape, 0, in_turn) + claim)
            for shape, costs in stages
        ]

    def other_sizes(self) -> list[int]:
        """Sizes that give each thread up to eight chunks, or leave some threads out."""
        counts = [self.threads * 8 >> halvings for halvings in range(6)]
        sizes = {math.ceil(self.units / count) for count in counts if count}
        # A chunk of a kernel with one axis must fill its vectors.
        flat = [k.shape[0] // self.units for k in self.kernels if _is_flat(k) and self._is_heavy(k)]
        return sorted(size for size in sizes if all(size * rows >= VECTOR for rows in flat))

    @functools.cached_property
    def _private(self) -> dict[Buffer, int]:
        """The temporaries that live only here, and their spans."""
        inside = collections.Counter(b for k in self.kernels for b in k.reads | k.writes)
        return {
            buffer: span
            for buffer in self.written & {b for kernel in self.kernels for b in kernel.reads}
            if (span := self.spans[buffer]) and buffer.slot is None and not isinstance(buffer, Row)
            if inside[buffer] == self.setting.users[buffer]
        }

    @functools.cached_property
    def _costs(self) -> list[cost.Cost]:
        return cost.stage_costs(self.kernels, self.setting.cached | self._private.keys())

    def _shape(self, kernel: Kernel, units: int) -> Shape:
        return (kernel.shape[0] // self.units * units, *kernel.shape[1:])

    def _is_heavy(self, kernel: Kernel) -> bool:
        return self.setting.weigh(kernel) >= self.cycles // (2 * len(self.kernels))

    def chunk_size(self) -> int:
        """How many units go in one chunk, to suit the cache and a few threads."""
        cycles = self.cycles
        threads = max(1, min(self.threads, cycles // LEAST_CYCLES))
        wanted = threads * min(4, math.ceil(cycles / threads / _AMPLE_CYCLES)) if threads > 1 else 1
        if len(self.kernels) > 1:
            for_cache = max(kernel.bytes for kernel in self.kernels) // _CACHED_BYTES
            # Products prefer taller chunks, but only many of them keep the threads evenly busy.
            enough = max(8 * threads, self._most_chunks(_AMPLE_DOT_ROWS))
            wanted = max(wanted, min(for_cache, enough))
        most = self._most_chunks(_DOT_ROWS)
        chunks = max(threads, min(wanted, most) // threads * threads)
        size = math.ceil(self.units / chunks)
        if size > 8 * VECTOR:
            return min(self.units, math.ceil(size / VECTOR) * VECTOR)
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
        return min(_most_chunks(k, dot_rows) for k in self.kernels if self._is_heavy(k))


def shared_factors(kernel: Kernel) -> list[View]:
    """The factors of a product that every chunk of it reads whole."""
    if not (kernel.is_dot and kernel.shape and kernel.reduction):
        return []
    return [factor.view for factor in kernel.reduction.factors if not factor.changes_along(0)]


def _is_flat(kernel: Kernel) -> bool:
    """Whether its vectors lie along its first axis."""
    return len(kernel.shape) == 1 and not (kernel.reduction and kernel.reduction.in_lanes)


def _span(view: View, shape: tuple[int, ...], item_size: int) -> int | None:
    """The bytes that the first axis covers, if each of its steps keeps to its own stretch."""
    first, last = view.reach((1, *shape[1:]))
    return view.strides[0] * shape[0] * item_size if 0 <= first <= last < view.strides[0] else None


def _most_chunks(kernel: Kernel, dot_rows: int) -> int:
    """The number of chunks beyond which `kernel` runs slower."""
    if _is_flat(kernel):
        return max(1, kernel.size // VECTOR) if kernel.cycles > LEAST_CYCLES else kernel.size
    if shared := shared_factors(kernel):
        sizes = zip(kernel.shape, shared[0].strides, strict=False)
        rows = math.prod(size for size, stride in sizes if not stride)
        is_cached = shared[0].buffer and shared[0].buffer.storage.size <= CORE_BYTES // 2
        return rows // (dot_rows if is_cached else 3 * _DOT_ROWS)
    return kernel.shape[0]
