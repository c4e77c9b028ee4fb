"""Where PyTorch keeps the features of flattened feature maps: it flattens them channels first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core.spec import Shape, Spec
from ranvier.nn import layers
from ranvier.nn.layer import Layer
from ranvier.nn.model import Model
from ranvier.nn.plan import Step

#: For each of Ranvier's features, its place among PyTorch's.
Order: TypeAlias = NDArray[np.int64]

NORMS = (layers.BatchNorm, layers.GroupNorm, layers.InstanceNorm, layers.LayerNorm, layers.RMSNorm)

# PyTorch's counterparts of these put the channels first.
_IMAGE_MODULES = (layers.Conv.__module__, layers.MaxPool.__module__)
_KERNELS = (layers.Dense, layers.Bilinear, layers.Embedding)
_SEQUENCES = (layers.LSTM, layers.GRU, layers.Bidirectional, layers.MultiHeadAttention)


def feature_orders(model: Model, example: Any) -> dict[str, dict[int, Order]]:
    """By the path of a tensor, the order of each of its axes that runs along such features."""
    steps = model.plan.steps
    outputs = [row.output for row in model.summary(example).rows]
    orders = _output_orders(steps, [x.shape if isinstance(x, Spec) else () for x in outputs])
    found: dict[str, dict[int, Order]] = {}
    for index, (layer, path, inputs, _) in enumerate(steps):
        written = {-1: orders[index]} if index in orders else {}
        if isinstance(layer, _KERNELS):
            read = {axis: orders[i] for axis, i in enumerate(inputs) if i in orders}
            found |= {f"{path}/kernel": read | written, f"{path}/bias": written}
        elif isinstance(layer, NORMS):
            found |= {f"{path}/{name}": written for name in ("scale", "bias", "mean", "variance")}
    return found


def _output_orders(steps: Sequence[Step], shapes: Sequence[Shape]) -> dict[int, Order]:
    """The order of each step's output, where it is flattened feature maps or will become them."""
    alike = [
        [i for i in step.inputs if _keeps_layout(step.layer, shapes[i], shape)]
        for step, shape in zip(steps, shapes, strict=True)
    ]
    from_images, into_images = _next_to_images(steps, alike)
    groups = _groups(alike, shapes)
    orders: dict[int, Order] = {}
    for index, (layer, _, inputs, _) in enumerate(steps):
        if isinstance(layer, layers.Flatten | layers.Reshape):
            (source,) = inputs
            if source in from_images and len(shapes[index]) == 2 < len(shapes[source]):
                orders[groups[index]] = _channels_first(shapes[source])
            elif index in into_images and len(shapes[source]) == 2 < len(shapes[index]):
                orders[groups[source]] = _channels_first(shapes[index])
        elif isinstance(layer, layers.Concatenate) and any(groups[i] in orders for i in inputs):
            joined = np.arange(0)
            for i in alike[index] if layer.axis in (1, -1) else ():
                part = orders.get(groups[i], np.arange(shapes[i][1]))
                orders[groups[index]] = joined = np.concatenate([joined, len(joined) + part])
    return {index: orders[group] for index, group in enumerate(groups) if group in orders}


def _keeps_layout(layer: Layer, source: Shape, output: Shape) -> bool:
    """Whether the axes of a layer's output mean what those of this input do."""
    is_transposed = source[-1:] != output[-1:] and sorted(source) == sorted(output)
    is_other_kind = layer.rearranges or isinstance(layer, _KERNELS + _SEQUENCES)
    return len(source) == len(output) > 0 and not (is_transposed or is_other_kind)


def _next_to_images(steps: Sequence[Step], alike: list[list[int]]) -> tuple[set[int], set[int]]:
    """The steps whose outputs come from a convolution or pooling, and those that go into one."""
    sliding = {
        index
        for index, step in enumerate(steps)
        if any(base.__module__ in _IMAGE_MODULES for base in type(step.layer).__mro__)
    }
    after, before = set(sliding), {steps[index].inputs[0] for index in sliding}
    for index, sources in enumerate(alike):
        if not after.isdisjoint(sources):
            after.add(index)
    for index in reversed(range(len(steps))):
        if index in before:
            before.update(alike[index])
    return after, before


def _groups(alike: list[list[int]], shapes: Sequence[Shape]) -> list[int]:
    """A number for each step, equal for those whose features must be in one order."""
    parents = list(range(len(shapes)))

    def root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    for index, sources in enumerate(alike):
        for source in sources:
            if shapes[source] == shapes[index]:
                parents[root(index)] = root(source)
    return [root(index) for index in range(len(shapes))]


def _channels_first(shape: Shape) -> Order:
    places = np.arange(math.prod(shape[1:])).reshape(shape[-1], *shape[1:-1])
    return np.moveaxis(places, 0, -1).ravel()
