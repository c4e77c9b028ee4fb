"""Following the masked axes of a tensor through a graph, to learn whether positions mix.

An axis is known by its stride, in elements of a row-major tensor, which no reshape changes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ranvier.core import primitives as p
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.primitives import control
from ranvier.core.primitives.elementwise import Elementwise
from ranvier.core.spec import Shape


class Axis(NamedTuple):
    """Where a masked axis lies in a tensor, and which of its positions are there."""

    stride: int
    positions: range


#: An entry for each masked axis. It is None where a single position is left.
Axes: TypeAlias = tuple[Axis | None, ...]


class MixingError(Exception):
    """Some element depends on several positions. The argument names the primitive."""


def leading_axes(shape: Shape, count: int) -> Axes:
    """The first `count` axes of a tensor of this shape."""
    return tuple(
        Axis(math.prod(shape[axis + 1 :]), range(size)) if size > 1 and all(shape) else None
        for axis, size in enumerate(shape[:count])
    )


def follow(graph: Graph, inputs: Mapping[Var, Axes]) -> list[Axes | None]:
    """Where the masked axes of `inputs` lie in each output; None if it does not depend on them."""
    found = dict(inputs)
    counting: dict[Var, int] = {}
    for equation in graph.equations:
        if equation.primitive is p.iota:
            counting[equation.outputs[0]] = equation.params["axis"]
        elif equation.primitive is p.broadcast and equation.inputs[0] in counting:
            (old,), (new,) = equation.inputs, equation.outputs
            axis = counting[old] + new.spec.ndim - old.spec.ndim
            if old.spec.shape[counting[old]] == new.spec.shape[axis]:
                counting[new] = axis
        elif equation.primitive in (p.reshape, p.check_index) and equation.inputs[0] in counting:
            (old,), (new,) = equation.inputs, equation.outputs
            leading = old.spec.shape[: counting[old] + 1]
            if new.spec.shape[: len(leading)] == leading:
                counting[new] = counting[old]
        operands = {i: found[var] for i, var in enumerate(equation.inputs) if var in found}
        if operands:
            results = zip(equation.outputs, _results(equation, operands, counting), strict=True)
            found.update({var: axes for var, axes in results if axes is not None})
    return [found.get(var) for var in graph.outputs]


def _results(
    equation: Equation, operands: Mapping[int, Axes], counting: Mapping[Var, int]
) -> Sequence[Axes | None]:
    """The masked axes of each result. `counting` has the axis along which each iota counts."""
    primitive, params = equation.primitive, equation.params

    def through(body: Graph, skipped: int = 0) -> list[Axes | None]:
        return follow(body, {body.inputs[i - skipped]: axes for i, axes in operands.items()})

    if primitive is p.reshape:
        return [operands[0]]
    if primitive is control.barrier:
        return [operands.get(index) for index in range(len(equation.outputs))]
    if isinstance(primitive, control.Call):
        return through(params["body"])
    if primitive is control.scan:
        return _scanned(equation, operands)
    if primitive is control.cond and 0 not in operands:
        pairs = zip(through(params["if_true"], 1), through(params["if_false"], 1), strict=True)
        return [_joined(equation, [a, b]) if a and b else a or b for a, b in pairs]
    return [
        _joined(
            equation, [_moved(equation, i, axes, out, counting) for i, axes in operands.items()]
        )
        for out in range(len(equation.outputs))
    ]


def _scanned(equation: Equation, operands: Mapping[int, Axes]) -> list[Axes | None]:
    """The masked axes of a scan's results. A row has the strides of the tensor that it is in."""
    body, consts, carries = (equation.params[name] for name in ("body", "consts", "carries"))
    inputs = {body.inputs[place]: axes for place, axes in operands.items()}
    for var in body.inputs[consts + carries :]:
        for axis in inputs.get(var, ()):
            if axis is not None and var.spec.size % (axis.stride * len(axis.positions)):
                raise MixingError(equation.primitive.name)
    while True:
        outputs, before = follow(body, inputs), dict(inputs)
        for var, axes in zip(body.inputs[consts:], outputs[:carries], strict=False):
            if axes is not None:
                inputs[var] = _joined(equation, [axes, inputs.get(var, axes)])
        if inputs == before:
            return [*map(inputs.get, body.inputs[consts:][:carries]), *outputs[carries:]]


def _joined(equation: Equation, operands: Sequence[Axes]) -> Axes:
    """The axes of a result, on which the operands must agree."""
    choices = [set(each) - {None} for each in zip(*operands, strict=True)]
    if any(len(each) > 1 for each in choices):
        raise MixingError(equation.primitive.name)
    return tuple(each.pop() if each else None for each in choices)


def _moved(
    equation: Equation, operand: int, axes: Axes, output: int, counting: Mapping[Var, int]
) -> Axes:
    """The masked axes of one operand, as they lie in one result."""
    primitive, params = equation.primitive, equation.params
    shape, result = equation.inputs[operand].spec.shape, equation.outputs[output].spec.shape

    def move(masked: Axis) -> Axis | None:
        # After a reshape, it may be only a part of one of the operand's axes.
        axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= masked.stride)
        inner, rest = divmod(masked.stride, math.prod(shape[axis + 1 :]))
        positions = masked.positions
        if rest or shape[axis] % (inner * len(positions)):
            raise MixingError(primitive.name)
        is_whole = shape[axis] == len(positions)
        target: int | None = axis
        if primitive is p.slice_ and is_whole:
            positions = positions[params["start"][axis] :: params["step"][axis]][: result[axis]]
        elif primitive is p.split and is_whole and axis == params["axis"]:
            positions = positions[sum(params["sizes"][:output]) :][: result[axis]]
        elif primitive is p.gather and operand == 0 and axis < len(equation.inputs) - 1:
            target = counting.get(equation.inputs[1 + axis])  # As in `take_along_axis`.
            target = target if target is not None and result[target] == shape[axis] else None
        else:
            target = target_axis(equation, operand, axis, result)
        if target is None:
            raise MixingError(primitive.name)
        stride = inner * math.prod(result[target + 1 :])
        return Axis(stride, positions) if len(positions) > 1 and all(result) else None

    return tuple(None if masked is None else move(masked) for masked in axes)


def target_axis(equation: Equation, operand: int, axis: int, result: Shape) -> int | None:
    """The axis of the result that runs along an operand's, if places on it stay apart."""
    primitive, params = equation.primitive, equation.params
    shape = equation.inputs[operand].spec.shape
    from_the_end = axis + len(result) - len(shape)
    if isinstance(primitive, Elementwise) or primitive in _ELEMENTWISE:
        return from_the_end
    if primitive is p.permute:
        return int(params["axes"].index(axis))
    if primitive is p.reduce:
        return None if axis in params["axes"] else axis - sum(a < axis for a in params["axes"])
    if primitive is p.gather:
        return axis if operand else from_the_end
    if primitive is p.windows:
        is_single = params["window"][axis] == params["strides"][axis] == 1
        return len(shape) + axis if is_single else None
    if primitive is p.dot:
        is_apart = axis != len(shape) - 1 - operand
    elif primitive in (p.concatenate, p.split, p.cumulative, p.argsort, p.top_k):
        is_apart = axis != params.get("axis", len(shape) - 1)
    elif primitive is p.slice_:
        is_apart = shape[axis] == result[axis] and params["step"][axis] == 1
    elif primitive is p.pad:
        is_apart = shape[axis] == result[axis]
    elif primitive in (p.conv, p.conv_image_grad, p.quantized_product):
        is_apart = operand == axis == 0
    else:
        return None
    return axis if is_apart else None


_ELEMENTWISE = (p.broadcast, p.select, p.convert, p.check_index)
