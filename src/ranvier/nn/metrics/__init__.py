"""Metrics: `f(y_true, y_pred, *, sample_weight=None)` gives a float64 scalar, as scikit-learn does.

In a loop each is that of the whole epoch, whatever the batches. Set options with
`functools.partial`.
"""

from ranvier.core import exports
from ranvier.nn.metrics import metric
from ranvier.nn.metrics.confusion import f1 as f1
from ranvier.nn.metrics.confusion import false_negatives as false_negatives
from ranvier.nn.metrics.confusion import false_positives as false_positives
from ranvier.nn.metrics.confusion import precision as precision
from ranvier.nn.metrics.confusion import recall as recall
from ranvier.nn.metrics.confusion import sensitivity as sensitivity
from ranvier.nn.metrics.confusion import specificity as specificity
from ranvier.nn.metrics.confusion import true_negatives as true_negatives
from ranvier.nn.metrics.confusion import true_positives as true_positives
from ranvier.nn.metrics.correctness import accuracy as accuracy
from ranvier.nn.metrics.correctness import top_k_categorical_accuracy as top_k_categorical_accuracy
from ranvier.nn.metrics.ranking import auc as auc
from ranvier.nn.metrics.ranking import average_precision as average_precision
from ranvier.nn.metrics.regression import mean_absolute_error as mean_absolute_error
from ranvier.nn.metrics.regression import r2 as r2
from ranvier.nn.metrics.regression import root_mean_squared_error as root_mean_squared_error
from ranvier.nn.metrics.selection import get as get

exports.publish(globals(), pickled=[metric.BuiltIn])

# Public as nn.Metric.
from ranvier.nn.metrics.metric import Metric as Metric
