"""Branches, loops, and sequences, which are lists while tracing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ranvier import ops, transforms
from ranvier.core import dtypes
from ranvier.core.errors import UnsupportedError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.pretrained.onnx.graph import Array, Graph
from ranvier.pretrained.onnx.operators.shapes import cut
from ranvier.pretrained.onnx.rules import Known, NodeCall, Tensors, Wished, operator


@operator("If")
def branch(
    call: NodeCall, condition: Wished, /, *, then_branch: Graph, else_branch: Graph
) -> tuple[Any, ...]:
    """A condition on shapes picks its branch while tracing, so the two may differ in shape."""
    if isinstance(condition, np.ndarray):
        return tuple(call.run(then_branch if condition.item() else else_branch, (), False))
    taken = transforms.cond(
        condition.reshape(()),
        lambda: call.run(then_branch, (), True),
        lambda: call.run(else_branch, (), True),
    )
    return tuple(taken)


@operator("Loop")
def loop(
    call: NodeCall, most: Wished = None, condition: Wished = None, /, *start: Tensor, body: Graph
) -> tuple[Tensor, ...]:
    """A fixed count of rounds is a `scan`, which can be trained. Any other is a `while_loop`."""
    count = len(start)
    starts_true = condition is None or (isinstance(condition, np.ndarray) and condition.item())
    if isinstance(most, np.ndarray) and starts_true and (condition is None or _stays_true(body)):

        def counted(state: list[Tensor], index: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            _, *results = call.run(body, (index, np.array(True), *state), True)
            return results[:count], results[count:]

        indices = ops.arange(max(most.item(), 0), dtype=dtypes.int64)
        last, stacked = transforms.scan(counted, list(start), indices)
        return (*last, *stacked)
    if any(call.node["outputs"][count:]) or (most is None and condition is None):
        raise UnsupportedError(
            "Its count of rounds, and so the length of its outputs, depends on the data's values. "
            "Export the model with a count that is fixed, or made from shapes."
        )

    def goes_on(state: list[Tensor]) -> Tensor:
        is_early = True if most is None else state[0] < ops.reshape(most, ())
        return ops.logical_and(is_early, True if condition is None else ops.reshape(state[1], ()))

    def advance(state: list[Tensor]) -> list[Tensor]:
        again, *results = call.run(body, state, True)
        return [state[0] + 1, again.reshape(state[1].shape), *results[:count]]

    first = [ops.zeros((), dtypes.int64), ops.asarray(True if condition is None else condition)]
    return tuple(transforms.while_loop(goes_on, advance, [*first, *start])[2:])


def _stays_true(body: Graph) -> bool:
    """Whether the condition that a loop's body gives is the one it got, or a constant truth."""
    copies = [node for node in body["nodes"] if node["operator"] in ("Identity", "Cast")]
    name = body["outputs"][0]
    for node in reversed(copies):
        name = node["inputs"][0] if node["outputs"][0] == name else name
    return name == body["inputs"][1] or bool(np.asarray(body["constants"].get(name, False)).all())


@operator("Scan", since=9)
def scan(
    call: NodeCall,
    /,
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    count = len(inputs) - num_scan_inputs

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = call.run(body, (*state, *items), True)
        return results[:count], results[count:]

    xs = list(inputs[count:])
    for i, axis in enumerate(scan_input_axes):
        xs[i] = ops.moveaxis(xs[i], axis, 0)
    last, ys = transforms.scan(step, list(inputs[:count]), _flipped(xs, scan_input_directions))
    ys = _flipped(ys, scan_output_directions)
    for i, axis in enumerate(scan_output_axes):
        ys[i] = ops.moveaxis(ys[i], 0, axis)
    return (*last, *ys)


def _flipped(xs: list[Tensor], directions: Sequence[int]) -> list[Tensor]:
    return [ops.flip(x, 0) if any(directions[i : i + 1]) else x for i, x in enumerate(xs)]


@operator("SequenceEmpty")
def empty_sequence(*, dtype: int = 1) -> list[Tensor]:
    return []


@operator("SequenceConstruct")
def sequence_of(*items: Tensor) -> list[Tensor]:
    return list(items)


@operator("SequenceLength")
def length_of(items: Spec, /) -> Array:
    return np.array(items.shape[0], np.int64)


@operator("SequenceAt")
def item_at(items: Tensors, position: Known, /) -> Tensor:
    return items[int(np.asarray(position).item())]


@operator("SequenceInsert")
def inserted(items: Tensors, item: Tensor, position: Known = None, /) -> list[Tensor]:
    items.insert(len(items) if position is None else np.asarray(position).item(), item)
    return items


@operator("SequenceErase")
def erased(items: Tensors, position: Known = -1, /) -> list[Tensor]:
    del items[np.asarray(position).item()]
    return items


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Known = None, /, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is None and not keepdims:
        return list(ops.unstack(x, axis))
    if isinstance(split, list):
        return cut(x, split, axis)
    return list(ops.split(x, list(range(split or 1, x.shape[axis], split or 1)), axis))


@operator("ConcatFromSequence")
def joined(items: Tensors, /, *, axis: int, new_axis: int = 0) -> Tensor:
    return ops.stack(items, axis) if new_axis else ops.concat(items, axis)
