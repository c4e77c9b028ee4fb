"""Runs of primitives that are one operator in ONNX, or that it can express only together."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.graph import Var
from ranvier.core.primitive import Primitive
from ranvier.export.tracing.program import GeneralEquation, GeneralGraph
from ranvier.export.writing.builder import Builder, Value
from ranvier.export.writing.rules import elementwise, sliding, transcendental


class Match(NamedTuple):
    """`emit` computes a step's result straight from an earlier value, `source`."""

    source: Var
    emit: Callable[[Builder, Value], str]


def find(program: GeneralGraph) -> dict[Var, Match]:
    """The matches in `program`, by the result that each gives."""
    steps = _Steps({var: step for step in program.steps for var in step.outputs})
    finders = {p.reduce: _pool, p.select: _relu, p.lt: _signbit, p.mul: _gelu}
    return {
        step.outputs[0]: match
        for step in program.steps
        if step.primitive in finders and (match := finders[step.primitive](steps, step))
    }


class _Steps(NamedTuple):
    by_result: dict[Var, GeneralEquation]

    def maker(self, var: Var, *primitives: Primitive) -> GeneralEquation | None:
        """The step that makes `var`, if it applies one of `primitives`."""
        step = self.by_result.get(var)
        return step if step and step.primitive in primitives else None

    def literal(self, var: Var) -> Any:
        """The number that fills `var`, or None."""
        while spread := self.maker(var, p.broadcast):
            var = spread.inputs[0]
        full = self.maker(var, p.full)
        return full and full.params["value"]

    def unscaled(self, var: Var, factor: float) -> Var | None:
        """The `x` for which `var` is `x * factor`."""
        product = self.maker(var, p.mul)
        found = product and self.literal(product.inputs[1])
        is_scaled = isinstance(found, float) and math.isclose(found, factor, rel_tol=1e-6)
        return product.inputs[0] if product and is_scaled else None


def _pool(steps: _Steps, step: GeneralEquation) -> Match | None:
    windows, op = steps.maker(step.inputs[0], p.windows), step.params["op"]
    if (
        windows is not None
        and step.params["axes"] == tuple(range(len(windows.params["window"])))
        and sliding.is_pool(step.inputs[0].spec.dtype, op, **windows.params)
    ):
        (image,) = windows.inputs
        choice = steps.maker(image, p.select)
        after_relu = bool(choice and _relu(steps, choice))
        return Match(image, partial(sliding.pool, op=op, after_relu=after_relu, **windows.params))
    return None


def _relu(steps: _Steps, step: GeneralEquation) -> Match | None:
    """`where(x <= 0, 0, x)`. Runtimes fuse a Relu into the convolution or product before it."""
    condition, zero, x = step.inputs
    test = steps.maker(condition, p.le, p.lt)
    if (
        test is not None
        and test.inputs[0] is x
        and steps.literal(test.inputs[1]) == 0
        and steps.literal(zero) == 0
        and dtypes.is_floating(x.spec.dtype)
    ):
        return Match(x, lambda b, value: b.op("Relu", b.dense(value)))
    return None


def _gelu(steps: _Steps, step: GeneralEquation) -> Match | None:
    """`x * (erfc(x * -sqrt(0.5)) * 0.5)`, where the tail of `erfc` is not worth its 30 nodes."""
    x, share = step.inputs
    doubled = steps.unscaled(share, 0.5)
    erfc = doubled and steps.maker(doubled, p.erfc)
    if erfc and steps.unscaled(erfc.inputs[0], -math.sqrt(0.5)) is x and x.spec.dtype.itemsize < 8:
        return Match(x, transcendental.gelu)
    return None


def _signbit(steps: _Steps, step: GeneralEquation) -> Match | None:
    """`bitcast(x) < 0`, for a float read as a signed integer. ONNX has no bitcast."""
    bits = steps.maker(step.inputs[0], p.bitcast)
    if (
        bits is not None
        and steps.literal(step.inputs[1]) == 0
        and dtypes.is_floating(bits.inputs[0].spec.dtype)
        and dtypes.KINDS[bits.outputs[0].spec.dtype] == "i"
    ):
        return Match(bits.inputs[0], elementwise.signbit)
    return None
