"""Letting Python handle signals, such as Ctrl-C, while long work runs.

Each thread counts down the estimated cycles of its work. When they run out, it looks whether the
program has been stopped, and the calling thread also reads the clock. Five times a second that one
takes the GIL and runs any handlers that are due. So no handler is installed or replaced, a short
call never takes the GIL, and work that is not `is_long` has no code for any of this.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import assert_never

from ranvier.backends.native import abi
from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.emit import outside
from ranvier.backends.native.compiler.ir import Function, Index, Module, Pointer
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import (
    Block,
    Branch,
    Elimination,
    Fence,
    HostCall,
    Instruction,
    Loop,
    Region,
    Sort,
)
from ranvier.core.dtypes import int64, uint64

# Misses of the cache can make work a thousand times slower than its estimate, so these are small:
# the cycles of long work, those between two looks, and the most that are counted at once.
_LONG_CYCLES = 1 << 20
_CYCLES_PER_LOOK = 1 << 18
PIECE_CYCLES = 1 << 16

_CALL_CYCLES = 16
SORT_CYCLES = 8  # For each element in each pass of a sort.
_PERIOD_NANOSECONDS = 200_000_000

COUNTDOWN_BYTES = abi.ALIGNMENT


def cycles_of(work: Instruction | Block) -> int:
    """A rough cost on one core. A loop with no length is long."""
    match work:
        case list():
            return sum(map(cycles_of, work))
        case Kernel():
            return _CALL_CYCLES + work.cycles
        case Region():
            return work.chunks * cycles_of(list(work.stages))
        case Loop(length=None):
            return _LONG_CYCLES
        case Loop():
            return (work.length or 0) * (1 + cycles_of(work.body))
        case Branch():
            return max(map(cycles_of, work.blocks))
        case Sort():
            return work.rows * work.length * work.length.bit_length() * SORT_CYCLES
        case Elimination():
            return work.cycles
        case HostCall() | Fence():  # Python handles signals as soon as it is called.
            return 0
        case _:
            assert_never(work)


def is_long(work: Instruction | Block) -> bool:
    """Whether `work` has to poll as it goes."""
    return cycles_of(work) >= _LONG_CYCLES


def start(arena: Pointer) -> None:
    """Begin a long program. Its first look sets the time of the first poll."""
    arena.at(abi.NEXT_POLL, int64).store(arena.function.index(0))


class Poll:
    """The polling in one function, which it leaves once the program has been stopped.

    `countdown` is the thread's own, and may start with any value.
    """

    def __init__(self, look: str, arena: Pointer, countdown: Pointer) -> None:
        self.function, self.arena, self.countdown = arena.function, arena, countdown
        self._look = look

    @classmethod
    def from_parameters(cls, function: Function, look: str | None) -> Poll | None:
        """With a `look`, take the arena and the countdown as the next parameters of `function`."""
        if look is None:
            return None
        return cls(look, function.pointer_parameter(), function.pointer_parameter())

    def count(self, cycles: int) -> None:
        """Note work that has been done."""
        left = self.countdown.load(int64) - max(1, min(cycles, _LONG_CYCLES))
        self.countdown.store(left)
        with self.function.when(ir.bitcast(left, uint64) > _CYCLES_PER_LOOK):
            self.look()

    def look(self) -> None:
        """Poll, if it is time to."""
        self.function.call(self._look, self.arena, self.countdown)
        outside.return_if_stopped(self.function, self.arena)

    @contextlib.contextmanager
    def loop(self, stop: int, *, step: int = 1, cycles: float) -> Iterator[Index]:
        """`Function.loop` in pieces, with a count after each. One index stands for `cycles`."""
        length = step * math.ceil(PIECE_CYCLES / (cycles * step))
        with self.function.loop(stop, step=length) as first:
            end = stop if isinstance(first, int) else ir.minimum(first + length, stop)
            with self.function.loop(end, start=first, step=step) as index:
                yield index
            self.count(math.ceil(cycles * min(length, stop)))


def look_function(module: Module, callers_countdown: int) -> str:
    """The function of `(arena, countdown)` that a `Poll` calls, given where the caller's lies."""
    function = Function(module, optimize=False)
    arena, countdown = function.pointer_parameter(), function.pointer_parameter()
    countdown.store(function.index(_CYCLES_PER_LOOK))
    function.return_if(countdown.address != arena.at(callers_countdown).address)
    outside.return_if_stopped(function, arena)
    next_poll = arena.at(abi.NEXT_POLL, int64)
    due, time = next_poll.load(int64), outside.now(function)
    function.return_if(time < due)
    next_poll.store(time + _PERIOD_NANOSECONDS)
    with function.when(due != 0):
        outside.handle_signals(function, arena)
    return module.define(function, "look")
