"""Removing copies, by letting a value be written over one that is no longer needed."""

import collections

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
    walk,
)
from ranvier.backends.native.compiler.schedule.views import Buffer, Row, dense


def update_in_place(program: Program) -> None:
    """Give each carry's next value the present one's memory where that is safe, and drop copies."""
    nests = [each for each in walk(program.body) if isinstance(each, Nest)]
    _skip_copies(program.body, set())
    for loop in (nest for nest in nests if isinstance(nest, Loop)):
        uses = _Uses(loop.body)
        for carry in filter(uses.can_overwrite, loop.carries):
            carry.next.alias = carry.current
    for block in (program.body, *[block for nest in nests for block in nest.blocks]):
        block[:] = [each for each in block if (ends := _copied(each)) is None or ends[0] != ends[1]]


def copy_carries(program: Program) -> None:
    """End each loop's body by copying the next values that could not be written in place."""
    for loop in [each for each in walk(program.body) if isinstance(each, Loop)]:
        copies = BlockBuilder()
        for carry in loop.carries:
            if carry.next.alias is None:
                copies.copy(in_buffer(carry.next, carry.spec), carry.current)
        loop.body += copies.block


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
        elif ends := _copied(instruction):
            source, target = ends
            is_local = source.slot is None and not isinstance(source, Row) and source not in outer
            if is_local and users[source][-1] == position == users[target][0]:
                source.alias = target
                users[target] = users[source] + users[target]


class _Uses:
    """When a block first writes each buffer, and when it last reads it."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._first_write: dict[Buffer, int] = {}
        self._last_read: dict[Buffer, int] = {}
        for position, instruction in enumerate(block):
            self._last_read.update(dict.fromkeys(instruction.reads, position))
            for buffer in instruction.writes:
                self._first_write.setdefault(buffer, position)

    def can_overwrite(self, carry: Carry) -> bool:
        """Whether no element of the present value is read after that of the next is written."""
        current = carry.current.storage
        written = self._first_write.get(carry.next, len(self._block))
        read = self._last_read.get(current, -1)
        if read != written:
            return read < written
        both = self._block[read]
        if isinstance(both, Branch):
            is_condition = both.condition.buffer.storage is current
            return not is_condition and all(_Uses(b).can_overwrite(carry) for b in both.blocks)
        if not isinstance(both, Kernel) or both.ordered:
            return False
        touched = {
            (step.is_indirect, view.offset, view.strides)
            for step, buffer, view, _ in both.accesses()
            if buffer in (current, carry.next)
        }
        terms = views_of(both.reduction.steps if both.reduction else ())
        return len(touched) == 1 and not any(
            v.buffer and v.buffer.storage is current for v in terms
        )


def _copied(instruction: Instruction) -> tuple[Buffer, Buffer] | None:
    """The source and the target, if all that `instruction` does is copy one whole buffer."""
    if not isinstance(instruction, Kernel) or [s.op for s in instruction.steps] != [
        "load",
        "store",
    ]:
        return None
    whole = dense(None, instruction.shape)
    for step, buffer, view, _ in instruction.accesses():
        if (
            view._replace(buffer=None) != whole
            or buffer.size != instruction.size * step.dtype.itemsize
        ):
            return None
    source, target = (buffer for _, buffer, _, _ in instruction.accesses())
    return source, target
