"""Areas under the ROC and precision-recall curves.

An exact area needs every score, but a compiled loop's state has a fixed size. So the state is a
table of scores, and when it is full, examples of one label that are next to each other in rank are
merged. Only the order of the scores counts, so their scale and their offset change nothing.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ranvier import ops, transforms
from ranvier.core import dtypes, tracing, tree
from ranvier.core.errors import ArgumentError
from ranvier.core.frozen import Frozen
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn import activations
from ranvier.nn.checks import is_integer
from ranvier.nn.metrics.correctness import is_binary, label_of, positives
from ranvier.nn.metrics.metric import BuiltIn, Metric, as_rows, by_column, mean_or_nan, nan_if_any
from ranvier.nn.sample_weights import zero_where_absent
from ranvier.nn.targets import (
    binary_paired,
    class_indices,
    class_scores,
    matched,
    one_hot,
    probabilities,
    ratio,
)

# The rows of the table for one column. Several columns need fewer each, down to the least, since
# their errors shrink in the mean.
_ROWS, _LEAST_ROWS = 65_536, 4_096
# Precision turns on the few highest scores, so groups shrink toward the top, over this ratio.
_FINEST = 1e7


class _Table(NamedTuple):
    """`(rows, columns)` entries, each an example or a group of them. Unused ones have no weight."""

    scores: Tensor
    #: Below 0 for negative examples.
    weights: Tensor
    #: The sum of the products of weights, over a group's pairs of positives with unequal scores.
    untied: Tensor

    def ranked(self) -> tuple["_Table", Tensor]:
        """The table by falling score, and whether each row is the last with its score."""
        order = ops.argsort(self.scores, axis=0, descending=True)
        table = _Table(*(ops.take_along_axis(x, order, axis=0) for x in self))
        bottom = ops.ones((1, order.shape[1]), dtype=dtypes.bool_)
        return table, ops.concat([table.scores[:-1] != table.scores[1:], bottom], axis=0)


def _by_tie(values: Tensor, is_last: Tensor) -> tuple[Tensor, Tensor]:
    """At the last row of each run of equal scores, the run's sum, and the sum down to there."""
    running = ops.cumulative_sum(values, axis=0)
    at_ends = ops.cumulative_max(ops.where(is_last, running, 0), axis=0)
    before = ops.concat([ops.zeros_like(at_ends[:1]), at_ends[:-1]], axis=0)
    return ops.where(is_last, running - before, 0), running


def _roc_area(table: _Table, is_last: Tensor) -> Tensor:
    positives, found = _by_tie(ops.maximum(table.weights, 0), is_last)
    negatives, alarms = _by_tie(ops.maximum(-table.weights, 0), is_last)
    return mean_or_nan(ops.sum(negatives * (found - positives / 2), axis=0), found[-1] * alarms[-1])


def _precision_area(table: _Table, is_last: Tensor) -> Tensor:
    positives, found = _by_tie(ops.maximum(table.weights, 0), is_last)
    alarms = ops.cumulative_sum(ops.maximum(-table.weights, 0), axis=0)
    # Taking a group for a tie would credit its higher members with the lower ones.
    credited = found - ratio(_by_tie(table.untied, is_last)[0], positives)
    steps = positives * ratio(credited, credited + alarms)
    return mean_or_nan(ops.sum(steps, axis=0), found[-1])


_AREAS: dict[str, Callable[[_Table, Tensor], Tensor]] = {
    "auc": _roc_area,
    "average_precision": _precision_area,
}
NAMES = tuple(_AREAS)


def _merged(table: _Table, groups: int) -> _Table:
    """`table` with `groups` rows for its positives, then as many for its negatives."""
    table, is_last = table.ranked()
    halves = [_merged_label(table, is_last, sign, groups) for sign in (1, -1)]
    return _Table(*(ops.concat(parts, axis=0) for parts in zip(*halves, strict=True)))


def _merged_label(table: _Table, is_last: Tensor, sign: int, groups: int) -> _Table:
    # A run of equal scores moves as one, so a common score keeps a group to itself.
    weights, running = _by_tie(ops.maximum(sign * table.weights, 0), is_last)
    middles = running - weights / 2
    share = ratio(middles, running[-1])
    level = (share + ops.log1p(share * _FINEST) / math.log1p(_FINEST)) / 2
    group = ops.clip(ops.astype(level * groups, dtypes.int64), 0, groups - 1)
    places = (group, ops.arange(group.shape[1]))
    zeros = ops.zeros((groups, group.shape[1]), dtype=dtypes.float64)
    total = zeros.at[places].add(weights)
    # The median stands for the group: a score that did occur, on whatever scale.
    center = ratio(zeros.at[places].add(weights * middles), total)
    # Of two middle members, groups take the higher and the lower in turn, or all would drift.
    center += total * (ops.arange(groups, dtype=dtypes.float64)[:, None] % 2 - 0.5) * 1e-6
    starts_above = (weights > 0) & (running - weights <= center[places])
    # The last of those in a group wins. All other rows go to a spare one.
    slots = ops.zeros((groups + 1, group.shape[1]), dtype=table.scores.dtype)
    scores = slots.at[ops.where(starts_above, group, groups), places[1]].set(table.scores)[:-1]
    if sign < 0:
        return _Table(scores, -total, zeros)
    tied = weights * weights / 2 - _by_tie(table.untied, is_last)[0]
    return _Table(scores, total, ops.maximum(total * total / 2 - zeros.at[places].add(tied), 0))


class Ranking(BuiltIn, Frozen):
    mode = "max"

    name: str
    multilabel: bool = False
    exact_up_to: int | None = None
    from_logits: bool | None = None
    soft_labels: bool = False

    def __post_init__(self) -> None:
        if not (
            self.exact_up_to is None or (is_integer(self.exact_up_to) and self.exact_up_to > 0)
        ):
            raise ArgumentError(f"exact_up_to is a number of examples, not {self.exact_up_to!r}.")

    def on_logits(self, head: Callable[..., Tensor]) -> Metric:
        # Probabilities would round the large logits to ties.
        multilabel = self.multilabel or head is activations.sigmoid
        return dataclasses.replace(self, multilabel=multilabel, from_logits=True)

    def init(self) -> Tree:
        single, double = (ops.zeros((), dtype=dtype) for dtype in (dtypes.float32, dtypes.float64))
        table = _Table(single, double, double)
        return {"table": table, "used": ops.zeros((), dtype=dtypes.int64), "spoiler": double}

    def update(self, state: Tree, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tree:
        batch = self._entries(y_true, y_pred, sample_weight)
        rows, columns = batch.scores.shape
        room = max(self.exact_up_to or 0, int(_ROWS / math.sqrt(columns)), _LEAST_ROWS)

        def widened(old: Tensor, new: Tensor) -> Tensor:
            return ops.broadcast_to(ops.astype(old, new.dtype), (room, columns))

        def append(table: _Table, used: Tensor) -> tuple[_Table, Tensor]:
            places = used + ops.arange(rows)
            return tree.map(lambda old, new: old.at[places].set(new), table, batch), used + rows

        def merge(table: _Table, used: Tensor) -> tuple[_Table, Tensor]:
            groups = _merged(
                tree.map(lambda *both: ops.concat(both, axis=0), table, batch), room // 3
            )
            kept = len(groups.scores)
            padded = tree.map(lambda x: ops.pad(x, ((0, room - kept), (0, 0))), groups)
            return padded, ops.full_like(used, kept)

        table, used = tree.map(widened, state["table"], batch), state["used"]
        if rows <= room and tracing.is_tracing():
            table, used = transforms.cond(used + rows <= room, append, merge, table, used)
        else:  # Tracing `merge` would take far longer than appending.
            table, used = (append if rows <= room and used + rows <= room else merge)(table, used)
        spoiled = state["spoiler"] + nan_if_any(sample_weight, y_true, y_pred)
        return {"table": table, "used": used, "spoiler": spoiled}

    def result(self, state: Tree) -> Tensor:
        table = state["table"]
        if not table.scores.ndim:
            return self._area(table)
        # A loop asks after every call, and sorting is most of the cost, so unused rows are spared.
        few = len(table.scores) // 4
        area = transforms.cond(
            state["used"] <= few,
            lambda table: self._area(tree.map(lambda x: x[:few], table)),
            self._area,
            table,
        )
        return ops.add(area, state["spoiler"])

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        y_true = matched(y_true, y_pred, sample_weight)
        area = self._area(self._entries(y_true, y_pred, sample_weight))
        return area + nan_if_any(sample_weight, y_true, y_pred)

    def _area(self, table: _Table) -> Tensor:
        if not table.scores.ndim or not table.scores.size:
            return ops.full((), math.nan, dtype=dtypes.float64)
        areas = _AREAS[self.name](*table.ranked())
        defined = ~ops.isnan(areas)
        count = ops.sum(ops.astype(defined, dtypes.float64))
        return mean_or_nan(ops.sum(ops.where(defined, areas, 0)), count)

    def _entries(self, y_true: Any, y_pred: Any, sample_weight: Any) -> _Table:
        """A row for each example, and a column for each class that counts."""
        if is_binary(y_pred, self.multilabel):
            true, scores = binary_paired(y_true, y_pred, sample_weight, label_of(self.name))
            actual = positives(self.name, true, sample_weight, self.soft_labels)
        else:
            scores = class_scores(y_pred, sample_weight)
            labels = class_indices(y_true, scores, sample_weight, label_of(self.name))
            actual = one_hot(labels, scores.shape[-1], dtypes.bool_)
            if self.from_logits is None:
                remedy = (
                    "Pass from_logits=True for logits, or False to rank the scores as they are."
                )
                scores = probabilities(scores, sample_weight, f"The metric {self.name}", remedy)
            elif self.from_logits:
                scores = _log_odds(scores)
            if scores.shape[-1] == 2:
                actual, scores = actual[..., 1:], scores[..., 1:]
        scores, weights = by_column(zero_where_absent(scores, sample_weight), sample_weight)
        return _Table(
            scores, ops.where(as_rows(actual), weights, -weights), ops.zeros_like(weights)
        )


def _log_odds(logits: Tensor) -> Tensor:
    """Scores in the order of `softmax(logits)`, which do not round to ties near 0 and 1."""
    is_top = one_hot(ops.argmax(logits, axis=-1), logits.shape[-1], dtypes.bool_)
    lead = ops.logsumexp(ops.where(is_top, -math.inf, logits), axis=-1, keepdims=True)
    # Any other class has a probability of a half at most, so 1 - p loses nothing.
    logs = activations.log_softmax(logits)
    return ops.where(is_top, logits - lead, logs - ops.log1p(-ops.exp(logs)))


def auc(
    y_true: Any,
    y_pred: Any,
    *,
    multilabel: bool = False,
    exact_up_to: int | None = None,
    from_logits: bool | None = None,
    soft_labels: bool = False,
    sample_weight: Any = None,
) -> Tensor:
    """The area under the ROC curve: how often a positive outscores a negative. Ties count half.

    With two classes it ranks by class 1. With more it is the mean over the classes, each against
    the rest, that have both positives and negatives; NaN if none has. The scores of classes must be
    probabilities, unless `from_logits` says whether to rank by their softmax or as they are.
    A call is exact. A loop is exact for `exact_up_to` examples, and for at least 65,536 with one
    output. Beyond that it is within 1e-4. `soft_labels` is as for `accuracy`.

    >>> nn.metrics.auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]).item()
    0.75
    """
    return Ranking("auc", multilabel, exact_up_to, from_logits, soft_labels)(
        y_true, y_pred, sample_weight
    )


def average_precision(
    y_true: Any,
    y_pred: Any,
    *,
    multilabel: bool = False,
    exact_up_to: int | None = None,
    from_logits: bool | None = None,
    soft_labels: bool = False,
    sample_weight: Any = None,
) -> Tensor:
    """The mean, over the positives, of the precision at each one's score. Options as for `auc`.

    >>> nn.metrics.average_precision([0, 1], [0.9, 0.8]).item()
    0.5
    """
    return Ranking("average_precision", multilabel, exact_up_to, from_logits, soft_labels)(
        y_true, y_pred, sample_weight
    )
