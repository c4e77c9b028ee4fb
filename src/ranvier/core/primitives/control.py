"""Primitives that run nested graphs, or call back into Python.

Nested graphs are closed: whatever they use from outside arrives as an operand. The derivative and
batching rules need whole-graph transforms, and so are in `ranvier.transforms`.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core import dtypes
from ranvier.core.errors import BackendError, ShapeError
from ranvier.core.graph import Graph
from ranvier.core.primitive import Primitive, Tangents
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

HostFunction: TypeAlias = Callable[..., Sequence[NDArray[Any]]]

FLAG = Spec((), dtypes.bool_)
_HANDLE = Spec((), dtypes.int64)


class Scan(Primitive):
    """`length` runs of `body`, from `(*consts, *carry, *xs)` to `(*carry, *ys)`.

    `body` takes `(*consts, *carry, *x)` and gives `(*carry, *y)`, where `x` and `y` are rows of
    `xs` and `ys`. With `reverse` it starts at the last row; `ys[i]` always belongs to `xs[i]`.
    """

    def infer(
        self, *operands: Spec, body: Graph, length: int, consts: int, carries: int, reverse: bool
    ) -> list[Spec]:
        def stacked(rows: Sequence[Spec]) -> list[Spec]:
            return [row.with_shape((length, *row.shape)) for row in rows]

        inputs, outputs, fixed = body.input_specs, body.output_specs, consts + carries
        _require("The operands of scan", operands, inputs[:fixed] + stacked(inputs[fixed:]))
        _require("The next carry of scan", outputs[:carries], operands[consts:fixed])
        return outputs[:carries] + stacked(outputs[carries:])


class While(Primitive):
    """The carry after running `body` for as long as `test` holds. Both take `(*consts, *carry)`."""

    def infer(self, *operands: Spec, test: Graph, body: Graph, consts: int) -> list[Spec]:
        for graph in (test, body):
            _require("The operands of while", operands, graph.input_specs)
        _require("The test of while", test.output_specs, [FLAG])
        _require("The next carry of while", body.output_specs, operands[consts:])
        return body.output_specs


class Cond(Primitive):
    """The results of `if_true` or `if_false` on the operands. Only the chosen one runs."""

    def infer(self, pred: Spec, *operands: Spec, if_true: Graph, if_false: Graph) -> list[Spec]:
        for graph in (if_true, if_false):
            _require("The operands of cond", (pred, *operands), [FLAG, *graph.input_specs])
        _require("The results of cond", if_false.output_specs, if_true.output_specs)
        return if_true.output_specs


class Call(Primitive):
    """The results of `body` on the operands. The other parameters matter only to derivatives."""

    def infer(self, *operands: Spec, body: Graph, **_: Any) -> list[Spec]:
        _require(f"The operands of {self.name}", operands, body.input_specs)
        return body.output_specs


class Barrier(Primitive):
    """The operands unchanged. No result is ready before every operand is, or is known to be one."""

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        return operands

    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor], Tangents]:
        return self.bind(primals, params), tangents

    def batch(
        self, operands: Sequence[Tensor], batched: Sequence[bool], params: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor], Sequence[bool]]:
        return self.bind(operands, params), batched


class Callback(Primitive):
    """Calls the function that `handle` names with NumPy arrays. It gives arrays of `results`."""

    has_effects = True

    def infer(self, handle: Spec, *_: Spec, results: tuple[Spec, ...]) -> tuple[Spec, ...]:
        _require("The handle of a callback", [handle], [_HANDLE])
        return results


class Handle(Tensor):
    """A number that names a Python function for as long as this tensor lives.

    A trace captures it like any other tensor, so the function stays out of the graph, and out of
    the compiled code that equal graphs share.
    """

    __slots__ = ("function",)

    def __init__(self, function: HostFunction) -> None:
        number = next(_numbers)
        super().__init__(_HANDLE, np.array(number, dtypes.int64))
        self.function = function
        _handles[number] = self


_numbers = itertools.count()
_handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()

scan = Scan("scan")
while_ = While("while")
cond = Cond("cond")
remat = Call("remat")
custom_vjp = Call("custom_vjp")
barrier = Barrier("barrier")
callback = Callback("callback")


def function_of(number: int) -> HostFunction:
    """The function that a `Handle` with this number names."""
    handle = _handles.get(number)
    if handle is None:
        raise BackendError("A callback outlived the traced function that made it. Trace it again.")
    return handle.function


def _require(what: str, found: Sequence[Spec], expected: Sequence[Spec]) -> None:
    if list(found) != list(expected):
        raise ShapeError(f"{what} must be {list(expected)}, not {list(found)}.")
