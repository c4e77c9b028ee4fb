"""Primitives that make constants or move elements."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from ranvier.backends.xla.rule import Array, Rule
from ranvier.core import dtypes
from ranvier.core.dtypes import Scalar
from ranvier.core.primitives.layout import Axes
from ranvier.core.spec import Shape, Spec


def full(*, value: Scalar, spec: Spec) -> Array:
    return lax.broadcast(np.asarray(value, spec.dtype), spec.shape)


def take_slice(x: Array, *, start: Axes, step: Axes, shape: Shape) -> Array:
    ends = [
        sorted((first, first + stride * (count - 1)))
        for first, stride, count in zip(start, step, shape, strict=True)
    ]
    forward = lax.slice(
        x, [low for low, _ in ends], [high + 1 for _, high in ends], [*map(abs, step)]
    )
    backward = [axis for axis, stride in enumerate(step) if stride < 0]
    return lax.rev(forward, backward) if backward else forward


def pad(x: Array, *, widths: tuple[Axes, ...], value: Scalar) -> Array:
    return lax.pad(x, np.asarray(value, x.dtype), [(low, high, gap) for low, high, gap in widths])


def top_k(x: Array, *, k: int) -> Array:
    if dtypes.is_floating(x.dtype):  # XLA tells -0 from 0, and puts NaN with a sign first.
        x = jnp.where(x == 0, 0, jnp.where(jnp.isnan(x), np.nan, x))
    return lax.top_k(x.astype(np.uint8) if x.dtype == bool else x, k)[1].astype(dtypes.int64)


RULES: dict[str, Rule] = {
    "full": full,
    "iota": lambda spec, axis: lax.broadcasted_iota(spec.dtype, spec.shape, axis),
    "broadcast": jnp.broadcast_to,
    "reshape": lambda x, shape: lax.reshape(x, shape),
    "permute": lambda x, axes: lax.transpose(x, axes),
    "slice": take_slice,
    "pad": pad,
    "concatenate": lambda *parts, axis: lax.concatenate(parts, axis),
    "split": lax.split,
    "argsort": lambda x: jnp.argsort(x, stable=True).astype(dtypes.int64),
    "top_k": top_k,
}
