"""Losses on real-valued targets."""

from typing import Any

from ranvier import ops
from ranvier.core.arguments import finite
from ranvier.core.errors import ArgumentError
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.nn.losses.reduction import EPSILON, Reduction, reduce_examples, reduce_outputs
from ranvier.nn.targets import matched, paired, ratio
from ranvier.transforms import stop_gradient

_LOG_2 = 0.6931471805599453


def mean_squared_error(
    y_true: Any, y_pred: Any, reduction: Reduction = "mean", *, sample_weight: Any = None
) -> Tensor:
    """The mean of `(y_pred - y_true) ** 2`.

    >>> nn.losses.mean_squared_error([1, 2, 4], [[1.0], [2.0], [4.0]]).item()
    0.0
    """
    error = _error(y_true, y_pred, sample_weight)
    return reduce_outputs(error * error, reduction, sample_weight)


def mean_absolute_error(
    y_true: Any, y_pred: Any, reduction: Reduction = "mean", *, sample_weight: Any = None
) -> Tensor:
    """The mean of `|y_pred - y_true|`. The gradient of an exact prediction is 0.

    >>> nn.losses.mean_absolute_error([1.0, 2.0], [2.0, 0.0]).item()
    1.5
    """
    error = _error(y_true, y_pred, sample_weight)
    return reduce_outputs(error * ops.sign(error), reduction, sample_weight)


def huber(
    y_true: Any,
    y_pred: Any,
    reduction: Reduction = "mean",
    *,
    delta: float = 1.0,
    sample_weight: Any = None,
) -> Tensor:
    """Half the squared error up to `delta`, and a line of slope `delta` beyond it.

    >>> nn.losses.huber([0.0, 0.0], [0.5, 3.0], "none").tolist()
    [0.125, 2.5]
    """
    if finite("huber's delta", delta) <= 0:
        raise ArgumentError(f"huber's delta must be above 0, but got {delta!r}.")
    error = _error(y_true, y_pred, sample_weight)
    held = ops.clip(error, -delta, delta)
    return reduce_outputs(held * (error - held * 0.5), reduction, sample_weight)


def log_cosh(
    y_true: Any, y_pred: Any, reduction: Reduction = "mean", *, sample_weight: Any = None
) -> Tensor:
    """The mean of `log(cosh(y_pred - y_true))`, accurate for tiny errors and for huge ones.

    >>> round(nn.losses.log_cosh([0.0], [1000.0]).item(), 2)
    999.31
    """
    error = _error(y_true, y_pred, sample_weight)
    size = ops.abs(error)
    small = size < 1
    # cosh(x) - 1 is t * t / (2 * (t + 1)) for t = expm1(x), in which nothing cancels.
    grown = ops.expm1(ops.where(small, error, 0))
    near = ops.log1p(grown * grown / (2 * (grown + 1)))
    far = size + (ops.log1p(ops.exp(size * -2)) - _LOG_2)
    return reduce_outputs(ops.where(small, near, far), reduction, sample_weight)


def poisson(
    y_true: Any, y_pred: Any, reduction: Reduction = "mean", *, sample_weight: Any = None
) -> Tensor:
    """The mean of `y_pred - y_true * log(y_pred + 1e-7)`, for counts and predicted rates.

    >>> nn.losses.poisson([0], [2.0]).item()
    2.0
    """
    true, pred = paired(y_true, y_pred, sample_weight)
    return reduce_outputs(pred - true * ops.log(pred + EPSILON), reduction, sample_weight)


def cosine_similarity(
    y_true: Any, y_pred: Any, reduction: Reduction = "mean", *, sample_weight: Any = None
) -> Tensor:
    """Minus the cosine of the angle between vectors on the last axis, as in Keras: -1 is best.

    A zero vector gives 0.

    >>> nn.losses.cosine_similarity([[2.0, 0.0]], [[5.0, 0.0]]).item()
    -1.0
    """
    pred = to_full_precision(y_pred)
    true = ops.asarray(matched(y_true, y_pred, sample_weight))
    if true.ndim == pred.ndim == 1:  # One pair of vectors, not a batch of numbers.
        return cosine_similarity(true[None], pred[None], reduction, sample_weight=sample_weight)
    true, pred = paired(true, pred, sample_weight)
    return reduce_examples(-ops.sum(_unit(true) * _unit(pred), axis=-1), reduction, sample_weight)


def _error(y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
    true, pred = paired(y_true, y_pred, sample_weight)
    return pred - true


def _unit(x: Tensor) -> Tensor:
    # Scaled first, so that the squares neither overflow nor vanish.
    x = ratio(x, ops.max(ops.abs(stop_gradient(x)), axis=-1, keepdims=True))
    squares = ops.sum(x * x, axis=-1, keepdims=True)
    return x / ops.sqrt(ops.where(squares == 0, 1, squares))
