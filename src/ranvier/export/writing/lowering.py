"""A program becomes ONNX nodes, a step at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ranvier.core import devices, primitives
from ranvier.core.graph import Var
from ranvier.core.primitives.reductions import identity
from ranvier.export.tracing.program import GeneralEquation, GeneralGraph, cannot_export
from ranvier.export.writing import control, patterns
from ranvier.export.writing.builder import Builder, Inexpressible, Value, carrier
from ranvier.export.writing.rules import RULES
from ranvier.storage.arrays import host_tensor

_FOLDED_ELEMENTS = 1 << 16
_MAKERS = (primitives.full, primitives.iota)
_PUT_OFF = (primitives.full, primitives.broadcast)
# Given an empty operand, each of these fills its result with one number.
_FILLERS = (
    *(primitives.reduce, primitives.pad, primitives.overlap_add),
    *(primitives.dot, primitives.conv, primitives.conv_image_grad),
)


def lower(b: Builder, program: GeneralGraph, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of `program` on `inputs`."""
    values = dict(zip(program.inputs, inputs, strict=True))
    matches = patterns.find(program)
    outer_layer = b.layer
    for step in _needed(program, matches):
        b.layer = step.layer
        results: list[str | Value]
        try:
            if match := matches.get(step.outputs[0]):
                results = [match.emit(b, values[match.source])]
            else:
                results = _apply(b, step, [values[var] for var in step.inputs])
        except Inexpressible as error:
            raise cannot_export(step.layer, str(error)) from None
        for var, shape, result in zip(step.outputs, step.shapes, results, strict=True):
            dtype = var.spec.dtype
            values[var] = Value(result, dtype, shape, shape) if isinstance(result, str) else result
    b.layer = outer_layer
    return [values[var] for var in program.outputs]


def _apply(b: Builder, step: GeneralEquation, operands: list[Value]) -> list[Any]:
    name, params = step.primitive.name, step.params
    if step.primitive in _MAKERS:
        params = {**params, "dtype": step.outputs[0].spec.dtype}
    if _folds(step, operands):
        return _folded(b, step, operands)
    if (empty := _of_empty_tensors(b, step, operands)) is not None:
        return empty
    if name not in RULES and name not in control.RULES:
        raise Inexpressible(f"it applies {name!r} to its input, and ONNX has no such operator.")
    if step.primitive not in _PUT_OFF:
        for var in (*step.inputs, *step.outputs):
            carrier(var.spec.dtype)
    if name in control.RULES:
        return control.RULES[name](lower, b, step.shapes, *operands, **params)
    results = RULES[name](b, step.shapes[0], *operands, **params)
    return results if isinstance(results, list) else [results]


def _of_empty_tensors(
    b: Builder, step: GeneralEquation, operands: list[Value]
) -> list[Value] | None:
    """The results, if they are empty or come from no elements. Runtimes get many such wrong."""
    primitive = step.primitive
    is_from_nothing = primitive in _FILLERS and any(0 in x.shape for x in operands)
    if not (is_from_nothing or all(0 in shape for shape in step.shapes)):
        return None
    results = []
    for var, shape in zip(step.outputs, step.shapes, strict=True):
        dtype = var.spec.dtype
        is_reduced = primitive is primitives.reduce
        value = identity(step.params["op"], dtype) if is_reduced else step.params.get("value", 0)
        results.append(RULES["full"](b, shape, value=value, dtype=dtype))
    return results


def _folds(step: GeneralEquation, operands: list[Value]) -> bool:
    """Whether to compute `step` now. So any operation on weights alone can be exported."""
    if step.primitive in _PUT_OFF or not step.is_fixed:
        return False
    if not all(x.array is not None and all(type(n) is int for n in x.shape) for x in operands):
        return False
    stored = sum(x.array.size for x in operands if x.array is not None)
    is_small = sum(var.spec.size for var in step.outputs) <= max(stored, _FOLDED_ELEMENTS)
    return is_small or step.primitive.name not in RULES


def _folded(b: Builder, step: GeneralEquation, operands: list[Value]) -> list[Value]:
    tensors = [
        host_tensor(np.broadcast_to(x.array, var.spec.shape))  # type: ignore[arg-type]
        for x, var in zip(operands, step.inputs, strict=True)
    ]
    params = (
        {**step.params, "spec": step.outputs[0].spec} if step.primitive in _MAKERS else step.params
    )
    with devices.use_backend("numpy"):
        return [b.known(np.asarray(result)) for result in step.primitive.bind(tensors, params)]


def _needed(program: GeneralGraph, matches: dict[Var, patterns.Match]) -> list[GeneralEquation]:
    live, needed = set(program.outputs), []
    for step in reversed(program.steps):
        if not live.isdisjoint(step.outputs):
            needed.append(step)
            match = matches.get(step.outputs[0])
            live.update([match.source] if match else step.inputs)
    return needed[::-1]
