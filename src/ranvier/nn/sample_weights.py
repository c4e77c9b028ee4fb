"""Sample weights, and what a weight of 0 means: that the example is absent.

Weights cover the leading axes of what they weigh, so an example is a row for weights of shape
`(batch,)` and a position of a sequence for `(batch, time)`. Multiplying by 0 does not remove one,
since `0 * NaN` is NaN in a value and in a gradient. So its values are replaced before use.
"""

import functools
import math
import operator
from typing import Any

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.errors import ShapeError
from ranvier.core.primitives import gather
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn.functional.masks import any_in_row, with_rank
from ranvier.transforms import stop_gradient


def spread_weights(sample_weight: Any, shape: Shape, dtype: Any) -> Tensor:
    """Weights for the leading axes of `shape`, repeated along the others. None gives ones."""
    if sample_weight is None:
        return ops.ones(shape, dtype=dtype)
    weights = ops.asarray(sample_weight, dtype=dtype)
    leading = examples_shape(weights)
    if leading != shape[: len(leading)]:
        raise ShapeError(
            f"sample_weight of shape {weights.shape} does not match values of shape {shape}. "
            f"Give one weight for each example, {shape[:1]}, or for more of the leading axes."
        )
    padded = leading + (1,) * (len(shape) - len(leading))
    return ops.broadcast_to(ops.reshape(weights, padded), shape)


def examples_shape(weights: Tensor) -> Shape:
    """The leading axes that `weights` cover. A trailing axis of 1 is not among them."""
    return weights.shape[:-1] if weights.ndim > 1 and weights.shape[-1] == 1 else weights.shape


def is_present(sample_weight: Any, shape: Shape) -> Tensor:
    """Whether each element of a tensor of this shape belongs to an example with some weight."""
    return spread_weights(sample_weight, shape, dtypes.float64) != 0


def zero_where_absent(values: Tensor, sample_weight: Any, where: Tensor | bool = True) -> Tensor:
    """`values`, with zeros for those of absent examples, or for those of them that `where` marks.

    Losses mark only what would do harm, so that the derivative by a weight of 0 stays right.
    """
    if sample_weight is None:
        return values
    unwanted = ~is_present(sample_weight, values.shape) & where
    return ops.where(unwanted, ops.zeros_like(values), values)


def finite_where_absent(values: Tensor, sample_weight: Any) -> Tensor:
    """`values`, with zeros for the NaNs and infinities of absent examples."""
    if sample_weight is None:
        return values
    return zero_where_absent(values, sample_weight, ~ops.isfinite(values))


def without_absent(values: Tree, weights: Tensor) -> Tree:
    """`values` for a user's function, with a copy of a present example for each absent one.

    Only the function knows which values it can take, and it can take those of a present example.
    """
    present = ops.reshape(weights != 0, examples_shape(weights))
    return tree.map(lambda x: _replaced(x, ~present, present) if _covers(present, x) else x, values)


def rows_present(sample_weights: list[Any]) -> Tensor | None:
    """Whether each row of a batch has weight in any of these, or None if all do by their form."""
    if not sample_weights or any(each is None for each in sample_weights):
        return None
    weights = [ops.asarray(each) for each in sample_weights]
    if len({each.shape[:1] for each in weights}) > 1 or not weights[0].ndim:
        return None
    return functools.reduce(operator.or_, [any_in_row(each != 0) for each in weights])


def usable_features(inputs: Tree, present: Tensor) -> Tree:
    """A model's `inputs`, with a copy of a present row for each absent one that is not finite.

    Finite rows stay, for a model whose rows inform each other, as the nodes of a graph do.
    """

    def usable(x: Tensor) -> Tensor:
        if not (_covers(present, x) and dtypes.is_inexact(x.dtype)):
            return x
        return _replaced(x, ~present & any_in_row(~ops.isfinite(x)), present)

    return tree.map(usable, inputs)


def one_by_one(values: Tree, examples: Shape) -> Tree:
    """`values` as a stack of batches that have one example each."""

    def stacked(x: Tensor) -> Tensor:
        spread_weights(ops.ones(examples), x.shape, dtypes.float32)  # It checks the shapes.
        single = (1,) * len(examples) + x.shape[len(examples) :]
        return ops.reshape(x, (math.prod(examples), *single))

    return tree.map(stacked, values)


def _covers(flags: Tensor, x: Tensor) -> bool:
    return x.size > 0 and x.shape[: flags.ndim] == flags.shape


def _replaced(x: Tensor, unwanted: Tensor, present: Tensor) -> Tensor:
    """`x` with its first present example, or zeros if it has none, for each unwanted one."""
    examples = ops.reshape(stop_gradient(x), (present.size, *x.shape[present.ndim :]))
    first = gather(examples, ops.argmax(ops.astype(ops.reshape(present, (-1,)), dtypes.int32)))
    stand_in = ops.where(ops.any(present), first, ops.zeros_like(first))
    return ops.where(with_rank(unwanted, x.ndim), stand_in, x)
