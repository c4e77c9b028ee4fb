"""The mask that travels with a model's output, as sample weights for its loss and its metrics."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ranvier.core import dtypes, tracing, tree
from ranvier.core.graph import Graph, Var
from ranvier.core.ragged import Padded, is_padded
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.masks import cleared, with_steps_first
from ranvier.nn.losses.selection import Loss, built_in_name, is_ctc, unwrap
from ranvier.nn.sample_weights import examples_shape, spread_weights
from ranvier.nn.targets import for_users, takes_weights

# These read the last axis as one distribution or vector, even if it is that of the steps.
_OF_VECTORS = (
    "categorical_cross_entropy",
    "categorical_hinge",
    "cosine_similarity",
    "kl_divergence",
)


class MaskedWeights(NamedTuple):
    """The weights of a batch's rows, or None, and the mask of the output that they are for."""

    rows: Tensor | None
    mask: Tensor


def with_mask(mask: Tensor | None, loss: Loss | None, y_true: Any, y_pred: Any, given: Any) -> Any:
    """The sample weights `given`, with the output's `mask` if each position has its own target.

    Weights for each position already say which of them count, and stay as they are.
    """
    if mask is None or not (isinstance(y_true, Tensor) and isinstance(y_pred, Tensor)):
        return given
    if given is not None and (not isinstance(given, Tensor) or len(examples_shape(given)) > 1):
        return given
    is_whole = loss is not None and (
        is_ctc(loss) or (built_in_name(loss) in _OF_VECTORS and y_pred.ndim == mask.ndim)
    )
    fits = y_true.shape[: mask.ndim] == mask.shape
    return MaskedWeights(given, mask) if fits and not is_whole else given


def with_frames(mask: Tensor | None, loss: Loss, y_pred: Any) -> Any:
    """`y_pred` as a `Padded` if `loss` is CTC, which so learns how many frames each row has."""
    if not (is_ctc(loss) and isinstance(mask, Tensor) and mask.ndim == 2) or is_padded(y_pred):
        return y_pred
    return y_pred if "input_lengths" in unwrap(loss)[1] else Padded(y_pred, with_steps_first(mask))


def for_built_in(y_pred: Tensor, weights: MaskedWeights) -> tuple[Tensor, Tensor]:
    """The predictions, with a last axis of outputs, and a weight for each position."""
    return y_pred[..., None] if y_pred.ndim == weights.mask.ndim else y_pred, by_position(weights)


def for_function(
    function: Callable[..., Any], y_true: Tensor, y_pred: Tensor, weights: MaskedWeights
) -> Tensor | None:
    """The weights for a user's function: by position, unless that would change what it means.

    One that pools the positions in its own way, as to leave out labels of -100, sees them all.
    """
    if takes_weights(function):
        return by_position(weights)
    operands = for_users(function, y_true, y_pred, None)[:2]
    graph, _ = tracing.trace(
        lambda *each: [x for x in tree.leaves(function(*each)) if isinstance(x, Tensor)],
        [x.spec for x in operands],
    )
    return by_position(weights) if _is_by_position(graph, weights.mask.shape) else weights.rows


def by_position(weights: MaskedWeights) -> Tensor:
    """A weight for each position, which is 0 where the mask is false."""
    rows, mask = weights
    dtype = dtypes.float32 if rows is None else rows.dtype
    return cleared(spread_weights(rows, mask.shape, dtype), mask)


def _is_by_position(graph: Graph, positions: Shape) -> bool:
    """Whether the result has a value for each position, or is a sum of multiples of their means."""
    makers = {var: equation for equation in graph.equations for var in equation.outputs}
    varying = set(graph.inputs[-2:])
    for equation in graph.equations:
        if not varying.isdisjoint(equation.inputs):
            varying.update(equation.outputs)

    def has_positions(var: Var) -> bool:
        return var.spec.shape[: len(positions)] == positions

    def made_by(var: Var, name: str) -> Any:
        return makers[var] if var in makers and makers[var].primitive.name == name else None

    def is_mean(var: Var) -> bool:
        if var not in varying or var not in makers:
            return var not in varying
        name, inputs = makers[var].primitive.name, makers[var].inputs
        if name == "div" and (total := made_by(inputs[0], "reduce")):
            (terms,), count = total.inputs, made_by(inputs[1], "full")
            is_all = count and count.params["value"] == math.prod(terms.spec.shape)
            return bool(is_all) and total.params["op"] == "add" and has_positions(terms)
        is_scaled = (name == "mul" and not varying.issuperset(inputs)) or (
            name == "div" and inputs[1] not in varying
        )
        return (is_scaled or name in ("add", "sub", "neg")) and all(map(is_mean, inputs))

    if len(graph.outputs) != 1:
        return False
    (result,) = graph.outputs
    return has_positions(result) or (not result.spec.shape and is_mean(result))
