"""Cutting kernels into chunks that stay in cache and that threads can share.

Neighbouring kernels first join into runs, which `rows` cuts along their first axes. Where `cost`
finds that too slow for the threads, a run gets other chunks, or the kernels that lose most by it
leave, each for a `grid` of its own. A chunk holds whole results, so no sum changes its order.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator

from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.partition import cost
from ranvier.backends.native.compiler.schedule.partition.cost import CORE_BYTES, VECTOR
from ranvier.backends.native.compiler.schedule.partition.grid import Plan, plan_grid, quickest
from ranvier.backends.native.compiler.schedule.partition.rows import (
    LEAST_CYCLES,
    Run,
    Setting,
    shared_factors,
)
from ranvier.backends.native.compiler.schedule.program import (
    Block,
    Branch,
    Loop,
    Nest,
    Program,
    walk,
)
from ranvier.backends.native.compiler.schedule.views import Buffer, Row, along

_CYCLES_PER_MOVED_BYTE = 2
_STREAMED_BYTES_PER_CYCLE = 2
# A kernel that takes this many times less than a thread's share of a run may as well run alone.
_NEGLIGIBLE_RATIO = 512

# The model is rough, so a plan of its own must take less than this share of the first one's time.
_WORTHWHILE = 0.95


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
    _partition_block(program.body, threads, users, None)


def _partition_block(
    block: Block, threads: int, users: collections.Counter[Buffer], loop: Loop | None
) -> None:
    cached = cost.kept_by_every_core(loop) if loop else set()
    setting = Setting(threads, users, cached, _weigher(block))
    result: Block = []
    group = _Group(setting)
    for instruction in block:
        if isinstance(instruction, Nest):
            inner_loop = instruction if isinstance(instruction, Loop) else None
            is_local = inner_loop and _stays_on_one_core(inner_loop)
            for inner in instruction.blocks:
                _partition_block(inner, 1 if is_local else threads, users, inner_loop)
        if isinstance(instruction, Kernel):
            instruction = _with_best_axis_first(instruction.arranged(), setting)
            if group.admit(instruction) or group.set_aside(instruction):
                continue
        result += group.finish()
        group = _Group(setting)
        if not isinstance(instruction, Kernel):
            result.append(instruction)
        elif not group.admit(instruction):
            result += _alone(instruction, setting)
    is_whole = len(group.run.kernels) == len(block) and group.run.is_self_contained
    block[:] = result + group.finish((loop.length or 1) if loop and is_whole else 1)


def _weigher(block: Block) -> Callable[[Kernel], int]:
    """The cycles of a kernel of `block`, or those of fetching its weights if that takes longer."""
    weights = {b for each in walk(block) if isinstance(each, Kernel) for b in _thin_weights(each)}
    weights -= {buffer for each in block for buffer in each.writes}
    if sum(buffer.size for buffer in weights) <= CORE_BYTES:
        return lambda kernel: kernel.cycles

    def weigh(kernel: Kernel) -> int:
        streamed = 0 if weights.isdisjoint(_thin_weights(kernel)) else kernel.bytes
        return max(kernel.cycles, streamed // _STREAMED_BYTES_PER_CYCLE)

    return weigh


def _thin_weights(kernel: Kernel) -> list[Buffer]:
    """The panel of a product that has few rows."""
    panel = cost.panel_of(kernel) if cost.has_few_rows(kernel) else None
    return [panel.view.buffer.storage] if panel and panel.view.buffer else []


def _stays_on_one_core(loop: Loop) -> bool:
    """Whether threads would spend more on passing the loop's weights about than they save.

    Every thread reads all of a product's right-hand side, and each rewrites a part of it. With few
    rows in a batch, that is slower than one thread wherever the cores share no cache.
    """
    if any(isinstance(instruction, Nest) for instruction in loop.body):
        return False
    kernels = [instruction for instruction in loop.body if isinstance(instruction, Kernel)]
    factors = {v.buffer.storage for k in kernels for v in shared_factors(k) if v.buffer}
    moved = sum(buffer.size for buffer in factors & {c.current.storage for c in loop.carries})
    cycles = sum(kernel.cycles for kernel in kernels)
    return moved <= CORE_BYTES and cycles < moved * _CYCLES_PER_MOVED_BYTE


def _with_best_axis_first(kernel: Kernel, setting: Setting) -> Kernel:
    """Chunks run along the first axis. Put another there if that would leave threads idle."""
    threads = setting.threads
    free = [axis for axis in range(len(kernel.shape)) if axis not in kernel.ordered]
    if setting.weigh(kernel) < 2 * LEAST_CYCLES or threads == 1 or not free:
        return kernel

    row_axes = cost.row_axes(kernel)

    def balance(axis: int) -> float:
        is_last = axis == len(kernel.shape) - 1
        pieces = math.ceil(kernel.shape[axis] / (VECTOR if is_last else 1))
        if is_last and _thin_weights(kernel):
            pieces = kernel.shape[axis] // (4 * VECTOR) or 1  # Memory is slow to read in slivers.
        if axis in row_axes and math.prod(kernel.shape[a] for a in row_axes) < 8 * threads:
            pieces = 1  # With so few rows, each thread would read the whole shared operand.
        return min(0.8, pieces / (math.ceil(pieces / threads) * threads))

    best = max(free, key=balance)
    if best == 0:
        return kernel
    if best == len(kernel.shape) - 1:
        # The last axis must stay last for the vectors, so only whole blocks of it move.
        extent = kernel.shape[best]
        widths = (w for w in (4 * VECTOR, 2 * VECTOR, VECTOR) if extent >= w * threads)
        width = next((w for w in widths if extent % w == 0), None)
        if width is None:
            return kernel
        shape = (extent // width, *kernel.shape[:-1], width)
        return kernel.reindex(shape, [(best, width), *along(*range(best + 1))])
    order = [best, *[axis for axis in range(len(kernel.shape)) if axis != best]]
    return kernel.reindex(tuple(kernel.shape[axis] for axis in order), along(*order))


class _Deferred:
    """Kernels that have been put off, and what they touch."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self._reads: set[Buffer] = set()
        self._writes: set[Buffer] = set()

    def add(self, kernel: Kernel) -> None:
        self.kernels.append(kernel)
        self._reads |= kernel.reads
        self._writes |= kernel.writes

    def must_precede(self, kernel: Kernel) -> bool:
        touches_result = not self._writes.isdisjoint(kernel.reads | kernel.writes)
        return touches_result or not self._reads.isdisjoint(kernel.writes)


class _Group:
    """A run, and small kernels that have been moved before and after it."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.run = setting, Run(setting)
        self.before: list[Kernel] = []
        self.after = _Deferred()

    def set_aside(self, kernel: Kernel) -> bool:
        """Move a small kernel, such as the loss's mean, out of the way so that the run goes on."""
        run = self.run
        negligible = run.cycles // (run.threads * _NEGLIGIBLE_RATIO)
        if self.setting.weigh(kernel) >= max(LEAST_CYCLES // 8, negligible):
            return False
        is_free = run.written.isdisjoint(kernel.reads) and kernel.writes.isdisjoint(run.spans)
        if is_free and not self.after.must_precede(kernel):
            self.before.append(kernel)
        else:
            self.after.add(kernel)
        return True

    def admit(self, kernel: Kernel) -> bool:
        """Add `kernel` to the run, if it can join."""
        return not self.after.must_precede(kernel) and self.run.admit(kernel)

    def finish(self, repeats: int = 1) -> Block:
        """The instructions for it all. With `repeats`, the run is a whole loop of that length."""
        run = self.run
        if not run.kernels:
            middle: Block = []
        elif run.threads == 1 or run.cycles < LEAST_CYCLES // 16:
            middle = run.build(run.chunk_size())
        else:
            middle = _plan_run(run, repeats).build()
        return [*self.before, *middle, *self.after.kernels]


def _is_worthwhile(cycles: float, first: float, threads: int) -> bool:
    """Whether a plan saves enough. The more threads wait, the less it has to be."""
    least_saving = 2 * LEAST_CYCLES / min(threads, 8)
    return first > LEAST_CYCLES and cycles < min(_WORTHWHILE * first, first - least_saving)


def _alone(kernel: Kernel, setting: Setting) -> Block:
    """The instructions for a kernel that cannot be cut along its first axis."""
    plan = plan_grid(kernel, setting.threads, setting.cached)
    whole = cost.Cost.of(kernel, setting.cached).cycles(kernel.shape)
    return plan.build() if _is_worthwhile(plan.cycles, whole, setting.threads) else [kernel]


def _plan_run(run: Run, repeats: int = 1) -> Plan:
    """The run as `rows` would cut it, unless there is a much quicker way."""
    first = run.plan(run.chunk_size(), repeats)
    if not _is_worthwhile(sum(run.shares(run.units)) / run.threads, first.cycles, run.threads):
        return first
    size = min(run.other_sizes() or [run.units], key=lambda size: run.plan(size, repeats).cycles)
    # Threads that each take a chunk through a whole loop never wait for one another.
    apart = [] if repeats > 1 and run.units >= run.threads else _plan_apart(run, size)
    best = quickest(first, run.plan(size, repeats), *apart)
    return best if _is_worthwhile(best.cycles, first.cycles, run.threads) else first


def _plan_apart(run: Run, size: int) -> list[Plan]:
    """Plans in which some kernels leave the run, each for a grid of its own.

    In one they are those that chunks of `size` cost more than a region would. In the other they are
    those whose short first axes keep the chunks few.
    """
    setting, threads = run.setting, run.threads
    grid = functools.cache(lambda kernel: plan_grid(kernel, threads, setting.cached))
    if len(run.kernels) == 1:
        return [grid(run.kernels[0])]
    hand_over = cost.hand_over(threads, threads)
    losing = {
        kernel
        for kernel, share in zip(run.kernels, run.shares(size), strict=True)
        if share > 2 * hand_over + kernel.cycles / threads
        and share > hand_over + grid(kernel).cycles
    }
    short = {kernel for kernel in run.kernels if kernel.shape[0] < threads}
    plans = []
    for leaving in [losing] if short in (losing, set(run.kernels)) else [losing, short]:
        parts: list[Plan] = []
        for staying, left in _without(run.kernels, leaving) if leaving else ():
            parts += [*map(_plan_run, _runs(staying, setting)), *map(grid, left)]
        plans += [Plan.in_turn(parts)] if parts else []
    return plans


def _without(
    kernels: list[Kernel], leaving: set[Kernel]
) -> Iterator[tuple[list[Kernel], list[Kernel]]]:
    """Stretches of the kernels that stay, each with those that leave and can wait for its end."""
    staying: list[Kernel] = []
    left = _Deferred()
    for kernel in kernels:
        if kernel in leaving:
            left.add(kernel)
            continue
        if left.must_precede(kernel):
            yield staying, left.kernels
            staying, left = [], _Deferred()
        staying.append(kernel)
    yield staying, left.kernels


def _runs(kernels: Iterable[Kernel], setting: Setting) -> Iterator[Run]:
    """Kernels from one run, in runs of their own."""
    run = Run(setting)
    for kernel in kernels:
        if not run.admit(kernel):
            yield run
            run = Run(setting)
            run.admit(kernel)
    if run.kernels:
        yield run
