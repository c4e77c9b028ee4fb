"""Removing copies, by letting a value be written over one that is no longer needed."""

import collections
import functools

from ranvier.backends.native.compiler.schedule.builder import BlockBuilder
from ranvier.backends.native.compiler.schedule.formula import in_buffer, views_of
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
    walk,
)
from ranvier.backends.native.compiler.schedule.views import Buffer, Row


def update_in_place(program: Program) -> None:
    """Give each carry's next value the present one's memory where that is safe, and drop copies."""
    nests = [each for each in walk(program.body) if isinstance(each, Nest)]
    _skip_copies(program.body, {carry.next for carry in program.state})
    for block, carries in _carrying(program):
        uses = _Uses(block)
        for carry in [each for each in carries if uses.can_carry(each)]:
            carry.next.alias = carry.current
    for loop in (nest for nest in nests if isinstance(nest, Loop)):
        _share_rows(loop)
    for block in (program.body, *[block for nest in nests for block in nest.blocks]):
        block[:] = [each for each in block if not _copies_to_itself(each)]


def copy_carries(program: Program) -> None:
    """End the program and each loop's body by copying what could not be written in place."""
    for block, carries in _carrying(program):
        copies = BlockBuilder()
        for carry in carries:
            if carry.next.alias is None:
                copies.copy(in_buffer(carry.next, carry.spec), carry.current)
        block += copies.block


def _carrying(program: Program) -> list[tuple[Block, list[Carry]]]:
    """The blocks that replace values, outer ones first. The program is a loop of one round."""
    loops = [(each.body, each.carries) for each in walk(program.body) if isinstance(each, Loop)]
    return [(program.body, program.state), *loops]


def _copies_to_itself(instruction: Instruction) -> bool:
    ends = instruction.copied if isinstance(instruction, Kernel) else None
    return ends is not None and ends[0] is ends[1]


def _skip_copies(block: Block, outer: set[Buffer]) -> None:
    """Where a temporary's last use is to be copied to a new place, make it in that place.

    `outer` has the buffers that matter beyond this block.
    """
    users = collections.defaultdict(list)
    for position, instruction in enumerate(block):
        for buffer in instruction.reads | instruction.writes:
            users[buffer].append(position)
    for position, instruction in enumerate(block):
        if isinstance(instruction, Nest):
            own = {c.next for c in instruction.carries} if isinstance(instruction, Loop) else set()
            touched = instruction.reads | instruction.writes
            shared = {b for b in touched if b in outer or users.get(b) != [position]}
            for inner in instruction.blocks:
                _skip_copies(inner, own | shared)
        uses, joined = None, set[Buffer]()
        for source, target in copies_in(instruction):
            is_local = source.slot is None and not isinstance(source, Row) and source not in outer
            if not (is_local and users[source][-1:] == [position] == users[target][:1]):
                continue
            if isinstance(instruction, Nest):
                uses = uses or _Uses([instruction])  # It stays true of the buffers not `joined`.
                is_older = users[source][0] < position and joined.isdisjoint((source, target))
                if not (is_older and uses.can_overwrite(source, target)):
                    continue
            source.alias = target
            users[target] = users[source] + users[target]
            joined |= {source, target}


def _share_rows(loop: Loop) -> None:
    """Make one buffer of the rows that `loop` reads and writes in the same tensor."""
    first = {row.parent.storage: row for row in reversed(loop.rows)}
    written = loop.inner_writes
    for row in loop.rows:
        if row in written and first[row.parent.storage] is not row:
            row.alias = first[row.parent.storage]


class _Uses:
    """When a block writes each buffer, when it last reads it, and when it last can fail."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._writes: dict[Buffer, list[int]] = {}
        self._last_read: dict[Buffer, int] = {}
        self._last_check = -1
        # A branch may update a thousand tensors, so what it does is worked out once.
        self._inside = functools.cache(lambda nest: [_Uses(inner) for inner in nest.blocks])
        self._copies = functools.cache(
            lambda each: {(a.whole, b.whole) for a, b in copies_in(each)}
        )
        for position, instruction in enumerate(block):
            self._last_read.update(dict.fromkeys(instruction.reads, position))
            for buffer in instruction.writes:
                self._writes.setdefault(buffer, []).append(position)
            if can_fail(instruction):
                self._last_check = position

    def can_carry(self, carry: Carry) -> bool:
        """Whether the next value can and should be written over the present one.

        State that is written whole before a check is worth a copy, which at most doubles the cost
        and lets a failure leave it as it was.
        """
        current = carry.current.storage
        first = self._writes.get(carry.next, [len(self._block)])[0]
        is_early = carry.next.is_state and first <= self._last_check
        if is_early and (current.whole, carry.next) not in self._copies(self._block[first]):
            return False
        return self.can_overwrite(current, carry.next)

    def can_overwrite(self, old: Buffer, new: Buffer) -> bool:
        """Whether no element of `old` is read after that of `new` is written."""
        written, *again = self._writes.get(new, [len(self._block)])
        read = self._last_read.get(old, -1)
        if read < written:
            return True
        both = self._block[written]
        if isinstance(both, Kernel) and not again and both.copied == (old, new):
            return True
        if read > written:
            return False
        if isinstance(both, Branch):
            is_condition = both.condition.buffer.storage is old
            return not is_condition and all(b.can_overwrite(old, new) for b in self._inside(both))
        if isinstance(both, Loop):
            return self._inside(both)[1]._can_overwrite_rows(both.rows, old, new)
        if not isinstance(both, Kernel) or both.ordered:
            return False
        touched = {
            (step.is_indirect, step.dtype.itemsize, view.offset, view.strides)
            for step, buffer, view, _ in both.accesses()
            if buffer in (old, new)
        }
        terms = views_of(both.reduction.steps if both.reduction else ())
        return len(touched) == 1 and not any(v.buffer and v.buffer.storage is old for v in terms)

    def _can_overwrite_rows(self, rows: list[Row], old: Buffer, new: Buffer) -> bool:
        """Whether each round of this loop's body only replaces its own row of `old`."""
        if any(whole in self._last_read or whole in self._writes for whole in (old, new)):
            return False
        match [[row for row in rows if row.parent.storage is whole] for whole in (old, new)]:
            case [[before], [after]] if before.is_dense and before.step == after.step:
                return self.can_overwrite(before, after)
        return False
