"""Areas under the ROC and precision-recall curves.

An exact area needs every score, but a compiled loop's state has a fixed size. So the state keeps
the first scores themselves, and a histogram of all. The result is exact while the scores fit.
"""

from collections.abc import Callable
from typing import Any

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.errors import ArgumentError
from ranvier.core.frozen import Frozen
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn.checks import is_integer
from ranvier.nn.metrics.correctness import is_binary
from ranvier.nn.metrics.metric import Metric, as_rows, by_column, mean_or_nan
from ranvier.nn.targets import binary_paired, class_indices, class_scores, one_hot, ratio

# The sizes for one column. Several columns share them, down to the least.
_KEPT, _BINS, _LEAST = 32_768, 16_384, 1_024
# Probabilities are binned by their log-odds, which resolve both ends as well as the middle.
_EDGE = 1e-7
_SPAN = 20.0


def _roc_area(positives: Tensor, negatives: Tensor, is_last: Tensor) -> Tensor:
    found, alarms = _running(positives), _running(negatives)
    found_before, alarms_before = _before_tie(found, is_last), _before_tie(alarms, is_last)
    trapezoids = ops.where(is_last, (alarms - alarms_before) * (found + found_before) / 2, 0)
    return mean_or_nan(ops.sum(trapezoids, axis=0), found[-1] * alarms[-1])


def _precision_area(positives: Tensor, negatives: Tensor, is_last: Tensor) -> Tensor:
    found = _running(positives)
    precision = ratio(found, found + _running(negatives))
    steps = ops.where(is_last, (found - _before_tie(found, is_last)) * precision, 0)
    return mean_or_nan(ops.sum(steps, axis=0), found[-1])


def _running(weights: Tensor) -> Tensor:
    return ops.cumulative_sum(ops.astype(weights, dtypes.float64), axis=0)


def _before_tie(running: Tensor, is_last: Tensor) -> Tensor:
    """For each row, the running sum at the end of the previous run of equal scores."""
    at_ends = ops.cumulative_max(ops.where(is_last, running, 0), axis=0)
    return ops.concat([ops.zeros_like(at_ends[:1]), at_ends[:-1]], axis=0)


# Each takes (rows, columns) weights by falling score, and the last row of each run of equal scores.
_AREAS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "auc": _roc_area,
    "average_precision": _precision_area,
}
NAMES = tuple(_AREAS)


class Ranking(Metric, Frozen):
    mode = "max"
    wants_probabilities = True

    name: str
    multilabel: bool = False
    exact_up_to: int | None = None

    def __post_init__(self) -> None:
        if not (
            self.exact_up_to is None or (is_integer(self.exact_up_to) and self.exact_up_to > 0)
        ):
            raise ArgumentError(f"exact_up_to is a number of examples, not {self.exact_up_to!r}.")

    def init(self) -> Tree:
        single, double = (ops.zeros((), dtype=dtype) for dtype in (dtypes.float32, dtypes.float64))
        return {
            "count": ops.zeros((), dtype=dtypes.int64),
            "has_nan": ops.zeros((), dtype=dtypes.bool_),
            "scores": single,
            "signed_weights": single,
            "histogram": double,
        }

    def update(self, state: Tree, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tree:
        scores, signed = self._columns(y_true, y_pred, sample_weight)
        rows, columns = scores.shape
        kept = self.exact_up_to or max(_KEPT // columns, _LEAST)
        # Whatever does not fit goes to one spare row.
        places = ops.minimum(state["count"] + ops.arange(rows), kept)

        def keep(old: Tensor, new: Tensor) -> Tensor:
            store = ops.broadcast_to(ops.astype(old, scores.dtype), (kept + 1, columns))
            return store.at[places].set(
                ops.where(places[:, None] < kept, ops.astype(new, scores.dtype), 0)
            )

        bins = max(_BINS // columns, _LEAST)
        histogram = ops.broadcast_to(state["histogram"], (2, bins, columns))
        cells = (ops.astype(signed < 0, dtypes.int64), _bin(scores, bins), ops.arange(columns))
        return {
            "count": state["count"] + rows,
            "has_nan": state["has_nan"] | ops.any(ops.isnan(scores) & (signed != 0)),
            "scores": keep(state["scores"], scores),
            "signed_weights": keep(state["signed_weights"], signed),
            "histogram": histogram.at[cells].add(ops.abs(signed)),
        }

    def result(self, state: Tree) -> Tensor:
        histogram = state["histogram"]
        if not histogram.ndim:
            return ops.full((), float("nan"), dtype=dtypes.float64)
        every_bin = ops.ones(histogram.shape[1:], dtype=dtypes.bool_)
        binned = _mean_of_defined(_AREAS[self.name](histogram[0], histogram[1], every_bin))
        exact = self._exact(state["scores"], state["signed_weights"])
        area = ops.where(state["count"] < state["scores"].shape[0], exact, binned)
        return ops.where(state["has_nan"], float("nan"), area)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        scores, signed = self._columns(y_true, y_pred, sample_weight)
        if not scores.size:
            return self.result(self.init())
        has_nan = ops.any(ops.isnan(scores) & (signed != 0))
        return ops.where(has_nan, float("nan"), self._exact(scores, signed))

    def _exact(self, scores: Tensor, signed: Tensor) -> Tensor:
        order = ops.argsort(scores, axis=0, descending=True)
        scores, signed = (ops.take_along_axis(x, order, axis=0) for x in (scores, signed))
        bottom = ops.ones((1, scores.shape[1]), dtype=dtypes.bool_)
        is_last = ops.concat([scores[:-1] != scores[1:], bottom], axis=0)
        areas = _AREAS[self.name](ops.maximum(signed, 0), ops.maximum(-signed, 0), is_last)
        return _mean_of_defined(areas)

    def _columns(self, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor]:
        """`(examples, columns)` scores and weights. A negative example's weight is negative."""
        if is_binary(y_pred, self.multilabel):
            true, scores = binary_paired(y_true, y_pred)
            actual = true > 0.5
        else:
            scores = class_scores(y_pred)
            actual = one_hot(class_indices(y_true, scores), scores.shape[-1], dtypes.bool_)
            if scores.shape[-1] == 2:
                actual, scores = actual[..., 1:], scores[..., 1:]
        scores, weights = by_column(scores, sample_weight)
        return scores, ops.where(as_rows(actual), weights, -weights)


def _bin(scores: Tensor, bins: int) -> Tensor:
    """Bin 0 has the highest scores. Scores beyond 0 and 1 keep their order in the outer bins."""
    wide = ops.astype(
        ops.where(ops.isnan(scores), 0, ops.clip(scores, -1e30, 1e30)), dtypes.float64
    )
    held = ops.clip(wide, _EDGE, 1 - _EDGE)
    beyond = wide - held
    level = ops.log(held / (1 - held)) + 3.5 * beyond / (1 + ops.abs(beyond))
    return ops.astype((_SPAN - level) * (bins / (2 * _SPAN)), dtypes.int64)


def _mean_of_defined(areas: Tensor) -> Tensor:
    defined = ~ops.isnan(areas)
    count = ops.sum(ops.astype(defined, dtypes.float64))
    return mean_or_nan(ops.sum(ops.where(defined, areas, 0)), count)


def auc(
    y_true: Any,
    y_pred: Any,
    *,
    multilabel: bool = False,
    exact_up_to: int | None = None,
    sample_weight: Any = None,
) -> Tensor:
    """The area under the ROC curve: how often a positive outscores a negative. Ties count half.

    With two classes it ranks by class 1. With more it is the mean over the classes, each against
    the rest, that have both positives and negatives; NaN if none has. A call is exact. A loop is
    exact for `exact_up_to` examples (32,768 for one output), and beyond that uses a histogram.

    >>> nn.metrics.auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]).item()
    0.75
    """
    return Ranking("auc", multilabel, exact_up_to)(y_true, y_pred, sample_weight)


def average_precision(
    y_true: Any,
    y_pred: Any,
    *,
    multilabel: bool = False,
    exact_up_to: int | None = None,
    sample_weight: Any = None,
) -> Tensor:
    """The mean, over the positives, of the precision at each one's score. Options as for `auc`.

    >>> nn.metrics.average_precision([0, 1], [0.9, 0.8]).item()
    0.5
    """
    return Ranking("average_precision", multilabel, exact_up_to)(y_true, y_pred, sample_weight)
