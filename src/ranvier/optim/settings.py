"""Transforms and schedules as values, whose numbers can travel as run-time data.

A field with the metadata `TUNABLE` holds a number, a tuple or another `Settings`. Its numbers
are read from the optimizer's state, so they are no part of a compiled update.
"""

import copy
import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, Self, TypeAlias, TypeVar

import numpy as np

from ranvier import ops
from ranvier.core import dtypes, habits, tree
from ranvier.core.arguments import finite
from ranvier.core.call_text import call_text, not_at_defaults
from ranvier.core.errors import ArgumentError
from ranvier.core.frozen import Frozen
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Tracer

Number: TypeAlias = float | Tensor

TUNABLE = {"tunable": True}

_P = ParamSpec("_P")
_S = TypeVar("_S", bound="Settings")


class Settings(Frozen):
    """A transform or schedule: a value that knows the call that made it."""

    def structure(self) -> Self:
        """A hashable copy without the run-time numbers, equal wherever the update graphs are.

        :meta private:
        """
        return self._with_numbers(lambda _: Ellipsis)

    def describe(self) -> dict[str, Any]:
        """The call that made this, as JSON data: its name, and the arguments that are not defaults.

        It is the same in every process and in later releases. Functions go by name.

        :meta private:
        """
        # Only the parts that Ranvier makes for itself have no public call.
        name, arguments = vars(self).get("_call", (type(self).__name__, ()))
        return {"name": name} | copy.deepcopy(dict(arguments))

    def __repr__(self) -> str:
        return _text(self.describe())

    def _made_by(self, maker: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Note the public function or class, and the arguments, that `describe` is to give."""
        signature = _signature(maker)
        given = signature.bind(*args, **kwargs).arguments
        defaults = {name: each.default for name, each in signature.parameters.items()}
        vars(self)["_call"] = maker.__name__, list(not_at_defaults(given, defaults, _plain).items())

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


def factory(function: Callable[_P, _S]) -> Callable[_P, _S]:
    """Mark a public maker of transforms or schedules. What it gives is described as that call."""

    @habits.with_keyword_advice
    @functools.wraps(function)
    def make(*args: _P.args, **kwargs: _P.kwargs) -> _S:
        made = copy.copy(function(*args, **kwargs))  # It may be one of the arguments.
        made._made_by(function, *args, **kwargs)
        return made

    return make


def run_time(value: Number) -> Tensor:
    """A float64 scalar that a trace takes as an argument. A Python float would be a literal."""
    return ops.asarray(
        value if isinstance(value, Tensor) else np.array(value), dtype=dtypes.float64
    )


def number(name: str, value: Any, least: float = -math.inf) -> Number:
    """As `finite`, for a tunable field. A traced scalar is kept, for `vmap` and `grad`."""
    if isinstance(value, Tracer) and value.shape == ():
        return run_time(value)
    return finite(name, value, least)


def positive(name: str, value: Any) -> Number:
    """A `number` above 0."""
    result = number(name, value)
    if isinstance(result, float) and result <= 0:
        raise ArgumentError(f"{name} must be above 0, but got {value!r}.")
    return result


def fraction(name: str, value: Any) -> float:
    """A decay rate: from 0, and below 1."""
    return finite(name, value, least=0, below=1)


_signature = functools.cache(inspect.signature)


def _plain(value: Any) -> Any:
    """An argument as JSON data, with one form for equal values."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, Settings):
        return value.describe()
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**53 else float(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return "traced" if isinstance(value, Tracer) else _plain(value.tolist())
    if isinstance(value, numbers.Real):
        return _plain(float(value))
    if isinstance(value, tuple | list | range):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return sorted(map(_plain, value.items()), key=repr)
    if isinstance(value, np.dtype):
        return value.name
    if tree.leaves(value) != [value]:  # A mask in the shape of a registered class.
        return _plain(tree.leaves(value))
    return getattr(value, "__name__", type(value).__name__)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        keywords = ((key, _text(item)) for key, item in value.items() if key != "name")
        return call_text(value["name"], keywords)
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return repr(value)
