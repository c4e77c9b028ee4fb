"""Bringing the operands of an operation to one dtype and one shape."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ranvier.core import devices, dtypes, primitives, tracing
from ranvier.core.conversion import checked_scalar, common_dtype, scalar_type, to_tensor
from ranvier.core.errors import ShapeError
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor


def promote(*values: object, inexact: bool = False) -> list[Tensor]:
    """`values` as tensors of their common dtype. With `inexact`, integers become float32."""
    if set(map(type, values)) in ({Tensor}, {tracing.Tracer}):
        tensors = cast("list[Tensor]", list(values))
        (dtype, *others) = {tensor.spec.dtype for tensor in tensors}
        if not others and (not inexact or dtypes.is_inexact(dtype)):
            return tensors
    values = tuple([value if scalar_type(value) else to_tensor(value) for value in values])
    dtype = common_dtype(values)
    if inexact and not dtypes.is_inexact(dtype):
        dtype = dtypes.float32
    return [to_tensor(value, dtype) for value in values]


def to_inexact(value: object) -> Tensor:
    """`value` as a floating or complex tensor. Integers and booleans become float32."""
    tensor = to_tensor(value)
    return tensor if dtypes.is_inexact(tensor.dtype) else primitives.cast(tensor, dtypes.float32)


def widened(x: Tensor) -> Tensor:
    """A half type as float32, so that a formula of several steps rounds to it only at the end."""
    return primitives.cast(x, dtypes.float32) if dtypes.is_half(x.dtype) else x


def to_full_precision(value: object) -> Tensor:
    """`value` as a floating or complex tensor of at least 32 bits."""
    return widened(to_inexact(value))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that `shapes` broadcast to."""
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ShapeError(
                    f"The shapes {' and '.join(map(str, shapes))} do not broadcast: counted from "
                    f"the right, sizes must be equal or 1, but {result[axis]} meets {size}."
                )
    return tuple(result)


def broadcast_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`tensors` with their common shape."""
    shapes = dict.fromkeys([tensor.spec.shape for tensor in tensors])
    if len(shapes) == 1:
        return list(tensors)
    shape = broadcast_shapes(*shapes)
    return [primitives.broadcast_to(tensor, shape) for tensor in tensors]


def align(*values: object, inexact: bool = False) -> list[Tensor]:
    """`values` as tensors of one dtype and one shape, ready for an elementwise primitive."""
    first, last = values[0], values[-1]
    if len(values) == 2 and not tracing.is_tracing():
        # Un-jitted calls are mostly overhead, so the commonest operands take a short way.
        if type(first) is Tensor and (other := _like(first, last, inexact)) is not None:
            return [first, other]
        if type(last) is Tensor and (other := _like(last, first, inexact)) is not None:
            return [other, last]
    return broadcast_together(promote(*values, inexact=inexact))


def _like(x: Tensor, value: Any, inexact: bool) -> Tensor | None:
    """`value` with the type of `x`, if that takes no primitive and `x` needs no change."""
    dtype, kind = x.spec.dtype, type(value)
    if inexact and not dtypes.is_inexact(dtype):
        return None
    if kind is Tensor:
        return value if value.spec is x.spec else None
    if kind not in dtypes.DEFAULTS or dtypes.promote_scalar(dtype, kind) != dtype:
        return None
    if not devices.backend_of(x._placement or devices.default_device()).on_host:
        return None
    with np.errstate(all="ignore"):
        element = np.array(checked_scalar(value, dtype), dtype).tobytes()
    return Tensor(x.spec, np.ndarray(x.spec.shape, dtype, element, 0, (0,) * x.spec.ndim))
