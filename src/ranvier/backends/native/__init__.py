"""Compiled code for the CPU, made with LLVM. See docs/compiler.md for its stages."""

from collections.abc import Sequence

from ranvier.backends.numpy import NumpyBackend
from ranvier.core import lazy
from ranvier.core.backend import Executable
from ranvier.core.graph import Equation, Graph


class NativeBackend(NumpyBackend):
    """Compiles graphs to machine code. Un-jitted operations run on NumPy, in the same memory.

    LLVM is loaded only when the disk cache cannot stand in for it.
    """

    def compile(self, graph: Graph, device: str) -> Executable:
        with lazy.importing():
            from ranvier.backends.native.runtime.executable import load_or_compile
            from ranvier.backends.native.target import current_target

        return load_or_compile(graph, current_target())

    def with_packing(self, equation: Equation, is_constant: Sequence[bool]) -> Graph | None:
        with lazy.importing():
            from ranvier.backends.native.panels import with_packing
            from ranvier.backends.native.target import current_target

        return with_packing(equation, is_constant, current_target())

    def describe(self) -> dict[str, str]:
        with lazy.importing():
            from ranvier.backends.native.target import current_target

        target = current_target()
        return {
            "CPU target": f"{target.cpu}, {8 * target.vector_bytes}-bit vectors",
            "threads": str(target.threads),
        }
