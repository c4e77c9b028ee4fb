"""Transforms and schedules as values, whose numbers can travel as run-time data.

A field with the metadata `TUNABLE` holds a number, a tuple or another `Settings`. Its numbers
are read from the optimizer's state, so they are no part of a compiled update.
"""

import dataclasses
import math
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, TypeAlias, dataclass_transform

import numpy as np

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import ArgumentError, DTypeError
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Tracer

Number: TypeAlias = float | Tensor

TUNABLE = {"tunable": True}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Settings:
    """Each subclass is a frozen dataclass that compares by its fields.

    The methods are written once here: generating them for every class would slow `import`.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` works out a signature for it.
        dataclasses.dataclass(init=False, repr=False, eq=False)(cls)

    def __init__(self, *values: Any) -> None:
        vars(self).update(zip(self.__dataclass_fields__, values, strict=True))

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"Cannot set {name!r}: make a new optimizer instead.")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def structure(self) -> Self:
        """A hashable copy without the run-time numbers, equal wherever the update graphs are."""
        return self._with_numbers(lambda _: Ellipsis)

    def describe(self) -> dict[str, Any]:
        """Every setting, as JSON data that is the same in every process. Functions go by name."""
        return {"name": type(self).__name__} | {key: _plain(x) for key, x in vars(self).items()}

    def __repr__(self) -> str:
        return _text(self.describe())

    def _numbers(self) -> tuple[Tensor, ...]:
        """The run-time numbers, as float64 scalars."""
        found: list[Number] = []
        self._with_numbers(found.append)
        return tuple(map(run_time, found))

    def _bound(self, values: Iterable[Tensor]) -> Self:
        """A copy with `values`, in the order of `_numbers`, in place of its own."""
        remaining = iter(values)
        return self._with_numbers(lambda _: next(remaining))

    def _with_numbers(self, change: Callable[[Number], Any]) -> Self:
        def visit(value: Any) -> Any:
            if isinstance(value, Settings):
                return value._with_numbers(change)
            if isinstance(value, tuple):
                return tuple(map(visit, value))
            return None if value is None else change(value)

        names = [field.name for field in dataclasses.fields(self) if field.metadata]
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **{name: visit(vars(self)[name]) for name in names})
        return changed


def run_time(value: Number) -> Tensor:
    """A float64 scalar that a trace takes as an argument. A Python float would be a literal."""
    return ops.asarray(
        value if isinstance(value, Tensor) else np.array(value), dtype=dtypes.float64
    )


def constant(name: str, value: Any, least: float = -math.inf, below: float = math.inf) -> float:
    """`value` as a finite float, from `least` and below `below`."""
    is_scalar = isinstance(value, Tensor | np.ndarray) and value.shape == ()
    if not (is_scalar or isinstance(value, numbers.Real)):
        raise DTypeError(f"{name} must be a number, but got {value!r}.")
    result = float(value)
    if not (math.isfinite(result) and least <= result < below):
        limits = ["finite"]
        limits += [f"at least {least:g}"] if math.isfinite(least) else []
        limits += [f"below {below:g}"] if math.isfinite(below) else []
        raise ArgumentError(f"{name} must be {' and '.join(limits)}, but got {result!r}.")
    return result


def number(name: str, value: Any, least: float = -math.inf) -> Number:
    """As `constant`, for a tunable field. A traced scalar is kept, for `vmap` and `grad`."""
    if isinstance(value, Tracer) and value.shape == ():
        return run_time(value)
    return constant(name, value, least)


def positive(name: str, value: Any) -> Number:
    """A `number` above 0."""
    result = number(name, value)
    if isinstance(result, float) and result <= 0:
        raise ArgumentError(f"{name} must be above 0, but got {value!r}.")
    return result


def fraction(name: str, value: Any) -> float:
    """A decay rate: from 0, and below 1."""
    return constant(name, value, least=0, below=1)


def whole(name: str, value: Any, least: int) -> int:
    """`value` as an integer of at least `least`."""
    try:
        result = operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} must be an integer, but got {value!r}.") from None
    if result < least:
        raise ArgumentError(f"{name} must be at least {least}, but got {result}.")
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.describe()
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.dtype):
        return value.name
    return getattr(value, "__qualname__", type(value).__name__)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        settings = [f"{key}={_text(item)}" for key, item in value.items() if key != "name"]
        return f"{value['name']}({', '.join(settings)})"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return repr(value)
