"""The structure of a tree: taking one apart, matching another against it, and building one.

This is plain Python because importing a tree library takes a twentieth of a warm start. Every
jitted call runs it, so tuples, lists and dicts are handled in line.
"""

import enum
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from ranvier.core.errors import ArgumentError, DTypeError, ShapeError

Path: TypeAlias = tuple[Any, ...]
IsLeaf: TypeAlias = Callable[[Any], bool] | None

# A container: its type, its keys or fields if it has any, its settings, and each child's slot.
# Leaves have the slots 0, 1, 2 and so on. Containers have -1, -2, -3, each after all that it holds,
# so one list holds the leaves from its front and the containers from its back. Node n has slot ~n.
_Node: TypeAlias = tuple[Any, Any, Any, tuple[int, ...]]

# The same for building and matching: its slot, type and settings, and each child's key and slot.
_Container: TypeAlias = tuple[int, Any, Any, list[tuple[Any, int]]]

_PLAIN = frozenset({tuple, list, dict})
_MAPPINGS = frozenset({dict, OrderedDict, defaultdict})

#: The registered dataclasses, with the fields that are children and those that are static.
DATACLASSES: dict[type, tuple[tuple[str, ...], tuple[str, ...]]] = {}

# The types of container, besides named tuples.
_CONTAINERS = {NoneType, deque, *_PLAIN, *_MAPPINGS}

_DEEPEST = 500  # Half of Python's own limit on recursion.


class Structure:
    """A tree without its leaves. It prints with a star for each, as in `(*, {'a': *})`.

    Dicts are rebuilt with their keys in the order that they had. Comparisons ignore that order,
    unless the keys cannot be sorted.
    """

    __slots__ = ("_nodes", "_orders", "_unsorted", "num_leaves")

    def __init__(
        self, nodes: list[_Node], orders: dict[int, tuple[Any, ...]], num_leaves: int
    ) -> None:
        self._nodes = nodes
        self._orders = orders
        self._unsorted: list[_Container] | None = None
        self.num_leaves = num_leaves

    def is_leaf(self) -> bool:
        """Whether the whole tree is one leaf."""
        return not self._nodes

    def is_pair(self) -> bool:
        """Whether the root is a tuple or list of two."""
        return any(
            kind in (tuple, list) and len(slots) == 2 for kind, *_, slots in self._nodes[-1:]
        )

    def child(self, index: int) -> "Structure":
        """The structure of an item of the root, which must be a tuple or list."""
        return take_apart(self.unflatten(range(self.num_leaves))[index])[1]

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """The tree of this structure around `leaves`."""
        values = [*leaves]
        if len(values) != self.num_leaves:
            raise ShapeError(f"{self} has {self.num_leaves} leaves, but got {len(values)}.")
        if not self._nodes:
            return values[0]
        values += [None] * len(self._nodes)
        for slot, kind, settings, children in self._containers():
            made = {}
            for key, child in children:
                made[key] = values[child]
            if kind is dict:
                values[slot] = made
            elif kind is tuple or kind is list:
                values[slot] = kind(made.values())
            else:
                values[slot] = _build(kind, settings, made)
        return values[slot]

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """What `tree` has in the places of this structure's leaves. They may be whole trees."""
        values: list[Any] = [tree] * (self.num_leaves + len(self._nodes))
        for slot, kind, settings, children in reversed(self._containers()):
            item = values[slot]
            if type(item) is not kind or kind not in _PLAIN:
                item = _contents(item, kind, settings)
            if item is None or len(item) != len(children):
                raise self._mismatch(slot, values[slot])
            try:
                for key, child in children:
                    values[child] = item[key]
            except KeyError:
                raise self._mismatch(slot, values[slot]) from None
        return values[: self.num_leaves]

    def paths(self) -> list[Path]:
        """The keys, positions and field names that lead to each leaf."""
        return self._paths()[: self.num_leaves]

    def labels(self) -> Hashable:
        """What tells equal structures apart: the order of keys, and 1 from 1.0 in any label."""
        found = [key for order in self._orders.values() for key in order]
        found += [node[2] for node in self._nodes if node[2]]
        return exact_key(found)

    def __eq__(self, other: object) -> bool:
        return type(other) is Structure and self._nodes == other._nodes

    def __hash__(self) -> int:
        return hash(tuple(self._nodes))

    def __reduce__(self) -> tuple[Any, ...]:
        return Structure, (self._nodes, self._orders, self.num_leaves)

    def __repr__(self) -> str:
        return self._text(-len(self._nodes))

    def _containers(self) -> list[_Container]:
        # Not a cached_property, whose lock in Python 3.11 a forked child could inherit held.
        if self._unsorted is None:
            containers = []
            for place, (kind, keys, settings, slots) in enumerate(self._nodes):
                slot_of = dict(zip(keys or range(len(slots)), slots, strict=True))
                children = [(key, slot_of[key]) for key in self._orders.get(~place, slot_of)]
                containers.append((~place, kind, settings, children))
            self._unsorted = containers
        return self._unsorted

    def _paths(self) -> list[Path]:
        """The path to each slot."""
        paths: list[Path] = [()] * (self.num_leaves + len(self._nodes))
        for slot, _, _, children in reversed(self._containers()):
            for key, child in children:
                paths[child] = (*paths[slot], key)
        return paths

    def _text(self, slot: int) -> str:
        texts = ["*"] * (self.num_leaves + len(self._nodes))
        for own, kind, settings, children in self._containers():
            texts[own] = _show(kind, settings, {key: texts[child] for key, child in children})
        return texts[slot]

    def _mismatch(self, slot: int, item: Any) -> ShapeError:
        kind, keys, *_ = self._nodes[~slot]
        if kind in _MAPPINGS and type(item) in _MAPPINGS and (odd := set(keys) ^ set(item)):
            difference = f"the key {min(map(repr, odd))} and another has not"
        else:
            difference = f"{self._text(slot)} and another has {take_apart(item)[1]}"
        return ShapeError(
            f"At {path_text(self._paths()[slot])}, one tree has {difference}. "
            "The trees must have one structure."
        )


def take_apart(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree` and its structure."""
    leaves: list[Any] = []
    nodes: list[_Node] = []
    orders: dict[int, tuple[Any, ...]] = {}
    _visit((tree,), 0, is_leaf, leaves, nodes, orders)
    return leaves, Structure(nodes, orders, len(leaves))


def add_dataclass(cls: type, children: tuple[str, ...], static: tuple[str, ...]) -> None:
    """Make `cls` a container with these fields."""
    if DATACLASSES.setdefault(cls, (children, static)) != (children, static):
        raise ArgumentError(
            f"{cls.__name__} is registered already, with static={DATACLASSES[cls][1]}."
        )
    _CONTAINERS.add(cls)


def is_named_tuple(cls: type) -> bool:
    """Whether `cls` is a named tuple. SciPy's results have `_fields`, but more is in them."""
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_make")


def record(cls: type, fields: dict[Any, Any]) -> Any:
    """A named tuple or dataclass with these fields, in order, made without running its code."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    made: object = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    return made


def path_text(path: Path) -> str:
    """A path as messages show it."""
    return "/".join(map(str, path)) or "the root"


def _visit(
    items: Iterable[Any],
    depth: int,
    is_leaf: IsLeaf,
    leaves: list[Any],
    nodes: list[_Node],
    orders: dict[int, tuple[Any, ...]],
) -> tuple[int, ...]:
    """The slots of `items`, once all that is in them has joined `leaves`, `nodes` and `orders`."""
    slots = []
    for item in items:
        kind = type(item)
        if not (kind in _CONTAINERS or (issubclass(kind, tuple) and is_named_tuple(kind))) or (
            is_leaf and is_leaf(item)
        ):
            slots.append(len(leaves))
            leaves.append(item)
            continue
        if depth > _DEEPEST:
            raise ArgumentError(
                f"A {kind.__name__} holds itself, or lies more than {_DEEPEST} levels deep. A tree "
                "can do neither."
            )
        children: Iterable[Any]
        order = None
        if kind in _MAPPINGS:
            order = tuple(item)
            keys = order if kind is OrderedDict or len(order) < 2 else _sorted_keys(order)
            settings = (item.default_factory,) if kind is defaultdict else ()
            children = map(item.__getitem__, keys)
        elif kind in DATACLASSES:
            keys, settings = DATACLASSES[kind][0], _static_fields(item)
            children = [getattr(item, name) for name in keys]
        else:
            keys, settings = (), (item.maxlen,) if kind is deque else ()
            children = () if item is None else item
        inner = _visit(children, depth + 1, is_leaf, leaves, nodes, orders)
        nodes.append((kind, keys, settings, inner))
        if order:
            orders[-len(nodes)] = order
        slots.append(-len(nodes))
    return tuple(slots)


def _static_fields(item: Any) -> tuple[Any, ...]:
    """The names and values of a dataclass's static fields."""
    _, static = DATACLASSES[type(item)]
    settings = tuple([(name, getattr(item, name)) for name in static])
    try:
        hash(settings)  # One that can change in place would leave compiled code stale.
    except TypeError as error:
        raise DTypeError(
            f"The static fields {static} of {type(item).__name__} must be hashable, but: {error}. "
            "Use tuples in place of lists."
        ) from None
    return settings


def exact_key(value: Any) -> tuple[Any, ...]:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0.

    Objects are not opened, as static arguments are: a field may hold a whole model.
    """
    kind = type(value)
    if kind is tuple or kind is list:
        return tuple([item if type(item) is str else exact_key(item) for item in value])
    return kind, repr(value) if issubclass(kind, (float, complex, np.inexact)) else value


def _sorted_keys(keys: tuple[Any, ...]) -> tuple[Any, ...]:
    """Keys of several types go by type first, and those with no order at all stay as they are."""
    try:
        return tuple(sorted(keys))
    except TypeError:
        try:
            return tuple(sorted(keys, key=_rank))
        except TypeError:
            return keys


def _rank(key: Any) -> tuple[str, Any]:
    kind = type(key)
    return f"{kind.__module__}.{kind.__qualname__}", key.name if isinstance(key, enum.Enum) else key


def _contents(item: Any, kind: Any, settings: Any) -> Any:
    """The children of `item` as a dict or tuple, or None if it cannot stand for a `kind`."""
    if kind in _MAPPINGS:
        return dict(item) if type(item) in _MAPPINGS else None
    if type(item) is not kind:
        return None
    if kind not in DATACLASSES:
        return () if item is None else tuple(item)
    if _static_fields(item) != settings:
        return None
    return {name: getattr(item, name) for name in DATACLASSES[kind][0]}


def _build(kind: Any, settings: Any, children: dict[Any, Any]) -> Any:
    """A rarer container. No class of a user's is called, since its checks might not hold."""
    if kind is NoneType:
        return None
    if kind in _MAPPINGS:
        return kind(*settings, children)
    if kind is deque:
        return deque(children.values(), *settings)
    return record(kind, dict(settings) | children)


def _show(kind: Any, settings: Any, parts: dict[Any, str]) -> str:
    """The text of a container, from that of each child."""
    joined = ", ".join(parts.values())
    if kind is NoneType:
        return "None"
    if kind is list:
        return f"[{joined}]"
    if kind is tuple:
        return f"({joined}{',' * (len(parts) == 1)})"
    if kind is deque:
        return f"deque([{joined}], {settings[0]})"
    if kind in _MAPPINGS:
        items = ", ".join([f"{key!r}: {part}" for key, part in parts.items()])
        arguments = ", ".join([*map(repr, settings), f"{{{items}}}"])
        return arguments if kind is dict else f"{kind.__name__}({arguments})"
    fields = [*zip(getattr(kind, "_fields", parts), parts.values(), strict=False)]
    fields += [(name, repr(value)) for name, value in settings]
    return f"{kind.__name__}({', '.join([f'{name}={text}' for name, text in fields])})"
