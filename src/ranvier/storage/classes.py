"""Named tuples and registered dataclasses, found and rebuilt without running their code."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from ranvier.core import exports, lazy
from ranvier.core.structure import DATACLASSES, is_named_tuple, record

# Loaded lazily, so their classes may not exist yet. No other name in a file causes an import.
_OWN_PACKAGES = ("ranvier.nn", "ranvier.optim", "ranvier.train")


def field_names(cls: Any) -> tuple[str, ...] | None:
    """The fields of a named tuple or registered dataclass, and None for any other class."""
    if is_named_tuple(cls):
        return tuple(cls._fields)
    if cls in DATACLASSES:
        return tuple(field.name for field in dataclasses.fields(cls))
    return None


def later_fields(cls: Any) -> dict[str, Any]:
    """The fields that format version 2 added, with the value for which a file leaves each out."""
    fields = dataclasses.fields(cls) if cls in DATACLASSES else ()
    return {field.name: field.default for field in fields if "format version" in field.metadata}


def module_of(cls: type) -> str:
    """The module that a file records. Ranvier's private modules may move, so they are left out."""
    module = exports.defined_in(cls)
    return next((package for package in _OWN_PACKAGES if module.startswith(package + ".")), module)


def find(module: str, name: str, fields: Iterable[str], preferred: Iterable[type]) -> type | None:
    """The class with this name and these fields, among `preferred` or else those defined so far.

    The module only breaks ties, because a script is `__main__` on one day and imported on the
    next. Among equals the latest wins, as it does in a notebook that runs a cell again.
    """
    if module in _OWN_PACKAGES:
        lazy.load(module)
    wanted = set(fields)
    for candidates in (preferred, (*_subclasses(tuple), *DATACLASSES)):
        named = [cls for cls in candidates if cls.__name__ == name]
        fitting = [cls for cls in named if _has_fields(cls, wanted)]
        if fitting:
            return ([cls for cls in fitting if module_of(cls) == module] or fitting)[-1]
    return None


def rebuild(cls: type, fields: dict[str, Any]) -> Any:
    """An instance of `cls` with these fields, which a file may hold in another order."""
    fields = later_fields(cls) | fields
    return record(cls, {name: fields[name] for name in field_names(cls) or ()})


def _has_fields(cls: type, wanted: set[str]) -> bool:
    own = field_names(cls)
    return own is not None and set(own) == wanted | later_fields(cls).keys()


def _subclasses(cls: type) -> list[type]:
    children: list[type] = type.__subclasses__(cls)
    return [sub for child in children for sub in (child, *_subclasses(child))]
