"""How often a classifier is right."""

from typing import Any

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.arguments import finite
from ranvier.core.errors import ArgumentError
from ranvier.core.frozen import Frozen
from ranvier.core.primitives import provided
from ranvier.core.tensor import Tensor
from ranvier.nn.checks import is_integer
from ranvier.nn.metrics.metric import WeightedMean, nan_if_any, weighted_sums
from ranvier.nn.sample_weights import zero_where_absent
from ranvier.nn.targets import binary_paired, class_indices, class_scores, one_hot, probabilities


def is_binary(y_pred: Any, multilabel: bool) -> bool:
    """Whether each prediction is a yes or no of its own, and not one class's share."""
    shape = ops.asarray(y_pred).shape
    return multilabel or len(shape) < 2 or shape[-1] == 1


def label_of(metric: str) -> str:
    """What an error calls a label that is out of range, which is often a regression's target."""
    return f"metric {metric} is for classes (for a regression, use r2 or a loss), and the label"


def positives(metric: str, true: Tensor, sample_weight: Any, soft_labels: bool) -> Tensor:
    """Which binary labels are a yes. Only `soft_labels` may lie between 0 and 1."""
    if soft_labels:
        return true > 0.5
    message = (
        f"The metric {metric} is for classes, but some targets lie between 0 and 1. For a "
        "regression, use r2 or a loss. If they are soft labels, which are a yes above 0.5, pass "
        "soft_labels=True, with functools.partial in a loop."
    )
    is_fraction = zero_where_absent((true > 0) & (true < 1), sample_weight)
    return provided(~ops.any(is_fraction), true > 0.5, message)


def yes_or_no(
    metric: str,
    y_true: Any,
    y_pred: Any,
    sample_weight: Any,
    threshold: float | None,
    soft_labels: bool,
) -> tuple[Tensor, Tensor]:
    """What is so and what is predicted. With no `threshold`, predictions must be probabilities."""
    true, pred = binary_paired(y_true, y_pred, sample_weight, label_of(metric))
    actual = positives(metric, true, sample_weight, soft_labels)
    if threshold is not None:
        return actual, pred > threshold
    remedy = "Say where they part, with functools.partial: threshold=0 for logits."
    return actual, probabilities(pred, sample_weight, f"The metric {metric}", remedy) > 0.5


class Accuracy(WeightedMean, Frozen):
    name = "accuracy"
    mode = "max"
    wants_probabilities = True

    threshold: float | None = None
    multilabel: bool = False
    soft_labels: bool = False

    def __post_init__(self) -> None:
        if self.threshold is not None:
            finite("threshold", self.threshold)

    def _sums(self, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor]:
        if is_binary(y_pred, self.multilabel):
            actual, predicted = yes_or_no(
                self.name, y_true, y_pred, sample_weight, self.threshold, self.soft_labels
            )
        else:
            scores = class_scores(y_pred, sample_weight)
            actual = class_indices(y_true, scores, sample_weight, label_of(self.name))
            predicted = ops.argmax(scores, axis=-1)
        total, weight = weighted_sums(predicted == actual, sample_weight)
        return total + nan_if_any(sample_weight, y_true, y_pred), weight


class TopK(WeightedMean, Frozen):
    name = "top_k_categorical_accuracy"
    mode = "max"

    k: int = 5

    def __post_init__(self) -> None:
        if not (is_integer(self.k) and self.k >= 1):
            raise ArgumentError(f"k must be an integer of at least 1, but got {self.k!r}.")

    def _sums(self, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor]:
        scores = class_scores(y_pred, sample_weight)
        labels = class_indices(y_true, scores, sample_weight, label_of(self.name))
        classes = scores.shape[-1]
        is_label = one_hot(labels, classes, dtypes.bool_)
        own = ops.sum(ops.where(is_label, scores, 0), axis=-1, keepdims=True)
        # Counting the classes that do not beat the label needs no sort.
        beaten = (scores < own) | ((scores == own) & (ops.arange(classes) <= labels[..., None]))
        right = ops.sum(ops.astype(beaten, dtypes.int64), axis=-1) > max(classes - self.k, 0)
        total, weight = weighted_sums(right, sample_weight)
        return total + nan_if_any(sample_weight, y_true, y_pred), weight


def accuracy(
    y_true: Any,
    y_pred: Any,
    *,
    threshold: float | None = None,
    multilabel: bool = False,
    soft_labels: bool = False,
    sample_weight: Any = None,
) -> Tensor:
    """The share of examples whose highest score is at the label, a class index or a one-hot row.

    A single output is a yes where it is above `threshold`, which for probabilities is 0.5 by
    default. With `multilabel` each output is one, and each counts on its own. Their targets
    are 0 or 1, or with `soft_labels` a yes above 0.5.

    >>> nn.metrics.accuracy([0, 1], [[0.7, 0.2, 0.1], [0.1, 0.1, 0.8]]).item()
    0.5
    """
    return Accuracy(threshold, multilabel, soft_labels)(y_true, y_pred, sample_weight)


def top_k_categorical_accuracy(
    y_true: Any, y_pred: Any, *, k: int = 5, sample_weight: Any = None
) -> Tensor:
    """The share of examples whose label is among the `k` highest of `(..., classes)` scores.

    Of equal scores the later class ranks higher, as in scikit-learn.

    >>> nn.metrics.top_k_categorical_accuracy([1], [[0.7, 0.2, 0.1]], k=2).item()
    1.0
    """
    return TopK(k)(y_true, y_pred, sample_weight)
