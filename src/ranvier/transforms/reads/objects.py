"""What can be told of any object without running its code: whose it is, and what it holds."""

import contextlib
import io
import sys
import types
from typing import Any

from ranvier.transforms.reads.places import attribute_of

# A progress bar or a writer of logs keeps its file or thread no deeper than this.
_DEPTH_OF_A_CHANNEL = 3


class Authors:
    """Tells the user's code from that of libraries."""

    def __init__(self) -> None:
        self._adopted: set[str] = set()

    def adopt(self, value: object) -> None:
        """Take the installed package that a callable is from for the user's own.

        An object's module must use Ranvier, or one of PyTorch's would bring in all of PyTorch.
        """
        is_code = type(value) in (types.FunctionType, types.MethodType) or isinstance(value, type)
        names = instance_dict(sys.modules.get(module_of(value)))
        if is_code or "ranvier" in map(package_of, list(names.values())):
            self._adopted.add(package_of(value))

    def is_users(self, value: object) -> bool:
        """Whether the user wrote this function, class or module, or the class of this object."""
        package = package_of(value)
        if package in ("ranvier", "numpy") or package in sys.stdlib_module_names:
            return False
        return package in self._adopted or not is_installed(value)

    def is_library(self, value: object) -> bool:
        """Whether `value` is a module or class that is not the user's."""
        return issubclass(type(value), types.ModuleType | type) and not self.is_users(value)

    def is_third_party(self, cls: type) -> bool:
        """Whether a class is from a library other than Python's own and Ranvier."""
        package = package_of(cls)
        return not (
            package == "ranvier" or package in sys.stdlib_module_names or self.is_users(cls)
        )


def is_installed(value: object) -> bool:
    """Whether `value`, or its class, is from a package that an installer put in place."""
    path = instance_dict(sys.modules.get(module_of(value))).get("__file__") or ""
    return "site-packages" in path or "dist-packages" in path


def module_of(value: Any) -> str:
    """The name of the module that defines `value`, or its class."""
    if type(value) is types.FunctionType:  # `functools.wraps` overwrites its `__module__`.
        return str(value.__globals__.get("__name__"))
    if issubclass(type(value), types.ModuleType):
        return str(vars(value).get("__name__"))
    if type(value) is types.MethodType:
        return module_of(value.__func__)
    return str(classes_of(value)[0].__module__)


def package_of(value: object) -> str:
    """The first part of `module_of`."""
    return module_of(value).partition(".")[0]


def classes_of(value: Any) -> tuple[type, ...]:
    """The classes in which the attributes of an object or a class are looked for."""
    cls: type = value if issubclass(type(value), type) else type(value)
    return cls.__mro__


def instance_dict(value: object) -> Any:
    """Its `__dict__`, or an empty one."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def fields_of(value: object) -> dict[str, object]:
    """The attributes that an object stores, in its `__dict__` or in slots."""
    fields = dict(instance_dict(value))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    fields[name] = slot.__get__(value)
    return fields


def definitions(owner: object, attribute: str) -> list[tuple[type, object]]:
    """The classes of `owner` that define an attribute, each with its definition."""
    return [(cls, vars(cls)[attribute]) for cls in classes_of(owner) if attribute in vars(cls)]


def methods(owner: object, attribute: str) -> list[tuple[type, object]]:
    """The `definitions` whose reading runs or binds code, which a slot's does not."""
    if attribute in instance_dict(owner) and not issubclass(type(owner), type):
        return []
    return [
        (cls, found)
        for cls, found in definitions(owner, attribute)
        if hasattr(kind := type(found), "__get__")
        and (kind is property or not hasattr(kind, "__set__"))
    ]


def is_channel(value: object) -> bool:
    """Whether it keeps a file, a socket or a thread, and so changes with the world outside."""
    socket = attribute_of(sys.modules.get("socket"), "socket", io.IOBase)
    thread = attribute_of(sys.modules.get("threading"), "Thread", io.IOBase)
    level = [value]
    for _ in range(_DEPTH_OF_A_CHANNEL):
        holders = (x for x in level if not issubclass(type(x), type | types.ModuleType))
        level = list({id(x): x for holder in holders for x in fields_of(holder).values()}.values())
        if any(issubclass(type(x), (io.IOBase, socket, thread)) for x in level):  # type: ignore[arg-type]
            return True
    return False
