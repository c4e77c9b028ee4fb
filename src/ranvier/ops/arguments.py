"""Checks of the arguments that many functions share: axes, counts and devices."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from ranvier.core import devices
from ranvier.core.arguments import whole_number
from ranvier.core.errors import ArgumentError, OutOfRangeError
from ranvier.core.tensor import Tensor

AxisLike: TypeAlias = int | Sequence[int] | None


def as_ints(name: str, values: Any, least: int | None = None) -> tuple[int, ...]:
    """An integer or a sequence of them, as a tuple."""
    given = values if is_many(values) else (values,)
    return tuple([whole_number(name, one, least) for one in given])


def is_many(values: object) -> bool:
    """Whether `values` is a sequence or an array with axes, and not one number."""
    return isinstance(values, Sequence) or getattr(values, "shape", ()) != ()


def per_axis(name: str, values: Any, rank: int) -> tuple[int, ...]:
    """A positive integer for each of `rank` axes. A single integer serves them all."""
    numbers = as_ints(name, values, least=1)
    if not is_many(values):
        return numbers * rank
    if len(numbers) != rank:
        raise ArgumentError(f"Give the {name} as one integer or as {rank}, not as {values!r}.")
    return numbers


def as_axis(axis: Any, ndim: int) -> int:
    """An axis of a tensor of rank `ndim`, counted from the left."""
    number = whole_number("axis", axis)
    if not -ndim <= number < ndim:
        valid = f"use {-ndim} to {ndim - 1}" if ndim else "a scalar has none"
        raise OutOfRangeError(f"The axis {number} is out of range for {ndim} axes: {valid}.")
    return number % ndim


def as_axes(axis: AxisLike, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from the left, in the order given. None stands for all."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([as_axis(one, ndim) for one in as_ints("axis", axis)])
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"The axes {axis} name one axis twice.")
    return axes


def only_axis(axis: int | None, x: Tensor) -> int:
    """`axis`, which may be left out if `x` is a vector."""
    if axis is None and x.ndim != 1:
        raise ArgumentError(f"Say which axis of shape {x.shape} to use, with axis=.")
    return as_axis(axis or 0, x.ndim)


def placed(x: Tensor, device: str | None) -> Tensor:
    """`x` on `device`, if one is named."""
    return x if device is None else devices.place(x, device)
