"""Trees: tuples, lists, dicts and registered dataclasses, nested around leaves.

Named tuples, `OrderedDict`, `defaultdict` and `deque` count too, and `None` is a node with no
leaves. A dict is walked in the order of its sorted keys, and an `OrderedDict` in its own. A named
tuple or dataclass is rebuilt from its fields alone, without a call of its constructor. `is_leaf` is
asked about each container, and keeps whole those for which it is true.
"""

import builtins
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from ranvier.core.errors import ArgumentError, DTypeError
from ranvier.core.structure import IsLeaf, Path, Structure, add_dataclass, take_apart

__all__ = ["flatten", "flatten_with_paths", "leaves", "map", "register_dataclass", "unflatten"]

Tree: TypeAlias = Any

_Class = TypeVar("_Class", bound=type)


def flatten(tree: Tree, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree` and its structure.

    >>> values, structure = rv.tree.flatten({"b": 2, "a": (0, 1)})
    >>> values
    [0, 1, 2]
    """
    return take_apart(tree, is_leaf)


def flatten_with_paths(
    tree: Tree, is_leaf: IsLeaf = None
) -> tuple[list[Path], list[Any], Structure]:
    """The path to each leaf, as a tuple of keys, then the leaves and the structure.

    >>> rv.tree.flatten_with_paths({"a": [5, 6]})[0]
    [('a', 0), ('a', 1)]
    """
    values, structure = take_apart(tree, is_leaf)
    return structure.paths(), values, structure


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Tree:
    """The tree of `structure` around `leaves`.

    >>> rv.tree.unflatten(rv.tree.flatten((0, [0]))[1], "ab")
    ('a', ['b'])
    """
    return structure.unflatten(leaves)


def leaves(tree: Tree, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of `tree`.

    >>> rv.tree.leaves([1, None, {"a": 2}])
    [1, 2]
    """
    return take_apart(tree, is_leaf)[0]


def map(fn: Callable[..., Any], tree: Tree, *rest: Tree, is_leaf: IsLeaf = None) -> Tree:
    """The tree of `fn(leaf, *matching leaves of rest)`.

    >>> rv.tree.map(lambda a, b: a + b, {"x": 1}, {"x": 2})
    {'x': 3}
    """
    values, structure = take_apart(tree, is_leaf)
    others = [structure.flatten_up_to(other) for other in rest]
    return structure.unflatten(builtins.map(fn, values, *others))


def register_dataclass(cls: _Class, *, static: Iterable[str] = ()) -> _Class:
    """Make the dataclass `cls` a node of trees, and return it.

    Fields named in `static` are part of the structure and not leaves, so they must be hashable.
    They are compared with `==`, so `jit` does not notice a change made inside one.
    Rebuilding a node does not call `__init__`, whose checks may not hold for gradients or specs.

    >>> import dataclasses
    >>> @rv.tree.register_dataclass
    ... @dataclasses.dataclass
    ... class Point:
    ...     x: float
    ...     y: float
    >>> rv.tree.map(abs, Point(-1, 2))
    Point(x=1, y=2)
    """
    if not dataclasses.is_dataclass(cls):
        raise DTypeError(f"{cls!r} is not a dataclass. Put @dataclasses.dataclass under this one.")
    names = [field.name for field in dataclasses.fields(cls)]
    fixed = tuple(static)
    if unknown := set(fixed) - set(names):
        raise ArgumentError(f"{cls.__name__} has no field {min(unknown)!r}; it has {names}.")
    add_dataclass(cls, tuple(name for name in names if name not in fixed), fixed)
    return cls
