"""Running metrics: what the compiled step adds up, and the figures that come of it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ranvier import ops
from ranvier.core import dtypes, tracing, tree
from ranvier.core.conversion import to_tensor
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.promotion import to_full_precision
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.nn import activations, losses
from ranvier.train import carry as carries

if TYPE_CHECKING:
    from ranvier.nn import Metric

#: The name of each figure, and the types of the tensors that it is added up in.
SumTypes: TypeAlias = tuple[tuple[str, tuple[Spec, ...]], ...]

# Outputs of a step that feed its metrics, and are no figures themselves.
_METRIC_INPUTS = ("y_true", "y_pred", "sample_weight")


class Sums(NamedTuple):
    """The sums of an epoch so far."""

    types: SumTypes
    tensors: list[Tensor]
    #: A vector with the figure for each name. The call that made the sums made this too.
    figures: Tensor | None

    def read(self) -> dict[str, float]:
        """The figures, by name."""
        values = [] if self.figures is None else self.figures.tolist()
        return {name: value for (name, _), value in zip(self.types, values, strict=True)}

    def by_name(self) -> dict[str, list[Tensor]]:
        """The sums of each figure."""
        rest = iter(self.tensors)
        return {name: [next(rest) for _ in specs] for name, specs in self.types}

    @classmethod
    def from_names(cls, sums: Mapping[str, Sequence[Tensor]]) -> Sums:
        """The inverse of `by_name`."""
        types = tuple((name, tuple(t.spec for t in tensors)) for name, tensors in sums.items())
        return cls(types, [tensor for tensors in sums.values() for tensor in tensors], None)


NOTHING_YET = Sums((), [], None)


class Means(NamedTuple):
    """An output whose figure is a sum of weighted means, such as the loss of several outputs."""

    values: tuple[Tensor, ...]
    weights: tuple[Tensor | int, ...]


class LogProbabilities(NamedTuple):
    """A `y_pred` from a `log_softmax` head, whose loss reads it as the probabilities."""

    values: Tensor


class Watch(NamedTuple):
    """A metric attached to a loop."""

    name: str
    metric: Metric
    #: Which of several outputs it measures.
    output: str | None
    #: That output's loss, which tells whether predictions are logits.
    loss: Callable[..., Any] | None


class Tally:
    """How the outputs of one step are added to the sums. Sums are float64."""

    def __init__(self, outputs: Mapping[str, Any], watches: Sequence[Watch], rows: int) -> None:
        """`outputs` are those of a step being traced, whose batch has `rows` examples."""
        self._rows = rows
        self._watches = watches
        means = self._means(outputs)
        with tracing.suspended():
            zero = to_tensor(0, dtypes.float64)
        sums = {name: [zero, zero] * len(mean.values) for name, mean in means.items()}
        self._structures = []
        for watch in watches:
            if watch.name in sums:
                raise ArgumentError(
                    f"Two figures are called {watch.name!r}. Give the metric another name."
                )
            metric, y_true, y_pred, _ = _operands(watch, outputs)
            types = tree.map(lambda tensor: tensor.spec, (y_true, y_pred))
            with tracing.suspended():
                start = metric.init_for(*types)
                sums[watch.name], structure = carries.flatten(start, f"The state of {watch.name}")
            self._structures.append(structure)
        self._mean_names = list(means)
        self.types, self.zeros, _ = Sums.from_names(sums)

    def continuing(self, running: Sums) -> list[Tensor]:
        """The sums to go on from. A figure that `running` lacks starts from nothing."""
        known, sums = set(running.types), running.by_name()
        start = Sums(self.types, self.zeros, None).by_name()
        return [t for entry in self.types for t in (sums if entry in known else start)[entry[0]]]

    def add(self, tensors: list[Tensor], outputs: Mapping[str, Any]) -> list[Tensor]:
        """The sums after one more step."""
        sums = Sums(self.types, tensors, None).by_name()
        added = []
        for name, mean in self._means(outputs).items():
            for (total, count), value, weight in zip(_pairs(sums[name]), *mean, strict=True):
                weight = to_tensor(weight, dtypes.float64)
                added += [total + to_tensor(value, dtypes.float64) * weight, count + weight]
        for watch, structure in zip(self._watches, self._structures, strict=True):
            metric, *batch = _operands(watch, outputs)
            before = sums[watch.name]
            after = metric.after_batch(structure.unflatten(before), *batch)
            flat = carries.flatten_like(after, structure, before)
            complaint = f"The metric {watch.name!r} must keep the shapes and dtypes of its state."
            carries.check_fit(flat, (before, structure), complaint)
            added += flat[0]
        return added

    def figures(self, tensors: list[Tensor]) -> Tensor:
        """The vector of figures for these sums."""
        sums = Sums(self.types, tensors, None).by_name()
        figures = []
        for name in self._mean_names:
            terms = (total / ops.where(count == 0, 1, count) for total, count in _pairs(sums[name]))
            figures.append(functools.reduce(operator.add, terms))
        for watch, structure in zip(self._watches, self._structures, strict=True):
            figure = watch.metric.result(structure.unflatten(sums[watch.name]))
            figures.append(to_tensor(figure, dtypes.float64))
            if figures[-1].ndim:
                raise ShapeError(
                    f"The metric {watch.name!r} must give one number, not shape {figure.shape}."
                )
        return ops.stack(figures) if figures else ops.zeros(0, dtype=dtypes.float64)

    def _means(self, outputs: Mapping[str, Any]) -> dict[str, Means]:
        means = {}
        for name, value in outputs.items():
            if isinstance(value, Means):
                means[name] = value
            elif isinstance(value, Tensor) and not value.ndim and name not in _METRIC_INPUTS:
                dtypes.require(f"Averaging the output {name!r}", value.dtype, "biuf")
                means[name] = Means((value,), (self._rows,))
        return means


def _pairs(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return list(zip(tensors[::2], tensors[1::2], strict=True))


def _operands(watch: Watch, outputs: Mapping[str, Any]) -> tuple[Metric, Any, Any, Any]:
    """The form of a metric that suits the predictions, then the targets, those and the weights."""
    y_true, y_pred, weight = (outputs.get(name) for name in _METRIC_INPUTS)
    if y_true is None or y_pred is None:
        raise ArgumentError(
            f"The metric {watch.name!r} needs 'y_true' and 'y_pred' among the step's outputs, "
            f"which are {sorted(outputs)}."
        )
    if watch.output is not None:
        if not all(isinstance(v, dict) and watch.output in v for v in (y_true, y_pred)):
            raise ShapeError(
                f"The metric {watch.name!r} needs targets and predictions that are dicts with the "
                f"key {watch.output!r}. Pass output= to say which output a metric is for."
            )
        y_true, y_pred = y_true[watch.output], y_pred[watch.output]
        weight = weight.get(watch.output) if isinstance(weight, dict) else weight
    metric, head = watch.metric, losses.logits_head(watch.loss)
    if isinstance(y_pred, LogProbabilities):
        y_pred, head = y_pred.values, activations.softmax
    if head is not None:
        if (exact := metric.on_logits(head)) is not None:
            metric = exact
        elif metric.wants_probabilities:
            y_pred = head(to_full_precision(y_pred))
    return metric, y_true, y_pred, weight
