"""Frozen dataclasses that cost next to nothing to define."""

import dataclasses
import threading
from typing import Any, ClassVar, Self, dataclass_transform

_FIELDS = "__dataclass_fields__"
_declaring = threading.RLock()


class _Undeclared:
    """Stands for a class's fields, and declares them when they are asked for."""

    def __get__(self, instance: object, cls: type["Frozen"]) -> Any:
        declare(cls)
        return getattr(cls, _FIELDS)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Frozen:
    """Each subclass becomes a frozen dataclass when it is first used, and compares by its fields.

    Waiting lets a class carry its own `@dataclass(frozen=True)`, and spares `import` the cost of
    generating methods for dozens of classes that a program never makes. A class whose
    `__init__` is written by hand adds no fields, unless it carries the decorator.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if _FIELDS not in vars(cls):
            setattr(cls, _FIELDS, _Undeclared())

    def __new__(cls, *values: Any, **named: Any) -> Self:
        declare(cls)
        return super().__new__(cls)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and _key(other) == _key(self)

    def __hash__(self) -> int:
        return hash(_key(self))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={vars(self)[name]!r}" for name in declare(type(self)))
        return f"{type(self).__name__}({fields})"

    def _assign(self, name: str, value: Any) -> None:
        """The `__setattr__` of a class that has its own `__init__`."""
        raise dataclasses.FrozenInstanceError(f"Cannot set {name!r}: make a new object instead.")


def declare(cls: Any) -> tuple[str, ...]:
    """Make a subclass of `Frozen` a dataclass if it is none yet. Gives its fields' names."""
    if "_field_names" not in vars(cls):
        with _declaring:
            if isinstance(vars(cls).get(_FIELDS), _Undeclared):
                _generate(cls)
            cls._field_names = tuple(field.name for field in dataclasses.fields(cls))
    names: tuple[str, ...] = cls._field_names
    return names


def has_own_init(cls: type[Frozen]) -> bool:
    """Whether the `__init__` of `cls` was written by hand, there or in a base."""
    declare(cls)
    return _is_written(cls)


def _generate(cls: Any) -> None:
    for base in cls.__bases__:
        if issubclass(base, Frozen) and base is not Frozen:
            declare(base)
    if _is_written(cls):
        delattr(cls, _FIELDS)
        cls.__setattr__ = cls._assign
    else:
        cls.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` works out a signature for it.
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)


def _is_written(cls: type) -> bool:
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
    params = vars(owner).get("__dataclass_params__")
    return owner is not object and not (params and params.init)


def _key(value: Frozen) -> tuple[Any, ...]:
    return type(value), *map(vars(value).__getitem__, declare(type(value)))
