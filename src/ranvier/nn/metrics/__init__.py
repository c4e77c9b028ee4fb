"""Metrics: `f(y_true, y_pred, *, sample_weight=None)` gives a float64 scalar, as scikit-learn does.

In a loop each is that of the whole epoch, whatever the batches. Set options with
`functools.partial`.
"""

from ranvier.nn.metrics.confusion import (
    f1,
    false_negatives,
    false_positives,
    precision,
    recall,
    sensitivity,
    specificity,
    true_negatives,
    true_positives,
)
from ranvier.nn.metrics.correctness import accuracy, top_k_categorical_accuracy
from ranvier.nn.metrics.metric import Metric as Metric  # Public as nn.Metric.
from ranvier.nn.metrics.ranking import auc, average_precision
from ranvier.nn.metrics.regression import mean_absolute_error, r2, root_mean_squared_error
from ranvier.nn.metrics.selection import get

__all__ = [
    "accuracy",
    "auc",
    "average_precision",
    "f1",
    "false_negatives",
    "false_positives",
    "get",
    "mean_absolute_error",
    "precision",
    "r2",
    "recall",
    "root_mean_squared_error",
    "sensitivity",
    "specificity",
    "top_k_categorical_accuracy",
    "true_negatives",
    "true_positives",
]
