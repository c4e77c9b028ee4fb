"""What elementwise rules are written with."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.export.tracing.sizes import Shape, Size
from ranvier.export.writing.builder import Builder, Operand, Value, carrier


class Formula:
    """Writes operators on operands of one dtype, among which Python's numbers may stand."""

    def __init__(self, builder: Builder, dtype: DType) -> None:
        self.builder = builder
        self.dtype = dtype

    def __call__(self, kind: str, *operands: Operand | float, **attributes: Any) -> str:
        wide = carrier(self.dtype)
        named = [np.array(x, wide) if isinstance(x, int | float) else x for x in operands]
        return self.builder.op(kind, *named, **attributes)


def as_rule(
    formula: Callable[..., str], *, result: DType | None = None, wraps: bool = False
) -> Callable[..., Value]:
    """A rule that works on operands as they are stored, and puts off the rest of a broadcast."""

    def rule(b: Builder, shape: Shape, *operands: Value, **params: Any) -> Value:
        dtype = operands[-1].dtype
        name = formula(Formula(b, dtype), *[operand.name for operand in operands], **params)
        if wraps:
            name = b.wrapped(name, dtype)
        stored = common_shape(*[operand.stored for operand in operands])
        return Value(name, params.get("dtype", result or dtype), shape, stored)

    return rule


def operator(kind: str, for_booleans: str = "") -> Callable[..., str]:
    """The formula that is one ONNX operator."""

    def formula(f: Formula, *operands: str) -> str:
        return f(for_booleans if f.dtype == dtypes.bool_ else kind, *operands)

    return formula


def common_shape(*shapes: Shape) -> Shape:
    """The shape to which ONNX broadcasts `shapes`."""
    rank = max(map(len, shapes))
    padded: list[tuple[Size, ...]] = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((s for s in sizes if s != 1), 1) for sizes in zip(*padded, strict=True))


def is_negative(f: Formula, x: str) -> str:
    """Whether the sign bit of a float is set. That of a NaN is unspecified."""
    return f("Or", f("Less", x, 0), f("Less", f("Div", 1, x), 0))
