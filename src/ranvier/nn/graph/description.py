"""Digests of layers, functions and plain values that are equal in every process."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import types
from typing import Any, NamedTuple

import numpy as np

from ranvier.core import exports
from ranvier.core.tensor import Tensor
from ranvier.nn.layer import Layer, options_of
from ranvier.transforms.reads import global_names

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, slice, type(...)})


class Description(NamedTuple):
    """A digest, and how far it can be trusted."""

    digest: str
    #: Equal digests mean equal behaviour. Not so with users' code, which can read anything.
    exact: bool
    #: There are arrays inside, which a cache must not keep alive.
    holds_data: bool


def describe(value: object) -> Description:
    """Digest a value by its contents, and a user's function by its code and what that reads."""
    writer = _Writer()
    text = writer.write(value).encode("utf-8", "surrogatepass")
    return Description(hashlib.sha256(text).hexdigest(), writer.exact, writer.holds_data)


def is_built_in(value: type | types.FunctionType) -> bool:
    """Whether a class or function is one of Ranvier's own, which its name identifies."""
    if isinstance(value, types.FunctionType):
        # Not by its attributes, which `functools.wraps` copies to a function that does more.
        module, name = value.__globals__.get("__name__", ""), value.__code__.co_qualname
    else:
        module, name = value.__module__, value.__qualname__
    return exports.is_ours(module) and "<" not in name


class _Writer:
    def __init__(self) -> None:
        self.exact = True
        self.holds_data = False
        self._open: set[int] = set()
        self._layers: dict[int, int] = {}

    def write(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) in self._open:
            return "..."
        self._open.add(id(value))
        text = self._compound(value)
        self._open.remove(id(value))
        return text

    def _compound(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.write, value))})"
        if isinstance(value, Layer):
            if id(value) in self._layers:  # One object twice shares weights; two equal ones do not.
                return f"@{self._layers[id(value)]}"
            self._layers[id(value)] = len(self._layers)
            self.exact = self.exact and not value.is_imported
            return self._write_class(type(value)) + self.write((value.name, options_of(value)))
        if isinstance(value, dict):
            return f"{{{','.join(f'{self.write(k)}:{self.write(v)}' for k, v in value.items())}}}"
        if isinstance(value, set | frozenset):
            return f"{{{','.join(sorted(map(self.write, value)))}}}"
        if isinstance(value, np.dtype):
            return f"dtype:{value.name}"
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return self._write_array(value)
        if isinstance(value, type):
            return self._write_class(value)
        if isinstance(value, functools.partial):
            return f"partial{self.write((value.func, value.args, value.keywords))}"
        if isinstance(value, types.FunctionType):
            return self._write_function(value)
        if dataclasses.is_dataclass(value):
            fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
            return self._write_class(type(value)) + self.write(fields)
        self.exact = False
        return self._write_other(value)

    def _write_array(self, value: Tensor | np.ndarray[Any, Any] | np.generic) -> str:
        self.holds_data = self.holds_data or not isinstance(value, np.generic)
        self.exact = self.exact and not isinstance(value, np.ndarray)  # It can be written to.
        array = np.asarray(value)
        if array.dtype.hasobject:
            return self.write(array.tolist())
        return f"{array.dtype.name}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"

    def _write_class(self, cls: type) -> str:
        if is_built_in(cls):
            return cls.__name__
        self.exact = False
        method = cls.apply if issubclass(cls, Layer) else vars(cls).get("__call__")
        code = self.write(method) if isinstance(method, types.FunctionType) else ""
        return f"class:{cls.__name__}{code}"

    def _write_function(self, function: types.FunctionType) -> str:
        if is_built_in(function):
            # Names alone repeat: `split` of a tensor or of a key, a loss and a metric of one name.
            return f"{exports.defined_in(function)}.{function.__qualname__}"
        self.exact = False
        names = sorted(global_names(function.__code__) & function.__globals__.keys())
        read = {name: _shallow(function, function.__globals__[name]) for name in names}
        closure = [_contents(cell) for cell in function.__closure__ or ()]
        parts = (function.__code__, function.__defaults__, function.__kwdefaults__, closure, read)
        return f"function{self.write(parts)}"

    def _write_other(self, value: Any) -> str:
        if isinstance(value, types.CodeType):
            return self.write((value.co_code, value.co_consts, value.co_names))
        if isinstance(value, types.MethodType):
            return self.write((value.__func__, value.__self__))
        if isinstance(value, enum.Enum | range):
            return str(value)
        if isinstance(value, types.ModuleType | types.BuiltinFunctionType | np.ufunc):
            return value.__name__
        state = getattr(value, "__dict__", {})
        if "__wrapped__" in state:
            return self.write(state["__wrapped__"])
        # Other objects may be vast or hold addresses, so only their plain settings count.
        settings = {
            name: item
            for name, item in state.items()
            if type(item) in _PLAIN and not name.startswith("_")
        }
        return self._write_class(type(value)) + self.write(settings)


def _shallow(reader: types.FunctionType, value: object) -> object:
    """A global that `reader` uses, with other modules' functions cut down to their names."""
    if isinstance(value, types.FunctionType) and value.__globals__ is not reader.__globals__:
        return value.__qualname__
    return value


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None
