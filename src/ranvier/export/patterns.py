"""Runs of primitives that are one operator in ONNX, or that it can express only together."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.graph import Var
from ranvier.core.primitive import Primitive
from ranvier.export.builder import Builder, Value
from ranvier.export.program import Program, Step
from ranvier.export.rules import elementwise, sliding


class Match(NamedTuple):
    """`emit` computes a step's result straight from an earlier value, `source`."""

    source: Var
    emit: Callable[[Builder, Value], str]


def find(program: Program) -> dict[Var, Match]:
    """The matches in `program`, by the result that each gives."""
    steps = _Steps({var: step for step in program.steps for var in step.outputs})
    finders = {p.reduce: _pool, p.select: _relu, p.lt: _signbit}
    return {
        step.outputs[0]: match
        for step in program.steps
        if step.primitive in finders and (match := finders[step.primitive](steps, step))
    }


class _Steps(NamedTuple):
    by_result: dict[Var, Step]

    def maker(self, var: Var, *primitives: Primitive) -> Step | None:
        """The step that makes `var`, if it applies one of `primitives`."""
        step = self.by_result.get(var)
        return step if step and step.primitive in primitives else None

    def is_zero(self, var: Var) -> bool:
        while spread := self.maker(var, p.broadcast):
            var = spread.inputs[0]
        literal = self.maker(var, p.full)
        return literal is not None and literal.params["value"] == 0


def _pool(steps: _Steps, step: Step) -> Match | None:
    windows, op = steps.maker(step.inputs[0], p.windows), step.params["op"]
    if (
        windows is not None
        and step.params["axes"] == tuple(range(len(windows.params["window"])))
        and sliding.is_pool(step.inputs[0].spec.dtype, op, **windows.params)
    ):
        return Match(windows.inputs[0], partial(sliding.pool, op=op, **windows.params))
    return None


def _relu(steps: _Steps, step: Step) -> Match | None:
    """`where(x <= 0, 0, x)`. Runtimes fuse a Relu into the convolution or product before it."""
    condition, zero, x = step.inputs
    test = steps.maker(condition, p.le, p.lt)
    if (
        test is not None
        and test.inputs[0] is x
        and steps.is_zero(test.inputs[1])
        and steps.is_zero(zero)
        and dtypes.is_floating(x.spec.dtype)
    ):
        return Match(x, lambda b, value: b.op("Relu", b.dense(value)))
    return None


def _signbit(steps: _Steps, step: Step) -> Match | None:
    """`bitcast(x) < 0`, for a float read as a signed integer. ONNX has no bitcast."""
    bits = steps.maker(step.inputs[0], p.bitcast)
    if (
        bits is not None
        and steps.is_zero(step.inputs[1])
        and dtypes.is_floating(bits.inputs[0].spec.dtype)
        and dtypes.KINDS[bits.outputs[0].spec.dtype] == "i"
    ):
        return Match(bits.inputs[0], elementwise.signbit)
    return None
