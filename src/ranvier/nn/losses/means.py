"""A batch's loss as a mean and its weight, from a built-in function or from a user's."""

import math
from typing import Any

from ranvier import ops, transforms
from ranvier.core import dtypes, tree
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.primitives import provided
from ranvier.core.promotion import to_full_precision
from ranvier.core.ragged import is_padded
from ranvier.core.tensor import Tensor
from ranvier.nn.losses import ctc, masked
from ranvier.nn.losses.pooled import formula_of
from ranvier.nn.losses.reduction import reduce_examples
from ranvier.nn.losses.selection import Loss, built_in_name, get, is_ctc, name_of
from ranvier.nn.sample_weights import examples_shape, one_by_one, spread_weights
from ranvier.nn.sequences import by_step
from ranvier.nn.targets import Operands, for_users, ratio, takes_weights, targets_first


def mean_and_weight(
    loss: str | Loss, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> tuple[Tensor, Tensor]:
    """A batch's loss, and the float64 weight by which it counts in the mean of many batches.

    A user's function may return the batch's mean, or a value for each example.
    """
    function, is_built_in = get(loss), built_in_name(loss) is not None
    function = function if is_built_in else targets_first(function)
    if is_ctc(loss):
        function, y_true, y_pred = ctc.with_lengths(function, y_true, y_pred)
    elif isinstance(sample_weight, masked.MaskedWeights):
        if not is_built_in:
            return _under_mask(function, y_true, y_pred, sample_weight)
        y_pred, sample_weight = masked.for_built_in(y_pred, sample_weight)
    elif is_built_in:
        y_true, y_pred, sample_weight = by_step(y_true, y_pred, sample_weight, is_built_in)
    elif any(map(is_padded, (y_true, y_pred, sample_weight))):
        y_true, y_pred, sample_weight = masked.unpadded_for(function, y_true, y_pred, sample_weight)
        if isinstance(sample_weight, masked.MaskedWeights):
            return _under_mask(function, y_true, y_pred, sample_weight)
        if found := _of_positions(function, y_true, y_pred, sample_weight):
            return found
    if not is_built_in:
        return _users_mean_and_weight(function, y_true, y_pred, sample_weight)
    weighting = {} if sample_weight is None else {"sample_weight": sample_weight}
    value = function(y_true, y_pred, **weighting)
    weight = function(y_true, y_pred, reduction="weight", **weighting)
    if value.ndim:
        value = ratio(ops.sum(value), ops.astype(weight, value.dtype))
    return value, weight


def _under_mask(
    function: Loss, y_true: Tensor, y_pred: Tensor, given: masked.MaskedWeights
) -> tuple[Tensor, Tensor]:
    """The same for a user's function of an output that has a mask."""
    if found := _of_positions(function, y_true, y_pred, masked.by_position(given)):
        return found
    rows, mask = given
    y_pred = masked.provided_unpadded(function, name_of(function), y_true, y_pred, mask)
    value, _ = _users_mean_and_weight(function, y_true, y_pred, rows)
    # It counts by its rows, since the number of steps depends on the padding.
    return value, ops.sum(spread_weights(rows, mask.shape[:1], dtypes.float64))


def _of_positions(
    function: Loss, y_true: Tensor, y_pred: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The same with a weight for each position, if the function takes them or treats all alike."""
    if takes_weights(function) or masked.is_by_position(function, y_true, y_pred, positions):
        return _users_mean_and_weight(function, y_true, y_pred, positions)
    if (formula := formula_of(function, y_true, y_pred, positions)) is None:
        return None
    value, weight = _checked(function, formula.apply()[0], ()), ops.sum(formula.weights)
    return ops.where(weight == 0, 0, value), weight


def _users_mean_and_weight(
    function: Loss, y_true: Any, y_pred: Any, sample_weight: Any
) -> tuple[Tensor, Tensor]:
    operands = for_users(function, y_true, y_pred, sample_weight)
    true, pred, weights = operands
    shape = tree.leaves(pred)[0].shape
    rows = shape[:1]
    # A mean counts by its steps, as a built-in loss does, so batches weigh alike padded or not.
    steps = math.prod(shape[1 if weights is None else len(examples_shape(weights)) : -1])
    if weights is not None and takes_weights(function):
        value = _checked(function, operands.passed_to(function), rows)
        if value.ndim:
            raise ShapeError(
                f"{name_of(function)} takes sample_weight, so it must return the weighted mean, "
                f"but it returned shape {value.shape}."
            )
        weight = ops.sum(ops.astype(weights, dtypes.float64))
        return ops.where(weight == 0, 0, value), weight * steps
    values = _checked(function, function(true, pred), rows)
    if values.ndim:
        return reduce_examples(values, "mean", weights), reduce_examples(values, "weight", weights)
    if weights is None or not examples_shape(weights):
        return values, ops.full((), math.prod(shape[:-1] or rows), dtype=dtypes.float64)
    values = _example_by_example(function, operands, values)
    weight = reduce_examples(values, "weight", weights)
    return reduce_examples(values, "mean", weights), weight * steps


def _checked(loss: str | Loss, result: Any, rows: tuple[int, ...]) -> Tensor:
    if result is None or isinstance(result, tuple | dict):
        raise DTypeError(f"{name_of(loss)} must return a tensor, but returned {type(result)}.")
    values = to_full_precision(result)
    if values.ndim and values.shape[:1] != rows:
        raise ShapeError(
            f"{name_of(loss)} must return a scalar, or a value for each example, {rows}, "
            f"but returned shape {values.shape}."
        )
    return values


def _example_by_example(function: Loss, operands: Operands, mean: Tensor) -> Tensor:
    """The loss of each example, from a function that only gives the batch's `mean`."""
    true, pred, weights = operands
    assert weights is not None
    examples = examples_shape(weights)
    values = to_full_precision(transforms.vmap(function)(*one_by_one((true, pred), examples)))
    # A root or a ratio of sums is another function when it is taken of one example at a time.
    slack = 1e-3 * ops.mean(ops.abs(values)) + 1e-6
    is_mean = ~ops.isfinite(mean) | (ops.abs(ops.mean(values) - mean) <= slack)
    message = (
        f"{name_of(function)} is not a mean over examples, so sample weights cannot be applied to "
        "it. Return a value for each example, or give it a sample_weight argument and weigh them."
    )
    return ops.reshape(provided(is_mean, values, message), examples)
