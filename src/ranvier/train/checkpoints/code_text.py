"""A user's function that is never traced, as text that is equal in every process.

That is its bytecode, and the values that it can reach by the names in it: defaults, arguments of a
partial, closure cells, globals, their attributes and items, and the user's other functions. Text
goes by its hash, because it may be a secret. No code of the user's is run.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import itertools
import sys
import types
from typing import Any, NamedTuple

import numpy as np

from ranvier.core.errors import Error
from ranvier.core.exports import is_ours
from ranvier.core.tensor import Tensor
from ranvier.data.batching import Batches
from ranvier.data.columns import ArrayColumn
from ranvier.nn import Metric
from ranvier.optim.settings import Settings

#: How the text of some code starts. Bytecode is comparable only within one version of Python.
CODE = "code for "
THIS_PYTHON = f"{CODE}{sys.implementation.cache_tag} "

# These keep a description quick, however much data a function can reach.
_MOST_VALUES = 10_000
_MOST_LISTED = 32
_DEEPEST = 16
_LARGE_BYTES = 1 << 20

_ENTRY_POINTS = frozenset(["__call__", "init", "update", "result"])
_ADDING = ("append", "extend", "add")


class _Code(NamedTuple):
    digest: str
    #: The variables and attributes that it reads. A list that it only adds to is a log.
    names: frozenset[str]
    strings: frozenset[str]


class CodeText:
    """Describes some functions or objects, again each time that it is asked."""

    def __init__(self, **roots: object) -> None:
        self._roots = roots
        self._packages = {_package(root) for root in roots.values()}
        self._hashed: dict[int, tuple[object, str]] = {}
        #: The strings that are written in the code, as of the last description.
        self.strings: set[str] = set()

    def now(self) -> dict[str, str]:
        """The text of each piece of code and each value, by the way to it."""
        self._names, self.strings, known = set(_ENTRY_POINTS), set(), 0
        # One function may pass an object to another, so each is searched for the names of all.
        while known < (known := len(self._names) + len(self.strings)):
            self._seen: set[int] = set()
            self._left = _MOST_VALUES
            self._earlier, self._hashed = self._hashed, {}
            texts = self._texts(list(self._roots.items()), 0)
        self._earlier = {}
        return texts

    def _texts(self, values: list[tuple[str, Any]], depth: int) -> dict[str, str]:
        texts: dict[str, str] = {}
        for path, value in values:
            self._left -= 1
            if depth > _DEEPEST or self._left < 0:
                break
            if (text := self._text(value)) is not None:
                texts[path] = text
            elif id(value) not in self._seen or isinstance(value, tuple | types.MethodType):
                self._seen.add(id(value))
                texts |= self._of_parts(path, value, depth + 1)
        return texts

    def _of_parts(self, path: str, value: Any, depth: int) -> dict[str, str]:
        if isinstance(value, types.FunctionType) and self._is_users(value):
            code = _read(value.__code__)
            self._names |= code.names
            self.strings |= code.strings
            parts = [(f"{path} > {name}", part) for name, part in _variables(value, code)]
            return {path: THIS_PYTHON + code.digest} | self._texts(parts, depth)
        parts = [(path + link, part) for link, part in self._parts(value)]
        texts = self._texts(parts, depth) if parts else {path: _name(value)}
        return texts if len(parts) <= _MOST_LISTED else {path: _hash(ascii(texts))}

    def _parts(self, value: Any) -> list[tuple[str, Any]]:
        """What the code may take from `value`, and how."""
        if isinstance(value, types.MethodType):
            return [("", value.__func__), (" > self", value.__self__)]
        if isinstance(value, functools.partial):
            given = [*enumerate(value.args), *sorted(value.keywords.items())]
            return [("", value.func), *((f" > argument {key}", part) for key, part in given)]
        if isinstance(value, list | tuple):
            return [(f"[{n}]", part) for n, part in enumerate(value[:_MOST_VALUES])]
        if isinstance(value, dict):
            keys = sorted(key for key in self.strings if key in value)
            if keys:
                return [(f"[{key!r}]", value[key]) for key in keys]
            pairs = list(itertools.islice(value.items(), _MOST_VALUES))
            return [(f"[{self._text(key) or ''}]", part) for key, part in pairs]
        if isinstance(value, Metric) and is_ours(type(value).__module__):
            fields: Any = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            options = [(each, getattr(value, each.name)) for each in fields]
            return [(f".{each.name}", part) for each, part in options if part is not each.default]
        is_code = isinstance(value, types.ModuleType | type | types.FunctionType)
        if is_ours(type(value).__module__) or (is_code and not self._is_users(value)):
            return []
        found: dict[str, Any] = {}
        for owner in reversed((value if isinstance(value, type) else type(value)).__mro__):
            for name in self._names.intersection(vars(owner) if self._is_users(owner) else ()):
                found[name] = _member(vars(owner)[name], value)
        own = {} if isinstance(value, type) else _attributes(value)
        found |= {name: own[name] for name in self._names.intersection(own)}
        return [(f".{name}", found[name]) for name in sorted(found)]

    def _text(self, value: Any) -> str | None:
        """The text of a value that has no parts."""
        value = value.item() if isinstance(value, np.number | np.bool_) else value
        if value is None or isinstance(value, int | float | complex | range | Settings):
            return repr(value)
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, str | bytes):
            return _hash(ascii(value))
        if isinstance(value, set | frozenset):
            members = value if len(value) <= _MOST_VALUES else [len(value)]
            return _hash(ascii(sorted(self._text(member) or "" for member in members)))
        if not isinstance(value, Tensor | np.ndarray | Batches):
            return None
        known = self._earlier.get(id(value)) or (value, _data_text(value))
        if not isinstance(value, np.ndarray) or value.nbytes > _LARGE_BYTES:
            self._hashed[id(value)] = known
        return known[1]

    def _is_users(self, value: object) -> bool:
        package = _package(value)
        if is_ours(package) or package in sys.stdlib_module_names:
            return False
        path = _attributes(sys.modules.get(package)).get("__file__") or ""
        return package in self._packages or not ("site-packages" in path or "dist-packages" in path)


@functools.lru_cache(256)
def _read(code: types.CodeType) -> _Code:
    steps = list(dis.get_instructions(code))
    names, strings, spelt = set[str](), set[str](), []
    for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True):
        value = step.argval
        if isinstance(value, types.CodeType):
            inner = _read(value)
            value, names, strings = inner.digest, names | inner.names, strings | inner.strings
        elif step.opname == "LOAD_CONST":
            strings |= {value} if isinstance(value, str) else set()
            value = sorted(map(ascii, value)) if isinstance(value, frozenset) else value
        elif step.opname.startswith("LOAD_") and isinstance(value, str | tuple):
            if following.argval not in _ADDING or following.opname == "LOAD_CONST":
                names.update([value] if isinstance(value, str) else value)
        elif step.opname == "KW_NAMES":  # Python 3.11 leaves this one's constant out.
            value = code.co_consts[step.arg or 0]
        spelt.append((step.opname, step.argrepr if step.opname == "COMPARE_OP" else value))
    return _Code(_hash(ascii(spelt)), frozenset(names), frozenset(strings))


def _variables(function: types.FunctionType, code: _Code) -> list[tuple[str, Any]]:
    """The globals, cells and defaults that `function` reads."""
    own, space = function.__code__, function.__globals__
    outer = code.names.intersection(_global_names(own))
    found = {name: space[name] for name in outer if name in space}
    for name, cell in zip(own.co_freevars, function.__closure__ or (), strict=True):
        if name in code.names and cell != types.CellType():
            found[name] = cell.cell_contents
    arguments = own.co_varnames[: own.co_argcount]
    defaults = dict(zip(arguments[::-1], (function.__defaults__ or ())[::-1], strict=False))
    defaults |= function.__kwdefaults__ or {}
    return sorted((found | {n: v for n, v in defaults.items() if n in code.names}).items())


@functools.lru_cache(256)
def _global_names(code: types.CodeType) -> frozenset[str]:
    """Not those of attributes: `state.epoch` does not read a script's variable `epoch`."""
    steps = dis.get_instructions(code)
    own = frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    return own.union(*(_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def _member(member: Any, owner: object) -> Any:
    """What a class holds: the function behind a method or a property, or the value in a slot."""
    if isinstance(member, types.MemberDescriptorType) and not isinstance(owner, type):
        return getattr(owner, member.__name__, None)
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _attributes(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _data_text(value: Any) -> str:
    if isinstance(value, Batches):
        try:
            return _hash(ascii(value.identity()))
        except Error:  # Its frame has text, which only a loop can leave out or encode.
            return "Batches"
    try:
        array = np.atleast_1d(np.asarray(value))
    except Error:  # It has been donated.
        return "tensor"
    is_numbers = array.size and array.dtype.kind not in "OSUTmM" and not array.dtype.names
    return _hash(ArrayColumn("", array).digest() if is_numbers else str(array.shape))


def _name(value: object) -> str:
    is_named = isinstance(value, types.FunctionType | types.BuiltinFunctionType | type)
    return str(getattr(value if is_named else type(value), "__name__", ""))


def _package(value: object) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0]
    is_code = isinstance(value, types.FunctionType | types.MethodType | type)
    return str((value if is_code else type(value)).__module__).partition(".")[0]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
