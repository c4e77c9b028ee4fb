"""What a traced function read besides its arguments, so that a stale trace is never used.

A search starts at the function, and follows its bytecode to globals and closure cells, on through
their attributes and items, and into the user's other functions. Each place on the way is noted with
what it holds. Ranvier's own objects are immutable, and are only searched for the user's code.
"""

import collections
import contextlib
import functools
import itertools
import sys
import types
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core.backend import Backend, Bound, Executable
from ranvier.core.cache import BoundedCache
from ranvier.core.exports import is_ours
from ranvier.core.graph import Graph
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.transforms.reads.bytecode import Link, chains_in
from ranvier.transforms.reads.places import (
    ABSENT,
    SCALARS,
    ArrayCopy,
    Place,
    attribute_of,
    cell_contents,
    container_contents,
    first_items,
    is_same,
)

# These keep a check within microseconds, however much data a function can reach.
_MOST_ITEMS = 4096
_WHOLE_ARRAY_BYTES = 1 << 18
# A larger array is compared whole if the trace's constants are at least a quarter of its size.
# They may have come from it, and without `jit` each call would copy them, which costs as much.
_CONSTANTS_MULTIPLE = 4
_SLOW_ARRAY_BYTES = 1 << 24
_LONGEST_NAME = 80

_DICTS = (dict, collections.defaultdict, collections.OrderedDict)
_CONTAINERS = (list, set, collections.deque, *_DICTS)
_NEVER_TRACED = frozenset(["__init__", "__post_init__", "__new__", "__repr__", "__setattr__"])


class Reads:
    """The places that a trace depends on. Make it around the trace, with `watching`."""

    def __init__(self) -> None:
        #: Empty for most functions, whose callers then have nothing to check.
        self.places: list[Place] = []
        #: How many elements the trace's constants have. The block that traces sets it.
        self.constant_size = 0

    def changed(self) -> str | None:
        """The name of a place that holds something else than it did, if there is one."""
        for look, key, seen, name in self.places:
            if (now := look(key, ABSENT)) is not seen and not is_same(now, seen):
                return name
        return None

    def settle(self) -> None:
        """Stop watching what the function's own code has just changed, such as a log."""
        self.places = [place for place in self.places if not place.has_changed()]


@contextlib.contextmanager
def watching(*roots: object) -> Iterator[Reads]:
    """The `Reads` of the code in `roots`, which this block traces. It is filled in at the end.

    What the block itself changes, such as a count of calls, is left out, or each trace would
    outdate the others. A value that it only sets up, in place of None, is watched.
    """
    reads, before = Reads(), _Search(roots)
    yield reads
    if before.code:
        written = {
            where
            for where, place in before.places.items()
            if place.seen is not None and place.seen is not ABSENT and place.has_changed()
        }
        after = _Search(roots, _CONSTANTS_MULTIPLE * reads.constant_size)
        reads.places = [place for where, place in after.places.items() if where not in written]
        reads.settle()  # An attribute that is made anew for each reader would always differ.


def reachable(*roots: object) -> tuple[list[types.CodeType], list[object]]:
    """The user's code in `roots`, and the values that they hold or that the code can read."""
    search = _Search(roots)
    return search.code, list(search.met.values())


class _Search:
    """Finds the places that the code in some objects can read.

    It watches every element of an array that is small, or that has at most `whole_size` of them.
    """

    def __init__(self, roots: Iterable[object], whole_size: int = 0) -> None:
        self._whole_size = whole_size
        self.places: dict[Hashable, Place] = {}
        self.code: list[types.CodeType] = []
        self._pending: collections.deque[Callable[[], None]] = collections.deque()
        self.met: dict[Hashable, object] = {}
        self._items_left = _MOST_ITEMS
        # Once an object is passed on or given another name, any code may read it. So every
        # attribute that is read from something unknown is looked for in every such object.
        self._loose_objects: list[tuple[object, str]] = []
        self._loose_names: set[tuple[str, bool]] = set()
        # An installed package is the user's own if Ranvier was handed its code directly.
        self._packages: set[str] = set()
        for root in roots:
            self._meet(root, "", is_fixed=True)
        while self._pending:
            self._pending.popleft()()

    def _meet(self, value: object, name: str, is_fixed: bool = False) -> None:
        """Look into all of `value`. It `is_fixed` if Ranvier holds it, and so never changes it."""
        if self._is_new((id(value), is_fixed), value) and not issubclass(type(value), _OPAQUE):
            self._pending.append(functools.partial(self._open, value, name, is_fixed))

    def _is_new(self, key: Hashable, held: object) -> bool:
        is_new = key not in self.met
        self.met[key] = held  # Or its address could be used again.
        return is_new

    def _open(self, value: Any, name: str, is_fixed: bool) -> None:
        kind = type(value)
        if is_fixed and not name and callable(value):
            self._packages.add(_package(_module_of(value)))
        if kind is types.FunctionType:
            self._function(value, ABSENT)
        elif kind is types.MethodType:
            self._method(value.__func__, value.__self__)
        elif kind is types.BuiltinMethodType:
            self._meet(value.__self__, name)
        elif issubclass(kind, functools.partial):
            self._meet(value.func, name, is_fixed)
            for part in (*value.args, *value.keywords.values()):
                self._meet(part, name, is_ours(_module_of(value.func)))
        elif issubclass(kind, np.ndarray):
            if not is_fixed and not value.dtype.hasobject:
                self._array(value, name)
        elif not self._is_library(value):
            self._contents(value, name, is_fixed)
            if kind not in (tuple, frozenset, *_CONTAINERS):
                self._object(value, name)

    def _array(self, value: NDArray[Any], name: str) -> None:
        is_whole = value.nbytes <= _WHOLE_ARRAY_BYTES or value.size <= self._whole_size
        if is_whole and value.nbytes > _SLOW_ARRAY_BYTES:
            warnings.warn(
                f"Traced code reads {name or 'a captured value'}, a NumPy array of "
                f"{value.nbytes >> 20:,} MiB, so each call compares all of it to notice a change. "
                "Make it a tensor with rv.asarray outside the function, or pass it as an argument.",
                RuntimeWarning,
                stacklevel=1,
            )
        self._watch(value, ArrayCopy(value, is_whole).matches, value, name)

    def _contents(self, value: Any, name: str, is_fixed: bool) -> None:
        items: Iterable[object] = ()
        if issubclass(type(value), tuple | frozenset):
            items = value
        elif issubclass(type(value), _CONTAINERS):
            if is_fixed:
                items = first_items(value, len(value))
            elif (most := self._items_left) > 0:
                self._items_left -= len(value) + 1
                look = functools.partial(container_contents, most)
                items = self._watch(value, look, value, name)
        elif issubclass(type(value), Mapping | Sequence) and not is_fixed:
            items = _fields(value)
        for item in items:
            self._meet(item, name, is_fixed)

    def _object(self, value: Any, name: str) -> None:
        is_class = issubclass(type(value), type)
        classes = (value if is_class else type(value)).__mro__
        extends_ours = any(is_ours(cls.__module__) for cls in classes)
        if extends_ours and not is_class:
            for part in _fields(value):
                self._meet(part, name, is_fixed=True)
        if is_ours(classes[0].__module__):
            return
        # Python calls special methods, and Ranvier those of its subclasses, without naming them.
        for cls in itertools.filterfalse(self._is_library, classes):
            for member, function in list(vars(cls).items()):
                is_called = member.startswith("__") or extends_ours
                is_wanted = is_called and (is_class or member not in _NEVER_TRACED)
                if is_wanted and callable(function) and not isinstance(function, type):
                    self._attribute(value, member, name)
        self._meet(_instance_dict(value).get("__wrapped__"), name)
        self._loose_objects.append((value, name))
        for loose in list(self._loose_names):
            self._loose(value, name, *loose)

    def _loose(self, value: object, name: str, attribute: str, may_appear: bool) -> None:
        if len(self.places) > _MOST_ITEMS:
            return
        if may_appear or attribute in _instance_dict(value) or _definitions(value, attribute):
            self._follow(value, [("attribute", attribute)], name)
        if attribute == "__dict__":  # The code picks attributes by names that it computes.
            for cls in itertools.filterfalse(self._is_library, type(value).__mro__):
                self._loosen([("attribute", key) for key in vars(cls) if key[:2] != "__"])

    def _method(self, function: Any, owner: object) -> None:
        if type(function) is types.FunctionType and self._is_users(function):
            self._function(function, owner)
        else:
            self._meet(function, "")
            self._meet(owner, "self")

    def _function(self, function: types.FunctionType, owner: object) -> None:
        """Follow all that `function` reads. `owner` is its first argument, if that is known."""
        if not self._is_new((id(function), id(owner), "code"), (function, owner)):
            return
        code, namespace = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_users(function):
            if is_ours(_module_of(function)):
                for cell in cells.values():
                    self._meet(cell_contents(cell, ABSENT), "", is_fixed=True)
            self._meet(vars(function).get("__wrapped__"), "")
            return
        self.code.append(code)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._meet(default, f"a default of {code.co_name}")
        first = code.co_varnames[0] if code.co_argcount and owner is not ABSENT else None
        if first is None or "__class__" in cells:  # It goes into `*args`, or to `super()`.
            self._meet(owner, "self")
        for start, name, links in chains_in(code):
            if start == "global" and name in namespace:
                value = self._watch(namespace, namespace.get, name, name)
            elif start == "variable" and name in cells:
                value = self._watch(cells[name], cell_contents, cells[name], name)
            elif start == "variable" and name == first:
                value = owner
            elif start == "import":
                relative = f"{namespace.get('__package__')}.{name}".rstrip(".")
                value = sys.modules.get(relative) or sys.modules.get(name)
            else:
                self._loosen(links, may_appear=start == "string")
                continue
            self._pending.append(functools.partial(self._follow, value, links, name))

    def _loosen(self, links: Iterable[Link], may_appear: bool = False) -> None:
        for kind, attribute in links:
            if kind == "attribute" and (loose := (attribute, may_appear)) not in self._loose_names:
                self._loose_names.add(loose)
                for value, name in self._loose_objects:
                    self._pending.append(functools.partial(self._loose, value, name, *loose))

    def _follow(self, value: Any, links: Iterable[Link], name: str) -> None:
        """Watch each place along a chain, as far as it can be followed without running code."""
        remaining, name = collections.deque(links), name[-_LONGEST_NAME:]
        while remaining and not self._is_library(value):
            kind, key = remaining[0]
            if kind == "item" and type(value) in _DICTS:
                name = f"{name}[{key!r}]"
                value = self._watch(value, value.get, key, name)
            elif kind == "attribute" and _has_own_attributes(value):
                value, name = self._attribute(value, key, name), f"{name}.{key}"
            else:
                break
            remaining.popleft()
        if not self._is_library(value):
            self._meet(value, name)
            self._loosen(remaining)

    def _attribute(self, owner: Any, attribute: str, name: str) -> object:
        """Watch an attribute and give its value, or follow its code if it is a method."""
        label = f"{name}.{attribute}"
        definitions = _definitions(owner, attribute)
        methods = [(cls, found) for cls, found in definitions if _is_method(found)]
        if not methods or (attribute in _instance_dict(owner) and not isinstance(owner, type)):
            if not definitions and attribute not in _instance_dict(owner):
                self._meet(owner, name)  # Its `__getattr__` may read anything in it.
            return self._watch(owner, functools.partial(attribute_of, owner), attribute, label)
        for cls, method in methods:
            if self._is_library(cls):
                self._meet(owner, name)
                continue
            self._watch(cls, vars(cls).get, attribute, label)
            if isinstance(method, staticmethod):
                self._meet(method.__func__, label)
            else:
                inner = (getattr(method, part, None) for part in ("fget", "__func__", "func"))
                self._method(next(filter(None, inner), method), owner)
        return ABSENT

    def _watch(self, holder: object, look: Callable[[Any, Any], Any], key: Any, name: str) -> Any:
        """Note a place, and give what it holds. Nobody rebinds the `np` of `import numpy as np`."""
        seen = look(key, ABSENT)
        if not (type(seen) is types.ModuleType and self._is_library(seen)):
            where = id(holder), ABSENT if key is holder else key
            self.places.setdefault(where, Place(look, key, seen, name or "a captured value"))
        return seen

    def _is_library(self, value: object) -> bool:
        """Whether `value` is a module or class that is not the user's."""
        return issubclass(type(value), types.ModuleType | type) and not self._is_users(value)

    def _is_users(self, value: object) -> bool:
        module = _module_of(value)
        package = _package(module)
        if package in ("ranvier", "numpy") or package in sys.stdlib_module_names:
            return False
        path = _instance_dict(sys.modules.get(module)).get("__file__") or ""
        return package in self._packages or not ("site-packages" in path or "dist-packages" in path)


_OPAQUE = (
    *SCALARS,
    np.dtype,
    Tensor,
    Spec,
    Graph,
    BoundedCache,
    Reads,
    Backend,
    Executable,
    Bound,
)


def _module_of(value: Any) -> str:
    if type(value) is types.FunctionType:  # `functools.wraps` overwrites its `__module__`.
        return str(value.__globals__.get("__name__"))
    if issubclass(type(value), types.ModuleType):
        return str(vars(value).get("__name__"))
    if type(value) is types.MethodType:
        return _module_of(value.__func__)
    return str((value if issubclass(type(value), type) else type(value)).__module__)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _has_own_attributes(value: object) -> bool:
    """Whether its attributes are worth following one by one."""
    if type(value) is types.FunctionType or issubclass(type(value), type | types.ModuleType):
        return True
    is_data = issubclass(type(value), (*_OPAQUE, np.ndarray)) or type(value) in _CONTAINERS
    return not is_data and value is not ABSENT and not is_ours(_module_of(value))


def _instance_dict(value: object) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _definitions(owner: Any, attribute: str) -> list[tuple[type, object]]:
    """The classes of `owner` that define an attribute, each with its definition."""
    classes = (owner if issubclass(type(owner), type) else type(owner)).__mro__
    return [(cls, vars(cls)[attribute]) for cls in classes if attribute in vars(cls)]


def _is_method(definition: object) -> bool:
    """Whether reading it runs or binds code, which a slot or a named tuple's field does not."""
    kind = type(definition)
    return hasattr(kind, "__get__") and (kind is property or not hasattr(kind, "__set__"))


def _fields(value: object) -> list[object]:
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    return [*_instance_dict(value).values(), *[getattr(value, name, None) for name in slots]]
