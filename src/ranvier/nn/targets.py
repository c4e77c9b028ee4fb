"""What every loss and metric is given: targets that fit the predictions, and checked values.

Nothing broadcasts, and nothing is asked of an example of weight 0.
"""

import functools
import inspect
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ranvier import ops
from ranvier.core import dtypes, intake, tracing, tree
from ranvier.core.errors import ShapeError
from ranvier.core.primitives import check_index, provided
from ranvier.core.promotion import to_full_precision, widened
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn.sample_weights import (
    examples_shape,
    finite_where_absent,
    without_absent,
    zero_where_absent,
)

#: How far rounding may take a probability, or a sum of them, from 1. A bfloat16 step is 0.008.
_NEAR_ONE = 0.02
_NEAR_ZERO = 1e-4

_PREDICTIONS = re.compile(
    r"(y_?)?(pred\w*|hat|(out(put)?|input|logit|prob|score|estimate)s?)|recon\w*|x_(hat|pred|recon)"
)
_TARGETS = re.compile(
    r"x|y|(y_?)?(true|truth|ground_truth|gt|(target|label|actual|mask|token|id)s?)"
)


def matched(y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
    """The targets, with the columns of the predictions if both are frames that share names.

    Indexes of pandas that pair the rows otherwise than their positions do are an error.
    """
    if not any(map(intake.is_frame, (y_true, y_pred))):
        return y_true
    intake.require_paired_rows({"y_true": y_true, "y_pred": y_pred, "sample_weight": sample_weight})
    wanted = intake.columns_of(y_pred)
    if wanted is None or set(wanted).isdisjoint(intake.columns_of(y_true) or ()):
        return y_true
    return intake.select(y_true, wanted, "y_true")


def aligned(y_true: Any, y_pred: Any) -> tuple[Tensor, Tensor]:
    """Targets, in their own dtype, and floating predictions, of one shape `(..., outputs)`.

    A trailing axis of 1 is added to whichever lacks it. A vector is one output for each example.
    """
    true, pred = ops.asarray(y_true), to_full_precision(y_pred)
    shape = max(true.shape, pred.shape, key=len)
    if any(shape not in (own, (*own, 1)) for own in (true.shape, pred.shape)):
        raise ShapeError(
            f"Targets of shape {true.shape} do not match predictions of shape {pred.shape}. "
            "They must be equal, but for a trailing axis of 1. For class indices, use "
            "categorical_cross_entropy."
        )
    if len(shape) < 2:
        shape = (*shape, 1)
    return ops.reshape(true, shape), ops.reshape(pred, shape)


def paired(y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor]:
    """As `aligned`, with the targets in the predictions' dtype, and absent examples finite."""
    true, pred = aligned(matched(y_true, y_pred, sample_weight), y_pred)
    true = ops.astype(true, pred.dtype)
    return finite_where_absent(true, sample_weight), finite_where_absent(pred, sample_weight)


def binary_paired(
    y_true: Any, y_pred: Any, sample_weight: Any, what: str = "binary label"
) -> tuple[Tensor, Tensor]:
    """As `paired`. A label below 0 or above 1 is an IndexError, which calls it `what`."""
    true, pred = paired(y_true, y_pred, sample_weight)
    true = zero_where_absent(true, sample_weight, (true < 0) | (true > 1))
    stray = ops.where(true < 0, ops.floor(true), ops.where(true > 1, ops.ceil(true), 0))
    zero = check_index(ops.astype(stray, dtypes.int64), size=2, wrap=False, what=what)
    # Using the check's result keeps it in a compiled graph.
    return true + ops.astype(zero, true.dtype), pred


def class_scores(y_pred: Any, sample_weight: Any) -> Tensor:
    """Predictions of shape `(..., classes)`."""
    pred = to_full_precision(y_pred)
    if not pred.shape or pred.shape[-1] < 2:
        raise ShapeError(
            f"Predictions of shape {pred.shape} need a last axis of two classes or more. "
            "For a single output, use sigmoid and binary_cross_entropy."
        )
    return finite_where_absent(pred, sample_weight)


def class_distribution(y_true: Any, scores: Tensor, sample_weight: Any) -> Tensor:
    """One-hot labels, soft labels or class indices, in the shape and dtype of `scores`."""
    true = ops.asarray(y_true)
    if true.shape == scores.shape:
        return finite_where_absent(ops.astype(true, scores.dtype), sample_weight)
    return one_hot(class_indices(true, scores, sample_weight), scores.shape[-1], scores.dtype)


def class_shares(y_true: Any, scores: Tensor, sample_weight: Any) -> Tensor:
    """As `class_distribution`, for a loss that a negative label would drive down without end."""
    labels = class_distribution(y_true, scores, sample_weight)
    if ops.asarray(y_true).shape != scores.shape:
        return labels
    is_negative = zero_where_absent(labels < -_NEAR_ZERO, sample_weight)
    if tracing.is_tracing():  # Raising would slow a small step by 3%. A loop stops at the NaN.
        return ops.where(is_negative, math.nan, labels)
    message = (
        "One-hot and soft labels are shares of the classes, but some are negative. Mark the other "
        "classes with 0, and to leave an example out, give it the sample weight 0."
    )
    return provided(~ops.any(is_negative), labels, message)


def class_indices(y_true: Any, scores: Tensor, sample_weight: Any, what: str = "label") -> Tensor:
    """One-hot labels or class indices, as checked indices of shape `scores.shape[:-1]`."""
    true, rows = ops.asarray(y_true), scores.shape[:-1]
    if true.shape == scores.shape:
        return _likeliest(ops.astype(true, scores.dtype), sample_weight)
    if true.shape not in (rows, (*rows, 1)):
        raise ShapeError(
            f"Labels of shape {true.shape} do not match predictions of shape {scores.shape}. "
            f"Give class indices of shape {rows}, or one-hot labels of shape {scores.shape}."
        )
    return checked_labels(ops.reshape(true, rows), scores.shape[-1], sample_weight, what)


def _likeliest(rows: Tensor, sample_weight: Any) -> Tensor:
    """The class of each one-hot or soft row. A hinge's may have -1 for 0. NaN passes."""
    shares = ops.where(rows == -1, 0, rows)
    is_off = ops.abs(ops.sum(shares, axis=-1, keepdims=True) - 1) > _NEAR_ONE
    message = (
        "A metric of classes, such as accuracy, takes class indices, one-hot rows or shares that "
        "sum to 1, but got other rows. For a regression, use r2 or a loss."
    )
    is_soft = (shares != 0) & (shares != 1)
    stray = zero_where_absent((shares < -_NEAR_ZERO) | (is_off & is_soft), sample_weight)
    return provided(~ops.any(stray), ops.argmax(rows, axis=-1), message)


def checked_labels(labels: Tensor, classes: int, sample_weight: Any, what: str = "label") -> Tensor:
    """Labels of any dtype as integers. All but the whole numbers below `classes` are refused."""
    if dtypes.is_floating(labels.dtype):
        labels = ops.where(labels == ops.floor(labels), labels, -1)
        what += " (-1 stands for any fraction or NaN)"
    labels = ops.astype(labels, dtypes.int64)
    if sample_weight is not None:
        labels = zero_where_absent(labels, sample_weight, (labels < 0) | (labels >= classes))
    checked: Tensor = check_index(labels, size=classes, wrap=False, what=what)
    return checked


def probabilities(
    pred: Tensor, sample_weight: Any, taker: str, remedy: str, labels: Tensor | None = None
) -> Tensor:
    """`pred`, or an error for values that cannot be probabilities. NaN passes, to give NaN.

    With `labels`, the last axis is a distribution. It need not sum to 1, since clipping and masks
    change the sum. But one that does not, and gives its label nothing, is a dropout's or a relu's.
    """
    stray = (pred < -_NEAR_ZERO) | (pred > 1 + _NEAR_ONE)
    fault = "lie outside 0 to 1"
    if labels is not None:
        is_off = ops.abs(ops.sum(pred, axis=-1, keepdims=True) - 1) > _NEAR_ONE
        stray = stray | (is_off & (pred == 0) & (labels > 0.5))
        fault += ", or are 0 at the label in a row that does not sum to 1"
    message = f"{taker} takes probabilities, but some predictions {fault}. {remedy}"
    return provided(~ops.any(zero_where_absent(stray, sample_weight)), pred, message)


def one_hot(indices: Tensor, classes: int, dtype: Any) -> Tensor:
    """One-hot rows for indices that are known to be in range, so with no second check."""
    return ops.astype(indices[..., None] == ops.arange(classes, dtype=indices.dtype), dtype)


class Operands(NamedTuple):
    """The arguments of a user's loss or metric."""

    y_true: Tree
    y_pred: Tree
    sample_weight: Tensor | None

    def passed_to(self, function: Callable[..., Any]) -> Any:
        """What `function` gives. It gets `sample_weight=` only if there are weights."""
        weighting = {} if self.sample_weight is None else {"sample_weight": self.sample_weight}
        return function(self.y_true, self.y_pred, **weighting)


def takes_weights(function: Callable[..., Any]) -> bool:
    """Whether a user's function has a `sample_weight` argument."""
    try:
        return "sample_weight" in inspect.signature(function).parameters
    except ValueError:  # Some extension types have no signature.
        return False


def targets_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function as one of `(y_true, y_pred)`, if its arguments' names say the reverse.

    `(prediction, target)` is the order of PyTorch and Optax.
    """
    try:
        first, second, *_ = inspect.signature(function).parameters
    except ValueError:  # It has no signature, or takes `*args`.
        return function
    if not (_PREDICTIONS.fullmatch(first.lower()) and _TARGETS.fullmatch(second.lower())):
        return function

    def swapped(y_true: Any, y_pred: Any, **options: Any) -> Any:
        return function(y_pred, y_true, **options)

    return functools.update_wrapper(swapped, function, updated=())


def for_users(
    function: Callable[..., Any], y_true: Any, y_pred: Any, sample_weight: Any
) -> Operands:
    """What a user's `function` is to get: no half types, absent examples or unmeant broadcasting.

    Targets of shape `(n,)` must become `(n, 1)` for `t - p`, and must stay as they are for
    `t - p[:, 0]`. Either mistake makes an `(n, n)` tensor. So where shapes differ by axes of
    size 1, the function is traced with each form, and gets the one in which least grows.
    """
    true, pred = _tensors(y_true), _tensors(y_pred)
    weights = None if sample_weight is None else widened(ops.asarray(sample_weight))
    if weights is not None:
        true, pred = without_absent((true, pred), weights)
    is_weighted = takes_weights(function)
    forms = [
        Operands(targets, pred, weighting)
        for targets in _target_forms(true, pred)
        for weighting in (_weight_forms(weights, pred) if is_weighted else [None])
    ]
    best = min(forms, key=lambda form: _growth(function, form)) if forms[1:] else forms[0]
    return best if is_weighted else best._replace(sample_weight=weights)


def _tensors(values: Any) -> Tree:
    """A tensor for each array in `values`. A list of numbers is one array."""

    def is_array(node: Any) -> bool:
        return isinstance(node, list) and not any(hasattr(x, "shape") for x in tree.leaves(node))

    return tree.map(lambda x: widened(ops.asarray(x)), values, is_leaf=is_array)


def _target_forms(true: Tree, pred: Tree) -> list[Tree]:
    """The targets as they are, then in the shapes of the predictions that they nearly match."""

    def fitted(own: Tensor, other: Tensor) -> Tensor:
        is_near = own.shape != other.shape and _without_ones(own) == _without_ones(other)
        return ops.reshape(own, other.shape) if is_near else own

    (given, structure), (outputs, outputs_structure) = tree.flatten(true), tree.flatten(pred)
    if structure != outputs_structure:
        return [true]
    changed = list(map(fitted, given, outputs))
    is_same = all(new is old for new, old in zip(changed, given, strict=True))
    return [true] if is_same else [true, structure.unflatten(changed)]


def _without_ones(x: Tensor) -> list[int]:
    """The shape of `x`, less its axes of size 1 but for the batch's."""
    return [size for axis, size in enumerate(x.shape) if size != 1 or axis == 0]


def _weight_forms(weights: Tensor | None, pred: Tree) -> list[Tensor | None]:
    """The weights as they are, then with one for each example, then with the predictions' axes."""
    if weights is None:
        return [None]
    examples = examples_shape(weights)
    padded = examples + (1,) * (tree.leaves(pred)[0].ndim - len(examples))
    shapes = dict.fromkeys([weights.shape, examples, padded])
    return [ops.reshape(weights, shape) for shape in shapes]


def _growth(function: Callable[..., Any], operands: Operands) -> float:
    """The size of all that `function` makes that is larger than its operands. Nothing is run."""
    leaves, structure = tree.flatten(operands)

    def flat(*stand_ins: Tensor) -> list[Tensor]:
        results = tree.leaves(structure.unflatten(stand_ins).passed_to(function))
        return [result for result in results if isinstance(result, Tensor)]

    try:
        graph = tracing.trace(flat, [leaf.spec for leaf in leaves]).graph
    except Exception:  # If no form works, the call with the first reports why.
        return math.inf
    largest = max(leaf.size for leaf in leaves)
    sizes = (math.prod(var.spec.shape) for step in graph.walk() for var in step.outputs)
    return sum(size for size in sizes if size > largest)


def ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """`top / bottom`, where `top` is 0 wherever `bottom` is. That gives 0."""
    return top / ops.where(bottom == 0, 1, bottom)
