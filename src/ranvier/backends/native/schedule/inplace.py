"""Letting a loop's body write each carried value over the previous one, where that is safe."""

from ranvier.backends.native.schedule.builder import BlockBuilder
from ranvier.backends.native.schedule.formula import in_buffer, views_of
from ranvier.backends.native.schedule.kernel import Kernel
from ranvier.backends.native.schedule.program import Carry, Instruction, Loop, Program, walk
from ranvier.backends.native.schedule.views import Buffer


def update_in_place(program: Program) -> None:
    """Give each carry's next value the present one's memory, or else copy it there at the end."""
    for loop in [each for each in walk(program.body) if isinstance(each, Loop)]:
        first_write: dict[Buffer, int] = {}
        last_read: dict[Buffer, int] = {}
        for position, instruction in enumerate(loop.body):
            last_read.update(dict.fromkeys(instruction.reads, position))
            for buffer in instruction.writes:
                first_write.setdefault(buffer, position)
        copies = BlockBuilder()
        for carry in loop.carries:
            written = first_write.get(carry.next, len(loop.body))
            read = last_read.get(carry.current.storage, -1)
            if read < written or (read == written and _reads_as_it_writes(loop.body[read], carry)):
                carry.next.alias = carry.current
            else:
                copies.copy(in_buffer(carry.next, carry.spec), carry.current)
        loop.body[:] = [each for each in loop.body if not _is_idle(each)] + copies.block


def _reads_as_it_writes(instruction: Instruction, carry: Carry) -> bool:
    """Whether each element of the carry is read only just before it is replaced."""
    if not isinstance(instruction, Kernel) or instruction.ordered:
        return False
    touched = [
        (step.is_indirect, view.offset, view.strides)
        for step, buffer, view, _ in instruction.accesses()
        if buffer in (carry.current.storage, carry.next)
    ]
    in_reduction = views_of(instruction.reduction.steps if instruction.reduction else ())
    return len(set(touched)) == 1 and all(v.buffer is not carry.current for v in in_reduction)


def _is_idle(instruction: Instruction) -> bool:
    """Whether it copies elements onto themselves."""
    if not isinstance(instruction, Kernel) or [s.op for s in instruction.steps] != [
        "load",
        "store",
    ]:
        return False
    return len({(buffer, view[1:]) for _, buffer, view, _ in instruction.accesses()}) == 1
