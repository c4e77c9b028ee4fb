"""What a training loop asks of a loss, be it a name, a function or a `functools.partial`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ranvier import ops, transforms
from ranvier.core import dtypes, tree
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError, unknown_name
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.nn import activations
from ranvier.nn.losses import cross_entropy, ctc, margin, regression
from ranvier.nn.losses.reduction import reduce_examples
from ranvier.nn.targets import ratio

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


def takes_logits(loss: str | Loss) -> bool:
    """Whether `loss` is a cross-entropy with `from_logits=True`."""
    return built_in_name(loss) in _HEADS and bool(unwrap(get(loss))[1].get("from_logits"))


def logits_form(loss: str | Loss, head: Callable[..., Any] | None) -> Loss | None:
    """`loss` as a function of the input of the activation `head`, or None if it has no such form.

    That form stays exact where the activation saturates.
    """
    name = built_in_name(loss)
    if name not in _HEADS or head is not _HEADS[name]:
        return None
    if takes_logits(loss):
        raise ArgumentError(
            f"The model ends in {name_of(head)}, but {name} has from_logits=True, so it would be "
            "applied twice. Remove the activation, or remove from_logits."
        )
    return functools.partial(get(loss), from_logits=True)


def missing_head(loss: str | Loss) -> str | None:
    """The activation that raw scores need before `loss` can take them, if they need one."""
    name = built_in_name(loss)
    return name_of(_HEADS[name]) if name in _HEADS and not takes_logits(loss) else None


def to_probabilities(loss: str | Loss | None, y_pred: Any) -> Any:
    """`y_pred` after sigmoid or softmax if `loss` takes logits, and otherwise as it is."""
    if loss is None or not takes_logits(loss):
        return y_pred
    return _HEADS[name_of(loss)](to_full_precision(y_pred))


def mean_and_weight(
    loss: str | Loss, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> tuple[Tensor, Tensor]:
    """A batch's loss, and the float64 weight by which it counts in the mean of many batches.

    A user's function may return the batch's mean, or a value for each example.
    """
    function = get(loss)
    weighting = {} if sample_weight is None else {"sample_weight": sample_weight}
    if built_in_name(loss):
        value = function(y_true, y_pred, **weighting)
        weight = function(y_true, y_pred, reduction="weight", **weighting)
        if value.ndim:
            value = ratio(ops.sum(value), ops.astype(weight, value.dtype))
        return value, weight

    rows = ops.asarray(tree.leaves(y_pred)[0]).shape[:1]
    if weighting and _takes_sample_weight(function):
        value = _checked(loss, function(y_true, y_pred, **weighting), rows)
        weight = ops.sum(ops.asarray(sample_weight, dtype=dtypes.float64))
        if value.ndim:
            raise ShapeError(
                f"{name_of(loss)} takes sample_weight, so it must return the weighted mean, "
                f"but it returned shape {value.shape}."
            )
        return value, weight
    values = _checked(loss, function(y_true, y_pred), rows)
    if not values.ndim:
        values = _row_by_row(function, y_true, y_pred) if weighting else values
    if not values.ndim:
        return values, ops.full((), rows[0] if rows else 1, dtype=dtypes.float64)
    return (
        reduce_examples(values, "mean", sample_weight),
        reduce_examples(values, "weight", sample_weight),
    )


def _takes_sample_weight(function: Loss) -> bool:
    try:
        return "sample_weight" in inspect.signature(function).parameters
    except ValueError:  # Some extension types have no signature.
        return False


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


def _row_by_row(function: Loss, y_true: Any, y_pred: Any) -> Tensor:
    """The loss of each example, from a function that only gives a batch's mean."""
    batches_of_one = tree.map(lambda x: ops.asarray(x)[:, None], (y_true, y_pred))
    return to_full_precision(transforms.vmap(function)(*batches_of_one))
