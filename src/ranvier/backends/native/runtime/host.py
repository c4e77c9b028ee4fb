"""The rare primitives that compiled code hands to NumPy, and the errors that stop it."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from ranvier.backends.native import abi
from ranvier.backends.numpy import NumpyBackend
from ranvier.backends.numpy.kernel import Array
from ranvier.core.graph import Equation, Graph
from ranvier.core.spec import Spec
from ranvier.system import c_library

_WORDS = ctypes.POINTER(ctypes.c_size_t)

# It takes over the references, and ctypes then raises the exception.
_restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_size_t] * 3)(
    c_library.address_of(ctypes.pythonapi.PyErr_Restore)
)


class HostCalls:
    """The object that one program calls, with the address of a key's number and the operands'."""

    def __init__(self, graph: Graph, keys: Sequence[str]) -> None:
        self._graph = graph
        self._keys = keys
        self.address = id(self)

    @functools.cached_property
    def _equations(self) -> list[Equation]:
        names = {key.partition("(")[0] for key in self._keys}
        found = {abi.host_key(e): e for e in self._graph.walk() if e.primitive.name in names}
        return [found[key] for key in self._keys]

    def __call__(self, address: int) -> None:
        words = ctypes.cast(address, _WORDS)
        primitive, inputs, outputs, params, _ = self._equations[words[0]]
        arrays = [_array_at(words[i], var.spec) for i, var in enumerate(inputs + outputs, 1)]
        try:
            # The arena is reused, and a user's callback may keep what it is given.
            operands = [array.copy() for array in arrays[: len(inputs)]]
            results = NumpyBackend().run(primitive, operands, params, "native")
            for place, result in enumerate(results, len(inputs)):
                arrays[place][...] = result
        finally:
            arrays.clear()  # A traceback keeps this frame after the arena has been freed.

    def error(self, arena_address: int) -> BaseException:
        """What a host call or a signal's handler raised to stop the run that had this arena."""
        header = ctypes.cast(arena_address, _WORDS)
        try:
            _restore(*[header[word] for word in abi.ERROR])
        except BaseException as error:
            return error
        raise AssertionError("the program stopped with no exception")


def _array_at(address: int, spec: Spec) -> Array:
    memory = (ctypes.c_char * spec.nbytes).from_address(address)
    return np.ndarray(spec.shape, spec.dtype, memoryview(memory))
