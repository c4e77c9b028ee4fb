"""What a training loop asks of a loss, be it a name, a function or a `functools.partial`."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ranvier import ops, transforms
from ranvier.core import dtypes, tree
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError, unknown_name
from ranvier.core.primitives import provided
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.nn import activations
from ranvier.nn.losses import cross_entropy, ctc, margin, regression
from ranvier.nn.losses.heads import applied_twice
from ranvier.nn.losses.reduction import reduce_examples
from ranvier.nn.sample_weights import examples_shape, one_by_one
from ranvier.nn.sequences import by_step
from ranvier.nn.targets import Operands, for_users, ratio, takes_weights

Loss = Callable[..., Any]

_BUILT_IN: tuple[Loss, ...] = (
    cross_entropy.binary_cross_entropy,
    cross_entropy.categorical_cross_entropy,
    cross_entropy.kl_divergence,
    ctc.connectionist_temporal_classification,
    margin.categorical_hinge,
    margin.hinge,
    margin.margin_ranking,
    margin.soft_margin,
    regression.cosine_similarity,
    regression.huber,
    regression.log_cosh,
    regression.mean_absolute_error,
    regression.mean_squared_error,
    regression.poisson,
)
BY_NAME = {loss.__name__: loss for loss in _BUILT_IN}

# The activation that turns each cross-entropy's logits into probabilities.
_HEADS: dict[str, activations.Activation] = {
    "binary_cross_entropy": activations.sigmoid,
    "categorical_cross_entropy": activations.softmax,
}


def get(loss: str | Loss) -> Loss:
    """The loss with this name. A function is returned as it is.

    >>> nn.losses.get("huber") is nn.losses.huber
    True
    """
    if isinstance(loss, str):
        if loss.lower().replace("_", "").removesuffix("loss") in ("crossentropy", "ce"):
            raise ArgumentError(
                f"Unknown loss {loss!r}. Use 'categorical_cross_entropy' for one class of several "
                "(softmax), or 'binary_cross_entropy' for yes-or-no outputs (sigmoid)."
            )
        if loss not in BY_NAME:
            raise unknown_name("loss", loss, BY_NAME)
        return BY_NAME[loss]
    if not callable(loss):
        raise DTypeError(
            "A loss is a name such as 'mean_squared_error', or a function of (y_true, y_pred), "
            f"but got {loss!r}."
        )
    return loss


def unwrap(function: Loss) -> tuple[Loss, dict[str, Any]]:
    """The function under any partials that bind only keywords, and those keywords."""
    keywords: dict[str, Any] = {}
    while isinstance(function, functools.partial) and not function.args:
        keywords = function.keywords | keywords
        function = function.func
    return function, keywords


def built_in_name(loss: str | Loss) -> str | None:
    """The name of the built-in loss under `loss`, or None for a user's own."""
    function, _ = unwrap(get(loss))
    return function.__name__ if function in _BUILT_IN else None


def name_of(loss: str | Loss) -> str:
    """The name of the function under `loss`."""
    function = get(loss)
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def is_ctc(loss: str | Loss) -> bool:
    """Whether `loss` is the one whose targets have lengths of their own."""
    return unwrap(get(loss))[0] is ctc.connectionist_temporal_classification


def measures_distance(loss: str | Loss) -> bool:
    """Whether `loss` is a built-in one whose targets are quantities, and so cannot be classes."""
    name = built_in_name(loss)
    return name is not None and hasattr(regression, name)


def takes_logits(loss: str | Loss) -> bool:
    """Whether `loss` is a cross-entropy with `from_logits=True`."""
    return built_in_name(loss) in _HEADS and bool(unwrap(get(loss))[1].get("from_logits"))


def takes_probabilities(loss: str | Loss) -> bool:
    """Whether `loss` is a built-in one whose predictions are probabilities."""
    return built_in_name(loss) in (*_HEADS, "kl_divergence") and not takes_logits(loss)


def logits_form(loss: str | Loss, head: Callable[..., Any] | None) -> Loss | None:
    """`loss` as a function of the input of the activation `head`, or None if it has no such form.

    That form stays exact where the activation saturates.
    """
    name = built_in_name(loss)
    if name == "categorical_cross_entropy" and head is activations.log_softmax:
        return functools.partial(get(loss), from_logits=True)  # Log-probabilities are logits too.
    if name not in _HEADS or head is not _HEADS[name]:
        return None
    if takes_logits(loss):
        raise applied_twice(name_of(head), name)
    return functools.partial(get(loss), from_logits=True)


def missing_head(loss: str | Loss) -> str | None:
    """The activation that raw scores need before `loss` can take them, if they need one."""
    name = built_in_name(loss)
    return name_of(_HEADS[name]) if name in _HEADS and not takes_logits(loss) else None


def logits_head(loss: str | Loss | None) -> activations.Activation | None:
    """The sigmoid or softmax that `loss` applies itself, if it takes logits."""
    return _HEADS[name_of(loss)] if loss is not None and takes_logits(loss) else None


def mean_and_weight(
    loss: str | Loss, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> tuple[Tensor, Tensor]:
    """A batch's loss, and the float64 weight by which it counts in the mean of many batches.

    A user's function may return the batch's mean, or a value for each example.
    """
    function, is_built_in = get(loss), built_in_name(loss) is not None
    if is_ctc(loss):
        function, y_true, y_pred = ctc.with_lengths(function, y_true, y_pred)
    else:
        y_true, y_pred, sample_weight = by_step(y_true, y_pred, sample_weight, is_built_in)
    if not is_built_in:
        return _users_mean_and_weight(function, y_true, y_pred, sample_weight)
    weighting = {} if sample_weight is None else {"sample_weight": sample_weight}
    value = function(y_true, y_pred, **weighting)
    weight = function(y_true, y_pred, reduction="weight", **weighting)
    if value.ndim:
        value = ratio(ops.sum(value), ops.astype(weight, value.dtype))
    return value, weight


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
