"""Checks of layers' options, for `__post_init__`. Each also stores the option in one plain form."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from ranvier import ops
from ranvier.core import intake
from ranvier.core.errors import ArgumentError, unknown_name
from ranvier.nn import activations, initializers
from ranvier.nn.layer import Layer


def store(layer: Layer, option: str, value: object) -> None:
    """Set an option of a layer that is still being made."""
    vars(layer)[option] = value


def bad_option(layer: Layer, option: str, wanted: str) -> ArgumentError:
    """The error for an option that is not `wanted`."""
    kind = type(layer).__name__.removesuffix("Layer")
    return ArgumentError(f"{kind}'s {option} must be {wanted}, but is {getattr(layer, option)!r}.")


def is_integer(value: object) -> TypeGuard[int]:
    """Whether `value` is a Python or NumPy integer, and not a bool."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def counts(layer: Layer, *options: str) -> None:
    """Positive integers."""
    for option in options:
        value = getattr(layer, option)
        if not is_integer(value) or value < 1:
            raise bad_option(layer, option, "a positive integer")
        store(layer, option, int(value))


def axis(layer: Layer, option: str = "axis") -> None:
    """Any integer."""
    if not is_integer(getattr(layer, option)):
        raise bad_option(layer, option, "an integer")
    store(layer, option, int(getattr(layer, option)))


def integers(layer: Layer, option: str, wanted: str) -> tuple[int, ...]:
    """A sequence of integers, which the caller checks further."""
    value = getattr(layer, option)
    if not isinstance(value, tuple | list) or not all(map(is_integer, value)):
        raise bad_option(layer, option, wanted)
    plain = tuple(map(int, value))
    store(layer, option, plain)
    return plain


def sizes(layer: Layer, *options: str, least: int = 1) -> None:
    """A positive integer for every spatial axis, or one for each."""
    for option in options:
        value = getattr(layer, option)
        items = value if isinstance(value, tuple | list) else [value]
        if not items or not all(is_integer(item) and item >= least for item in items):
            raise bad_option(layer, option, f"an integer of at least {least}, or one for each axis")
        store(layer, option, tuple(map(int, items)) if items is value else int(value))


def same_rank(layer: Layer, *options: str) -> None:
    """Checked sizes and paddings, of which those given by axis have equally many."""
    values = {option: getattr(layer, option) for option in options}
    ranks = {option: len(value) for option, value in values.items() if isinstance(value, tuple)}
    if len(set(ranks.values())) > 1:
        told = " and ".join(f"{option} has {rank}" for option, rank in ranks.items())
        raise ArgumentError(f"{type(layer).__name__}'s options disagree on the axes: {told}.")


def below(layer: Layer, option: str, limit: str) -> None:
    """Checked sizes or padding, each less than the option `limit` is for its axis."""
    value = getattr(layer, option)
    if not isinstance(value, str) and np.any(np.transpose(value) >= getattr(layer, limit)):
        raise bad_option(layer, option, f"less than its {limit}, {getattr(layer, limit)}")


def padding(layer: Layer, names: Sequence[str] = ("valid", "same", "causal")) -> None:
    """One of `names`, an integer, or an integer or `(before, after)` pair for each axis."""
    option = "padding"
    value = getattr(layer, option)
    if isinstance(value, str) and names:
        return choice(layer, option, names)
    items = value if isinstance(value, tuple | list) else [value]
    pairs = [item if isinstance(item, tuple | list) else (item, item) for item in items]
    if not pairs or not all(
        len(pair) == 2 and all(is_integer(side) and side >= 0 for side in pair) for pair in pairs
    ):
        named = "".join(f"{name!r}, " for name in names)
        wanted = f"{named}an integer >= 0, or an integer or (before, after) pair for each axis"
        raise bad_option(layer, option, wanted)
    plain = tuple((int(before), int(after)) for before, after in pairs)
    return store(layer, option, plain if items is value else int(value))


def convolution(layer: Layer) -> None:
    """The options that say where a convolution's windows lie."""
    sizes(layer, "kernel_size", "strides", "dilation")
    padding(layer)
    same_rank(layer, "kernel_size", "strides", "dilation", "padding")


def number(
    layer: Layer, option: str, low: float, high: float = math.inf, *, ends: str = "[)"
) -> None:
    """A real number in an interval, whose `ends` are written as in mathematics."""
    value = getattr(layer, option)
    fits = isinstance(value, numbers.Real) and not isinstance(value, bool)
    fits = fits and (value >= low if ends[0] == "[" else value > low)
    if not (fits and (value <= high if ends[1] == "]" else value < high)):
        raise bad_option(layer, option, f"a number in {ends[0]}{low:g}, {high:g}{ends[1]}")
    store(layer, option, float(value))


def flags(layer: Layer, *options: str) -> None:
    """True or False."""
    for option in options:
        if not isinstance(getattr(layer, option), bool | np.bool_):
            raise bad_option(layer, option, "True or False")
        store(layer, option, bool(getattr(layer, option)))


def choice(layer: Layer, option: str, names: Sequence[str]) -> None:
    """One of `names`."""
    value = getattr(layer, option)
    if not isinstance(value, str) or value not in names:
        raise unknown_name(f"{type(layer).__name__} {option}", value, names)


def activation(layer: Layer, *options: str) -> None:
    """None, an activation's name or a function."""
    for option in options or ("activation",):
        if getattr(layer, option) is not None:
            activations.get(getattr(layer, option))
            _takes(layer, option, "a name, or a function of one tensor", 1)


def initializer(layer: Layer, *options: str) -> None:
    """An initializer's name, or a function `init(key, shape, dtype)`."""
    for option in options:
        if not isinstance(initializers.get(getattr(layer, option)), initializers.Initializer):
            _takes(layer, option, "a name, or a function of (key, shape, dtype)", 3)


def function(layer: Layer, option: str) -> None:
    """A function of tensors. A layer can be called too, but on models."""
    value = getattr(layer, option)
    if not callable(value) or isinstance(value, Layer | type(Layer)):
        raise bad_option(layer, option, "a function of tensors (chain a layer with >>)")


def _takes(layer: Layer, option: str, wanted: str, count: int) -> None:
    """Raise if the option is a function that cannot be called with `count` arguments."""
    value = getattr(layer, option)
    if isinstance(value, str):
        return
    function(layer, option)
    try:
        inspect.signature(value).bind(*[None] * count)
    except TypeError:
        raise bad_option(layer, option, wanted) from None
    except ValueError:  # Some extension types have no signature.
        return


def tensor(layer: Layer, option: str) -> None:
    """An array, copied so that the layer cannot change."""
    # Through NumPy, so that Python floats keep their precision for a float64 model.
    array = intake.read(getattr(layer, option), f"{type(layer).__name__}'s {option}")
    store(layer, option, ops.asarray(array))
