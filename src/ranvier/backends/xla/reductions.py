"""Reductions, and their running totals."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from ranvier.backends.xla.rule import Array, Rule, widened
from ranvier.core import dtypes
from ranvier.core.primitives.layout import Axes
from ranvier.core.primitives.reductions import identity

_CUMULATIVE = {"add": lax.cumsum, "mul": lax.cumprod, "max": lax.cummax, "min": lax.cummin}


def reduce(x: Array, *, op: str, axes: Axes, first: bool = False) -> Array:
    combine = getattr(
        lax, {"max": "bitwise_or", "min": "bitwise_and"}[op] if x.dtype == bool else op
    )
    result: Array = lax.reduce(x, np.asarray(identity(op, x.dtype), x.dtype), combine, axes)
    return result


def cumulative(x: Array, *, op: str, axis: int) -> Array:
    def step(total: Array, row: Array) -> tuple[Array, Array]:
        total = getattr(lax, op)(total, row)
        return total, total

    def in_order(numbers: Array) -> Array:
        rows = jnp.moveaxis(numbers, axis, 0)
        start = jnp.full(rows.shape[1:], identity(op, rows.dtype), rows.dtype)
        return jnp.moveaxis(lax.scan(step, start, rows)[1], 0, axis)

    # On the CPU a loop runs faster than XLA's tree of windows, and a long one compiles faster.
    result: Array = lax.platform_dependent(
        x.astype(dtypes.uint8) if x.dtype == bool else x,
        cpu=in_order,
        default=lambda numbers: _CUMULATIVE[op](numbers, axis),
    )
    return result.astype(x.dtype)


RULES: dict[str, Rule] = {
    "reduce": widened(reduce),
    "cumulative": widened(cumulative),
}
