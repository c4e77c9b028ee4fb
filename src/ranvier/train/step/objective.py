"""The loss of a model: one function, or a weighted sum over several outputs."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ranvier import nn, ops
from ranvier.core import devices, dtypes, tree
from ranvier.core.arguments import finite
from ranvier.core.contents import placement_of
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError, unknown_name
from ranvier.core.primitives import provided
from ranvier.core.ragged import is_padded
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Tracer
from ranvier.core.tree import Tree
from ranvier.nn import Model, Weights, activations, losses
from ranvier.nn.graph.execution import ForwardResult, forward
from ranvier.nn.graph.structure import Pack
from ranvier.nn.losses import auxiliary, masked
from ranvier.nn.losses.means import mean_and_weight
from ranvier.nn.losses.selection import logits_form, missing_head, name_of, takes_probabilities
from ranvier.nn.sample_weights import rows_present, usable_features
from ranvier.nn.scope import Logits
from ranvier.nn.sequences import plain, with_values
from ranvier.train.step.tally import LogProbabilities, Means
from ranvier.train.step.task import figure_name

#: The figure of the losses that layers add.
AUXILIARY = "auxiliary_loss"

_DROPOUTS = (nn.Dropout, nn.SpatialDropout, nn.AlphaDropout, nn.FeatureAlphaDropout)


class Term(NamedTuple):
    """The loss of one output. `output` is None for a model with only one."""

    output: str | None
    loss: Callable[..., Any]
    weight: float


class Score(NamedTuple):
    """How a model did on a batch."""

    #: The value of each term, and how much it counts against that of other batches.
    terms: Means
    #: The same for each loss that a layer added.
    added: Means
    figures: dict[str, Means]
    #: The outputs and the sample weights, as metrics are to get them.
    y_pred: Tree
    sample_weight: Tree


def output_names(model: Model) -> tuple[str, ...]:
    """The names of a model's several outputs, or () if it has one."""
    last = model.plan.steps[-1].layer
    return last.keys or () if isinstance(last, Pack) else ()


def terms_of(model: Model, loss: Any, loss_weights: Mapping[str, float] | None) -> tuple[Term, ...]:
    """The terms that the arguments of `trainer` describe, in the order of their outputs' names."""
    declared = output_names(model)
    if not isinstance(loss, Mapping):
        if not declared and loss_weights is None:
            return () if loss is None else (Term(None, losses.get(loss), 1.0),)
        loss = {} if loss is None else dict.fromkeys(declared, loss)
    if not loss:
        raise ArgumentError(
            "A dict of losses, or loss_weights, must have an entry for at least one output of a "
            "model made by nn.outputs({...})."
        )
    if not isinstance(loss_weights, Mapping | None):
        raise DTypeError(f"loss_weights is a dict by output name, not {loss_weights!r}.")
    weights = loss_weights or {}
    for name in loss.keys() - (declared or loss):
        raise unknown_name("output", name, declared)
    for name in weights.keys() - loss.keys():
        raise unknown_name("output with a loss", name, loss)
    return tuple(
        Term(name, losses.get(loss[name]), finite("A loss weight", weights.get(name, 1), least=0))
        for name in sorted(loss)
    )


def check_heads(model: Model, terms: tuple[Term, ...], learns: bool) -> None:
    """Refuse a loss of probabilities for an output that plainly has none."""
    steps = model.plan.steps
    sources = dict(zip(output_names(model), steps[-1].inputs, strict=False))
    for output, loss, _ in terms:
        step = steps[-1 if output is None else sources.get(output, -1)]
        while step.layer.rearranges:
            step = steps[step.inputs[0]]
        layer, head = step.layer, missing_head(loss)
        what, name = f"output {output!r}" if output else "model", name_of(loss)
        if learns and isinstance(layer, _DROPOUTS) and layer.rate and takes_probabilities(loss):
            raise ArgumentError(
                f"The {what} ends in a {type(layer).__name__}, but {name} takes probabilities, "
                "which dropping and rescaling spoil. Put the dropout before the last layer."
            )
        if head and type(layer) is nn.Dense and layer.activation is None:
            raise ArgumentError(
                f"The {what} ends in a Dense with no activation, but {name} takes probabilities. "
                f"Give that layer activation={head!r}, or use "
                f"functools.partial(nn.losses.{name}, from_logits=True)."
            )


def split_batch(batch: Tree) -> tuple[Tree, Tree, Tree]:
    """The inputs, the targets, and the sample weights or None."""
    if isinstance(batch, tuple | list) and len(batch) in (2, 3):
        return batch[0], batch[1], tree.map(_checked_in_step, batch[2]) if len(batch) == 3 else None
    size = f" of {len(batch)}" if isinstance(batch, tuple | list | dict) else ""
    raise DTypeError(
        f"A batch must be (x, y) or (x, y, sample_weight), but this is a {type(batch).__name__}"
        f"{size}. For arrays, use data.batches((x, y), size)."
    )


def _checked_in_step(weights: Any) -> Any:
    """The check for weights that `check_sample_weights` leaves unread, on a device."""
    if not isinstance(weights, Tracer) or dtypes.KINDS[weights.dtype] not in "if":
        return weights
    message = "Sample weights must be finite and not negative, but a batch has others."
    return provided(ops.all((weights >= 0) & ops.isfinite(weights)), weights, message)


def check_sample_weights(sample_weight: Tree) -> None:
    """Refuse weights that are negative or not finite. Those on a device are not read back."""
    for each in sample_weight.values() if isinstance(sample_weight, dict) else [sample_weight]:
        given = each.values if is_padded(each) else each
        device = placement_of(given) if isinstance(given, Tensor) else None
        if given is None or (device is not None and not devices.backend_of(device).on_host):
            continue
        weights = np.asarray(given)
        if weights.dtype.kind in "cO" or not weights.size:  # A step refuses those dtypes itself.
            continue
        # This may run for every step, and these two cost far less than `min` and `max`.
        if weights.item(weights.argmin()) >= 0 and weights.item(weights.argmax()) < math.inf:
            continue
        weights = np.atleast_1d(weights).astype(np.float64)
        first = tuple(np.argwhere(~((weights >= 0) & np.isfinite(weights)))[0])
        raise ArgumentError(
            f"Sample weights must be finite and not negative, but row {first[0]} of "
            f"{len(weights):,} has {weights[first]}. To leave an example out, give it the weight 0."
        )


def weighted_pass(
    model: Model, weights: Weights, x: Tree, sample_weight: Tree, key: Tensor | None = None
) -> ForwardResult:
    """A forward pass in which a row of weight 0 reaches no statistic, and no gradient as NaN."""
    if isinstance(sample_weight, dict):
        present = rows_present([plain(sample_weight.get(name)) for name in output_names(model)])
    else:
        present = rows_present([plain(sample_weight)])
    if present is not None:
        x = usable_features(x, present)
    return forward(model.plan, weights, x, key, present=present)


def score(
    terms: tuple[Term, ...], result: ForwardResult, y_true: Tree, sample_weight: Tree
) -> Score:
    """The loss of a forward pass, and its figures: "loss", and one for each of several outputs."""
    values, weights, by_output, measured = [], [], {}, result.output
    counted = _with_masks(terms, result, y_true, sample_weight)
    for output, loss, factor in terms:
        target, y_pred, logits, weighting = y_true, result.output, result.logits, counted
        if output is not None:
            y_pred, logits = _entry(y_pred, output, "The model's outputs"), logits[output]
            target = _entry(y_true, output, "The targets")
            if isinstance(counted, dict):
                for name in counted.keys() - result.output.keys():
                    raise unknown_name("output among the sample weights", name, result.output)
                weighting = counted.get(output)
        if isinstance(logits, Logits):
            if logits.activation == "log_softmax" and takes_probabilities(loss):
                logs = LogProbabilities(y_pred)
                measured = logs if output is None else {**measured, output: logs}
                y_pred = with_values(y_pred, ops.exp(plain(y_pred)))
            loss, y_pred = _through_head(loss, y_pred, logits)
        mask = result.masks if output is None else result.masks[output]
        y_pred = masked.with_frames(mask, loss, y_pred)
        value, weight = mean_and_weight(loss, target, y_pred, weighting)
        if output is not None:
            by_output[figure_name("loss", output)] = Means((value,), (weight,))
        values.append(value if factor == 1 else value * factor)
        weights.append(weight)
    means = Means(tuple(values), tuple(weights))
    figures = {"loss": means, **by_output} if terms else {}
    added = Means((), ())
    if terms and result.losses:
        if AUXILIARY in figures:
            raise ArgumentError(f"Two figures are called {AUXILIARY!r}. Rename that output.")
        added = figures[AUXILIARY] = _added(terms, result, sample_weight, means)
        figures["loss"] = Means(means.values + added.values, means.weights + added.weights)
    return Score(means, added, figures, measured, counted)


def _with_masks(terms: tuple[Term, ...], result: ForwardResult, y_true: Tree, given: Tree) -> Tree:
    """The sample weights, which leave out the positions that are masked in each output."""
    loss_of = {term.output: term.loss for term in terms}
    if not tree.leaves(result.masks):
        return given
    if None in loss_of or not (isinstance(result.masks, dict) and isinstance(y_true, dict)):
        return masked.with_mask(result.masks, loss_of.get(None), y_true, result.output, given)
    own = given if isinstance(given, dict) else dict.fromkeys(result.masks, given)
    return own | {
        name: masked.with_mask(
            mask, loss_of.get(name), y_true.get(name), result.output[name], own.get(name)
        )
        for name, mask in result.masks.items()
    }


def _added(
    terms: tuple[Term, ...], result: ForwardResult, sample_weight: Tree, own: Means
) -> Means:
    """The losses that layers added. A penalty on weights counts as the outputs' `own` do."""
    is_by_output = isinstance(sample_weight, dict)
    weightings = [sample_weight.get(t.output) for t in terms] if is_by_output else [sample_weight]
    pairs = [auxiliary.mean_and_weight(each, weightings) for each in result.losses]
    weights = (total(own.weights) if weight is None else weight for _, weight in pairs)
    return Means(tuple(value for value, _ in pairs), tuple(weights))


def _through_head(loss: Any, y_pred: Any, logits: Logits) -> tuple[Any, Any]:
    """A loss and its predictions, in the form that is exact for the head that made them."""
    if logits.activation != "sigmoid" and logits.values.shape[-1:] == (1,):
        raise ShapeError(
            f"The model ends in a {logits.activation} of one output, which is the same for every "
            "input. Use sigmoid for a yes or no, or give the layer an output for each class."
        )
    exact = logits_form(loss, activations.get(logits.activation))
    return (loss, y_pred) if exact is None else (exact, with_values(y_pred, logits.values))


def total(tensors: Iterable[Any]) -> Tensor:
    """The sum of the terms' values, or of their weights."""
    summed: Tensor = functools.reduce(operator.add, tensors)
    return summed


def _entry(values: Any, output: str, what: str) -> Any:
    if isinstance(values, dict) and output in values:
        return values[output]
    found = f"have {sorted(values)}" if isinstance(values, dict) else "are no dict"
    raise ShapeError(
        f"{what} must be a dict with the key {output!r}, which has a loss, but {found}."
    )
