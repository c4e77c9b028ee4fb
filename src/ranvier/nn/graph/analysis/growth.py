"""Comparing the traces of a function at two sizes of an axis, to learn whether it may be padded.

`mixing` follows values. A size is no value: Python reads it, and leaves only a number in the graph,
as in `x / len(x)`. So the two graphs must be the same but for their shapes, and no operation may
run along the axis that grew. Where they are not, these functions raise `MixingError`.
"""

from __future__ import annotations

import numpy as np

from ranvier.core import passes
from ranvier.core import primitives as p
from ranvier.core.graph import Equation, Graph, Var, nested_graphs, params_key
from ranvier.core.primitives import control
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Traced, Tracer
from ranvier.nn.graph.analysis import mixing
from ranvier.nn.graph.analysis.mixing import MixingError

_CODE = "its Python code"
_SIZES = ("shape", "spec", "size")
#: What an axis of a few steps may need more or fewer of.
MOVES = (p.slice_, p.reshape, p.broadcast)


def compare_rows(small: Traced, large: Traced) -> None:
    """Raise unless no row learns how many rows there are, or which one it is."""
    _Comparison(None).traces(small, large)


def follow_rows(small: Traced, large: Traced, axes: int) -> tuple[Graph, list[mixing.Axes | None]]:
    """After `compare_rows`: the large graph, and where its inputs' first `axes` lie in outputs."""
    compare_rows(small, large)
    graph = without_checks(large.graph)
    inputs = graph.inputs[len(large.captured) :]
    return graph, mixing.follow(graph, {x: mixing.leading_axes(x.spec.shape, axes) for x in inputs})


def compare_steps(small: Traced, large: Traced, growth: set[int]) -> None:
    """Raise unless no step learns how many follow it. Inputs gained `growth` steps."""
    _Comparison(growth).traces(small, large)


def compare_arithmetic(short: Traced, long: Traced) -> None:
    """Raise unless both compute alike. An axis of a few steps may need other slices and shapes."""

    def arithmetic(traced: Traced) -> object:
        equations = without_checks(traced.graph).equations
        numbers = [x for x in traced.captured if type(x) is Tensor and not x.ndim]
        return (
            [(each.primitive, settings(each)) for each in equations if each.primitive not in MOVES],
            [np.asarray(x).tobytes() for x in numbers],
        )

    if arithmetic(short) != arithmetic(long):
        raise MixingError(_CODE)


def grown_axes(small: Var, large: Var) -> list[int]:
    """The axes in which one value differs between the two traces."""
    pairs = zip(small.spec.shape, large.spec.shape, strict=True)
    return [axis for axis, (before, after) in enumerate(pairs) if before != after]


def without_checks(graph: Graph) -> Graph:
    """`graph` without its checks of whole batches, which raise an error or else change nothing."""
    equations = [
        Equation(p.full, (), each.outputs, {"value": 0, "spec": each.outputs[0].spec})
        if each.primitive is p.check_index and each.params["size"] == 1 == each.outputs[0].spec.size
        else each
        for each in graph.equations
    ]
    return Graph(graph.inputs, passes.needed_equations(equations, graph.outputs), graph.outputs)


class _Comparison:
    def __init__(self, growth: set[int] | None) -> None:
        self._growth = growth
        # The values of the small trace that tell places on a grown axis apart, as `arange` does.
        self._counting: set[Var] = set()

    def traces(self, small: Traced, large: Traced) -> None:
        if len(small.captured) != len(large.captured):
            raise MixingError(_CODE)
        for var, own, other in zip(
            small.graph.inputs, small.captured, large.captured, strict=False
        ):
            if not _starts_with(other, own):
                raise MixingError("a constant")
            if own.shape != other.shape:
                self._counting.add(var)
        self._graphs(without_checks(small.graph), without_checks(large.graph))

    def _graphs(self, small: Graph, large: Graph) -> None:
        if (len(small.inputs), len(small.equations)) != (len(large.inputs), len(large.equations)):
            raise MixingError(_CODE)
        twins = dict(zip(small.inputs, large.inputs, strict=True))
        for own, other in zip(small.equations, large.equations, strict=True):
            if (
                _outline(own) != _outline(other)
                or tuple(map(twins.get, own.inputs)) != other.inputs
            ):
                raise MixingError(_CODE)
            twins.update(zip(own.outputs, other.outputs, strict=True))
            if own.outputs and not self._agree(own, other):
                raise MixingError("a constant" if own.primitive is p.full else own.primitive.name)
        if tuple(map(twins.get, small.outputs)) != large.outputs:
            raise MixingError(_CODE)
        if self._growth is None and not self._counting.isdisjoint(small.outputs):
            raise MixingError(p.iota.name)

    def _agree(self, own: Equation, other: Equation) -> bool:
        grown = list(map(grown_axes, own.inputs, other.inputs))
        if not self._count(own, other, grown):
            return False
        if own.primitive is p.slice_:
            axes = range(own.inputs[0].spec.ndim)
            return all(self._slices_agree(own, other, axis, axis in grown[0]) for axis in axes)
        if settings(own) != settings(other):
            return False
        if bodies := list(zip(*(nested_graphs(each.params) for each in (own, other)), strict=True)):
            for pair in bodies:
                self._graphs(*pair)
            return True
        if own.primitive in (p.reshape, p.gather, control.barrier):  # `mixing` sees to these.
            return True
        return all(
            mixing.target_axis(own, operand, axis, own.outputs[0].spec.shape) is not None
            for operand, axes in enumerate(grown)
            for axis in axes
        )

    def _count(self, own: Equation, other: Equation, grown: list[list[int]]) -> bool:
        """Note whether the results count. A row's number may serve only to find that row."""
        primitive, results = own.primitive, grown_axes(own.outputs[0], other.outputs[0])
        counting = [place for place, var in enumerate(own.inputs) if var in self._counting]
        if primitive is p.iota:
            starts = own.params["axis"] in results
        else:
            starts = bool(results) and not any(grown) and primitive not in (p.full, p.broadcast)
        if not starts and not counting:
            return True
        if self._growth is None and primitive is p.gather:
            return not starts and all(place - 1 in grown[0] for place in counting)
        self._counting.update(own.outputs)
        moves = (p.iota, p.reshape, p.broadcast, p.check_index)
        return self._growth is not None or primitive in moves

    def _slices_agree(self, own: Equation, other: Equation, axis: int, has_grown: bool) -> bool:
        (size, kept), (larger, kept_later) = _sliced(own, axis), _sliced(other, axis)
        if not has_grown:
            return kept == kept_later[: len(kept)]
        if self._growth is None:
            return (kept, kept_later) == (range(size), range(larger))
        if (kept, kept_later) == (range(size - 1, size), range(larger - 1, larger)):
            # Copies of an input's last step stand in for its padding.
            return larger - size in self._growth and own.inputs[0] not in self._counting
        start, stop, step = kept_later.start, min(kept_later.stop, size), kept_later.step
        return step > 0 and kept == range(start, stop, step)


def _outline(equation: Equation) -> object:
    return equation.primitive, [(var.spec.dtype, var.spec.ndim) for var in equation.outputs]


def settings(equation: Equation) -> str:
    """Its parameters, but for sizes and bodies."""
    params = equation.params.items()
    return params_key({k: v for k, v in params if k not in _SIZES and not isinstance(v, Graph)})


def _sliced(equation: Equation, axis: int) -> tuple[int, range]:
    """The size of an axis, and the places on it that a slice keeps."""
    start, step, count = (equation.params[name][axis] for name in ("start", "step", "shape"))
    return equation.inputs[0].spec.shape[axis], range(start, start + step * count, step)


def _starts_with(large: Tensor, small: Tensor) -> bool:
    if large is small or isinstance(small, control.Handle):
        return True
    if isinstance(large, Tracer) or isinstance(small, Tracer) or large.ndim != small.ndim:
        return False
    start = np.asarray(large)[tuple(map(slice, small.shape))]
    return start.shape == small.shape and start.tobytes() == np.asarray(small).tobytes()
