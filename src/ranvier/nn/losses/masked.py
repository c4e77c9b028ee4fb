"""The mask that travels with a model's output, as sample weights for its loss and its metrics."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ranvier import ops
from ranvier.core import dtypes, tracing, tree
from ranvier.core.errors import Error
from ranvier.core.graph import Graph, Var
from ranvier.core.primitives import provided
from ranvier.core.ragged import Padded, is_padded
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.masks import cleared, with_steps_first
from ranvier.nn.losses.pooled import formula_of, is_sum_of_means
from ranvier.nn.losses.selection import Loss, built_in_name, is_ctc, name_of, unwrap
from ranvier.nn.sample_weights import examples_shape, spread_weights, without_absent
from ranvier.nn.sequences import by_step
from ranvier.nn.targets import for_users, takes_weights
from ranvier.transforms import stop_gradient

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


def unpadded_for(
    function: Callable[..., Any], y_true: Any, y_pred: Any, given: Any
) -> tuple[Any, Any, Any]:
    """`by_step` for a user's function. One that pools each row's steps gets `MaskedWeights`.

    Shown one step at a time, it would count a long row for more than a short one.
    """
    true, pred, positions = by_step(y_true, y_pred, given, is_built_in=False)
    has_rows = given is None or not (is_padded(given) or examples_shape(ops.asarray(given))[1:])
    if has_rows and (is_padded(y_true) or is_padded(y_pred)) and not takes_weights(function):
        mask = by_step(y_true, y_pred, None, is_built_in=False)[2] != 0
        if _pools_rows(function, true, pred, mask):
            return true, pred, MaskedWeights(None if given is None else ops.asarray(given), mask)
    return true, pred, positions


def rows_of(weights: Any) -> Any:
    """Sample weights, without the mask that they may have."""
    return weights.rows if isinstance(weights, MaskedWeights) else weights


def for_built_in(y_pred: Tensor, weights: MaskedWeights) -> tuple[Tensor, Tensor]:
    """The predictions, with a last axis of outputs, and a weight for each position."""
    return y_pred[..., None] if y_pred.ndim == weights.mask.ndim else y_pred, by_position(weights)


def for_function(
    function: Callable[..., Any], y_true: Tensor, y_pred: Tensor, weights: MaskedWeights
) -> tuple[Tensor, Tensor | MaskedWeights]:
    """The predictions and weights for a user's function: by position, if that keeps its meaning."""
    if takes_weights(function) or is_by_position(function, y_true, y_pred, weights.mask):
        return y_pred, by_position(weights)
    return for_pooling(function, name_of(function), y_true, y_pred, weights)


def for_pooling(
    function: Callable[..., Any], name: str, y_true: Tensor, y_pred: Tensor, weights: MaskedWeights
) -> tuple[Tensor, Tensor | MaskedWeights]:
    """The same for code that pools positions: by position, if it treats them all alike."""
    positions = by_position(weights)
    if formula_of(function, y_true, y_pred, positions) is not None:
        return y_pred, positions
    return provided_unpadded(function, name, y_true, y_pred, weights.mask), weights


def provided_unpadded(
    function: Callable[..., Any], name: str, y_true: Tensor, y_pred: Tensor, mask: Tensor
) -> Tensor:
    """`y_pred`, or an error unless `function` leaves the padding out itself, as by labels of -100.

    No trace shows that it does, since that depends on the targets. So each batch is tried.
    """
    message = (
        f"The output has a mask, but the value of {name} depends on the masked positions. Give it "
        "a sample_weight argument, which gets a weight for each position, and 0 for those."
    )
    true, pred = stop_gradient(for_users(function, y_true, y_pred, None)[:2])
    return provided(_ignores_padding(function, true, pred, mask), y_pred, message)


def by_position(weights: MaskedWeights) -> Tensor:
    """A weight for each position, which is 0 where the mask is false."""
    rows, mask = weights
    dtype = dtypes.float32 if rows is None else rows.dtype
    return cleared(spread_weights(rows, mask.shape, dtype), mask)


def is_by_position(function: Callable[..., Any], y_true: Any, y_pred: Any, mask: Tensor) -> bool:
    """Whether the result has a value for each position, or is a sum of multiples of their means."""
    graph = _graph_of(function, y_true, y_pred)
    makers = {var: equation for equation in graph.equations for var in equation.outputs}

    def has_positions(var: Var) -> bool:
        return var.spec.shape[: mask.ndim] == mask.shape

    def made_by(var: Var, name: str) -> Any:
        return makers[var] if var in makers and makers[var].primitive.name == name else None

    def is_average(dividend: Var, divisor: Var) -> bool:
        total, count = made_by(dividend, "reduce"), made_by(divisor, "full")
        if not (total and count and total.params["op"] == "add"):
            return False
        return has_positions(total.inputs[0]) and count.params["value"] == total.inputs[0].spec.size

    if len(graph.outputs) != 1:
        return False
    return has_positions(graph.outputs[0]) or is_sum_of_means(graph, graph.inputs[-2:], is_average)


def _pools_rows(function: Callable[..., Any], y_true: Any, y_pred: Any, mask: Tensor) -> bool:
    """Whether it reduces the steps of something, and keeps its rows apart."""
    return any(
        equation.primitive.name == "reduce"
        and equation.inputs[0].spec.shape[:2] == mask.shape
        and min(equation.params["axes"], default=0) == 1
        for equation in _graph_of(function, y_true, y_pred).equations
    )


def _graph_of(function: Callable[..., Any], y_true: Any, y_pred: Any) -> Graph:
    return tracing.trace(
        lambda *each: [x for x in tree.leaves(function(*each)) if isinstance(x, Tensor)],
        [x.spec for x in for_users(function, y_true, y_pred, None)[:2]],
    ).graph


def _ignores_padding(
    function: Callable[..., Any], true: Tensor, pred: Tensor, mask: Tensor
) -> Tensor:
    """Whether `function` gives the same with other predictions under the mask, and more padding."""

    def results(*batch: Tensor) -> list[Tensor]:
        return [ops.astype(ops.asarray(x), dtypes.float64) for x in tree.leaves(function(*batch))]

    def longer(x: Tensor) -> Tensor:
        padding = without_absent(x, ~mask)[(slice(None),) * (mask.ndim - 1) + (slice(1),)]
        return ops.concat([x, padding], axis=mask.ndim - 1)

    given, other = results(true, pred), without_absent(pred, mask)
    trials = [results(true, other)]
    with contextlib.suppress(Error):  # It may be written for one length.
        trials.append(results(longer(true), longer(other)))
    is_same = [
        ops.all(ops.isclose(new, old, rtol=1e-4, atol=1e-6) | ~ops.isfinite(old))
        for trial in trials
        for new, old in zip(trial, given, strict=True)
        if new.shape == old.shape
    ]
    return ops.all(mask) | ~ops.any(mask) | ops.all(ops.stack(is_same))
