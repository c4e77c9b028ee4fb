"""`vmap`: one function for a whole batch, from a function for one member of it."""

import functools
import operator
from typing import Any

from ranvier.core import habits, intake, tree
from ranvier.core import primitives as p
from ranvier.core.columns import TableType
from ranvier.core.conversion import to_tensor
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.spec import Shape
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import batching, staging
from ranvier.transforms.staging import Function, leaf_name


@habits.with_keyword_advice
def vmap(
    fn: Function, in_axes: Tree = 0, out_axes: Tree = 0, *, axis_size: int | None = None
) -> Function:
    """`fn` mapped over an axis of its arguments, as whole-batch operations and not as a loop.

    `in_axes` is an axis, or a tuple with an entry for each positional argument: an axis, None for
    an argument that is not mapped, or a tree of those. Keyword arguments are mapped over axis 0.
    `out_axes` says likewise where the axis goes in the result. `axis_size` is needed only when
    nothing is mapped.

    >>> rows = rv.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> rv.vmap(lambda row, w: row @ w, in_axes=(0, None))(rows, rv.asarray([1.0, 1.0])).tolist()
    [3.0, 7.0]
    """
    positional = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @staging.wraps("vmap", fn)
    def mapped(*args: Any, **kwargs: Any) -> Tree:
        leaves, structure = tree.flatten((args, kwargs))
        axes = _axis_per_leaf(positional, structure.child(0), "in_axes", "the tuple of arguments")
        axes += [0] * (len(leaves) - len(axes))
        batch = {
            index: _axis_first(leaves[index], axis, structure, index)
            for index, axis in enumerate(axes)
            if axis is not None
        }
        name = functools.partial(staging.argument_name, structure)
        size = staging.common_size("vmap", batch, name, "axis_size", axis_size)

        def one(*rows: Tensor) -> Tree:
            args, kwargs = staging.refill(structure, leaves, batch, rows)
            return fn(*args, **kwargs)

        operands, rows = list(batch.values()), staging.flat_arguments(len(batch))
        types = [_row_type(leaves[index], axes[index], x) for index, x in batch.items()]
        graph, captured, returned = staging.stage(one, rows, types)
        batched = [False] * len(captured) + [True] * len(operands)
        results, has_axis = batching.run(graph, captured + operands, batched)
        targets = _axis_per_leaf(out_axes, returned, "out_axes", "the result")
        results = batching.widen(results, has_axis, [axis is not None for axis in targets], size)
        for index, (result, axis) in enumerate(zip(results, targets, strict=True)):
            if axis is None and has_axis[index]:
                raise ArgumentError(
                    f"out_axes is None for {leaf_name('result', returned, index)}, which depends "
                    "on the mapped arguments. Give it an axis."
                )
            if axis is not None:
                if not -result.ndim <= axis < result.ndim:
                    raise _no_axis(leaf_name("result", returned, index), result.shape, axis, "out")
                results[index] = p.move_axis(result, 0, axis % result.ndim)
        return returned.unflatten(results)

    return mapped


def _axis_per_leaf(axes: Tree, structure: Structure, name: str, model: str) -> list[int | None]:
    """`axes`, a tree that may stop short of the leaves of `structure`, spread over them."""
    given, prefix = tree.flatten(axes, lambda axis: axis is None)
    try:
        parts = prefix.flatten_up_to(structure.unflatten(range(structure.num_leaves)))
    except ValueError:
        raise ShapeError(
            f"{name}={axes!r} does not match {model}, {structure}. "
            "Give one axis for all of it, or an entry for each of its parts."
        ) from None
    try:
        numbers = [None if axis is None else operator.index(axis) for axis in given]
    except TypeError:
        raise DTypeError(f"{name} may hold only integers and None, not {axes!r}.") from None
    return [axis for axis, part in zip(numbers, parts, strict=True) for _ in tree.leaves(part)]


def _axis_first(leaf: object, axis: int, structure: Structure, index: int) -> Tensor:
    try:
        x = to_tensor(leaf)
    except DTypeError as error:
        advice = " Give it None in in_axes."
        raise staging.not_a_tensor(staging.argument_name(structure, index), leaf, advice) from error
    if not -x.ndim <= axis < x.ndim:
        raise _no_axis(staging.argument_name(structure, index), x.shape, axis, "in")
    return p.move_axis(x, axis % x.ndim, 0)


def _row_type(leaf: object, axis: int | None, operand: Tensor) -> staging.LeafType:
    """The type of one member of a batch. A row of a frame keeps the names of its columns."""
    row, columns = p.row_of(operand), intake.columns_of(leaf)
    return TableType(row, columns) if columns and axis == 0 and row.ndim else row


def _no_axis(name: str, shape: Shape, axis: int, side: str) -> ShapeError:
    return ShapeError(
        f"vmap cannot use axis {axis} of {name}, which has shape {shape}. "
        f"Give it another axis in {side}_axes, or None if it is the same for the whole batch."
    )
