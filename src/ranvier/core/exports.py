"""What a public module exports, and the names under which those things pickle.

An `__init__.py` names each export once, as `from file import name as name`, which is also how type
checkers know it. Then it calls `publish`.
"""

import contextlib
import gc
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ranvier.core import habits, lazy, moved_names

# The module that defines each class and function whose `__module__` is a public one.
_DEFINED_IN: dict[object, str] = {}


def collect(namespace: dict[str, Any], modules: Iterable[str] = ()) -> None:
    """Set `__all__` to the public names that are bound so far. Of modules it has only `modules`."""
    names = [name for name, value in namespace.items() if _is_export(name, value)]
    namespace["__all__"] = sorted([*names, *modules])


def publish(
    namespace: dict[str, Any],
    *,
    modules: Iterable[str] = (),
    pickled: Iterable[Any] = (),
) -> None:
    """Make the module with this `namespace` public, and the `__module__` of all that it exports.

    `modules` are its public submodules. One that is not imported yet waits for its first use.
    `pickled` are the private functions and classes, with their subclasses, that pickles of public
    objects name. They can be found here too, but are left out of `__all__`.
    """
    module, modules = namespace["__name__"], tuple(modules)
    collect(namespace, modules)
    for name in namespace["__all__"]:
        _adopt(namespace.get(name), module)
    for root in pickled:
        for value in _family(root):
            if _adopt(value, module) and namespace.setdefault(value.__name__, value) is not value:
                raise ImportError(f"Two things would pickle as {module}.{value.__name__}.")
    moved_names.restore(namespace)

    def missing(name: str) -> types.ModuleType:
        if name in modules:
            return _load_subpackage(f"{module}.{name}")
        raise habits.missing(module, name, namespace["__all__"])

    def names() -> list[str]:
        return [*namespace["__all__"], *[name for name in namespace if name.startswith("__")]]

    namespace.update(__getattr__=missing, __dir__=names)


def _load_subpackage(name: str) -> types.ModuleType:
    """Import `name` with the collector paused, which would walk all that it defines many times."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        return lazy.load(name)
    finally:
        if was_enabled:
            gc.enable()


def contents(module: types.ModuleType) -> dict[str, Any]:
    """What `module` exports, by name."""
    return {name: getattr(module, name) for name in module.__all__}


def defined_in(value: type | types.FunctionType) -> str:
    """The module whose file defines a class or function."""
    return _DEFINED_IN.get(value, value.__module__)


def is_ours(module: object) -> bool:
    """Whether `module` is the name of Ranvier or of a part of it."""
    return str(module).partition(".")[0] == "ranvier"


def _is_export(name: str, value: object) -> bool:
    if name.startswith("__"):  # Such as `__array_namespace_info__`, and unlike `__doc__`.
        return isinstance(value, types.FunctionType | type)
    return not name.startswith("_") and not isinstance(value, types.ModuleType)


def _adopt(value: object, module: str) -> bool:
    """Give `value` to `module`, unless another has it. Returns whether it did."""
    if not isinstance(value, type | types.FunctionType):
        return False
    if value in _DEFINED_IN or not is_ours(value.__module__):
        return False
    if isinstance(value, type):
        _resolve_annotations(value)
    _DEFINED_IN[value], value.__module__ = value.__module__, module
    return True


def _resolve_annotations(cls: type) -> None:
    """`dataclasses` and `typing` would look up those that are strings in the public module."""
    annotations = vars(cls).get("__annotations__", {})
    for name, text in annotations.items():
        if isinstance(text, str):
            with contextlib.suppress(NameError):  # It is imported for type checkers alone.
                annotations[name] = eval(text, vars(sys.modules[cls.__module__]))


def _family(root: Any) -> Iterator[Any]:
    yield root
    if isinstance(root, type):
        children: list[type] = type.__subclasses__(root)
        for child in children:
            yield from _family(child)
