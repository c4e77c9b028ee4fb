"""The function that runs a whole program: its loops, branches and calls of kernels."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import assert_never

from ranvier.backends.native import abi
from ranvier.backends.native.compiler.emit import elimination, outside, polling, processor
from ranvier.backends.native.compiler.emit.blocks import unravel
from ranvier.backends.native.compiler.emit.kernels import Kernels
from ranvier.backends.native.compiler.emit.polling import Poll, cycles_of, is_long
from ranvier.backends.native.compiler.emit.sort import sort_function
from ranvier.backends.native.compiler.emit.steps import WORKSPACE_BYTES, grid_rank
from ranvier.backends.native.compiler.ir import Function, Index, Module, Pointer, Variable
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import (
    Block,
    Branch,
    Elimination,
    Fence,
    HostCall,
    Instruction,
    Loop,
    Program,
    Region,
    Routine,
    Sort,
)
from ranvier.backends.native.compiler.schedule.views import Buffer, Row
from ranvier.backends.native.target import Target
from ranvier.core.dtypes import bool_, int64

# LLVM's time grows faster than a function's length, so longer blocks are split.
_LONGEST_BLOCK = 64


class ProgramCode:
    """The IR of a program. Its `main` takes the table that `abi` describes.

    With `timed`, each call in `timed_work` adds its nanoseconds and a count to two counters.
    """

    def __init__(self, program: Program, target: Target, *, timed: bool = False) -> None:
        self.module = Module(masks_are_slow=target.masks_are_slow, has_fma=target.has_fma)
        self.program, self.target, self.timed = program, target, timed
        self.host_keys: list[str] = []
        self.timed_work: list[tuple[Kernel | Routine, Kernel | Routine]] = []
        self.is_parallel = False
        # Each thread has its private buffers, then its countdown, its workspace and its strip.
        extra = polling.COUNTDOWN_BYTES + WORKSPACE_BYTES + program.strip_size
        self.thread_size = program.scratch_size + extra
        self.arena_size = program.arena_size + target.threads * extra
        self.state = {carry.current for carry in program.state}
        self.kernels = Kernels(self.module, target, self.look_function)

        body = _Caller(self)
        body.note_written(False)
        if is_long(program.body):
            polling.start(body.arena)
        body.block(program.body, is_long(program.body))
        main = Function(self.module, optimize=False)
        table = main.pointer_parameter()
        mode = processor.enter_ieee_mode(main, target)
        main.call(self.module.define(body.function, "program"), table)
        processor.set_mode(main, target, mode)
        self.module.define(main, "main", exported=True)

    def look_function(self, work: Instruction) -> str | None:
        """The function with which `work` polls, if it is long."""
        return self.look if is_long(work) else None

    @functools.cached_property
    def look(self) -> str:
        """The function that a `Poll` calls."""
        program = self.program
        return polling.look_function(self.module, program.scratch_offset + program.scratch_size)

    @functools.cached_property
    def call_host(self) -> str:
        """The function of `(table, words)` that passes the address of `words` to Python."""
        caller = _Caller(self)
        words, host = caller.function.pointer_parameter(), caller.table.load_pointer(abi.HOST)
        outside.call_python(caller.function, caller.arena, host, words.address)
        return self.module.define(caller.function, "host")


class _Caller:
    """A function that only finds buffers and makes calls, and so is not worth optimising."""

    def __init__(self, code: ProgramCode) -> None:
        self.code = code
        self.function = Function(code.module, optimize=False)
        self.table = self.function.pointer_parameter()
        self.arena = self.table.load_pointer(abi.ARENA)
        self.scratch = self.arena.at(code.program.scratch_offset)  # This thread's part.
        self._on_stack: dict[Buffer, Pointer] = {}

    @property
    def poll(self) -> Poll:
        return Poll(self.code.look, self.arena, self.scratch.at(self.code.program.scratch_size))

    @property
    def workspace(self) -> Pointer:
        return self.scratch.at(self.code.program.scratch_size + polling.COUNTDOWN_BYTES)

    def note_written(self, is_written: bool) -> None:
        self.arena.at(abi.WRITTEN, int64).store(self.function.index(int(is_written)))

    def address(self, buffer: Buffer) -> Pointer:
        buffer = buffer.storage
        if buffer in self._on_stack:
            return self._on_stack[buffer]
        if isinstance(buffer, Row):
            count = self.address(buffer.counter).load(int64)
            return self.address(buffer.parent).at(count * buffer.step)
        if buffer.slot is not None:
            return self.table.load_pointer(abi.TENSORS + buffer.slot)
        return (self.scratch if buffer.is_private else self.arena).at(buffer.offset)

    def block(self, block: Block, polls: bool, uncounted: int = 0) -> None:
        """Run `block`. If it `polls`, it counts its cycles, and `uncounted` more."""
        if len(block) > _LONGEST_BLOCK:
            length = max(_LONGEST_BLOCK, len(block) // _LONGEST_BLOCK + 1)
            for start in range(0, len(block), length):
                part = _Caller(self.code)
                part.block(block[start : start + length], polls, 0 if start else uncounted)
                self.function.call(self.code.module.define(part.function, "part"), self.table)
                self._return_if_stopped()
            return
        unwritten = self.code.state
        for instruction in block:
            if unwritten and _overwrites(instruction, unwritten):
                self.note_written(True)
                unwritten = set()
            self._instruction(instruction)
            if polls:
                uncounted = self._count(instruction, uncounted)
        if polls and uncounted:
            self.poll.count(uncounted)

    def _instruction(self, instruction: Instruction) -> None:
        match instruction:
            case Kernel():
                self.kernel(instruction, [], instruction)
            case Region():
                self._region(instruction)
            case Loop():
                self._loop(instruction)
            case Branch():
                buffer, offset = instruction.condition
                holds = self.address(buffer).at(offset).load(bool_)
                for condition, branch in zip((holds, ~holds), instruction.blocks, strict=True):
                    with self.function.when(condition):
                        self.block(branch, is_long(instruction))
            case Sort():
                look = self.code.look_function(instruction)
                sort = sort_function(self.code.module, instruction.rows, instruction.length, look)
                self._call(sort, self._operands(instruction), instruction, instruction)
            case Elimination():
                self._elimination(instruction)
            case HostCall():
                self._host_call(instruction)
            case Fence():
                pass
            case _:
                assert_never(instruction)

    def _count(self, done: Instruction, uncounted: int) -> int:
        """Count `done` with the `uncounted` cycles before it, or give their sum to count later."""
        uncounted += 0 if is_long(done) else cycles_of(done)
        if uncounted < polling.PIECE_CYCLES:
            return uncounted
        self.poll.count(uncounted)
        return 0

    def kernel(self, kernel: Kernel, chunk: list[Index], profile_row: Kernel) -> None:
        name, places = self.code.kernels.function_for(kernel)
        pointers = [self.address(buffer).at(offset) for buffer, offset in places]
        self._call(
            name, [*pointers, self.workspace, *chunk[: grid_rank(kernel)]], kernel, profile_row
        )

    def _call(
        self,
        name: str,
        arguments: Sequence[Pointer | Index],
        work: Kernel | Sort | Elimination,
        profile_row: Kernel | Routine,
    ) -> None:
        extra = [self.arena, self.poll.countdown] if is_long(work) else []
        with self._timing(work, profile_row):
            self.function.call(name, *arguments, *extra)
        if extra:  # What it left unwritten may be offsets, which nothing may then follow.
            self._return_if_stopped()

    def _region(self, region: Region, loop: Loop | None = None) -> None:
        """Run a region once, or each of its chunks for all the rounds of `loop`."""
        polls = is_long(loop or region)
        self._share(_Caller(self.code).task(region, loop, polls), region.chunks, polls)

    def _elimination(self, work: Elimination) -> None:
        code, task, polls = self.code, _Caller(self.code), is_long(work)
        name = elimination.chunk_function(code.kernels, work, code.look_function(work))
        chunk, task.scratch = task.function.index_parameter(), task.function.pointer_parameter()
        if polls:
            task._return_if_stopped()
        task._call(name, [*task._operands(work), task.workspace, chunk], work, work)
        with self.function.loop(work.rounds) as count:
            if work.rounds > 1:
                self.address(work.outputs[-1]).store(self.function.index(count))
            self._share(task.function, elimination.chunks_of(work), polls)

    def _share(self, task: Function, chunks: int, polls: bool) -> None:
        """Have the threads call `task(table, chunk, scratch)` for each chunk."""
        code, define = self.code, self.code.module.define
        if code.target.threads == 1 or chunks == 1:
            with self.function.loop(chunks) as number:
                self.function.call(define(task, "task"), self.table, number, self.scratch)
        else:
            code.is_parallel = True
            wait = _Caller(code)
            if polls:
                wait.poll.look()
            self.function.call(
                self.table.load_pointer(abi.SHARE),
                self.table.load_pointer(abi.POOL),
                Pointer(self.function, define(task, "task", by_address=True)),
                Pointer(self.function, define(wait.function, "wait", by_address=True)),
                self.table,
                chunks,
                self.scratch,
                code.thread_size,
            )
        if polls:
            self._return_if_stopped()

    def task(self, region: Region, loop: Loop | None, polls: bool) -> Function:
        """Make this the function of `(table, chunk, scratch)` that runs one chunk."""
        function = self.function
        chunk, self.scratch = function.index_parameter(), function.pointer_parameter()
        whole, place = region.whole_chunks, unravel(chunk, region.grid)
        if loop:
            self._on_stack[loop.control] = function.allocate(int64.itemsize)
        if polls:
            self._return_if_stopped()
        for stages, applies in ((region.stages, chunk < whole), (region.last, chunk >= whole)):
            rounds = self._counting(loop) if loop and stages else contextlib.nullcontext()
            with function.when(applies), rounds:
                uncounted = 0
                for stage, profile_row in zip(stages, region.stages, strict=False):
                    self.kernel(stage, place, profile_row)
                    uncounted = self._count(stage, uncounted) if polls else 0
                if uncounted:
                    self.poll.count(uncounted)
        return function

    def _loop(self, loop: Loop) -> None:
        if region := loop.lone_region:
            self._region(region, loop)
        elif loop.length is not None:
            with self._counting(loop):
                self.block(loop.body, is_long(loop), 1)
        else:
            self._while(loop)

    @contextlib.contextmanager
    def _counting(self, loop: Loop) -> Iterator[None]:
        assert loop.length is not None
        with self.function.loop(loop.length) as count:
            place = loop.length - 1 - count if loop.reverse else count
            self.address(loop.control).store(self.function.index(place))
            yield

    def _while(self, loop: Loop) -> None:
        function, control = self.function, self.address(loop.control)
        go_on, test_polls = Variable(function.constant(True, bool_)), is_long(loop.test)
        with function.repeat(lambda: go_on.value):
            self.block(loop.test, test_polls)
            go_on.value = control.load(bool_)
            with function.when(go_on.value):
                self.block(loop.body, True, 1 if test_polls else 1 + cycles_of(loop.test))

    def _host_call(self, call: HostCall) -> None:
        operands, keys = self._operands(call), self.code.host_keys
        words = self.function.allocate(8 * (1 + len(operands)))
        words.store(self.function.index(len(keys)))
        keys.append(call.key)
        for place, operand in enumerate(operands, 1):
            words.store_pointer(place, operand)
        with self._timing(call, call):
            self.function.call(self.code.call_host, self.table, words)
        self._return_if_stopped()

    def _return_if_stopped(self) -> None:
        outside.return_if_stopped(self.function, self.arena)

    def _operands(self, call: Routine) -> list[Pointer]:
        inputs = [self.address(buffer).at(offset) for buffer, offset in call.inputs]
        return inputs + [self.address(buffer) for buffer in call.outputs]

    @contextlib.contextmanager
    def _timing(self, work: Kernel | Routine, profile_row: Kernel | Routine) -> Iterator[None]:
        """Count the time of `work`, which a profile lists under `profile_row`."""
        if not self.code.timed:
            yield
            return
        start = outside.now(self.function)
        yield
        elapsed = outside.now(self.function) - start
        counters = self.table.load_pointer(abi.COUNTERS).at(2 * len(self.code.timed_work), int64)
        counters.fetch_add(elapsed)
        counters.at(1, int64).fetch_add(1)
        self.code.timed_work.append((work, profile_row))


def _overwrites(instruction: Instruction, state: set[Buffer]) -> bool:
    """Whether `instruction` itself, and not a block that it runs, writes to `state`."""
    if isinstance(instruction, Loop) and instruction.lone_region:
        instruction = instruction.lone_region
    if isinstance(instruction, Loop | Branch | Fence):
        return False
    return any(buffer.whole in state for buffer in instruction.writes)
