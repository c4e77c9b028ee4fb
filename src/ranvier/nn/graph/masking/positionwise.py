"""Taking masks through a layer that knows nothing of them, whose graph keeps positions apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import UnsupportedError
from ranvier.core.graph import Graph
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.masks import cleared, extent, with_rank
from ranvier.nn.graph.analysis import mixing

Join: TypeAlias = Callable[[Tensor | None, Tensor | None], Tensor | None]

_REMEDY = (
    "Put nn.Unmask() before it to treat masked positions as zeros. A layer or function of your "
    "own can take a `mask` argument, and leave them out itself."
)


class Route(NamedTuple):
    """An input's mask, and where its axes lie in each of the layer's outputs."""

    mask: Tensor
    outputs: list[mixing.Axes | None]


def prepared(
    graph: Graph, inputs: Sequence[Tensor], masks: Sequence[Tensor | None], takes_zeros: bool
) -> tuple[list[Tensor], list[Route]]:
    """The last inputs of `graph` with nothing left of what lay under their masks, and the routes.

    `takes_zeros` says that zeros are safe under a mask. A user's code may divide by them.
    """
    clean, routes = list(inputs), []
    for index, mask in enumerate(masks):
        if mask is None:
            continue
        try:
            outputs = _followed(graph, index - len(inputs), mask)
        except mixing.MixingError as error:
            raise UnsupportedError(
                f"Its input has a mask, but it mixes masked positions with others, in {error}. "
                + _REMEDY
            ) from None
        routes.append(Route(mask, outputs))
        picks = any(
            axis is None and size > 1
            for axes in outputs
            for axis, size in zip(axes or (), mask.shape, strict=False)
        )
        fill = cleared if takes_zeros and not picks else _with_ends
        clean[index] = fill(inputs[index], mask)
        # What is merged with a masked input may have no mask of its own, and hold anything.
        for other, x in enumerate(inputs):
            if masks[other] is None and _is_beside(graph, other - len(inputs), mask, outputs):
                clean[other] = fill(x, mask)
    return clean, routes


def masked(
    y: Tensor, place: int, routes: Sequence[Route], join: Join
) -> tuple[Tensor, Tensor | None]:
    """The output at `place` among the graph's, and its mask. Masks that meet there `join`."""
    joint = None
    for mask, outputs in routes:
        if (axes := outputs[place]) is not None:
            y, moved = _carried(y, mask, axes)
            joint = join(joint, moved)
    return y, joint


def _with_ends(x: Tensor, mask: Tensor) -> Tensor:
    """`x` with its first kept position repeated before it, and its last in other masked places.

    A user's code may divide by zeros. And `x[:, -1]` is then the last step that is there.
    """
    x = cleared(x, mask)
    if not mask.size:
        return x
    kept = ops.reshape(mask, (mask.shape[0] if mask.ndim > 1 else 1, -1))
    flat = ops.reshape(x, (*kept.shape, *x.shape[mask.ndim :]))
    first, length = extent(kept, 1)
    rows = ops.arange(kept.shape[0])
    ends = (flat[rows, at][:, None] for at in (first, ops.maximum(first + length - 1, 0)))
    is_before = ops.arange(kept.shape[1]) < first[:, None]
    stand_ins = ops.where(with_rank(is_before, flat.ndim), *ends)
    return ops.reshape(ops.where(with_rank(kept, flat.ndim), flat, stand_ins), x.shape)


def _followed(graph: Graph, index: int, mask: Tensor) -> list[mixing.Axes | None]:
    var = graph.inputs[index]
    return mixing.follow(graph, {var: mixing.leading_axes(var.spec.shape, mask.ndim)})


def _is_beside(graph: Graph, index: int, mask: Tensor, axes: list[mixing.Axes | None]) -> bool:
    """Whether an input goes, position by position, just where one with this mask goes."""
    if graph.inputs[index].spec.shape[: mask.ndim] != mask.shape:
        return False
    try:
        return _followed(graph, index, mask) == axes
    except mixing.MixingError:
        return False


def _carried(y: Tensor, mask: Tensor, axes: mixing.Axes) -> tuple[Tensor, Tensor | None]:
    """An output, and its mask, given where the axes of an input's `mask` lie in it."""
    for index, axis in enumerate(axes):
        if axis is None and mask.shape[index] > 1:
            mask = ops.any(mask, axis=index, keepdims=True)
        elif axis is not None and axis.positions != range(mask.shape[index]):
            kept = axis.positions
            mask = ops.take(mask, ops.arange(kept.start, kept.stop, kept.step), axis=index)
    if not y.size:  # An empty tensor has no strides to go by, and nothing to hide.
        has_axes = y.ndim > mask.ndim
        return y, ops.ones(y.shape[: mask.ndim], dtype=dtypes.bool_) if has_axes else None
    if mask.ndim > 1 and y.ndim <= mask.ndim and mask.size <= mask.shape[0]:
        return y, None  # One position was taken from each example.
    each = y.size // mask.size
    wanted = mixing.leading_axes((*mask.shape, each), mask.ndim)
    if all(a is None or a.stride == b.stride for a, b in zip(axes, wanted, strict=True) if b):
        if y.shape[: mask.ndim] == mask.shape:
            return y, mask
        rank = next(r for r in range(1, y.ndim + 1) if math.prod(y.shape[:r]) % mask.size == 0)
        repeats = (*mask.shape, math.prod(y.shape[:rank]) // mask.size)
        spread = ops.reshape(ops.broadcast_to(mask[..., None], repeats), y.shape[:rank])
        if rank < y.ndim or each == 1:
            return y, spread
        if rank == 2:  # Positions have become features.
            return cleared(y, spread), None
    raise UnsupportedError(
        f"Its input has a mask, whose axes no longer lead in its output of shape {y.shape}. "
        + _REMEDY
    )
