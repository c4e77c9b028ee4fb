"""The losses that layers add, as means that leave out what masks and sample weights do."""

import functools
import operator
from typing import Any

from ranvier import ops, transforms
from ranvier.core import dtypes, primitives, tracing, tree
from ranvier.core.ragged import is_padded
from ranvier.core.tensor import Tensor
from ranvier.nn.losses.reduction import reduce_examples
from ranvier.nn.sample_weights import examples_shape, spread_weights
from ranvier.nn.scope import AddedLoss
from ranvier.nn.sequences import plain
from ranvier.nn.targets import ratio


def mean_and_weight(added: AddedLoss, sample_weights: list[Any]) -> tuple[Tensor, Tensor | None]:
    """A loss's value, and the float64 weight by which it counts among batches.

    `sample_weights` has those of each of the model's outputs, or None, and their mean counts.
    A penalty on weights has None, as it is the same for any batch.
    """
    values, mask, _, counted = added
    if not values.ndim:
        return values, None if counted is None else ops.sum(ops.astype(counted, dtypes.float64))
    weights = None if mask is None else spread_weights(mask, values.shape, dtypes.float64)
    if any(each is not None for each in sample_weights):
        spread = [_spread(each, added) for each in sample_weights]
        mean = functools.reduce(operator.add, spread) / len(spread)
        weights = mean if weights is None else mean * weights
    return reduce_examples(values, "mean", weights), reduce_examples(values, "weight", weights)


def _spread(sample_weight: Any, added: AddedLoss) -> Tensor:
    """A weight for each value. Weights of other steps than the values' count by their mean."""
    shape = added.values.shape
    if sample_weight is None:
        return spread_weights(None, shape, dtypes.float64)
    weights = ops.asarray(plain(sample_weight), dtype=dtypes.float64)
    steps = examples_shape(weights)
    fits = steps == shape[: len(steps)]
    if fits and not is_padded(sample_weight):
        return spread_weights(weights, shape, dtypes.float64)
    kept = sample_weight.mask if is_padded(sample_weight) else None
    axes = tuple(range(1, weights.ndim))
    counts = ops.sum(spread_weights(kept, weights.shape, dtypes.float64), axes)
    by_example = spread_weights(ratio(ops.sum(weights, axes), counts), shape, dtypes.float64)
    if not fits or kept is None or added.mask is None or added.mask.shape != kept.shape:
        return by_example
    # Sequences of other lengths may have been padded to the same size.
    is_same = ops.all(kept == added.mask)
    return ops.where(is_same, spread_weights(weights, shape, dtypes.float64), by_example)


def without_derivative(output: Any) -> Any:
    """The `output` of a training pass whose caller is not given the layers' losses.

    Its derivative is refused when it is taken, since a trace cannot tell what it is nested in.
    """
    if not tracing.is_tracing():
        return output
    return tree.map(lambda y: _guarded(y) if dtypes.is_inexact(y.dtype) else y, output)


def _refuse(tangent: Tensor, *_: Tensor) -> Tensor:
    message = (
        "A layer calls scope.add_loss, and this gradient would leave that loss out. Use "
        "model.build('train', auxiliary_loss=True), and add apply's third result to your loss."
    )
    never = ops.zeros((), dtype=dtypes.bool_)
    return tangent * primitives.provided(never, ops.ones((), dtype=tangent.dtype), message)


_guarded = transforms.custom_jvp(lambda y: y)
_guarded.defjvps(_refuse)


def total(losses: tuple[AddedLoss, ...], dtype: dtypes.DType) -> Tensor:
    """The sum of the means, with no sample weights."""
    means = [mean_and_weight(added, [])[0] for added in losses]
    return functools.reduce(
        operator.add, means, ops.zeros((), dtypes.promote(dtype, dtypes.float32))
    )
