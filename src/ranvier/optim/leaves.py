"""Arithmetic on trees of gradients, leaf by leaf."""

from collections.abc import Callable
from typing import Any

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.structure import path_text
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree


def map_leaves(fn: Callable[..., Any], first: Tree, *rest: Tree) -> Tree:
    """`tree.map` over tensors of equal shapes. Broadcasting here would be a silent fault."""
    paths, leaves, structure = tree.flatten_with_paths(first)
    for other in rest:
        other_paths, other_leaves, _ = tree.flatten_with_paths(other)
        if other_paths != paths:
            stray = sorted(map(path_text, set(paths) ^ set(other_paths)))
            fault = f"only some of them have: {', '.join(stray)}" if stray else "the orders differ"
            raise ShapeError(
                "Gradients, parameters and the optimizer's state must have one structure, but "
                f"{fault}. Call init with these parameters."
            )
        for path, leaf, match in zip(paths, leaves, other_leaves, strict=True):
            if leaf.shape != match.shape:
                raise ShapeError(
                    "Gradients, parameters and the optimizer's state must have equal shapes, but "
                    f"{path_text(path)} has both {leaf.shape} and {match.shape}."
                )
    return tree.unflatten(structure, map(fn, leaves, *map(tree.leaves, rest)))


def scaled(values: Tree, factor: Tensor) -> Tree:
    """Each leaf times a scalar."""
    like = SharedScalar(factor)
    return tree.map(lambda leaf: leaf * like(leaf), values)


class SharedScalar:
    """A float64 scalar that is rounded once for each dtype it meets, not once for each leaf."""

    def __init__(self, value: Tensor) -> None:
        self._by_dtype = {value.dtype: value}
        self._value = value

    def __call__(self, leaf: Tensor) -> Tensor:
        if leaf.dtype not in self._by_dtype:
            self._by_dtype[leaf.dtype] = ops.astype(self._value, leaf.dtype)
        return self._by_dtype[leaf.dtype]


def wide_leaves(values: Tree) -> Tree:
    """The leaves as floating tensors of at least 32 bits."""
    leaves, structure = tree.flatten(values)
    tensors = [ops.asarray(leaf) for leaf in leaves]
    for place, tensor in enumerate(tensors):
        if not dtypes.is_floating(tensor.dtype):
            path = structure.paths()[place]
            raise DTypeError(
                f"Optimizers work on real floating tensors, but {path_text(path)} is "
                f"{tensor.dtype}. Convert it, or leave it out."
            )
    wide = (ops.astype(x, dtypes.promote(x.dtype, dtypes.float32)) for x in tensors)
    return tree.unflatten(structure, wide)
