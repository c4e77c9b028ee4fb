"""Finding the operation that made a NaN.

The function runs at full speed, and only its results are looked at. If they hold a NaN, it runs
again on NumPy, one primitive at a time, and each NaN is followed from where it was made. So a NaN
that is made and then discarded, as in the unselected side of a `where`, is never blamed.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranvier.core import devices, dtypes, passes, tracing, tree
from ranvier.core import primitives as p
from ranvier.core.conversion import from_array
from ranvier.core.errors import Error
from ranvier.core.graph import Equation, Graph
from ranvier.core.primitives import control
from ranvier.core.primitives.elementwise import Elementwise
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import flat, graphs, staging
from ranvier.transforms.debug.callbacks import callback
from ranvier.transforms.staging import Function


class NanError(Error, FloatingPointError):
    """A function that `check_nans` watches returned a NaN."""


def check_nans(fn: Function) -> Function:
    """`fn`, but a NaN in its result raises a `FloatingPointError` that says where it was made.

    It works under `jit`. To check a gradient, wrap the gradient: `check_nans(grad(loss))`.

    >>> try:
    ...     rv.debug.check_nans(lambda x: 1 + x / x)(rv.zeros(2))
    ... except FloatingPointError as error:
    ...     print(str(error).partition(" at ")[0])
    The result holds a NaN that comes from div(float32[2], float32[2])
    """

    @staging.wraps("check_nans", fn)
    def checked(*args: Any, **kwargs: Any) -> Tree:
        leaves, structure = tree.flatten((args, kwargs))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor | np.ndarray)]
        operands, kinds, traced = staging.operands_of(tuple([leaves[i] for i in places]), "args")

        def call(*tracers: Tensor) -> Tree:
            args, kwargs = staging.refill(structure, leaves, places, tracers)
            return fn(*args, **kwargs)

        with tracing.recording_lines():
            graph, captured, returned = staging.stage(call, traced, kinds, operands)
        names = ["a tensor that the function closes over"] * len(captured)
        names += [staging.argument_name(structure, place) for place in places]
        results = tracing.evaluate(graph, captured + operands)
        _report_any_nan(results, functools.partial(_blame, graph, names), captured + operands)
        return returned.unflatten(results)

    return checked


def _report_any_nan(results: list[Tensor], report: Function, operands: list[Tensor]) -> None:
    found = p.filled(False, control.FLAG)
    for x in results:
        if dtypes.is_inexact(x.dtype):
            found = found | p.reduce(p.not_(p.eq(x, x)), op="max", axes=tuple(range(x.ndim)))
    if tracing.is_tracing():
        flat.cond(found, lambda: callback(report, *operands) or [], list)
    elif found:
        report(*map(np.asarray, operands))


class _Watched(NamedTuple):
    """A value and, for each element, the number of the cause of its NaN, or `_CLEAN`."""

    value: NDArray[Any]
    causes: NDArray[np.int64]


_CLEAN = np.iinfo(np.int64).max


def _blame(graph: Graph, names: Sequence[str], *arrays: NDArray[Any]) -> None:
    search = _Search()
    with tracing.suspended(), devices.use_backend("numpy"):
        inputs = [search.watch(x, _CLEAN, name) for x, name in zip(arrays, names, strict=True)]
        outputs = search.run(graph, inputs)
    first = min(output.causes.min(initial=_CLEAN) for output in outputs)
    if first == _CLEAN:
        raise NanError(
            "The result holds a NaN, but not when it is computed again on the numpy backend. "
            "Look for a value at the edge of overflow, or of a function's domain."
        )
    raise NanError(f"The result holds a NaN that comes from {search.causes[first]}.")


class _Search:
    """Runs graphs, and numbers the causes of NaNs in the order in which they happen."""

    def __init__(self) -> None:
        self.causes: list[str] = []

    def watch(self, value: NDArray[Any], inherited: Any, cause: str | Equation) -> _Watched:
        """`value`, whose NaNs have the `inherited` causes, or else `cause`."""
        is_nan = value != value
        if (is_nan & (inherited == _CLEAN)).any():
            inherited = np.minimum(inherited, len(self.causes))
            self.causes.append(cause if isinstance(cause, str) else _describe(cause))
        return _Watched(value, np.where(is_nan, inherited, _CLEAN))

    def run(self, graph: Graph, inputs: Sequence[_Watched]) -> list[_Watched]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for equation in passes.needed_equations(graph.equations, graph.outputs, effects=False):
            results = self._apply(equation, [values[var] for var in equation.inputs])
            values.update(zip(equation.outputs, results, strict=True))
        return [values[var] for var in graph.outputs]

    def _apply(self, equation: Equation, operands: list[_Watched]) -> list[_Watched]:
        primitive, params = equation.primitive, equation.params
        if isinstance(primitive, control.Call):
            return self.run(params["body"], operands)
        if primitive is control.barrier:
            return operands
        if primitive is control.cond:
            return self.run(params["if_true" if operands[0].value else "if_false"], operands[1:])
        if primitive is control.while_:
            consts, carry = graphs.cut(operands, params["consts"])
            while self.run(params["test"], consts + carry)[0].value:
                carry = self.run(params["body"], consts + carry)
            return carry
        if primitive is control.scan:
            return self._scan(equation, operands)
        results = primitive.bind([from_array(np.asarray(x.value)) for x in operands], params)
        causes = [x.causes for x in operands]
        inherited: Any
        if primitive is p.select:
            inherited = np.where(operands[0].value, *causes[1:])
        elif isinstance(primitive, Elementwise):
            inherited = functools.reduce(np.minimum, causes)
        else:
            inherited = min([_CLEAN, *[int(part.min(initial=_CLEAN)) for part in causes]])
        return [self.watch(np.asarray(result), inherited, equation) for result in results]

    def _scan(self, equation: Equation, operands: list[_Watched]) -> list[_Watched]:
        params = equation.params
        consts, carry, xs = graphs.cut(operands, params["consts"], params["carries"])
        ys = [
            _Watched(np.empty(var.spec.shape, var.spec.dtype), np.empty(var.spec.shape, np.int64))
            for var in equation.outputs[len(carry) :]
        ]
        for step in range(params["length"])[:: -1 if params["reverse"] else 1]:
            x = [_Watched(value[step, ...], causes[step, ...]) for value, causes in xs]
            carry, rows = graphs.cut(self.run(params["body"], consts + carry + x), len(carry))
            for y, row in zip(ys, rows, strict=True):
                y.value[step], y.causes[step] = row
        return carry + ys


def _describe(equation: Equation) -> str:
    scope, line = equation.origin
    operands = ", ".join([str(var.spec) for var in equation.inputs])
    text = f"{equation.primitive.name}({operands})" if operands else "a constant"
    return text + (f" in {scope}" if scope else "") + (f" at {line}" if line else "")
