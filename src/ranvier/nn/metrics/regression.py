"""Metrics for real-valued targets. Several outputs are scored one by one, then averaged."""

from typing import Any

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.frozen import Frozen
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn.metrics.metric import (
    BuiltIn,
    WeightedMean,
    as_rows,
    by_column,
    weighted_sums,
    zero_sums,
)
from ranvier.nn.sample_weights import zero_where_absent
from ranvier.nn.targets import aligned, ratio


class MeanAbsoluteError(WeightedMean, Frozen):
    name = "mean_absolute_error"
    mode = "min"
    wants_probabilities = True

    def _sums(self, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor]:
        return weighted_sums(
            ops.abs(_targets_and_errors(y_true, y_pred, sample_weight)[1]), sample_weight
        )


class RootMeanSquaredError(WeightedMean, Frozen):
    name = "root_mean_squared_error"
    mode = "min"
    wants_probabilities = True

    def _sums(self, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor]:
        errors, weights = by_column(
            _targets_and_errors(y_true, y_pred, sample_weight)[1], sample_weight
        )
        return ops.sum(weights * errors * errors, axis=0), ops.sum(weights, axis=0)

    def result(self, state: Tree) -> Tensor:
        return ops.mean(ops.sqrt(super().result(state)))


class R2(BuiltIn, Frozen):
    name = "r2"
    mode = "max"
    wants_probabilities = True

    def init(self) -> Tree:
        return zero_sums("weight", "mean", "spread", "residual")

    def update(self, state: Tree, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tree:
        targets, errors = _targets_and_errors(y_true, y_pred, sample_weight)
        errors, weights = by_column(errors, sample_weight)
        targets = as_rows(targets)
        weight = state["weight"] + ops.sum(weights, axis=0)
        # Welford's update, a batch at a time: sums of raw squares would cancel for targets far
        # from 0. Until there is a mean, any present target serves as the point to measure from.
        origin = state["mean"]
        if targets.shape[0]:
            first = ops.take_along_axis(targets, ops.argmax(weights, axis=0, keepdims=True), axis=0)
            origin = ops.where(state["weight"] == 0, first[0], origin)
        offsets = targets - origin
        shift = ratio(ops.sum(weights * offsets, axis=0), weight)
        added = ops.sum(weights * ops.square(offsets - shift), axis=0)
        return {
            "weight": weight,
            "mean": origin + shift,
            "spread": state["spread"] + state["weight"] * shift * shift + added,
            "residual": state["residual"] + ops.sum(weights * errors * errors, axis=0),
        }

    def result(self, state: Tree) -> Tensor:
        residual, spread = state["residual"], state["spread"]
        flat_score = ops.astype(residual == 0, dtypes.float64)
        scores = ops.where(spread == 0, flat_score, 1 - ratio(residual, spread))
        return ops.mean(ops.where(state["weight"] == 0, float("nan"), scores))


def _targets_and_errors(y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor]:
    true, pred = (
        zero_where_absent(ops.astype(x, dtypes.float64), sample_weight)
        for x in aligned(y_true, y_pred)
    )
    return true, pred - true


def mean_absolute_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Tensor:
    """The mean of `|y_pred - y_true|`.

    >>> nn.metrics.mean_absolute_error([1, 2], [[2.0], [0.0]]).item()
    1.5
    """
    return MeanAbsoluteError()(y_true, y_pred, sample_weight)


def root_mean_squared_error(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Tensor:
    """The root of the mean squared error, for each output and then averaged, as in scikit-learn.

    >>> nn.metrics.root_mean_squared_error([0, 0], [1.0, 7.0]).item()
    5.0
    """
    return RootMeanSquaredError()(y_true, y_pred, sample_weight)


def r2(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Tensor:
    """The share of the targets' variance that the predictions explain, averaged over the outputs.

    Constant targets give 1 if they are met exactly, and else 0, as in scikit-learn.

    >>> nn.metrics.r2([0, 2], [0.5, 1.5]).item()
    0.75
    """
    return R2()(y_true, y_pred, sample_weight)
