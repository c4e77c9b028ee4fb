"""The function that runs a whole program: its loops, branches and calls of kernels."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import assert_never

from ranvier.backends.native import abi
from ranvier.backends.native.compiler.emit import processor
from ranvier.backends.native.compiler.emit.loops import emit_loops
from ranvier.backends.native.compiler.emit.matmul import Product
from ranvier.backends.native.compiler.emit.sort import sort_function
from ranvier.backends.native.compiler.emit.steps import WORKSPACE_BYTES, KernelFunction
from ranvier.backends.native.compiler.emit.tiling import is_tiled
from ranvier.backends.native.compiler.ir import Function, Index, Module, Pointer, Value, Variable
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import (
    Block,
    Branch,
    Call,
    Fence,
    HostCall,
    Loop,
    Place,
    Program,
    Region,
    Sort,
)
from ranvier.backends.native.compiler.schedule.views import Buffer, Row, View
from ranvier.backends.native.target import Target
from ranvier.core.dtypes import bool_, int32, int64

# LLVM's time grows faster than a function's length, so longer blocks are split.
_LONGEST_BLOCK = 64


class ProgramCode:
    """The IR of a program. Its `main` takes the table that `layout` describes.

    With `timed`, each call in `timed_work` adds its nanoseconds and a count to two counters.
    """

    def __init__(self, program: Program, target: Target, *, timed: bool = False) -> None:
        self.module = Module(masks_are_slow=target.masks_are_slow)
        self.program, self.target, self.timed = program, target, timed
        self.host_keys: list[str] = []
        self.timed_work: list[tuple[Kernel | Call, Kernel | Call]] = []
        self.is_parallel = False
        self.arena_size = program.arena_size + target.threads * WORKSPACE_BYTES
        self._kernels: dict[object, str] = {}
        # One buffer for each parameter and rough size, which is all that a kernel's code knows.
        self._stand_in = functools.cache(lambda parameter, size: Buffer(size))

        body = _Caller(self)
        body.block(program.body)
        main = Function(self.module, optimize=False)
        table = main.pointer_parameter()
        mode = processor.enter_ieee_mode(main, target)
        main.call(self.module.define(body.function, "program"), table)
        processor.set_mode(main, target, mode)
        self.module.define(main, "main", exported=True)

    def kernel_function(self, kernel: Kernel) -> tuple[str, list[Place]]:
        """The function for `kernel`, and the places to call it with.

        Kernels that differ only in where their data start share one function.
        """
        starts: dict[Buffer, tuple[Buffer, int]] = {}
        places = []
        for step, buffer, view, _ in kernel.accesses():
            if buffer not in starts:
                stand_in = self._stand_in(len(starts), 1 << buffer.size.bit_length() >> 1)
                starts[buffer] = stand_in, view.offset
                places.append(Place(buffer, view.offset * step.dtype.itemsize))

        def relative(view: View) -> View:
            if view.buffer is None:
                return view
            stand_in, start = starts[view.buffer.storage]
            return view._replace(buffer=stand_in, offset=view.offset - start)

        kernel = kernel.map_views(relative)
        key = (kernel.shape, kernel.steps, kernel.reduction, kernel.ordered)
        if key not in self._kernels:
            kernel = kernel.arranged()
            code = KernelFunction(Function(self.module), kernel)
            if is_tiled(kernel):
                Product(code, kernel, self.target).emit()
            else:
                emit_loops(code, kernel, self.target)
            self._kernels[key] = self.module.define(code.function, "kernel")
        return self._kernels[key], places


class _Caller:
    """A function that only finds buffers and makes calls, and so is not worth optimising."""

    def __init__(self, code: ProgramCode) -> None:
        self.code = code
        self.function = Function(code.module, optimize=False)
        self.table = self.function.pointer_parameter()
        self.arena = self.table.load_pointer(abi.ARENA)
        # This thread's private buffers, which its workspace follows.
        self.scratch = self.arena.at(code.program.scratch_offset)
        self._on_stack: dict[Buffer, Pointer] = {}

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

    def block(self, block: Block) -> None:
        if len(block) > _LONGEST_BLOCK:
            length = max(_LONGEST_BLOCK, len(block) // _LONGEST_BLOCK + 1)
            for start in range(0, len(block), length):
                part = _Caller(self.code)
                part.block(block[start : start + length])
                self.function.call(self.code.module.define(part.function, "part"), self.table)
                self._stop_if_failed()
            return
        for instruction in block:
            match instruction:
                case Kernel():
                    self.kernel(instruction, 0, instruction)
                case Region():
                    self._region(instruction)
                case Loop():
                    self._loop(instruction)
                case Branch():
                    buffer, offset = instruction.condition
                    holds = self.address(buffer).at(offset).load(bool_)
                    for condition, branch in zip((holds, ~holds), instruction.blocks, strict=True):
                        with self.function.when(condition):
                            self.block(branch)
                case Sort():
                    sort = sort_function(self.code.module, instruction.rows, instruction.length)
                    with self._timing(instruction, instruction):
                        self.function.call(sort, *self._operands(instruction))
                case HostCall():
                    self._host_call(instruction)
                case Fence():
                    pass
                case _:
                    assert_never(instruction)

    def kernel(self, kernel: Kernel, chunk: Index, row: Kernel) -> None:
        name, places = self.code.kernel_function(kernel)
        pointers = [self.address(buffer).at(offset) for buffer, offset in places]
        with self._timing(kernel, row):
            workspace = self.scratch.at(self.code.program.scratch_size)
            self.function.call(name, *pointers, workspace, chunk)

    def _region(self, region: Region, loop: Loop | None = None) -> None:
        """Run a region once, or each of its chunks for all the rounds of `loop`."""
        code, task = self.code, _Caller(self.code)
        chunk, task.scratch = task.function.index_parameter(), task.function.pointer_parameter()
        whole = region.chunks - bool(region.last)
        if loop:
            task._on_stack[loop.control] = task.function.allocate(int64.itemsize)
        for stages, applies in ((region.stages, chunk < whole), (region.last, chunk >= whole)):
            rounds = task._counting(loop) if loop and stages else contextlib.nullcontext()
            with task.function.when(applies), rounds:
                for stage, row in zip(stages, region.stages, strict=False):
                    task.kernel(stage, chunk, row)
        name = code.module.define(task.function, "task")
        if code.target.threads == 1:
            with self.function.loop(region.chunks) as number:
                self.function.call(name, self.table, number, self.scratch)
            return
        code.is_parallel = True
        self.function.call(
            self.table.load_pointer(abi.SHARE),
            self.table.load_pointer(abi.POOL),
            Pointer(self.function, name),
            self.table,
            region.chunks,
            self.scratch,
            code.program.scratch_size + WORKSPACE_BYTES,
        )

    def _loop(self, loop: Loop) -> None:
        if region := loop.lone_region:
            self._region(region, loop)
        elif loop.length is not None:
            with self._counting(loop):
                self.block(loop.body)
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
        go_on = Variable(function.constant(True, bool_))
        with function.repeat(lambda: go_on.value):
            self.block(loop.test)
            go_on.value = control.load(bool_)
            with function.when(go_on.value):
                self.block(loop.body)

    def _host_call(self, call: HostCall) -> None:
        operands, keys = self._operands(call), self.code.host_keys
        addresses = self.function.allocate(8 * len(operands))
        for place, operand in enumerate(operands):
            addresses.store_pointer(place, operand)
        keys.append(call.key)
        self.arena.store(self.function.index(1))
        with self._timing(call, call):
            host = self.table.load_pointer(abi.HOST)
            self.function.call(host, self.arena, len(keys) - 1, addresses)
        self._stop_if_failed()

    def _stop_if_failed(self) -> None:
        self.function.return_if(self.arena.load(int64) != 0)

    def _operands(self, call: Call) -> list[Pointer]:
        inputs = [self.address(buffer).at(offset) for buffer, offset in call.inputs]
        return inputs + [self.address(buffer) for buffer in call.outputs]

    @contextlib.contextmanager
    def _timing(self, work: Kernel | Call, row: Kernel | Call) -> Iterator[None]:
        """Count the time of `work`, which belongs to the profile's row for `row`."""
        if not self.code.timed:
            yield
            return
        start = self._now()
        yield
        elapsed = self._now() - start
        counters = self.table.load_pointer(abi.COUNTERS).at(2 * len(self.code.timed_work), int64)
        counters.fetch_add(elapsed)
        counters.at(1, int64).fetch_add(1)
        self.code.timed_work.append((work, row))

    def _now(self) -> Value:
        function, moment = self.function, self.function.allocate(16)
        function.module.declare("void", "clock_gettime", ["i32", "ptr"])
        function.call("@clock_gettime", function.constant(time.CLOCK_MONOTONIC, int32), moment)
        return moment.load(int64) * 10**9 + moment.at(1, int64).load(int64)
