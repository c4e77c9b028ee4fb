"""Applying a transform to some of the parameters."""

from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any, TypeAlias

import numpy as np

from ranvier import ops
from ranvier.core import tree
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.structure import Path, path_text
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.optim.settings import TUNABLE, factory
from ranvier.optim.transform import Context, MaskLike, Transform, as_transform

_Choices: TypeAlias = tuple[tuple[Path, bool], ...]


class Masked(Transform):
    inner: Transform = field(metadata=TUNABLE)
    mask: _Choices | Callable[[Tree], Tree]

    def _init(self, params: Tree) -> Tree:
        return self.inner._init(self.only_chosen(params))

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        chosen = self._chosen(_at_full_size(grads, context.tables or {}))
        if context.params is not None:
            context = context._replace(params=_only(chosen, context.params))
        updates, memory = self.inner._update(_only(chosen, grads), memory, context)
        return tree.map(lambda use, new, old: new if use else old, chosen, updates, grads), memory

    def _rate(self, memory: Tree) -> Tensor | None:
        return self.inner._rate(memory)

    def can_skip_rows(self, table: Path, params: Tree, is_lazy: bool = False) -> bool:
        chosen = self.only_chosen(params)
        is_chosen = table in tree.flatten_with_paths(chosen)[0]
        return not is_chosen or self.inner.can_skip_rows(table, chosen, is_lazy)

    def only_chosen(self, params: Tree) -> Tree:
        """`params`, with None for those that the mask leaves out."""
        return _only(self._chosen(params), params)

    def _chosen(self, values: Tree) -> Tree:
        """A boolean for each leaf of `values`."""
        choices = dict(_choices(self.mask(values)) if callable(self.mask) else self.mask)
        paths, _, structure = tree.flatten_with_paths(values)
        return tree.unflatten(structure, (_choice_for(path, choices) for path in paths))


def _at_full_size(grads: Tree, tables: Mapping[Path, int]) -> Tree:
    """`grads` with the parameters' own shapes, on which a mask may depend."""
    paths, leaves, structure = tree.flatten_with_paths(grads)
    return structure.unflatten(
        ops.broadcast_to(leaf[:1], (tables[path], *leaf.shape[1:])) if path in tables else leaf
        for path, leaf in zip(paths, leaves, strict=True)
    )


def _only(chosen: Tree, values: Tree) -> Tree:
    return tree.map(lambda use, leaf: leaf if use else None, chosen, values)


def _choices(mask: Tree) -> _Choices:
    paths, flags, _ = tree.flatten_with_paths(mask)
    for path, flag in zip(paths, flags, strict=True):
        if not isinstance(flag, bool | np.bool_):
            raise DTypeError(
                f"A mask holds True or False for each parameter, but at {path_text(path)} "
                f"it has a {type(flag).__name__}. It may depend on names and shapes, not on values."
            )
    return tuple(zip(paths, map(bool, flags), strict=True))


def _choice_for(path: Path, choices: Mapping[Any, bool]) -> bool:
    for length in range(len(path) + 1):
        if path[:length] in choices:
            return choices[path[:length]]
    raise ShapeError(
        f"The mask says nothing of the parameter {path_text(path)}. Give True or False for "
        "it, or for a group that holds it."
    )


@factory
def masked(inner: Transform, mask: MaskLike) -> Transform:
    """Apply `inner` only where `mask` is True. Other gradients pass through unchanged.

    That does not hold their parameters still: `Weights.freeze` does.

    `mask` is a tree of booleans, in which one may stand for a whole subtree, or a function from the
    parameters to such a tree. It may name more than there is, such as frozen parameters.

    >>> double = optim.masked(optim.scale(2.0), {"kernel": True, "bias": False})
    >>> grads = {"kernel": rv.asarray(1.0), "bias": rv.asarray(1.0)}
    >>> updates, _ = double.update(grads, double.init(grads))
    >>> updates["kernel"].item(), updates["bias"].item()
    (2.0, 1.0)
    """
    return Masked(as_transform(inner), mask if callable(mask) else _choices(mask))
