"""Rotary positions."""

from collections.abc import Sequence

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.arguments import finite
from ranvier.core.conversion import TensorLike
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.promotion import to_full_precision, to_inexact
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.shapes import require_axes


def rotary(
    x: Tensor,
    positions: TensorLike | None = None,
    *,
    base: float = 10000.0,
    stretch: float | Sequence[float] | None = None,
) -> Tensor:
    """Queries or keys `(batch, steps, heads, width)`, turned by angles that grow with the position.

    Feature `i` and feature `i + width / 2` are a pair, which turns by
    `position / base ** (2 * i / width)`, as in the Llama of `transformers`. `positions` is
    `(steps,)` or `(batch, steps)`, and by default counts from 0. Half types turn in float32.
    `stretch` divides the angles, for a longer context: one number, or one for each pair.

    >>> x = rv.asarray([[[[1.0, 0.0]], [[1.0, 0.0]]]])
    >>> [round(value, 4) for value in nn.functional.rotary(x)[0, 1, 0].tolist()]
    [0.5403, 0.8415]
    """
    x = to_inexact(x)
    dtypes.require("rotary", x.dtype, "f")
    require_axes(x, "batch", "steps", "heads", "width")
    batch, steps, _, width = x.shape
    if width % 2:
        raise ShapeError(f"Rotary positions turn pairs, so a head cannot be {width} wide.")
    if finite("base", base) <= 0:
        raise ArgumentError(f"base must be above 0, such as 10000, but got {base!r}.")
    places = ops.arange(steps) if positions is None else ops.asarray(positions)
    if places.shape not in ((steps,), (1, steps), (batch, steps)):
        raise ShapeError(
            f"The positions must have shape {(steps,)} or {(batch, steps)}, not {places.shape}."
        )
    wide = to_full_precision(x)
    exponents = ops.arange(width // 2, dtype=dtypes.float64) * -2 / max(width, 1)
    frequencies = float(base) ** exponents
    if stretch is not None:
        frequencies = frequencies / _divisors(stretch, width // 2)
    angles = ops.astype(places, wide.dtype)[..., None, None] * ops.astype(frequencies, wide.dtype)
    cos, sin = ops.cos(angles), ops.sin(angles)
    first, second = ops.split(wide, 2, axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return ops.astype(ops.concat(turned, axis=-1), x.dtype)


def _divisors(stretch: float | Sequence[float], pairs: int) -> Tensor:
    given = stretch if isinstance(stretch, Sequence) else [stretch]
    if len(given) not in (1, pairs) or any(finite("stretch", each) <= 0 for each in given):
        raise ArgumentError(
            f"The stretch must be a number above 0, or one for each of a head's {pairs} pairs of "
            f"features, but is {stretch!r}."
        )
    return ops.asarray(given, dtype=dtypes.float64)
