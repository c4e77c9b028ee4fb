"""Merging kernels that walk the same elements, so that values pass between them in registers.

This is what gives a matrix product its bias, activation or optimizer update as an epilogue.
Only kernels move, so everything with an effect keeps its order.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection

from ranvier.backends.native.compiler.schedule.formula import StepList, needed_steps, views_of
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import (
    Block,
    Branch,
    Carry,
    Instruction,
    Loop,
    Nest,
    Program,
    can_fail,
    copies_in,
)
from ranvier.backends.native.compiler.schedule.tile_epilogue import with_epilogue
from ranvier.backends.native.compiler.schedule.views import Buffer, Row, View, along
from ranvier.core.spec import Shape

_MOST_STEPS = 96

# Delaying a kernel keeps its inputs alive. Past this size, that needs a result to match.
_LARGE_INPUTS = 1 << 20
# Past this size, they are not kept for the sake of an epilogue that comes much later either.
_LARGE_OPERANDS = 4 << 20


def fuse(program: Program) -> None:
    """Merge the kernels of each block, and drop the stores that then have no reader."""
    _fuse_block(program.body, program.state)
    _drop_dead_stores(program.body, {carry.next for carry in program.state})


def _fuse_block(block: Block, carries: Collection[Carry]) -> None:
    order = _Order(carries)
    for position, instruction in enumerate(block):
        if isinstance(instruction, Nest):
            for inner in instruction.blocks:
                _fuse_block(inner, instruction.carries if isinstance(instruction, Loop) else ())
        order.add(instruction, position)
    block[:] = order.instructions()


class _Node:
    """An instruction, with those that must run before and after it."""

    def __init__(self, instruction: Instruction, position: int) -> None:
        self.instruction = instruction
        self.position = position
        self.before: set[_Node] = set()
        self.after: set[_Node] = set()
        self.merged_into: _Node | None = None

    @property
    def current(self) -> _Node:
        node = self
        while node.merged_into is not None:
            node = node.merged_into
        return node


class _Order:
    """A block's instructions so far, in an order that respects their dependencies."""

    def __init__(self, carries: Collection[Carry]) -> None:
        self._current = {carry.current for carry in carries}
        self._carried = {carry.next for carry in carries}
        self._nodes: list[_Node] = []
        self._writer: dict[Buffer, _Node] = {}
        self._readers: dict[Buffer, list[_Node]] = collections.defaultdict(list)
        self._last_scalar: _Node | None = None
        self._last_check: _Node | None = None

    def instructions(self) -> Block:
        alive = [node for node in self._nodes if node.merged_into is None]
        return [node.instruction for node in sorted(alive, key=lambda node: node.position)]

    def add(self, instruction: Instruction, position: int) -> None:
        node = _Node(instruction, position)
        reads, writes = instruction.reads, instruction.writes
        earlier = [self._writer[buffer] for buffer in reads | writes if buffer in self._writer]
        earlier += [reader for buffer in writes for reader in self._readers.pop(buffer, ())]
        # A copy can be dropped only if nothing reads its source afterwards.
        for source, _ in copies_in(instruction):
            earlier += self._readers[source]
        if self._last_check is not None and any(buffer.is_state for buffer in writes):
            earlier.append(self._last_check)
        if can_fail(instruction):
            self._last_check = node
        node.before = {other.current for other in earlier}
        for other in node.before:
            other.after.add(node)
        for buffer in reads:
            self._readers[buffer].append(node)
        self._writer.update(dict.fromkeys(writes, node))
        self._nodes.append(node)
        if isinstance(instruction, Kernel):
            while any(self._absorb(node, other) for other in self._candidates(node)):
                pass
            merged = node.instruction
            if isinstance(merged, Kernel) and merged.size == 1 and merged.reduction is None:
                self._last_scalar = node
                # One that waits only for a check follows it at once, in time for any epilogue.
                latest = max(node.before, key=lambda other: other.position, default=None)
                if latest is not None and isinstance(latest.instruction, Branch):
                    node.position = latest.position

    def _candidates(self, node: _Node) -> list[_Node]:
        """Its producers, and for a scalar kernel the latest other one, to save a call."""
        found = set(node.before)
        if self._last_scalar is not None and self._last_scalar.current.position < node.position:
            found.add(self._last_scalar.current)
        return sorted(found, key=lambda other: -other.position)

    def _absorb(self, node: _Node, earlier: _Node) -> bool:
        """Merge `earlier` into `node`, if they fit and either can move to the other's position."""
        first, second = earlier.instruction, node.instruction
        if not (isinstance(first, Kernel) and isinstance(second, Kernel)):
            return False
        if first.size != second.size and not _has_tiles(first):
            return False
        if second.reduction and second.size == 1:
            return False  # Scalars that others need would have to wait for this reduction.
        if self._would_wait_with_much(first, second):
            return False
        can_rise = all(other.position <= earlier.position for other in node.before)
        # Of those at one position `node` runs last, so what waits for it must have a later one.
        soonest = min((other.position for other in earlier.after - {node}), default=math.inf)
        can_rise = can_rise and soonest > earlier.position
        can_sink = soonest > node.position and not _holds_much(first)
        merged = _merge(first, second) if can_rise or can_sink else None
        if merged is None:
            return False
        # A loop's next value is best written late, when the present one has no readers left.
        if can_rise and not (can_sink and not second.writes.isdisjoint(self._carried)):
            node.position = earlier.position
        node.instruction, earlier.merged_into = merged, node
        for other in earlier.before:
            other.after.remove(earlier)
            other.after.add(node)
        for other in earlier.after - {node}:
            other.before.remove(earlier)
            other.before.add(node)
        node.before = (node.before | earlier.before) - {earlier}
        node.after = (node.after | earlier.after) - {node}
        return True

    def _would_wait_with_much(self, first: Kernel, second: Kernel) -> bool:
        """Whether `second` starts the update of a carried value, from a result of large operands.

        Updates come last. A weight's gradient can wait for that in far less memory than the
        activations that it is made from.
        """
        if first.reduction is None or self._current.isdisjoint(second.reads):
            return False
        held = sum(buffer.size for buffer in first.reads - self._current if buffer.slot is None)
        written = sum(buffer.size for buffer in first.writes)
        return held > max(_LARGE_OPERANDS, 4 * written)


def _holds_much(kernel: Kernel) -> bool:
    written = sum(buffer.size for buffer in kernel.writes)
    return sum(buffer.size for buffer in kernel.reads) > max(_LARGE_INPUTS, 4 * written)


def _merge(first: Kernel, second: Kernel) -> Kernel | None:
    """One kernel that does the work of both, if `second` reads each element as it is written."""
    if _has_tiles(first):
        return with_epilogue(first, second)
    if (
        not (_is_regular(first) and _is_regular(second))
        or (first.reduction and second.reduction)
        or len(first.steps) + len(second.steps) > _MOST_STEPS
        or not first.reads.isdisjoint(second.writes)
    ):
        return None
    written = first.writes
    links = [view for step, buffer, view, _ in second.accesses() if buffer in written]
    direct = views_of(step for step in second.steps if step.op == "load" and not step.is_indirect)
    if links != [view for view in direct if view.buffer in written]:
        return None
    if links:
        source = next(view for view in views_of(first.stores) if view.buffer is links[0].buffer)
        first, second = first.arranged(source), second.arranged(links[0])
    elif first.size == 1 and not (_passes_state(first) or _passes_state(second)):
        first, second = first.arranged(), second.arranged()
    else:
        return None
    shape = _common_shape(first.shape, second.shape)
    if shape is None:
        return None
    host, guest = (second, first) if second.reduction else (first, second)
    first, second = _refined(first, shape), _refined(second, shape)
    steps = StepList()
    places = steps.extend(first.steps)
    stored = {step.view: places[step.operands[0]] for step in first.stores}
    if any(view.buffer in written and view not in stored for view in views_of(second.steps)):
        return None
    steps.extend(second.steps, stored)
    reduction = first.reduction or second.reduction
    merged = Kernel(shape, steps.finish(), reduction, (), host.scope or guest.scope)
    return merged if _is_worthwhile(merged, host, guest) else None


def _passes_state(kernel: Kernel) -> bool:
    """Whether it is a copy of state, which `inplace` can drop only while it stands alone."""
    return kernel.copied is not None and kernel.copied[1].is_state


def _has_tiles(kernel: Kernel) -> bool:
    """Whether each index has several dots, and stores several results."""
    return kernel.reduction is not None and kernel.reduction.dots > 1


def _is_regular(kernel: Kernel) -> bool:
    """Whether each index writes a place of its own, known in advance, and just once."""
    if _has_tiles(kernel):
        return False
    return not kernel.ordered and not any(store.is_indirect for store in kernel.stores)


def _is_worthwhile(merged: Kernel, host: Kernel, guest: Kernel) -> bool:
    """Whether `guest`'s work is as fast inside `host` as alone, and does not slow `host`."""
    if merged.reduction is None or merged.size == 1:
        return True
    if merged.reduction.in_lanes:  # These finish one result at a time, with no vectors.
        return all(step.cost <= 2 for step in guest.steps)
    tiles = zip(merged.shape[:-3:-1], host.shape[:-3:-1], (32, 16), strict=False)
    is_contiguous = all(view.strides[-1] in (0, 1) for view in views_of(merged.steps))
    return is_contiguous and all(new >= min(old, enough) for new, old, enough in tiles)


def _common_shape(first: Shape, second: Shape) -> Shape | None:
    """The shape that splitting axes of either can reach, if there is one."""
    cuts = sorted({math.prod(s[axis:]) for s in (first, second) for axis in range(len(s) + 1)})
    if any(outer % inner for inner, outer in itertools.pairwise(cuts)):
        return None
    return tuple(outer // inner for inner, outer in itertools.pairwise(cuts))[::-1]


def _refined(kernel: Kernel, shape: Shape) -> Kernel:
    axes, axis, factor = along(), len(kernel.shape) - 1, 1
    for size in reversed(shape):
        axes.insert(0, (axis, factor))
        factor *= size
        if factor == kernel.shape[axis]:
            axis, factor = axis - 1, 1
    return kernel.reindex(shape, axes)


def _drop_dead_stores(block: Block, needed: set[Buffer]) -> None:
    """Remove what writes a temporary that nothing later reads. Adds the reads to `needed`."""
    kept: Block = []
    for instruction in reversed(block):
        if isinstance(instruction, Kernel):
            pruned = _without_dead_steps(instruction, needed)
            if pruned is None:
                continue
            instruction = pruned
        elif isinstance(instruction, Nest):
            if isinstance(instruction, Loop):
                needed.update([instruction.control, *[carry.next for carry in instruction.carries]])
            for inner in instruction.blocks:
                _drop_dead_stores(inner, needed)
        needed.update(instruction.reads)
        kept.append(instruction)
    block[:] = kept[::-1]


def _without_dead_steps(kernel: Kernel, needed: set[Buffer]) -> Kernel | None:
    def is_wanted(view: View | None) -> bool:
        buffer = view.buffer if view else None
        return not buffer or isinstance(buffer, Row) or buffer.slot is not None or buffer in needed

    live = {i for i, step in enumerate(kernel.steps) if step.op == "store" and is_wanted(step.view)}
    steps, _ = needed_steps(kernel.steps, live)
    reduction = kernel.reduction if any(step.op == "total" for step in steps) else None
    return dataclasses.replace(kernel, steps=steps, reduction=reduction) if steps else None
