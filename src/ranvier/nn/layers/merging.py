"""Layers that join several models. They ignore absent optional inputs."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.errors import ShapeError
from ranvier.core.tensor import Tensor
from ranvier.nn import checks
from ranvier.nn.functional.masks import step_mask
from ranvier.nn.layer import Composite, Layer, attach_member, require_layer
from ranvier.nn.nodes import Node
from ranvier.nn.scope import Scope


class Add(Layer):
    """The sum of its inputs. Axes of size one broadcast.

    >>> x = nn.Input("x")
    >>> model = nn.Add()(x, x, x)
    >>> row = np.ones((1, 2))
    >>> model.predict(model.init(row), row).tolist()
    [[3.0, 3.0]]
    """

    takes_absent = True

    def apply(self, scope: Scope, *inputs: Any) -> Tensor | None:
        return _combine(operator.add, scope, inputs)


class Multiply(Layer):
    """The elementwise product of its inputs. Axes of size one broadcast."""

    takes_absent = True

    def apply(self, scope: Scope, *inputs: Any) -> Tensor | None:
        return _combine(operator.mul, scope, inputs)


class Subtract(Layer):
    """The first input minus the second. Axes of size one broadcast."""

    takes_absent = True

    def apply(self, scope: Scope, a: Tensor | None, b: Tensor | None) -> Tensor | None:
        if a is None and b is not None:
            return -scope.floating(b)
        return _combine(operator.sub, scope, (a, b))


class Concatenate(Layer):
    """Its inputs side by side along `axis`."""

    axis: int = -1

    takes_absent = True

    def __post_init__(self) -> None:
        checks.axis(self)

    def apply(self, scope: Scope, *inputs: Any) -> Tensor | None:
        present = tree.leaves(inputs)
        if not present:
            return None
        joined = ops.concat(present, axis=self.axis)
        axis = self.axis % joined.ndim
        if axis == joined.ndim - 1:
            return joined
        masks = [scope.mask_of(x) for x in present]
        if all(mask is None for mask in masks):
            return joined
        rank = max(axis + 1, *(mask.ndim for mask in masks if mask is not None))
        parts = [
            step_mask(ops.ones(x.shape[:1], dtype=dtypes.bool_) if mask is None else mask, x, rank)
            for x, mask in zip(present, masks, strict=True)
        ]
        kept = ops.reshape(ops.concat(parts, axis=axis), joined.shape[:rank])
        if scope.examples is not None and axis == 1:
            joined, kept = _closed_up(joined, kept)
        return scope.masked(joined, kept)


class _Branches(Composite):
    """Members that take one input side by side, and a layer of its own that joins them."""

    def __post_init__(self) -> None:
        for member in self._members:
            require_layer(member)

    def _made_here(self, join: Layer) -> Layer:
        """`join`, with the line that made this layer for its errors to give."""
        vars(join)["_origin"] = vars(self)["_origin"]
        return join


class Residual(_Branches):
    """`x + block(x)`, or `shortcut(x) + block(x)`. Keywords go to the members that take them.

    Its members are layers of the model like any other, followed by an `Add`.

    >>> list((nn.Input("x") >> nn.Residual(nn.LayerNorm() >> nn.Dense(4))).layers)
    ['layer_norm_0', 'dense_0', 'add_0']
    """

    block: Layer
    _: KW_ONLY
    shortcut: Layer | None = None

    @property
    def _members(self) -> tuple[Layer, ...]:
        return (self.block,) if self.shortcut is None else (self.block, self.shortcut)

    def _attach(
        self, inputs: tuple[Node, ...], keywords: Mapping[str, Node], within: tuple[Layer, ...]
    ) -> Node:
        self._check_keywords(keywords)
        within = self._inside(within)
        branch, skip = attach_member(self.block, inputs, keywords, within), inputs[0]
        # With a context among the inputs, the mask is for that, and not for what is added.
        own = {name: node for name, node in keywords.items() if name != "mask" or len(inputs) == 1}
        if self.shortcut is not None:
            given = keywords if self.shortcut._takes("mask") else own
            skip = attach_member(self.shortcut, inputs[:1], given, within)
        return attach_member(self._made_here(Add()), (branch, skip), own, within)


class Gated(_Branches):
    """`gate(x) * block(x)`. Its members are layers of the model, followed by a `Multiply`.

    >>> swiglu = nn.Gated(nn.Dense(8, "silu"), nn.Dense(8)) >> nn.Dense(4)
    >>> list((nn.Input("x") >> swiglu).layers)
    ['dense_0', 'dense_1', 'multiply_0', 'dense_2']
    """

    gate: Layer
    block: Layer

    @property
    def _members(self) -> tuple[Layer, ...]:
        return self.gate, self.block

    def _attach(
        self, inputs: tuple[Node, ...], keywords: Mapping[str, Node], within: tuple[Layer, ...]
    ) -> Node:
        self._check_keywords(keywords)
        within = self._inside(within)
        both = tuple(attach_member(m, inputs, keywords, within) for m in self._members)
        return attach_member(self._made_here(Multiply()), both, {}, within)


def _closed_up(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Both with each sequence's kept steps first, as they would be had it no padding."""
    is_padding = ~ops.any(mask, axis=tuple(range(2, mask.ndim)))
    places = (ops.arange(x.shape[0])[:, None], ops.argsort(is_padding, axis=1))
    return x[places], mask[places]


def _combine(join: Callable[[Tensor, Tensor], Tensor], scope: Scope, inputs: Any) -> Tensor | None:
    present = [scope.floating(x) for x in tree.leaves(inputs)]
    shapes = [x.shape for x in present]
    try:
        result = np.broadcast_shapes(*shapes)
    except ValueError:
        result = None
    # (n, 1) with (n,) would broadcast to (n, n), which is never what was meant.
    if result is None or (result not in shapes and len(set(map(len, shapes))) > 1):
        raise ShapeError("The inputs must have one shape, but for axes of size one.")
    return functools.reduce(join, present) if present else None
