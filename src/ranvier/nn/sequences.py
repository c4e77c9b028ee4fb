"""Padded targets, outputs and weights, as the tensors and weights that losses and metrics take."""

import dataclasses
from typing import Any

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import ShapeError
from ranvier.core.ragged import Padded, is_padded
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.masks import cleared, each_provided
from ranvier.nn.sample_weights import examples_shape, spread_weights

_WRONG_LENGTH = (
    "The {} of example {{}} do not have the length of the model's output for it. Give one for each "
    "step of that output, which a stride or a window makes shorter than the input."
)


def by_step(
    y_true: Any, y_pred: Any, sample_weight: Any, is_built_in: bool
) -> tuple[Any, Any, Any]:
    """The three with no `Padded` among them, and with the weight 0 for each step of padding.

    A loss or metric that `is_built_in` takes the last axis for outputs, so that is never the steps.
    """
    padded = [each for each in (y_pred, y_true, sample_weight) if is_padded(each)]
    if not padded:
        return y_true, y_pred, sample_weight
    examples = next((each.examples for each in padded if each.examples is not None), None)
    if not is_padded(y_pred):
        y_pred = _with_steps(ops.asarray(y_pred), padded[0])
    mask = y_pred.mask
    targets, mask = _fitted(y_true, mask, examples, "targets")
    values = y_pred.values[..., None] if is_built_in and y_pred.ndim == 2 else y_pred.values
    if sample_weight is None:
        return targets, values, ops.astype(mask, dtypes.float32)
    if not is_padded(sample_weight) and len(examples_shape(ops.asarray(sample_weight))) < 2:
        weights = spread_weights(sample_weight, mask.shape, ops.asarray(sample_weight).dtype)
    else:
        weights, mask = _fitted(sample_weight, mask, examples, "sample weights")
    return targets, values, cleared(weights, mask)


def plain(values: Any) -> Any:
    """The values of a `Padded`, with zeros for its padding. Anything else is left as it is."""
    return cleared(values.values, values.mask) if is_padded(values) else values


def with_values(like: Any, values: Tensor) -> Any:
    """`values`, with the mask of `like` if that is a `Padded`."""
    return dataclasses.replace(like, values=values) if is_padded(like) else values


def lengths_of(values: Padded) -> Tensor:
    """How many steps each sequence has."""
    return ops.count_nonzero(values.mask, axis=1)


def _with_steps(output: Tensor, like: Padded) -> Padded:
    """An output with no mask, for targets or weights that are `like` this."""
    if output.ndim > 2:
        return Padded(output, ops.ones(output.shape[:2], dtype=dtypes.bool_))
    if output.shape != like.shape:
        raise ShapeError(
            "The targets or sample weights are sequences of unequal length, but the model's "
            f"output of shape {output.shape} has no steps. Keep them, as with "
            "return_sequences=True, or give one target for each example."
        )
    return Padded(output, like.mask)


def _fitted(given: Any, mask: Tensor, examples: Tensor | None, what: str) -> tuple[Tensor, Tensor]:
    """`given` with as many steps as `mask`, and `mask`, once their lengths are seen to agree."""
    values = given.values if is_padded(given) else ops.asarray(given)
    if values.ndim < 2 or values.shape[0] != mask.shape[0]:
        raise ShapeError(
            f"The model's output has a value for each step of {mask.shape[0]} sequences, but the "
            f"{what} have the shape {values.shape}. Give a sequence for each example, or end the "
            "steps with a pool or a recurrent layer."
        )
    own = given.mask if is_padded(given) else ops.ones(values.shape[:2], dtype=dtypes.bool_)
    is_valid = _end(own) == _end(mask)
    steps = mask.shape[1]
    values, own = (_resized(each, steps) for each in (values, own))
    return values, each_provided(is_valid, examples, mask & own, _WRONG_LENGTH.format(what))


def _end(mask: Tensor) -> Tensor:
    return ops.max(ops.where(mask, ops.arange(1, mask.shape[1] + 1), 0), axis=1)


def _resized(x: Tensor, steps: int) -> Tensor:
    if x.shape[1] >= steps:
        return x[:, :steps]
    return ops.pad(x, ((0, 0), (0, steps - x.shape[1]), *[(0, 0)] * (x.ndim - 2)))
