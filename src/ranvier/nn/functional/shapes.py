"""Checks of the shapes that layers take."""

from collections.abc import Sequence

from ranvier.core.errors import ShapeError
from ranvier.core.tensor import Tensor
from ranvier.ops.padding import Padding as Padding
from ranvier.ops.windows import Sizes as Sizes


def channels(x: Tensor) -> int:
    """The size of the last axis of a batch."""
    if x.ndim == 0:
        raise ShapeError("Expected (batch, ..., features), but got a scalar.")
    return x.shape[-1]


def require_axes(x: Tensor, *axes: str) -> None:
    """Raise unless `x` has as many axes as are named."""
    if x.ndim != len(axes):
        raise ShapeError(f"Expected shape ({', '.join(axes)}), but got {x.shape}.")


def spatial_rank(x: Tensor) -> int:
    """The number of axes between the batch and the channels, which must be at least one."""
    if x.ndim < 3:
        raise ShapeError(
            f"Expected shape (batch, *space, channels) with a spatial axis, but got {x.shape}. "
            "Channels come last, and one channel still needs its axis."
        )
    return x.ndim - 2


def per_axis(sizes: Sizes, rank: int, what: str) -> tuple[int, ...]:
    """One size for each of `rank` spatial axes."""
    if not isinstance(sizes, Sequence):
        return (sizes,) * rank
    if len(sizes) != rank:
        raise ShapeError(
            f"The {what} {tuple(sizes)} is for {len(sizes)} spatial axes, but the input has "
            f"{rank}. Inputs are (batch, *space, channels)."
        )
    return tuple(sizes)
