"""The rare primitives that compiled code hands to NumPy."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from ranvier.backends.native.system.library import function_address
from ranvier.backends.numpy import NumpyBackend
from ranvier.backends.numpy.kernel import Array
from ranvier.core.errors import BackendError
from ranvier.core.graph import Equation, Graph, params_key
from ranvier.core.spec import Spec

_WORDS = ctypes.POINTER(ctypes.c_uint64)
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, _WORDS)


def host_key(equation: Equation) -> str:
    """A name that finds an equal equation again, when compiled code comes from disk."""
    operands = ", ".join([str(var.spec) for var in equation.inputs])
    return f"{equation.primitive.name}({operands}; {params_key(equation.params)})"


class HostCalls:
    """The function through which one program calls NumPy.

    The program sets a status word before each call, and stops unless the call clears it. So an
    error that strikes anywhere, even outside the `try` below, cannot pass for a result.
    """

    def __init__(self, graph: Graph, keys: Sequence[str]) -> None:
        self._calls = _Calls(graph, keys)
        self._callback = _CALLBACK(self._calls.run)
        self.address = function_address(self._callback)

    def error(self, status_address: int) -> BaseException:
        """Why the run with this status word stopped."""
        lost = BackendError("A compiled function was interrupted while it called into Python.")
        return self._calls.errors.pop(status_address, lost)


class _Calls:
    def __init__(self, graph: Graph, keys: Sequence[str]) -> None:
        self._graph = graph
        self._keys = keys
        self.errors: dict[int, BaseException] = {}

    @functools.cached_property
    def _equations(self) -> list[Equation]:
        names = {key.partition("(")[0] for key in self._keys}
        found = {host_key(e): e for e in self._graph.walk() if e.primitive.name in names}
        return [found[key] for key in self._keys]

    def run(self, status_address: int, index: int, addresses: Sequence[int]) -> None:
        try:
            primitive, inputs, outputs, params, _ = self._equations[index]
            arrays = [_array_at(addresses[i], var.spec) for i, var in enumerate(inputs + outputs)]
            # The arena is reused, and a user's callback may keep what it is given.
            operands = [array.copy() for array in arrays[: len(inputs)]]
            results = NumpyBackend().run(primitive, operands, params, "native")
            for array, result in zip(arrays[len(inputs) :], results, strict=True):
                array[...] = result
            ctypes.c_int64.from_address(status_address).value = 0
        except BaseException as error:
            self.errors[status_address] = error


def _array_at(address: int, spec: Spec) -> Array:
    memory = (ctypes.c_char * spec.nbytes).from_address(address)
    return np.ndarray(spec.shape, spec.dtype, memoryview(memory))
