"""Recognising arguments like those of the last call, several times sooner than flattening them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.core.structure import DATACLASSES, Structure, exact_key
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree

_LEAVES = frozenset({Tensor, np.ndarray, *dtypes.DEFAULTS})
_KEYS = frozenset({str, int})


class Pattern:
    """The trees of common containers that have one structure, with the same labels in order."""

    def __init__(self, structure: Structure) -> None:
        # Each container's place in a breadth-first list of the nodes, its type and its length.
        self._steps: list[tuple[int, Any, int]] = []
        self._settings: dict[int, list[Any]] = {}
        self._keys: list[Any] = []
        self._leaf_places = [0] * structure.num_leaves
        nodes = [structure.unflatten(range(structure.num_leaves))]
        for place, node in enumerate(nodes):
            kind = type(node)
            if kind is int:
                self._leaf_places[node] = place
                continue
            if kind in DATACLASSES:
                self._settings[place] = [getattr(node, name) for name in DATACLASSES[kind][1]]
            children = self._children(place, node) or ()
            self._keys += node if kind is dict else ()
            self._steps.append((place, kind, len(children)))
            nodes += children
        self._key_types = [*map(type, self._keys)]
        if not _KEYS.issuperset(self._key_types):  # Equal keys of other types may yet differ.
            self._key_types = []

    def leaves(self, tree: Tree) -> list[Any] | None:
        """The leaves of `tree`, or None unless it is plain that it has this pattern."""
        nodes: list[Any] = [tree]
        keys: list[Any] = []
        for place, kind, length in self._steps:
            node = nodes[place]
            if type(node) is not kind:
                return None
            if kind is dict:
                keys += node
                node = node.values()
            elif kind is not tuple and (node := self._children(place, node)) is None:
                return None
            if len(node) != length:
                return None
            nodes += node
        if keys != self._keys or [*map(type, keys)] != self._key_types:
            return None
        leaves = [nodes[place] for place in self._leaf_places]
        return leaves if _LEAVES.issuperset(map(type, leaves)) else None

    def _children(self, place: int, node: Any) -> Sequence[Any] | None:
        """What `node` holds, or None if it is a rare container or has other static fields."""
        kind = type(node)
        if kind in DATACLASSES:
            fields, static = DATACLASSES[kind]
            for name, expected in zip(static, self._settings[place], strict=True):
                found = getattr(node, name)
                if found is not expected and not _is_same(found, expected):
                    return None
            return [getattr(node, name) for name in fields]
        if kind is dict:
            return [*node.values()]
        return node if isinstance(node, tuple | list) else () if node is None else None


def _is_same(found: Any, expected: Any) -> bool:
    try:
        hash(found)
    except TypeError:  # Flattening says what is wrong with it.
        return False
    return exact_key(found) == exact_key(expected)
