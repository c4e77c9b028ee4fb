"""Choosing the code for each kernel, and sharing it between equal ones."""

import functools
from collections.abc import Callable

from ranvier.backends.native.compiler.emit.depthwise import emit_depthwise, is_depthwise
from ranvier.backends.native.compiler.emit.dots import Dots
from ranvier.backends.native.compiler.emit.loops import emit_loops
from ranvier.backends.native.compiler.emit.matmul import Product
from ranvier.backends.native.compiler.emit.steps import KernelFunction
from ranvier.backends.native.compiler.emit.strips import emit_in_strips
from ranvier.backends.native.compiler.emit.tiling import is_tiled
from ranvier.backends.native.compiler.ir import Function, Module
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import Place
from ranvier.backends.native.compiler.schedule.views import Buffer, View
from ranvier.backends.native.target import Target


class Kernels:
    """The kernels' functions in one module. `look` gives the function with which one polls."""

    def __init__(self, module: Module, target: Target, look: Callable[[Kernel], str | None]):
        self.module, self.target, self._look = module, target, look
        self._names: dict[object, str] = {}
        # One buffer for each parameter and rough size, which is all that a kernel's code knows.
        self._stand_in = functools.cache(lambda parameter, size: Buffer(size))

    def function_for(self, kernel: Kernel) -> tuple[str, list[Place]]:
        """The function for `kernel`, and the places to call it with.

        Kernels that differ only in where their data start share one function.
        """
        if kernel.padded:
            function = Function(self.module, optimize=False)
            outer = emit_in_strips(function, kernel, self.function_for, self._look(kernel))
            return self.module.define(function, "strips"), outer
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
        if key not in self._names:
            kernel = kernel.arranged()
            code = KernelFunction(Function(self.module), kernel, self._look(kernel))
            if kernel.reduction and kernel.reduction.dots > 1:
                Dots(code, kernel, self.target).emit()
            elif is_tiled(kernel):
                Product(code, kernel, self.target).emit()
            elif is_depthwise(kernel):
                emit_depthwise(code, kernel, self.target)
            else:
                emit_loops(code, kernel, self.target)
            self._names[key] = self.module.define(code.function, "kernel")
        return self._names[key], places
