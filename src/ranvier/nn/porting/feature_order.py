"""Where PyTorch keeps the features of flattened feature maps: it flattens them channels first."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier import transforms
from ranvier.core import exports, primitives
from ranvier.core.errors import ShapeError
from ranvier.core.spec import Shape, Spec
from ranvier.nn import layers
from ranvier.nn.graph.description import is_built_in
from ranvier.nn.graph.plan import PlanStep
from ranvier.nn.graph.structure import InputLayer
from ranvier.nn.layer import Layer
from ranvier.nn.model import Model
from ranvier.nn.paths import ancestors

#: For each of Ranvier's features, its place among PyTorch's.
Order: TypeAlias = NDArray[np.int64]

NORMS = (layers.BatchNorm, layers.GroupNorm, layers.InstanceNorm, layers.LayerNorm, layers.RMSNorm)

# PyTorch's counterparts of these put the channels first.
_IMAGE_MODULES = (exports.defined_in(layers.Conv), exports.defined_in(layers.MaxPool))
_KERNELS = (layers.Dense, layers.Bilinear, layers.Embedding)
_SEQUENCES = (layers.LSTM, layers.GRU, layers.Bidirectional, layers.MultiHeadAttention)


def feature_orders(
    model: Model, example: Any, loaded: Collection[str]
) -> dict[str, dict[int, Order]]:
    """By the path of a tensor, the order of each of its axes that runs along such features.

    It is an error if the graph does not settle an order on which the tensors `loaded` depend.
    """
    outputs = [row.output for row in model.summary(example).rows]
    shapes = [x.shape if isinstance(x, Spec) else () for x in outputs]
    steps = [_plain(step, outputs) for step in model.plan.steps]
    orders, doubts = _output_orders(steps, shapes)
    owners = {owner for path in loaded for owner in ancestors(path)}
    doubts |= _lost_orders(steps, shapes, orders, owners)
    _refuse(steps, shapes, doubts, owners)
    found: dict[str, dict[int, Order]] = {}
    for index, (layer, path, inputs, _) in enumerate(steps):
        written = {-1: orders[index]} if index in orders else {}
        if isinstance(layer, _KERNELS):
            read = {axis: orders[i] for axis, i in enumerate(inputs) if i in orders}
            found |= {f"{path}/kernel": read | written, f"{path}/bias": written}
        elif isinstance(layer, (*NORMS, layers.Bias)):
            found |= {f"{path}/{name}": written for name in ("scale", "bias", "mean", "variance")}
    return found


def _plain(step: PlanStep, outputs: Sequence[Any]) -> PlanStep:
    """The step, with a `Reshape` in place of a `Lambda` that does nothing else."""
    sources = [outputs[index] for index in step.inputs]
    if not isinstance(step.layer, layers.Lambda) or [type(x) for x in sources] != [Spec]:
        return step
    try:
        graph = transforms.make_graph(step.layer.fn)(*sources)
    except TypeError:  # It takes a mask too.
        return step
    if {equation.primitive for equation in graph.equations} != {primitives.reshape}:
        return step
    return step._replace(layer=layers.Reshape((-1,)))


def _output_orders(
    steps: Sequence[PlanStep], shapes: Sequence[Shape]
) -> tuple[dict[int, Order], set[int]]:
    """The order of each step's output, where it is flattened feature maps or will become them.

    Also the reshaping steps whose counterparts in PyTorch could be written in several ways.
    """
    alike = [
        [i for i in step.inputs if _keeps_order(step.layer, shapes[i], shape)]
        for step, shape in zip(steps, shapes, strict=True)
    ]
    from_images, into_images = _next_to_images(steps, alike)
    groups = _groups(alike, shapes)
    orders: dict[int, Order] = {}
    doubts = set()
    from_inputs = {i for i, step in enumerate(steps) if isinstance(step.layer, InputLayer)}
    for index, (layer, _, inputs, _) in enumerate(steps):
        if not from_inputs.isdisjoint(alike[index]):
            from_inputs.add(index)
        if isinstance(layer, layers.Flatten | layers.Reshape):
            (source,) = inputs
            for maps, other, is_image in (
                (source, index, source in from_images),
                (index, source, index in into_images),
            ):
                if not is_image or not _parts_channels(shapes[maps], shapes[other]):
                    continue
                order = _channels_first(shapes[maps])
                is_flat = len(shapes[other]) == 2
                if not is_flat or not np.array_equal(
                    orders.setdefault(groups[other], order), order
                ):
                    doubts.add(index)
            # Pictures may have their channels first or last, unless they have one channel.
            is_picture = len(shapes[source]) > 3 and shapes[source][1] > 1
            is_raw = source in from_inputs and source not in from_images
            if is_raw and is_picture and _parts_channels(shapes[source], shapes[index]):
                doubts.add(index)
        elif isinstance(layer, layers.Concatenate) and any(groups[i] in orders for i in inputs):
            joined = np.arange(0)
            for i in alike[index] if layer.axis in (1, -1) else ():
                part = orders.get(groups[i], np.arange(shapes[i][1]))
                orders[groups[index]] = joined = np.concatenate([joined, len(joined) + part])
    return {index: orders[group] for index, group in enumerate(groups) if group in orders}, doubts


def _parts_channels(maps: Shape, other: Shape) -> bool:
    """Whether a reshape between these shapes depends on where the maps have their channels."""
    has_both = len(maps) > 2 and maps[-1] > 1 and math.prod(maps[1:-1]) > 1
    return has_both and maps[-1:] != other[-1:]


def _lost_orders(
    steps: Sequence[PlanStep], shapes: Sequence[Shape], orders: dict[int, Order], owners: set[str]
) -> set[int]:
    """The steps that read reordered features in a way that cannot be made to match."""
    lost = set()
    for index, (layer, path, inputs, keywords) in enumerate(steps):
        ordered = [source for source in inputs if source in orders]
        if any(source in orders for _, source in keywords):
            lost.add(index)
        if not ordered or isinstance(layer, _KERNELS):
            continue
        if isinstance(layer, layers.Reshape) and len(shapes[index]) > 2:
            is_known = np.array_equal(orders[ordered[0]], _channels_first(shapes[index]))
        else:
            is_known = index in orders and (is_built_in(type(layer)) or path not in owners)
        if not is_known or (isinstance(layer, layers.GroupNorm) and layer.groups > 1):
            lost.add(index)
    return lost


def _refuse(
    steps: Sequence[PlanStep], shapes: Sequence[Shape], doubts: set[int], owners: set[str]
) -> None:
    """Raise if a layer with loaded tensors is, or follows, one of the steps `doubts`."""
    behind: dict[int, int] = {}
    for index, step in enumerate(steps):
        causes = [behind[i] for i in step.sources if i in behind] + [index] * (index in doubts)
        if causes:
            behind[index] = causes[0]
        if causes and step.path in owners:
            cause = steps[causes[0]]
            raise ShapeError(
                f"Layer {cause.path!r} regroups features of shape {shapes[cause.inputs[0]]}, whose "
                "channels PyTorch puts first and Ranvier last, so the order that the weights of "
                f"{step.path!r} expect is not known. Put an nn.Transpose between the feature maps "
                "and the reshape, with the axes as PyTorch has them at that point, such as "
                "(0, 3, 1, 2); (0, 1, 2, 3) keeps the order here."
            )


def _keeps_order(layer: Layer, source: Shape, output: Shape) -> bool:
    """Whether the axes of a layer's output mean what those of this input do."""
    is_transposed = source[-1:] != output[-1:] and sorted(source) == sorted(output)
    if isinstance(layer, layers.Flatten | layers.Reshape) and source == output:
        return True
    is_other_kind = layer.rearranges or isinstance(layer, _KERNELS + _SEQUENCES)
    return len(source) == len(output) > 0 and not (is_transposed or is_other_kind)


def _next_to_images(steps: Sequence[PlanStep], alike: list[list[int]]) -> tuple[set[int], set[int]]:
    """The steps whose outputs come from a convolution or pooling, and those that go into one."""
    sliding = {
        index
        for index, step in enumerate(steps)
        if any(exports.defined_in(base) in _IMAGE_MODULES for base in type(step.layer).__mro__)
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
