"""Finding the places that some code can read.

A search starts at a function, and follows its bytecode to globals and closure cells, on through
their attributes and items, and into the user's other functions. Each place on the way is noted with
what it holds. Where it loses sight of a value, it takes the code to read all of it. Ranvier's own
objects are immutable, and are only searched for the user's code.
"""

import collections
import functools
import itertools
import sys
import types
from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any

import numpy as np

from ranvier.core.exports import is_ours
from ranvier.transforms.reads import data, objects, places
from ranvier.transforms.reads.bytecode import Chain, Line, Link, chains_in
from ranvier.transforms.reads.caches import CACHED_FUNCTION, watch_results
from ranvier.transforms.reads.containers import (
    DICTS,
    MUTABLE,
    OPAQUE,
    PLAIN,
    is_dict_key,
    watch_contents,
)
from ranvier.transforms.reads.findings import Findings
from ranvier.transforms.reads.objects import fields_of, instance_dict, module_of
from ranvier.transforms.reads.places import ABSENT
from ranvier.transforms.reads.scopes import Scope

_LONGEST_NAME = 80
_UNKNOWN_USE: Link = ("call", ABSENT)

_NEVER_TRACED = frozenset(["__init__", "__post_init__", "__new__", "__repr__", "__setattr__"])


class Search:
    """Notes in `found` what the code in some objects can read, or only some `lines` of it.

    One that `skips_bulk` leaves out all that may be slow to search or to watch. `assigned` is
    as for a `Scope`.
    """

    def __init__(
        self,
        roots: Iterable[object],
        assigned: frozenset[str] = frozenset(),
        lines: Container[Line] | None = None,
        skips_bulk: bool = False,
    ) -> None:
        self._authors, self._assigned, self._lines = objects.Authors(), assigned, lines
        self.found = Findings(self._authors, skips_bulk)
        self._pending: collections.deque[Callable[[], None]] = collections.deque()
        # Once an object is out of sight, any code may read it. So every attribute that is read
        # from something unknown is looked for in every such object.
        self._loose_objects: list[tuple[object, str]] = []
        self._loose_names: set[tuple[str, bool]] = set()
        for root in roots:
            self._meet(root, "", is_fixed=True)
        while self._pending:
            self._pending.popleft()()

    def _later(self, work: Callable[..., None], *arguments: object) -> None:
        self._pending.append(functools.partial(work, *arguments))

    def _meet(self, value: object, name: str, is_fixed: bool = False) -> None:
        """Look into all of `value`. It `is_fixed` if Ranvier holds it, and so never changes it."""
        if self.found.is_new((id(value), is_fixed), value) and not issubclass(type(value), OPAQUE):
            self._later(self._open, value, name[-_LONGEST_NAME:], is_fixed)

    def _open(self, value: Any, name: str, is_fixed: bool) -> None:
        kind = type(value)
        if is_fixed and not name and callable(value):
            self._authors.adopt(value)  # Ranvier was handed its code directly.
        if kind is types.FunctionType:
            self._function(value, ABSENT)
        elif kind is types.MethodType:
            self._method(value.__func__, value.__self__)
        elif kind is types.BuiltinMethodType:
            self._meet(value.__self__, name)
        elif issubclass(kind, functools.partial):
            self._meet(value.func, name, is_fixed)
            for place, part in (*enumerate(value.args), *value.keywords.items()):
                self._pass(part, value.func, place, name, is_ours(module_of(value.func)))
        elif data.is_data(value):
            # A static argument's key has the elements of its arrays, but not of other data.
            if not (is_fixed and issubclass(kind, np.ndarray)):
                self._data(value, name)
        elif not self._authors.is_library(value):
            if kind is CACHED_FUNCTION:
                label = f"{name}()"
                self._contents(watch_results(self.found, value, label), label, is_fixed=False)
            self._contents(value, name, is_fixed)
            if kind not in PLAIN:
                self._object(value, name, is_fixed)

    def _data(self, value: object, name: str) -> None:
        if self.found.watch_data(value, (), name) and isinstance(value, np.ndarray):
            self._contents(value, name, is_fixed=False)
        if self._authors.is_users(value) or data.is_torch_tensor(value):
            self._let_loose(value, name)

    def _contents(self, value: object, name: str, is_fixed: bool) -> None:
        for item in watch_contents(self.found, value, name, is_fixed):
            self._meet(item, name, is_fixed)

    def _object(self, value: Any, name: str, is_fixed: bool) -> None:
        is_class, classes = issubclass(type(value), type), objects.classes_of(value)
        extends_ours = any(is_ours(cls.__module__) for cls in classes)
        if extends_ours and not is_class:
            for part in itertools.filterfalse(data.is_data, fields_of(value).values()):
                self._meet(part, name, is_fixed=True)
        if is_ours(classes[0].__module__):
            return
        is_foreign = not extends_ours and any(map(self._authors.is_third_party, classes))
        if is_foreign and not is_class and (callable(value) or not is_fixed):
            self._state(value, name)
        # Python calls special methods, and a library those of its subclasses, without naming them.
        for cls in filter(self._authors.is_users, classes):
            for member, function in list(vars(cls).items()):
                is_called = member.startswith("__") or extends_ours or is_foreign
                is_wanted = is_called and (is_class or member not in _NEVER_TRACED)
                is_code = callable(function) and not isinstance(function, type)
                if is_wanted and is_code and not member.startswith("__annotate"):
                    self._attribute(value, member, name)
        self._meet(instance_dict(value).get("__wrapped__"), name)
        self._let_loose(value, name)

    def _state(self, value: object, name: str) -> None:
        """All that an object stores, for its library's code, which is not followed."""
        fields = [field for field in fields_of(value) if not field.startswith("__")]
        if fields and not self.found.skips() and not objects.is_channel(value):
            for field in fields:
                label = f"{name}.{field}"
                self._meet(self.found.watch_attribute(value, field, label), label)

    def _let_loose(self, value: object, name: str) -> None:
        self._loose_objects.append((value, name))
        for loose in list(self._loose_names):
            self._loose(value, name, *loose)

    def _loosen(self, links: Iterable[Link], may_appear: bool = False) -> None:
        for kind, attribute in links:
            if kind == "attribute" and (loose := (attribute, may_appear)) not in self._loose_names:
                self._loose_names.add(loose)
                for value, name in self._loose_objects:
                    self._later(self._loose, value, name, *loose)

    def _loose(self, value: object, name: str, attribute: str, may_appear: bool) -> None:
        if data.is_torch_tensor(value) and not _is_grad(value, attribute):
            return  # All else that it has is watched already.
        if self._is_too_far(value):
            return
        if may_appear or attribute in instance_dict(value) or objects.definitions(value, attribute):
            self._follow(value, [("attribute", attribute)], name)
        if attribute == "__dict__":  # The code picks attributes by names that it computes.
            for cls in filter(self._authors.is_users, type(value).__mro__):
                self._loosen([("attribute", key) for key in vars(cls) if key[:2] != "__"])

    def _is_too_far(self, value: object) -> bool:
        """Whether to stop here, rather than go through all of a large package that was adopted."""
        if not self.found.is_crowded():
            return False
        return self.found.skips() or (self._lines is None and objects.is_installed(value))

    def _method(self, function: Any, owner: object) -> None:
        if type(function) is types.FunctionType and self._authors.is_users(function):
            self._function(function, owner)
        else:
            self._meet(function, "")
            self._meet(owner, "self")

    def _function(self, function: types.FunctionType, owner: object) -> None:
        """Follow all that `function` reads. `owner` is its first argument, if that is known."""
        if not self.found.is_new((id(function), id(owner), "code"), (function, owner)):
            return
        scope, namespace = Scope(function, owner, self._assigned), function.__globals__
        if not self._authors.is_users(function):
            if is_ours(module_of(function)):
                for cell in scope.cells.values():
                    self._meet(places.cell_contents(cell, ABSENT), "", is_fixed=True)
            self._meet(vars(function).get("__wrapped__"), "")
            return
        is_idle = self._lines is not None and (scope.code, None) not in self._lines
        if is_idle or self._is_too_far(function):
            return
        self.found.code.append(scope.code)
        for parameter, default in scope.defaults():
            self._bind(default, scope, parameter, parameter)
        if scope.first is None or "__class__" in scope.cells:  # It goes to `*args` or `super()`.
            self._meet(owner, "self")
        for start, name, _, links in self._chains(scope):
            if start == "global" and name in namespace:
                value = self.found.watch(namespace, namespace.get, name, name)
            elif start == "variable" and name in scope.cells:
                cell = scope.cells[name]
                value = self.found.watch(cell, places.cell_contents, cell, name)
            elif start == "variable" and name == scope.first:
                value = owner
            elif start == "import":
                relative = f"{namespace.get('__package__')}.{name}".rstrip(".")
                value = sys.modules.get(relative) or sys.modules.get(name)
            else:
                self._loosen(links, may_appear=start == "string")
                continue
            self._later(self._follow, value, scope.resolved(links), name)

    def _chains(self, scope: Scope) -> Iterable[Chain]:
        chains, lines = chains_in(scope.code), self._lines
        return chains if lines is None else [chain for chain in chains if chain.line in lines]

    def _pass(
        self, value: object, callee: Any, place: int | str, name: str, is_fixed: bool = False
    ) -> None:
        """Follow an argument into the user's function. Any other may read all of it."""
        is_bound = type(callee) is types.MethodType
        function, owner = (callee.__func__, callee.__self__) if is_bound else (callee, ABSENT)
        if type(function) is types.FunctionType and self._authors.is_users(function):
            scope = Scope(function, owner, self._assigned)
            if (parameter := scope.parameter(place)) is not None:
                self._bind(value, scope, parameter, name)
                return
        self._meet(value, name, is_fixed)

    def _bind(self, value: object, scope: Scope, variable: str, name: str) -> None:
        """Follow each use of a variable that may hold `value`."""
        key: Hashable = id(scope.function), id(scope.owner), variable, id(value)
        if self.found.is_new(key, (scope, value)):
            for chain in self._chains(scope):
                if chain[:2] == ("variable", variable):
                    self._later(self._follow, value, scope.resolved(chain.links), name)

    def _follow(self, value: Any, links: list[Link], name: str) -> None:
        """Watch each place along a chain, as far as it can be followed without running code."""
        name = name[-_LONGEST_NAME:]
        if self._authors.is_library(value):
            return
        kind, key = links[0] if links else _UNKNOWN_USE
        if kind == "identity":
            return
        if value is ABSENT or key is ABSENT or issubclass(type(value), OPAQUE):
            self._meet(value, name)
        elif kind == "variable":
            self._bind(value, key[0], key[1], name)
        elif kind == "argument":
            self._pass(value, key[0], key[1], name)
        elif data.is_data(value) and not (self._authors.is_users(value) or _is_grad(value, key)):
            known = itertools.takewhile(lambda link: link[1] is not ABSENT, links)
            if steps := data.narrowed(value, known):
                self.found.watch_data(value, steps, name)
            else:
                self._meet(value, name)
        elif self._step(value, links, name):
            return
        else:
            self._meet(value, name)
        self._loosen(links)

    def _step(self, value: Any, links: list[Link], name: str) -> bool:
        """Follow the first of `links` from a container or an object, if that can be done."""
        (kind, key), rest = links[0], links[1:]
        if type(value) in DICTS and key == "get" and rest and rest[0][0] == "call":
            (kind, key), rest = ("item", rest[0][1]), []
        if type(value) in DICTS and kind in ("item", "has") and is_dict_key(key):
            name = f"{name}[{key!r}]"
            held = self.found.watch(value, value.get, key, name)
            if held is ABSENT and kind == "item" and type(value) is collections.defaultdict:
                self._meet(value.default_factory, name)
            rest = [("identity", None)] if kind == "has" else rest
        elif type(value) in (list, tuple) and kind == "item" and isinstance(key, int):
            name, look = f"{name}[{key}]", functools.partial(places.item_of, value)
            is_list = type(value) is list
            held = self.found.watch(value, look, key, name) if is_list else look(key, ABSENT)
        elif kind == "length" and (type(value) is tuple or is_ours(module_of(value))):
            held = ABSENT
        elif kind == "length" and not any(map(self._authors.is_users, objects.classes_of(value))):
            held = self.found.watch_length(value, name)
        elif kind == "length":
            held = self._attribute(value, "__len__", name)
        elif kind == "attribute" and _has_own_attributes(value):
            held, name = self._attribute(value, key, name), f"{name}.{key}"
        else:
            return False
        self._follow(held, rest, name)
        return True

    def _attribute(self, owner: Any, attribute: str, name: str) -> object:
        """Watch an attribute and give its value, or follow its code if it is a method."""
        label, methods = f"{name}.{attribute}", objects.methods(owner, attribute)
        is_stored = attribute in instance_dict(owner) or objects.definitions(owner, attribute)
        is_described = attribute == "shape" and not self._authors.is_users(owner)
        if not methods or is_described:
            held = self.found.watch_attribute(owner, attribute, label)
            is_computed = methods or not is_stored
            if is_computed and not places.is_same(
                places.attribute_of(owner, attribute, ABSENT), held
            ):
                self._meet(owner, name)  # It is made anew for each reader, from anything in there.
            return held
        for cls, method in methods:
            if self._authors.is_library(cls):
                self._meet(owner, name)
                continue
            self.found.watch(cls, vars(cls).get, attribute, label)
            if isinstance(method, staticmethod):
                self._meet(method.__func__, label)
            else:
                inner = (getattr(method, part, None) for part in ("fget", "__func__", "func"))
                self._method(next(filter(None, inner), method), owner)
        return ABSENT


def _has_own_attributes(value: object) -> bool:
    """Whether its attributes are worth following one by one."""
    if type(value) is types.FunctionType or issubclass(type(value), type | types.ModuleType):
        return True
    return type(value) not in MUTABLE and not is_ours(module_of(value))


def _is_grad(value: Any, attribute: object) -> bool:
    """Whether that is the gradient that PyTorch keeps beside a tensor."""
    return data.is_torch_tensor(value) and attribute == "grad" and value.is_leaf
