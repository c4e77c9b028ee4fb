"""Giving each temporary buffer its place in one arena. Those never alive together share bytes."""

import bisect
import collections

from ranvier.backends.native.abi import ALIGNMENT
from ranvier.backends.native.compiler.schedule.program import (
    Block,
    Branch,
    Loop,
    Program,
    Region,
    walk,
)
from ranvier.backends.native.compiler.schedule.views import Buffer, Row

# The arena's first line holds the words that `abi` describes.
_HEADER = ALIGNMENT
# From this size on, an arena is worth a second plan, in which the large buffers choose first.
_LARGE_ARENA = 64 << 20
_LARGE_BUFFER = 1 << 19


def plan_arena(program: Program, threads: int) -> None:
    """Set each temporary's offset, and the program's sizes."""
    lives = _Lives()
    lives.note_block(program.body)
    program.scratch_offset = lives.place(private=False, start=_HEADER)
    for region in walk(program.body):
        if isinstance(region, Region):
            lives = _Lives()
            lives.note_block(list(region.stages))
            program.scratch_size = max(program.scratch_size, lives.place(private=True, start=0))
    program.arena_size = program.scratch_offset + threads * program.scratch_size


class _Lives:
    """The first and last moment at which each buffer is in use."""

    def __init__(self) -> None:
        self.now = 0
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}

    def note(self, buffers: set[Buffer]) -> None:
        self.now += 1
        for buffer in sorted(buffers, key=lambda buffer: buffer.serial):
            self.first.setdefault(buffer, self.now)
            self.last[buffer] = self.now

    def note_block(self, block: Block) -> None:
        for instruction in block:
            if not isinstance(instruction, Loop | Branch):
                self.note(instruction.reads | instruction.writes)
                continue
            # A loop's next round needs again what the last one read, so whatever is older than
            # the loop lives to its end. So do the tensors that it fills a row at a time.
            touched = instruction.reads | instruction.writes
            inner = {b for each in instruction.blocks for i in each for b in i.reads | i.writes}
            outer = {buffer for buffer in touched if buffer in self.first or buffer not in inner}
            self.note(outer)
            for nested in instruction.blocks:
                self.note_block(nested)
            self.note(outer | ({instruction.control} if isinstance(instruction, Loop) else set()))

    def place(self, *, private: bool, start: int) -> int:
        """Give each buffer its offset, and return the bytes needed."""
        buffers = [
            buffer
            for buffer in self.first
            if buffer.slot is None and not isinstance(buffer, Row) and buffer.is_private == private
        ]
        top = self._in_turn(buffers, start)
        if top < _LARGE_ARENA:
            return top
        middle = self._in_turn([each for each in buffers if each.size < _LARGE_BUFFER], start)
        end = self._largest_first([each for each in buffers if each.size >= _LARGE_BUFFER], middle)
        return end if end < top else self._in_turn(buffers, start)

    def _largest_first(self, buffers: list[Buffer], start: int) -> int:
        """Give each the lowest place that is free all its life."""
        placed: list[tuple[int, int, int, int]] = []  # Start, end, first and last moment, in order.
        for buffer in sorted(buffers, key=lambda buffer: -buffer.size):
            first, last, size = self.first[buffer], self.last[buffer], _padded(buffer)
            buffer.offset = start
            for begin, end, born, dead in placed:
                if born <= last and first <= dead:
                    if buffer.offset + size <= begin:
                        break
                    buffer.offset = max(buffer.offset, end)
            bisect.insort(placed, (buffer.offset, buffer.offset + size, first, last))
        return max((end for _, end, _, _ in placed), default=start)

    def _in_turn(self, buffers: list[Buffer], start: int) -> int:
        """Give each, as it is first used, the smallest gap that holds it."""
        dying = collections.deque(sorted(buffers, key=self.last.__getitem__))
        gaps: list[tuple[int, int]] = []  # Start and end, in order.
        top = start
        for buffer in buffers:
            while self.last[dying[0]] < self.first[buffer]:
                _release(gaps, dying.popleft())
            size = _padded(buffer)
            fitting = [gap for gap in gaps if gap[1] - gap[0] >= size]
            if fitting:
                gap = min(fitting, key=lambda gap: gap[1] - gap[0])
                buffer.offset, place = gap[0], gaps.index(gap)
                gaps[place : place + 1] = (
                    [(gap[0] + size, gap[1])] if gap[0] + size < gap[1] else []
                )
            else:
                buffer.offset = gaps.pop()[0] if gaps and gaps[-1][1] == top else top
                top = buffer.offset + size
        return top


def _padded(buffer: Buffer) -> int:
    return max(1, -(-buffer.size // ALIGNMENT)) * ALIGNMENT


def _release(gaps: list[tuple[int, int]], buffer: Buffer) -> None:
    start, end = buffer.offset, buffer.offset + _padded(buffer)
    place = bisect.bisect(gaps, (start, end))
    if place < len(gaps) and gaps[place][0] == end:
        end = gaps.pop(place)[1]
    if place and gaps[place - 1][1] == start:
        place -= 1
        start = gaps.pop(place)[0]
    gaps.insert(place, (start, end))
