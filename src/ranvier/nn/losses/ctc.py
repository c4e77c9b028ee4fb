"""Connectionist temporal classification (Graves et al., 2006)."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ranvier import ops, transforms
from ranvier.core import dtypes
from ranvier.core.errors import ShapeError, index_out_of_range
from ranvier.core.primitives import check_index
from ranvier.core.promotion import to_full_precision
from ranvier.core.ragged import is_padded
from ranvier.core.tensor import Tensor
from ranvier.nn.activations import log_softmax
from ranvier.nn.losses.reduction import Reduction, reduce_examples
from ranvier.nn.sample_weights import finite_where_absent
from ranvier.nn.sequences import lengths_of, plain
from ranvier.nn.targets import checked_labels

# Stands for log(0). It is finite so that no gradient meets inf - inf, and so far below any real
# log-probability that it adds exactly nothing to one.
_NEVER = -1e30


def connectionist_temporal_classification(
    y_true: Any,
    y_pred: Any,
    reduction: Reduction = "mean",
    *,
    blank: int = 0,
    input_lengths: Any = None,
    label_lengths: Any = None,
    sample_weight: Any = None,
) -> Tensor:
    """CTC: minus the log-probability of each label sequence, summed over its alignments.

    `y_pred` is `(batch, time, classes)` logits or log-probabilities. `y_true` is `(batch, length)`
    class indices; each row ends at its first `blank`, or at its `label_lengths`. `input_lengths`
    is each row's number of frames. A row with too few frames for its labels has an infinite loss
    and no gradient. Unlike PyTorch's, the mean does not divide by the labels' lengths.

    >>> even = rv.zeros((1, 2, 2))  # Three of the four paths spell [1].
    >>> round(nn.losses.connectionist_temporal_classification([[1]], even).item(), 4)
    0.2877
    """
    labels, logits = ops.asarray(y_true), to_full_precision(y_pred)
    if logits.ndim != 3 or labels.ndim != 2 or labels.shape[0] != logits.shape[0]:
        raise ShapeError(
            "CTC takes labels of shape (batch, length) and logits of shape (batch, time, classes), "
            f"but got {labels.shape} and {logits.shape}."
        )
    batch, frames, classes = logits.shape
    if blank not in range(classes):
        raise index_out_of_range("blank", blank, classes, wrap=False)
    if label_lengths is None:
        ended = ops.cumulative_sum(ops.astype(labels == blank, dtypes.int64), axis=1)
        used = ended == 0
    else:
        used = _within("label length", label_lengths, batch, labels.shape[1])
    labels = checked_labels(ops.where(used, labels, blank), classes, sample_weight)
    logits = finite_where_absent(logits, sample_weight)
    running = ops.ones((batch, frames), dtype=dtypes.bool_)
    if input_lengths is not None:
        running = _within("input length", input_lengths, batch, frames)
        logits = ops.where(running[..., None], logits, 0)

    forward = _forward(labels, log_softmax(logits), running, blank)
    # A path may end on the last label, or on the blank after it.
    last = 2 * ops.sum(ops.astype(used, dtypes.int64), axis=1, keepdims=True)
    place = ops.arange(forward.shape[1])
    endings = ops.where((place == last) | (place == last - 1), forward, _NEVER)
    likelihood = _log_sum(endings, axis=1)
    losses = ops.where(likelihood < _NEVER / 2, math.inf, -likelihood)
    return reduce_examples(losses, reduction, sample_weight)


def with_lengths(loss: Callable[..., Any], y_true: Any, y_pred: Any) -> tuple[Any, Any, Any]:
    """This loss and its operands, with the lengths of each `Padded` as an option."""
    operands = {"label_lengths": y_true, "input_lengths": y_pred}
    lengths = {name: lengths_of(each) for name, each in operands.items() if is_padded(each)}
    return functools.partial(loss, **lengths), plain(y_true), plain(y_pred)


def _forward(labels: Tensor, logs: Tensor, running: Tensor, blank: int) -> Tensor:
    """The log-probability of ending at each place of `blank, label, blank, ..., blank`."""
    batch, length = labels.shape
    blanks = ops.full((batch, length + 1), blank, dtype=labels.dtype)
    pairs = ops.stack([blanks, ops.concat([labels, blanks[:, :1]], axis=1)], axis=-1)
    places = 2 * length + 1
    symbols = ops.reshape(pairs, (batch, places + 1))[:, :places]
    # The blank between two labels can be skipped, unless they are the same label.
    may_skip = symbols != _shifted(symbols, 2, blank)
    wanted = ops.broadcast_to(symbols[:, None, :], (batch, logs.shape[1], places))
    emissions = ops.take_along_axis(logs, wanted, axis=2)
    emissions = ops.where(emissions < _NEVER, _NEVER, emissions)

    def advance(reached: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emitted, is_running = frame
        skipped = ops.where(may_skip, _shifted(reached, 2, _NEVER), _NEVER)
        arrived = _log_sum(ops.stack([reached, _shifted(reached, 1, _NEVER), skipped]), axis=0)
        return ops.where(is_running[:, None], arrived + emitted, reached), None

    start = _shifted(ops.full((batch, places), _NEVER, dtype=logs.dtype), 1, 0)
    end: Tensor = transforms.scan(
        advance, start, (ops.permute_dims(emissions, (1, 0, 2)), running.T)
    )[0]
    return end


def _within(what: str, lengths: Any, batch: int, limit: int) -> Tensor:
    """The `(batch, limit)` mask of the positions before each row's length."""
    lengths = ops.asarray(lengths)
    if lengths.shape != (batch,):
        raise ShapeError(f"CTC needs one {what} a row, shape {(batch,)}, but got {lengths.shape}.")
    checked: Tensor = check_index(lengths, size=limit + 1, wrap=False, what=what)
    return ops.arange(limit) < checked[:, None]


def _shifted(x: Tensor, by: int, fill: float) -> Tensor:
    front = ops.full((x.shape[0], by), fill, dtype=x.dtype)
    return ops.concat([front, x], axis=1)[:, : x.shape[1]]


def _log_sum(logs: Tensor, axis: int) -> Tensor:
    top = ops.max(transforms.stop_gradient(logs), axis=axis)
    return top + ops.log(ops.sum(ops.exp(logs - ops.expand_dims(top, axis=axis)), axis=axis))
