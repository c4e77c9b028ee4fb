"""Loops and branches, as ONNX's Loop and If."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ranvier.core import dtypes
from ranvier.export.tracing.program import GeneralGraph
from ranvier.export.tracing.sizes import Shape, Size
from ranvier.export.writing.builder import Builder, Declared, Value, carrier, integers
from ranvier.export.writing.rules.layout import flipped, reshaped

_Lower = Callable[[Builder, GeneralGraph, Sequence[Value]], list[Value]]


def _outputs(b: Builder, values: Sequence[Value]) -> list[Declared]:
    return [(b.output(b.dense(value)), carrier(value.dtype), value.shape) for value in values]


def _loop_body(
    b: Builder, carry: Sequence[Value], step: Callable[[str, Value, list[Value]], list[Value]]
) -> onnx.GraphProto:
    """The graph in which `step(index, goes_on, carry)` gives `[goes_on, *carry, *ys]`."""
    index = b.fresh("index")
    goes_on = Value(b.fresh("goes_on"), dtypes.bool_, (), ())
    inner = [Value(b.fresh("carry"), value.dtype, value.shape, value.shape) for value in carry]
    inputs = [(value.name, carrier(value.dtype), value.shape) for value in (goes_on, *inner)]
    return b.graph(
        [(index, dtypes.int64, ()), *inputs], lambda: _outputs(b, step(index, goes_on, inner))
    )


def scan(
    lower: _Lower,
    b: Builder,
    shapes: Sequence[Shape],
    *operands: Value,
    body: GeneralGraph,
    length: Size,
    consts: int,
    carries: int,
    reverse: bool,
) -> list[Any]:
    shared, carry, xs = (
        operands[:consts],
        operands[consts : consts + carries],
        operands[consts + carries :],
    )
    count, sources = b.number(length, dtypes.int64), [b.dense(x) for x in xs]

    def step(index: str, goes_on: Value, inner: list[Value]) -> list[Value]:
        row = b.op("Sub", integers(-1), index) if reverse else index
        rows = [
            Value(b.op("Gather", source, row), x.dtype, x.shape[1:], x.shape[1:])
            for source, x in zip(sources, xs, strict=True)
        ]
        return [goes_on, *lower(b, body, [*shared, *inner, *rows])]

    inputs = [count, np.array(True), *map(b.dense, carry)]
    results = b.ops("Loop", inputs, len(shapes), body=_loop_body(b, carry, step))
    # A loop of no steps cannot know the shape of its rows.
    ys = [
        reshaped(b, y, shape) for y, shape in zip(results[carries:], shapes[carries:], strict=True)
    ]
    return results[:carries] + [flipped(b, y) if reverse else y for y in ys]


def while_(
    lower: _Lower,
    b: Builder,
    shapes: Sequence[Shape],
    *operands: Value,
    test: GeneralGraph,
    body: GeneralGraph,
    consts: int,
) -> list[Any]:
    shared, carry = operands[:consts], operands[consts:]

    def step(_index: str, _goes_on: Value, inner: list[Value]) -> list[Value]:
        following = lower(b, body, [*shared, *inner])
        return lower(b, test, [*shared, *following]) + following

    inputs = ["", *map(b.dense, (*lower(b, test, operands), *carry))]
    return b.ops("Loop", inputs, len(shapes), body=_loop_body(b, carry, step))


def cond(
    lower: _Lower,
    b: Builder,
    shapes: Sequence[Shape],
    pred: Value,
    *operands: Value,
    if_true: GeneralGraph,
    if_false: GeneralGraph,
) -> list[Any]:
    def branch(program: GeneralGraph) -> onnx.GraphProto:
        return b.graph([], lambda: _outputs(b, lower(b, program, operands)))

    branches = {"then_branch": branch(if_true), "else_branch": branch(if_false)}
    return b.ops("If", [pred.name], len(shapes), **branches)


def call(
    lower: _Lower,
    b: Builder,
    _shapes: Sequence[Shape],
    *operands: Value,
    body: GeneralGraph,
    **_: Any,
) -> list[Any]:
    return lower(b, body, operands)


RULES: dict[str, Callable[..., list[Any]]] = {
    "scan": scan,
    "while": while_,
    "cond": cond,
    "remat": call,
    "custom_vjp": call,
    "attention": call,
    "attention_grad": call,
    "barrier": lambda _lower, _b, _shapes, *operands: list(operands),
}
