"""Metrics from the four counts of a yes-or-no decision, taken for each class against the rest."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.arguments import finite
from ranvier.core.errors import ArgumentError, unknown_name
from ranvier.core.frozen import Frozen
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn.metrics.correctness import is_binary, label_of, yes_or_no
from ranvier.nn.metrics.metric import BuiltIn, as_rows, by_column, nan_if_any, zero_sums
from ranvier.nn.targets import class_indices, class_scores, one_hot, probabilities, ratio

_AVERAGES = ("auto", "binary", "macro", "micro", "weighted")


class _Counts(NamedTuple):
    true_positives: Tensor
    true_negatives: Tensor
    false_positives: Tensor
    false_negatives: Tensor


def _share(part: Tensor, rest: Tensor) -> Tensor:
    return ratio(part, part + rest)


_RATES: dict[str, Callable[[_Counts], Tensor]] = {
    "precision": lambda n: _share(n.true_positives, n.false_positives),
    "recall": lambda n: _share(n.true_positives, n.false_negatives),
    "sensitivity": lambda n: _share(n.true_positives, n.false_negatives),
    "specificity": lambda n: _share(n.true_negatives, n.false_positives),
    "f1": lambda n: _share(2 * n.true_positives, n.false_positives + n.false_negatives),
}
NAMES = (*_RATES, *_Counts._fields)


class Confusion(BuiltIn, Frozen):
    wants_probabilities = True

    name: str
    threshold: float | None = None
    average: str = "auto"
    multilabel: bool = False
    soft_labels: bool = False

    def __post_init__(self) -> None:
        if self.threshold is not None:
            finite("threshold", self.threshold)
        if self.average not in _AVERAGES:
            raise unknown_name("average", self.average, _AVERAGES)
        object.__setattr__(self, "mode", "min" if self.name.startswith("false") else "max")

    def init(self) -> Tree:
        return zero_sums(*_Counts._fields)

    def update(self, state: Tree, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tree:
        actual, predicted = self._decisions(y_true, y_pred, sample_weight)
        yes, weights = by_column(actual, sample_weight)
        said = as_rows(predicted)
        cases = _Counts(yes & said, ~yes & ~said, ~yes & said, yes & ~said)
        spoiled = nan_if_any(sample_weight, y_true, y_pred)
        return {
            name: state[name] + ops.sum(ops.where(case, weights, 0), axis=0) + spoiled
            for name, case in cases._asdict().items()
        }

    def result(self, state: Tree) -> Tensor:
        counts = _Counts(**state)
        if self.name not in _RATES:
            return ops.sum(state[self.name])
        rate = _RATES[self.name]
        if self.average == "micro":
            return rate(_Counts(*map(ops.sum, counts)))
        weights = counts.true_positives + counts.false_negatives
        if self.average != "weighted":
            # As in scikit-learn, a class that is neither present nor predicted does not count.
            seen = weights + counts.false_positives > 0
            weights = ops.astype(seen | (self.multilabel or weights.size == 1), dtypes.float64)
        return ratio(ops.sum(rate(counts) * weights), ops.sum(weights))

    def _decisions(self, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor]:
        """What is so and what is predicted, with a column for each class that counts."""
        if is_binary(y_pred, self.multilabel):
            actual, predicted = yes_or_no(
                self.name, y_true, y_pred, sample_weight, self.threshold, self.soft_labels
            )
            has_two_classes = predicted.shape[-1] == 1
        else:
            scores = class_scores(y_pred, sample_weight)
            labels = class_indices(y_true, scores, sample_weight, label_of(self.name))
            classes = scores.shape[-1]
            has_two_classes = classes == 2
            if has_two_classes:
                actual = (labels == 1)[..., None]
                predicted = self._second_wins(scores, sample_weight)[..., None]
            else:
                actual = one_hot(labels, classes, dtypes.bool_)
                predicted = one_hot(ops.argmax(scores, axis=-1), classes, dtypes.bool_)
        if self.average == "binary" and not has_two_classes:
            raise ArgumentError(
                f"average='binary' needs two classes, but there are {actual.shape[-1]} outputs. "
                "Use 'macro', 'micro' or 'weighted'."
            )
        if has_two_classes and self.average not in ("auto", "binary"):
            actual, predicted = (ops.concat([~x, x], axis=-1) for x in (actual, predicted))
        return actual, predicted

    def _second_wins(self, scores: Tensor, sample_weight: Any) -> Tensor:
        if self.threshold is None or self.threshold == 0.5:  # This holds for raw scores too.
            return scores[..., 1] > scores[..., 0]
        taker = f"With a threshold for two classes, the metric {self.name}"
        scores = probabilities(scores, sample_weight, taker, "End the model in softmax.")
        return scores[..., 1] * (1 - self.threshold) > scores[..., 0] * self.threshold


def _rate_function(name: str, summary: str, example: str) -> Callable[..., Tensor]:
    def metric(
        y_true: Any,
        y_pred: Any,
        *,
        threshold: float | None = None,
        average: str = "auto",
        multilabel: bool = False,
        soft_labels: bool = False,
        sample_weight: Any = None,
    ) -> Tensor:
        return Confusion(name, threshold, average, multilabel, soft_labels)(
            y_true, y_pred, sample_weight
        )

    details = """It is 0 where there is nothing to divide by. With one output or two classes,
    class 1 is predicted above `threshold`. With more, the highest score is, or with `multilabel`
    each output above `threshold`. `average` is scikit-learn's "binary", "macro", "micro" or
    "weighted"; "auto" is "binary" for two classes and "macro" for more. `soft_labels` is as for
    `accuracy`."""
    return _documented(metric, name, f"{summary}\n\n    {details}", example)


def _count_function(name: str, summary: str, example: str) -> Callable[..., Tensor]:
    def metric(
        y_true: Any,
        y_pred: Any,
        *,
        threshold: float | None = None,
        multilabel: bool = False,
        soft_labels: bool = False,
        sample_weight: Any = None,
    ) -> Tensor:
        return Confusion(name, threshold, "auto", multilabel, soft_labels)(
            y_true, y_pred, sample_weight
        )

    details = "Predictions are read as for `precision`. Beyond two classes, it sums over them."
    return _documented(metric, name, f"{summary}\n\n    {details}", example)


def _documented(
    metric: Callable[..., Tensor], name: str, text: str, example: str
) -> Callable[..., Tensor]:
    metric.__name__ = metric.__qualname__ = name
    call = f"nn.metrics.{name}([1, 1, 1, 1, 0], [0.9, 0.2, 0.3, 0.1, 0.4]).item()"
    metric.__doc__ = f"{text}\n\n    >>> {call}\n    {example}\n    "
    return metric


precision = _rate_function("precision", "The share of predicted positives that are right.", "1.0")
recall = _rate_function("recall", "The share of positives that are found.", "0.25")
sensitivity = _rate_function("sensitivity", "`recall`, under its name in medicine.", "0.25")
specificity = _rate_function("specificity", "The share of negatives that are predicted so.", "1.0")
f1 = _rate_function("f1", "The harmonic mean of precision and recall.", "0.4")
true_positives = _count_function("true_positives", "How many positives are found.", "1.0")
true_negatives = _count_function("true_negatives", "How many negatives are predicted so.", "1.0")
false_positives = _count_function("false_positives", "How many negatives raise an alarm.", "0.0")
false_negatives = _count_function("false_negatives", "How many positives are missed.", "3.0")
