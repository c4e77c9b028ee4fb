"""What the names in a function's code stand for, as far as that is known before it runs."""

import builtins
import types
from typing import Any

import numpy as np

from ranvier.transforms.reads.bytecode import Built, Chain, Constant, Expression, Link, assigned_in
from ranvier.transforms.reads.objects import methods
from ranvier.transforms.reads.places import ABSENT, attribute_of, cell_contents

_KEYS = (type(None), types.EllipsisType, int, float, str, bytes, np.integer)


class Scope:
    """One function. `owner` is its first argument, if that is known.

    Other code gives new values to the names that are `assigned`, so those stand for nothing fixed.
    """

    def __init__(
        self, function: types.FunctionType, owner: object, assigned: frozenset[str]
    ) -> None:
        self._assigned = assigned
        self.function, self.owner = function, owner
        self.code = code = function.__code__
        self.cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        #: The name of `owner`.
        self.first = code.co_varnames[0] if code.co_argcount and owner is not ABSENT else None

    def defaults(self) -> list[tuple[str, object]]:
        """Each parameter that has a default, with it."""
        names, values = self.code.co_varnames[: self.code.co_argcount], self.function.__defaults__
        positional = zip(reversed(names), reversed(values or ()), strict=False)
        return [*positional, *(self.function.__kwdefaults__ or {}).items()]

    def parameter(self, place: int | str) -> str | None:
        """The one that takes an argument. None if that goes into `*args` or `**kwargs`."""
        code = self.code
        if isinstance(place, str):
            last = code.co_argcount + code.co_kwonlyargcount
            return place if place in code.co_varnames[code.co_posonlyargcount : last] else None
        place += self.owner is not ABSENT
        # `super()` takes the first argument without naming it.
        is_hidden = place == 0 and "__class__" in self.cells
        return code.co_varnames[place] if place < code.co_argcount and not is_hidden else None

    def resolved(self, links: tuple[Link, ...]) -> list[Link]:
        """`links` with values in place of their expressions. One that is not known is ABSENT."""
        return [self._resolved(*link) for link in links]

    def _resolved(self, kind: Any, key: Any) -> Link:
        if kind in ("item", "call", "has"):
            return kind, value if _is_key(value := self._value(key)) else ABSENT
        if kind == "variable":
            return kind, (self, key)
        if kind != "argument":
            return kind, key
        callee = self._value(key[0])
        if callee is len:
            return "length", None
        if callee is isinstance and key[1] == 0:
            return "identity", None
        return kind, (callee, key[1])

    def _value(self, expression: Expression) -> Any:
        if isinstance(expression, Constant):
            return expression.value
        if isinstance(expression, Built):
            parts = tuple(map(self._value, expression.parts))
            return slice(*parts) if expression.kind is slice else parts
        return ABSENT if expression is None else self._end_of(expression)

    def _end_of(self, chain: Chain) -> object:
        """Each place on the way is watched, because the chain is also one that the code reads."""
        start, name, _, links = chain
        value: object = ABSENT
        if name in self._assigned or name in assigned_in(self.code, with_locals=True):
            return ABSENT
        if start == "global":
            value = self.function.__globals__.get(name, vars(builtins).get(name, ABSENT))
        elif start == "variable" and name in self.cells:
            value = cell_contents(self.cells[name], ABSENT)
        elif start == "variable" and name == self.first:
            value = self.owner
        for kind, key in links:
            if value is ABSENT or kind != "attribute" or key in self._assigned:
                return ABSENT
            if any(type(found) is not types.FunctionType for _, found in methods(value, key)):
                return ABSENT  # Reading a property would run it.
            is_module = issubclass(type(value), types.ModuleType)  # It may import when asked.
            value = vars(value).get(key, ABSENT) if is_module else attribute_of(value, key, ABSENT)
        return value


def _is_key(value: Any) -> bool:
    """Whether it can pick an item, and will always pick the same."""
    if type(value) is slice:
        value = value.start, value.stop, value.step
    return all(map(_is_key, value)) if type(value) is tuple else issubclass(type(value), _KEYS)
