"""Recognising arguments like those of the last call, several times sooner than flattening them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.core.errors import ArgumentError
from ranvier.core.spec import Spec
from ranvier.core.structure import DATACLASSES, Structure, exact_key
from ranvier.core.tensor import Tensor
from ranvier.transforms.staging import LeafType

_SCALAR_SPECS = {kind: Spec((), dtype) for kind, dtype in dtypes.WIDEST.items()}
_KEYS = frozenset({str, int})


class Pattern:
    """Calls whose arguments have one structure of common containers, labels and leaf types."""

    def __init__(self, structure: Structure, kinds: Sequence[LeafType]) -> None:
        """`structure` is that of `(args, kwargs)`."""
        # Each container's place in a breadth-first list of the nodes, its type and its length.
        self._steps: list[tuple[int, Any, int]] = []
        self._settings: dict[int, list[Any]] = {}
        places = [0] * structure.num_leaves
        args, kwargs = structure.unflatten(range(structure.num_leaves))
        self._counts = len(args), len(kwargs)
        self._keys: list[Any] = [*kwargs]
        nodes = [*args, *kwargs.values()]
        for place, node in enumerate(nodes):
            kind = type(node)
            if kind is int:
                places[node] = place
                continue
            if kind in DATACLASSES:
                self._settings[place] = [getattr(node, name) for name in DATACLASSES[kind][1]]
            children = self._children(place, node) or ()
            self._keys += node if kind is dict else ()
            self._steps.append((place, kind, len(children)))
            nodes += children
        self._leaves = list(zip(places, kinds, strict=True))
        # Equal keys of other types may yet differ, so no call matches a pattern that has those.
        self._key_types = [kind if kind in _KEYS else None for kind in map(type, self._keys)]

    def operands(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], borrowed: list[Tensor]
    ) -> list[Tensor] | None:
        """The leaves as tensors, or None unless it is plain that the call has this pattern.

        A NumPy array is not copied, and its tensor joins `borrowed`.
        """
        if (len(args), len(kwargs)) != self._counts:
            return None
        nodes, keys = [*args, *kwargs.values()], [*kwargs]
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
        if keys and (keys != self._keys or [*map(type, keys)] != self._key_types):
            return None
        operands = []
        for place, wanted in self._leaves:
            leaf = nodes[place]
            if type(leaf) is Tensor and leaf.spec is wanted:
                operands.append(leaf)
            elif type(leaf) is np.ndarray and type(wanted) is Spec:
                if leaf.shape != wanted.shape or leaf.dtype != wanted.dtype:
                    return None
                borrowed.append(operand := Tensor(wanted, leaf))
                operands.append(operand)
            elif type(leaf) is wanted:
                operands.append(scalar_operand(leaf))
            else:
                return None
        return operands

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


def scalar_operand(number: Any) -> Tensor:
    """A Python number as an executable's argument, with all its precision."""
    spec = _SCALAR_SPECS[type(number)]
    try:
        return Tensor(spec, np.array(number, spec.dtype))
    except OverflowError:
        raise ArgumentError(
            f"The argument {number} does not fit int64. Pass it as a float or a NumPy uint64, "
            "or name it in static=."
        ) from None
