"""A user's function that is never traced, as text that is equal in every process.

That is its bytecode, and the values that it can reach by the names in it: defaults, arguments of a
partial, closure cells, globals, their attributes and items, and the user's other functions. Text
goes by its hash, because it may be a secret. No code of the user's is run.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.core.errors import Error
from ranvier.core.exports import is_ours
from ranvier.core.tensor import Tensor
from ranvier.data.batching import Batches
from ranvier.data.columns import ArrayColumn
from ranvier.nn import Metric
from ranvier.optim.settings import Settings
from ranvier.train.checkpoints.bytecode import Code, hashed, read_code
from ranvier.train.checkpoints.variables import Variable, is_clock_reading, position_of
from ranvier.transforms.reads import global_names

#: How the text of some code starts. Bytecode is comparable only within one version of Python.
CODE = "code for "
THIS_PYTHON = f"{CODE}{sys.implementation.cache_tag} "
#: How the text of a clock's reading starts. No two processes have the same.
CLOCK = "the time "

# These keep a description quick, however much data a function can reach.
_MOST_VALUES = 10_000
_MOST_LISTED = 32
_DEEPEST = 16
_LARGE_BYTES = 1 << 20

_ENTRY_POINTS = frozenset(["__call__", "init", "update", "result"])
_ITERATORS = tuple(type(iter(each)) for each in ([0], (0,), range(1)))
# How the names of PyTorch's functions that draw from its default generator start.
_PYTORCH_DRAWS = ("rand", "normal", "bernoulli", "multinomial", "poisson")


class CodeText:
    """Describes some functions or objects, again each time that it is asked."""

    def __init__(self, **roots: object) -> None:
        self._roots = roots
        self._packages = {_package(root) for root in roots.values()}
        self._hashed: dict[int, tuple[object, str]] = {}
        #: The names that the code reads and the strings in it, as of the last description.
        self.names: set[str] = set()
        self.strings: set[str] = set()
        #: What each path led to, likewise.
        self.variables: dict[str, Variable] = {}

    def now(self) -> dict[str, str]:
        """The text of each piece of code and each value, by the way to it."""
        self.names, self.strings, known = set(_ENTRY_POINTS), set(), 0
        # One function may pass an object to another, so each is searched for the names of all.
        while known < (known := len(self.names) + len(self.strings)):
            self._seen: set[int] = set()
            self._left, self.variables = _MOST_VALUES, {}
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
                texts[path] = CLOCK + text if is_clock_reading(value) else text
            elif id(value) not in self._seen or isinstance(value, tuple | types.MethodType):
                self._seen.add(id(value))
                texts |= self._of_parts(path, value, depth + 1)
        return texts

    def _of_parts(self, path: str, value: Any, depth: int) -> dict[str, str]:
        if isinstance(value, types.FunctionType) and self._is_users(value):
            code = read_code(value.__code__)
            self.names |= code.names
            self.strings |= code.strings
            own = _variables(value, code)
            parts = [(f" > {name}", part) for name, part in own + _generators(dict(own), code)]
            return {path: THIS_PYTHON + code.digest} | self._of_variables(path, parts, depth)
        parts, left = self._parts(value), self._left
        texts = self._of_variables(path, parts, depth) if parts else {path: _name(value)}
        if len(parts) <= _MOST_LISTED:
            return texts
        self._left = max(self._left, left - _MOST_VALUES // 4)  # One long list must not hide all.
        return {path: hashed(ascii({way: text.removeprefix(CLOCK) for way, text in texts.items()}))}

    def _of_variables(
        self, path: str, parts: list[tuple[str, Variable]], depth: int
    ) -> dict[str, str]:
        self.variables |= {path + link: part for link, part in parts}
        return self._texts([(path + link, part.value) for link, part in parts], depth)

    def _parts(self, value: Any) -> list[tuple[str, Variable]]:
        """What the code may take from `value`, and how."""
        if isinstance(value, types.MethodType):
            return [("", Variable(value.__func__)), (" > self", Variable(value.__self__))]
        if (generator := _generator_behind(value)) is not None:
            return [(" > self", Variable(generator))]
        if isinstance(value, functools.partial):
            given = [*enumerate(value.args), *sorted(value.keywords.items())]
            arguments = ((f" > argument {key}", Variable(part)) for key, part in given)
            return [("", Variable(value.func)), *arguments]
        if isinstance(value, list | tuple | collections.deque):
            items = itertools.islice(value, _MOST_VALUES)
            return [(f"[{n}]", Variable(part)) for n, part in enumerate(items)]
        if isinstance(value, dict):
            if keys := sorted(key for key in self.strings if key in value):
                return [(f"[{key!r}]", _item(value, key)) for key in keys]
            keys = list(itertools.islice(value, _MOST_VALUES))
            return [(f"[{self._text(key) or ''}]", _item(value, key)) for key in keys]
        if isinstance(value, Metric) and is_ours(type(value).__module__):
            fields: Any = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            options = [(each, getattr(value, each.name)) for each in fields]
            return [(f".{each.name}", Variable(x)) for each, x in options if x is not each.default]
        is_code = isinstance(value, types.ModuleType | type | types.FunctionType)
        if is_ours(type(value).__module__) or (is_code and not self._is_users(value)):
            return []
        found: dict[str, Any] = {}
        for owner in reversed((value if isinstance(value, type) else type(value)).__mro__):
            for name in self.names.intersection(vars(owner) if self._is_users(owner) else ()):
                found[name] = _member(vars(owner)[name], value)
        own = {} if isinstance(value, type) else _attributes(value)
        found |= {name: own[name] for name in self.names.intersection(own)}
        assign: Callable[..., None] = setattr if isinstance(value, type) else object.__setattr__
        return [
            (f".{name}", Variable(found[name], functools.partial(assign, value, name)))
            for name in sorted(found)
        ]

    def _text(self, value: Any) -> str | None:
        """The text of a value that has no parts."""
        value = value.item() if isinstance(value, np.number | np.bool_) else value
        if value is None or isinstance(value, int | float | complex | range | Settings):
            return repr(value)
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, str | bytes):
            return hashed(ascii(value))
        if position := position_of(value):
            return hashed(position)
        if isinstance(value, _ITERATORS):
            return f"an iterator with {operator.length_hint(value)} left"
        if isinstance(value, set | frozenset):
            members = value if len(value) <= _MOST_VALUES else [len(value)]
            return hashed(ascii(sorted(self._text(member) or "" for member in members)))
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


def _item(items: dict[Any, Any], key: object) -> Variable:
    return Variable(items[key], functools.partial(items.__setitem__, key))


def _variables(function: types.FunctionType, code: Code) -> list[tuple[str, Variable]]:
    """The globals, cells and defaults that `function` reads."""
    own, space = function.__code__, function.__globals__
    outer = code.names.intersection(global_names(own))
    found = {name: _item(space, name) for name in outer if name in space}
    for name, cell in zip(own.co_freevars, function.__closure__ or (), strict=True):
        if name in code.names and cell != types.CellType():
            assign = functools.partial(setattr, cell, "cell_contents")
            found[name] = Variable(cell.cell_contents, assign)
    arguments = own.co_varnames[: own.co_argcount]
    defaults = dict(zip(arguments[::-1], (function.__defaults__ or ())[::-1], strict=False))
    defaults |= function.__kwdefaults__ or {}
    return sorted(
        (found | {n: Variable(v) for n, v in defaults.items() if n in code.names}).items()
    )


def _generators(variables: dict[str, Variable], code: Code) -> list[tuple[str, Variable]]:
    """The generators behind a module's functions, such as `random.uniform`, that `code` draws from.

    One that the code seeds, or replaces with PyTorch's `generator=`, is left out, since its
    earlier state does not matter.
    """
    found = {}
    seeded = {"torch"} if "generator" in code.keywords else set()
    starts = [(variables[c[0]].value, c) for c in code.chains if c[0] in variables and c[1:]]
    starts += [(sys.modules.get(chain[0]), chain) for chain in code.imported if chain[1:]]
    for value, (root, *names) in starts:
        for name in names:
            value = vars(value).get(name) if isinstance(value, types.ModuleType) else None
        way = ".".join([root, *names[:-1]])
        if names[-1] in ("seed", "manual_seed"):
            seeded.add(way)
        elif (generator := _generator_behind(value)) is not None:
            found[way] = Variable(generator)
    return [(f"the state of {way}", found[way]) for way in sorted(found.keys() - seeded)]


def _generator_behind(value: object) -> object:
    """The random generator that the function `value` draws from, or None."""
    if not isinstance(value, types.MethodType | types.BuiltinMethodType):
        return None
    if value.__module__ == "torch" and value.__name__.startswith(_PYTORCH_DRAWS):
        return sys.modules["torch"].default_generator
    return value.__self__ if position_of(value.__self__) else None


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
            return hashed(ascii(value.identity()))
        except Error:  # Its frame has text, which only a loop can leave out or encode.
            return "Batches"
    try:
        array = np.atleast_1d(np.asarray(value))
    except Error:  # It has been donated.
        return "tensor"
    is_numbers = array.size and array.dtype.kind not in "OSUTmM" and not array.dtype.names
    return hashed(ArrayColumn("", array).digest() if is_numbers else str(array.shape))


def _name(value: object) -> str:
    is_named = isinstance(value, types.FunctionType | types.BuiltinFunctionType | type)
    return str(getattr(value if is_named else type(value), "__name__", ""))


def _package(value: object) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0]
    is_code = isinstance(value, types.FunctionType | types.MethodType | type)
    return str((value if is_code else type(value)).__module__).partition(".")[0]
