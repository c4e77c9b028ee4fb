"""Running metrics: what the compiled step adds up, and the figures that come of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ranvier import ops, transforms
from ranvier.core import compilation, dtypes, tracing, tree
from ranvier.core.contents import host_values
from ranvier.core.conversion import to_tensor
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.promotion import to_full_precision
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.nn import Metric, activations
from ranvier.nn.losses.masked import MaskedWeights
from ranvier.nn.losses.selection import is_ctc, logits_head
from ranvier.train import carry as carries
from ranvier.train.placement import Placement
from ranvier.train.record import Sums

#: The name of each figure, and the types of the tensors that it is added up in.
SumTypes: TypeAlias = tuple[tuple[str, tuple[Spec, ...]], ...]

_TOTAL = Spec((), dtypes.float64)

# Outputs of a step that feed its metrics, and are no figures themselves.
_METRIC_INPUTS = ("y_true", "y_pred", "sample_weight")


class Readout:
    """How the sums of a call become figures. It keeps nothing of the loop that it is from."""

    def __init__(
        self, types: SumTypes, means: int, results: tracing.Traced | None, placement: Placement
    ) -> None:
        """The first few of `types` are `means`. `results` gives the figures of the others."""
        self.types = types
        self._sizes = [(name, len(specs)) for name, specs in types[:means]]
        self._totals = sum(size for _, size in self._sizes)
        self._metrics = [name for name, _ in types[means:]]
        self._results = results
        self._placement = placement
        #: Whether a call works out the metrics' results for its log. It does only from scalars: XLA
        #: may add up an array in another order there than in the program that `figures` runs.
        self.is_logged = results is None or all(x.size == 1 for x in results[0].input_specs)
        #: How many numbers a call logs: totals and counts, then the metrics' results.
        self.size = self._totals + (len(self._metrics) if self.is_logged else 0)

    def by_name(self, tensors: list[Tensor]) -> dict[str, list[Tensor]]:
        """The sums behind each figure."""
        report, *states = tensors
        totals = [Tensor(_TOTAL, np.array(total)) for total in report.tolist()[: self._totals]]
        return _by_name(self.types, [*totals, *states])

    def figures(self, tensors: list[Tensor]) -> dict[str, float]:
        """The figures of a call's sums, by name."""
        report, *states = tensors
        numbers = host_values(report).tolist()[: self._totals]
        if self._results is not None:
            graph, captured = self._results
            executable = compilation.executable_for(graph, self._placement.device)
            (values,) = executable(
                [*self._placement.passing(captured), *states], self._placement.label
            )
            numbers += values.tolist()
        return self.figures_from(numbers)

    def numbers(self, sums: list[Tensor], are_wanted: Tensor, last: Tensor) -> Tensor:
        """In a trace: the vector of the numbers to log, with `last` after them."""
        results: Iterable[Tensor] = ()
        if self._results is not None and self.is_logged:
            graph, captured = self._results
            results = transforms.cond(
                are_wanted,
                lambda: tracing.evaluate(graph, [*captured, *sums[self._totals :]])[0],
                lambda: ops.zeros(len(self._metrics), dtypes.float64),
            )
        return ops.stack([*sums[: self._totals], *results, last])

    def figures_from(self, numbers: list[float]) -> dict[str, float]:
        """The figures, by name. A float64 division has the same bits here as in compiled code."""
        figures, rest = {}, iter(numbers)
        for name, size in self._sizes:
            figures[name] = next(rest) / (next(rest) or 1.0)
            for _ in range(2, size, 2):
                figures[name] += next(rest) / (next(rest) or 1.0)
        if self._metrics:
            figures.update(zip(self._metrics, rest, strict=True))
        return figures


class CallSums:
    """The sums as a call leaves them. No figure is worked out until someone asks."""

    __slots__ = ("_figures", "readout", "tensors")

    def __init__(self, readout: Readout, tensors: list[Tensor]) -> None:
        self.readout = readout
        #: The call's report, and then the states of the metrics.
        self.tensors = tensors
        self._figures: dict[str, float] | None = None

    def by_name(self) -> dict[str, list[Tensor]]:
        return self.readout.by_name(self.tensors)

    def figures(self) -> dict[str, float]:
        if self._figures is None:
            self._figures = self.readout.figures(self.tensors)
        return self._figures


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
            metric, *batch = _operands(watch, outputs)
            types = tree.map(lambda each: ops.asarray(each).spec, batch)
            with tracing.suspended():
                start = metric.init_for(*types)
                sums[watch.name], structure = carries.flatten(start, f"The state of {watch.name}")
            self._structures.append(structure)
        self._mean_names = list(means)
        self.types: SumTypes = tuple((name, _specs(tensors)) for name, tensors in sums.items())
        self._zeros = sums
        #: How many of the sums are the totals and counts of means. Those come first.
        self.totals = sum(len(sums[name]) for name in means)

    def arguments(self, sums: Sums, verdict: int) -> list[Tensor]:
        """`sums` as a call takes them. A figure that they lack starts from nothing."""
        known, flat = sums.by_name(), []
        for name, specs in self.types:
            fits = name in known and _specs(known[name]) == specs
            if not fits and name in known:
                _require_same_shapes(name, _specs(known[name]), specs)
            flat += (known if fits else self._zeros)[name]
        report = np.array([*map(float, flat[: self.totals]), verdict], _TOTAL.dtype)
        return [Tensor(_TOTAL.with_shape(report.shape), report), *flat[self.totals :]]

    def emptied_if(self, condition: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        """The sums before any step if the scalar `condition` holds, and else `tensors`."""
        zeros = [zero for own in self._zeros.values() for zero in own]
        return [ops.where(condition, *pair) for pair in zip(zeros, tensors, strict=True)]

    def by_name(self, tensors: Sequence[Tensor]) -> dict[str, list[Tensor]]:
        """The sums behind each figure."""
        return _by_name(self.types, tensors)

    def readout(self, placement: Placement) -> Readout:
        """What reads these sums. This traces the metrics' `result`, and compiles nothing."""
        means = len(self._mean_names)
        specs = [spec for _, own in self.types[means:] for spec in own]
        results = tracing.trace(self._results, specs) if self._watches else None
        return Readout(self.types, means, results, placement)

    def add(self, tensors: list[Tensor], outputs: Mapping[str, Any]) -> list[Tensor]:
        """The sums after one more step."""
        sums = self.by_name(tensors)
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

    def _results(self, *states: Tensor) -> list[Tensor]:
        """The vector of the metrics' figures."""
        sums = _by_name(self.types[len(self._mean_names) :], states)
        figures = []
        for watch, structure in zip(self._watches, self._structures, strict=True):
            figure = watch.metric.result(structure.unflatten(sums[watch.name]))
            figures.append(to_tensor(figure, dtypes.float64))
            if figures[-1].ndim:
                raise ShapeError(
                    f"The metric {watch.name!r} must give one number, not shape {figure.shape}."
                )
        return [ops.stack(figures)]

    def _means(self, outputs: Mapping[str, Any]) -> dict[str, Means]:
        means = {}
        for name, value in outputs.items():
            if isinstance(value, Means):
                means[name] = value
            elif isinstance(value, Tensor) and not value.ndim and name not in _METRIC_INPUTS:
                dtypes.require(f"Averaging the output {name!r}", value.dtype, "biuf")
                means[name] = Means((value,), (self._rows,))
        return means


def _by_name(types: SumTypes, tensors: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    rest = iter(tensors)
    return {name: [next(rest) for _ in specs] for name, specs in types}


def _specs(tensors: list[Tensor]) -> tuple[Spec, ...]:
    return tuple([tensor.spec for tensor in tensors])


def _require_same_shapes(name: str, before: Sequence[Spec], now: Sequence[Spec]) -> None:
    """Refuse a batch that would drop the epoch's sums. Other dtypes mean another metric."""
    if [spec.dtype for spec in before] == [spec.dtype for spec in now]:
        raise ShapeError(
            f"The metric {name!r} has gathered sums of the shapes {[x.shape for x in before]} in "
            f"this epoch, but this batch needs {[x.shape for x in now]}. The last axis of the "
            "output must have one size in every batch: give sequences the shape (batch, steps, 1)."
        )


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
    metric, head = watch.metric, logits_head(watch.loss)
    if isinstance(y_pred, LogProbabilities):
        y_pred, head = y_pred.values, activations.softmax
    if isinstance(weight, MaskedWeights):
        y_pred, weight = metric.under_mask(y_true, y_pred, weight)
    # CTC pairs no steps, so a metric beside it gets whole sequences.
    if watch.loss is None or not is_ctc(watch.loss):
        y_true, y_pred, weight = metric.unpadded(y_true, y_pred, weight)
    if head is not None:
        if (exact := metric.on_logits(head)) is not None:
            metric = exact
        elif metric.wants_probabilities:
            y_pred = head(to_full_precision(y_pred))
    return metric, y_true, y_pred, weight
