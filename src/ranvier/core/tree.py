"""Trees: tuples, lists, dicts and registered dataclasses, nested around leaves.

`None` is a node with no leaves, and dicts are walked in the order of their sorted keys.
"""

import builtins
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import optree

from ranvier.core.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["flatten", "flatten_with_paths", "leaves", "map", "register_dataclass", "unflatten"]

Tree: TypeAlias = Any
Structure: TypeAlias = optree.PyTreeSpec
Path: TypeAlias = tuple[Any, ...]
IsLeaf: TypeAlias = Callable[[Any], bool] | None

NAMESPACE = "ranvier"

_Class = TypeVar("_Class", bound=type)


def flatten(tree: Tree, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree` and its structure.

    >>> values, structure = rv.tree.flatten({"b": 2, "a": (0, 1)})
    >>> values
    [0, 1, 2]
    """
    return optree.tree_flatten(tree, is_leaf, namespace=NAMESPACE)


def path_text(path: Path) -> str:
    """A leaf's path as messages show it."""
    return "/".join(builtins.map(str, path)) or "the root"


def flatten_with_paths(
    tree: Tree, is_leaf: IsLeaf = None
) -> tuple[list[Path], list[Any], Structure]:
    """The path to each leaf, as a tuple of keys, then the leaves and the structure.

    >>> rv.tree.flatten_with_paths({"a": [5, 6]})[0]
    [('a', 0), ('a', 1)]
    """
    return optree.tree_flatten_with_path(tree, is_leaf, namespace=NAMESPACE)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Tree:
    """The tree of `structure` around `leaves`.

    >>> rv.tree.unflatten(rv.tree.flatten((0, [0]))[1], "ab")
    ('a', ['b'])
    """
    values = list(leaves)
    if len(values) != structure.num_leaves:
        raise ShapeError(f"{structure} has {structure.num_leaves} leaves, but got {len(values)}.")
    return structure.unflatten(values)


def leaves(tree: Tree, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of `tree`.

    >>> rv.tree.leaves([1, None, {"a": 2}])
    [1, 2]
    """
    return flatten(tree, is_leaf)[0]


def map(fn: Callable[..., Any], tree: Tree, *rest: Tree, is_leaf: IsLeaf = None) -> Tree:
    """The tree of `fn(leaf, *matching leaves of rest)`.

    >>> rv.tree.map(lambda a, b: a + b, {"x": 1}, {"x": 2})
    {'x': 3}
    """
    values, structure = flatten(tree, is_leaf)
    try:
        others = [structure.flatten_up_to(other) for other in rest]
    except ValueError as error:
        raise ShapeError(f"tree.map needs trees of one structure: {error}") from None
    return structure.unflatten(builtins.map(fn, values, *others))


def register_dataclass(cls: _Class, *, static: Iterable[str] = ()) -> _Class:
    """Make the dataclass `cls` a node of trees, and return it.

    Fields named in `static` are part of the structure and not leaves, so they must be hashable.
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
    children = tuple(name for name in names if name not in fixed)

    def take_apart(node: Any) -> tuple[Any, Any, Any]:
        settings = tuple([getattr(node, name) for name in fixed])
        try:
            hash(settings)  # One that can change in place would leave compiled code stale.
        except TypeError as error:
            raise DTypeError(
                f"The static fields {fixed} of {cls.__name__} must be hashable, but: {error}. "
                "Use tuples in place of lists."
            ) from None
        return [getattr(node, name) for name in children], settings, children

    def put_together(settings: Any, values: Any) -> Any:
        node = object.__new__(cls)
        for name, value in zip(fixed + children, (*settings, *values), strict=True):
            object.__setattr__(node, name, value)
        return node

    node_type: Any = cls  # optree's annotations ask for a collection, which it does not need.
    optree.register_pytree_node(node_type, take_apart, put_together, namespace=NAMESPACE)
    return cls
