"""Choosing arguments by position or name, and a key that changes whenever a static one does."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import types
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ranvier.core.errors import ArgumentError, DTypeError, unknown_name
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.transforms.staging import Function, name_of

Choice: TypeAlias = int | str | Iterable[int | str]

_PLAIN = frozenset([bool, int, str, bytes, type(None), Spec, types.FunctionType])
_OPAQUE = (type, types.ModuleType, enum.Enum, np.dtype)


class ChosenArguments:
    """The arguments of `fn` that an `option` names, whether passed by position or by keyword."""

    def __init__(self, fn: Function, option: str, chosen: Choice) -> None:
        given = (
            list(chosen) if isinstance(chosen, Iterable) and type(chosen) is not str else [chosen]
        )
        if not all(type(item) in (int, str) for item in given):
            raise DTypeError(f"{option} takes positions and names of arguments, not {chosen!r}.")
        self.given = tuple(given)
        self.places: set[Any] = set(given)
        try:
            parameters = list(inspect.signature(fn).parameters.values()) if given else []
        except ValueError:  # Some built-in functions have no signature.
            return
        kinds = {parameter.kind for parameter in parameters}
        positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        for item in given:
            if isinstance(item, str):
                names = [parameter.name for parameter in parameters]
                if item in positional:
                    self.places.add(positional.index(item))
                elif item not in names and inspect.Parameter.VAR_KEYWORD not in kinds:
                    raise unknown_name(f"argument of {name_of(fn)}", item, names)
            elif isinstance(item, int) and 0 <= item < len(positional):
                self.places.add(positional[item])
            elif isinstance(item, int) and (
                item < 0 or inspect.Parameter.VAR_POSITIONAL not in kinds
            ):
                raise ArgumentError(
                    f"{option}={item} must count from 0 among the {len(positional)} positional "
                    f"arguments of {name_of(fn)}."
                )

    def take(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], dict[int | str, Any]]:
        """The arguments with None for the chosen ones, and those by position or keyword."""
        places = self.places
        fixed: dict[int | str, Any] = {i: arg for i, arg in enumerate(args) if i in places}
        args = tuple([None if i in places else arg for i, arg in enumerate(args)])
        if kwargs:
            fixed.update({name: kwargs[name] for name in sorted(kwargs) if name in places})
            kwargs = {name: None if name in places else arg for name, arg in kwargs.items()}
        return args, kwargs, fixed


class _Same:
    """Equal only to another that holds the very same object."""

    __slots__ = ("held",)

    def __init__(self, held: object) -> None:
        self.held = held

    def __hash__(self) -> int:
        return id(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.held is self.held


def snapshot(value: object) -> Hashable:
    """A key for `value` as it is now, with everything that its items and attributes reach.

    Unlike the value itself, it tells 1 from 1.0 and True, and 0.0 from -0.0.
    """
    if type(value) in _PLAIN:
        return type(value), value
    tokens: list[object] = []
    visited: dict[int, tuple[int, object]] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        tokens.append(type(item))
        if type(item) in _PLAIN or isinstance(item, _OPAQUE):
            tokens.append(item)
        elif isinstance(item, float | complex | np.number):
            tokens.append(repr(item))
        elif isinstance(item, Tensor):
            tokens.append(_Same(item))
        elif id(item) in visited:
            tokens.append(("again", visited[id(item)][0]))
        else:
            if type(item) is not tuple:
                visited[id(item)] = len(visited), item
            token, parts = _open(item)
            tokens += [token, len(parts)]
            pending += parts
    return tuple(tokens)


def _open(item: Any) -> tuple[Hashable, list[Any]]:
    """What identifies `item` itself, and the values inside it."""
    parts = _attributes(item)
    if isinstance(item, np.ndarray):
        if item.dtype.hasobject:
            return item.shape, list(item.flat)
        return (item.shape, item.dtype, item.tobytes()), []
    if isinstance(item, Mapping):
        return None, parts + [x for pair in item.items() for x in pair]
    if isinstance(item, tuple | list | set | frozenset | deque | bytearray):
        return None, parts + list(item)
    if isinstance(item, slice):
        return None, [item.start, item.stop, item.step]
    if isinstance(item, functools.partial):
        return None, [item.func, item.args, item.keywords]
    if isinstance(item, types.MethodType):
        return None, [item.__func__, item.__self__]
    if callable(item) and "__wrapped__" in getattr(item, "__dict__", ()):
        return _Same(item), [item.__wrapped__]  # A wrapper's own attributes are its caches.
    if dataclasses.is_dataclass(item) and parts:
        return None, parts
    with contextlib.suppress(TypeError):
        hash(item)
        return item, parts
    if parts:
        return None, parts
    raise DTypeError(
        f"A static argument holds a {type(item).__name__}, in which jit could not notice a change. "
        "Use numbers, strings, tuples or dataclasses."
    )


def _attributes(item: object) -> list[Any]:
    """The name and value of each attribute, whether in a `__dict__` or in slots."""
    found = dict(getattr(item, "__dict__", ()))
    for cls in type(item).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if isinstance(member, types.MemberDescriptorType) and hasattr(item, name):
                    found[name] = getattr(item, name)
    return [part for pair in found.items() for part in pair]
