"""A model's inference, traced for any batch size and any lengths."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ranvier import transforms
from ranvier.core import dtypes, tracing, tree
from ranvier.core.errors import ArgumentError, ShapeError, UnsupportedError, unknown_name
from ranvier.core.graph import Graph
from ranvier.core.ragged import Padded, Ragged, is_padded, round_length
from ranvier.core.spec import Spec
from ranvier.core.structure import Path
from ranvier.core.tensor import Tensor
from ranvier.export.tracing import instances, lengths, padding, program, suspects
from ranvier.export.tracing.program import MODEL_FAILURES, GeneralGraph, advice, cannot_export
from ranvier.export.tracing.sizes import BATCH, Grid, Point, Polynomial
from ranvier.nn import Model, Weights
from ranvier.nn.functional.masks import cleared
from ranvier.nn.graph.analysis import branches
from ranvier.nn.graph.analysis.guesses import LARGEST
from ranvier.nn.graph.description import describe
from ranvier.nn.graph.feeding import specs_of, wanted_columns

_LARGE_BATCH = 1009
_TRACES_KEPT = 32


class Output(NamedTuple):
    """One of a model's outputs. If it `is_masked`, the program gives its mask right after it."""

    name: str
    is_masked: bool


class Inference:
    """A model's inference as a program, whose inputs are `constants` and then those of `specs`.

    Each of the `masked` inputs is followed by its mask.
    """

    def __init__(
        self,
        model: Model,
        weights: Weights,
        example: Mapping[str, Any],
        batched: Iterable[str] | None,
        sequences: Iterable[str],
    ) -> None:
        self._apply, self._weights = model.build()[1], weights
        self._is_ours = describe([step.layer for step in model.plan.steps]).exact
        specs = specs_of(model.plan, example)
        self.specs = {name: specs[name] for name in model.plan.inputs if name in specs}
        self.masked = [name for name in self.specs if isinstance(example[name], Padded | Ragged)]
        self.batched = _batched_inputs(self.specs, batched)
        self.columns = wanted_columns(model.plan, weights.names)
        self.outputs: list[Output] = []
        self._traces: dict[tuple[Spec, ...], Graph] = {}
        self._steps = self._example_steps(_sequence_inputs(self.specs, sequences, self.masked))
        graph = self._trace(self._steps)
        for equation in graph.walk():
            if equation.primitive.has_effects:
                reason = "it calls back into Python. Take out its hooks, prints and callbacks."
                raise cannot_export(equation.origin.scope, reason)
        self.lengths = lengths.find(self._steps, self.masked, self._attempt)
        samples = self._samples()
        grid = Grid(samples)
        start = grid.points[0]
        if self.batched and self.lengths:  # The batch alone, so that an error has its advice.
            self._fit(Grid({BATCH: samples[BATCH]}), start)
        self.program, graph = self._fit(grid, {})
        suspected = {
            axis: suspects.suspect_sizes(model, self.program, axis, start) for axis in start
        }
        for axis in start:
            suspected[axis].update(self._turning_sizes(axis, start, guesses=True))
        self._check_other_sizes(start, graph, suspected)
        self._require_masked_lengths()
        padding.require_no_effect(model, weights, example, self.batched, self.lengths, suspected)
        paths, leaves, _ = tree.flatten_with_paths(weights)
        self.constants = [("", np.asarray(constant)) for constant in graph.constants]
        self.constants += [(_joined(p), np.asarray(x)) for p, x in zip(paths, leaves, strict=True)]

    def _example_steps(self, sequences: list[str]) -> dict[str, int]:
        """Lengths that the model takes: as for `predict`, round ones unless a table ends first."""
        steps = {name: self.specs[name].shape[1] for name in sequences}
        rounded = steps | {name: round_length(steps[name]) for name in self.masked}
        with contextlib.suppress(ShapeError):
            self._trace(rounded)
            return rounded
        return steps

    def _samples(self) -> dict[str, list[int]]:
        """For each dynamic axis, sizes that match no others.

        Tracing drops a reshape or broadcast that changes nothing, so a match could alter the graph.
        """
        samples: dict[str, list[int]] = {}
        taken = _sizes_in(self._trace(self._steps)) | {_LARGE_BATCH}
        for length in self.lengths:
            samples[length.name] = length.samples(taken)
            taken |= {units * length.unit for units in samples[length.name]}
        if self.batched:
            start = {axis: sizes[0] for axis, sizes in samples.items()} | {BATCH: _LARGE_BATCH}
            taken = _sizes_in(self._trace_at(start)).union(*samples.values())
            taken = {size for size in taken if 0 < size < _LARGE_BATCH // 2}
            free = (n for n in itertools.count(3) if all(size % n for size in taken))
            # Small and large, odd and even, so that clipping and rounding pass for no polynomial.
            small = next(free)
            samples[BATCH] = [_LARGE_BATCH, small, next(n for n in free if n % 2 == 0), next(free)]
        return samples

    def _fit(self, grid: Grid, others: Point) -> tuple[GeneralGraph, Graph]:
        """The program of which each trace is an instance, and the trace that has its variables."""
        graphs = [self._trace_at({**others, **point}) for point in grid.points]
        return program.merge(grid, graphs), graphs[0]

    def _turning_sizes(self, axis: str, point: Point, guesses: bool = False) -> list[int]:
        """The sizes of one axis at which users' code takes another path than at `point`."""
        if self._is_ours:
            return []
        every = range(1, LARGEST + 1)
        return branches.turning_sizes(
            lambda n: self._trace_at({**point, axis: n}), point[axis], every, guesses=guesses
        )

    def _check_other_sizes(
        self, start: Point, fitted: Graph, suspected: dict[str, set[int]]
    ) -> None:
        """Hold the program to sizes that it was not fitted to, and settle the lengths' limits."""

        def check(changes: Point) -> None:
            point = {**start, **changes}
            try:
                graph = self._trace_at(point)
            except UnsupportedError:
                return  # The model itself has no result for these sizes.
            traced = program.merge(Grid({}), [graph])
            instances.require_instance(self.program, point, traced, self._described(changes))
            program.require_same_constants(self.program, [fitted, graph], list(changes))

        if self.batched:
            example = self.specs[self.batched[0]].shape[0]
            for batch in sorted({example, suspects.HUGE, *suspected[BATCH]} - {0}):
                check({BATCH: batch})
        self.lengths = [
            length.limited(self._attempt, start[length.name], suspects.HUGE // length.unit).padded(
                self.program
            )
            for length in self.lengths
        ]
        for length in self.lengths:
            example = self._steps[length.inputs[0]] // length.unit
            most = length.most or suspects.HUGE // length.unit
            for units in sorted({length.least, example, most, *suspected[length.name]}):
                if units >= length.least:
                    check({length.name: units})
        if len(start) > 1:  # The least of every axis at once, and lengths that are equal.
            rows = {BATCH: 1} if self.batched else {}
            check(rows | {length.name: length.least for length in self.lengths})
            steps = min(start[length.name] * length.unit for length in self.lengths)
            check({length.name: max(steps // length.unit, 1) for length in self.lengths})
            self._check_branches_together(start, check)

    def _check_branches_together(self, start: Point, check: Callable[[Point], None]) -> None:
        """Try branches on two axes at once, such as one on their product.

        Guesses are left out, since there would be one for each pair of numbers in the code.
        """
        least = {BATCH: 1} | {length.name: length.least for length in self.lengths}
        for first, second in itertools.permutations(start, 2):
            for size in {least[first], *self._turning_sizes(first, start)}:
                for other in self._turning_sizes(second, {**start, first: size}):
                    if size >= least[first] and other >= least[second]:
                        check({first: size, second: other})

    def _require_masked_lengths(self) -> None:
        """Refuse an output that shows how far its sequences were padded."""
        padded = {length.name for length in self.lengths if length.is_masked}
        makers = {var: step for step in self.program.steps for var in step.outputs}
        results = iter(self.program.outputs)
        for output in self.outputs:
            var, *_ = itertools.islice(results, 1 + output.is_masked)
            step = makers.get(var)
            shape = step.shapes[step.outputs.index(var)] if step else ()
            for axis, size in enumerate(shape):
                is_cut = output.is_masked and axis == 1
                if step and not is_cut and isinstance(size, Polynomial) and size.axes & padded:
                    raise cannot_export(
                        step.layer,
                        f"axis {axis} of the output {output.name!r} grows with the padding, and "
                        "has no mask to cut it by. Give it the shape (batch, steps, features), or "
                        "return scope.masked(output, mask).",
                    )

    def _trace(self, steps: Mapping[str, int], batch: int | None = None) -> Graph:
        def infer(weights: Weights, inputs: list[Any]) -> list[Tensor]:
            output = self._apply(weights, dict(zip(self.specs, inputs, strict=True)))
            paths, leaves, _ = tree.flatten_with_paths(output, is_padded)
            self.outputs = list(map(Output, map(_output_name, paths), map(is_padded, leaves)))
            parts = [(cleared(y.values, y.mask), y.mask) if is_padded(y) else y for y in leaves]
            return tree.leaves(parts)

        inputs: list[Any] = []
        for name, spec in self.specs.items():
            shape = list(spec.shape)
            if batch is not None and name in self.batched:
                shape[0] = batch
            if name in steps:
                shape[1] = steps[name]
            parts: Any = spec.with_shape(tuple(shape)), Spec(tuple(shape[:2]), dtypes.bool_)
            inputs.append(Padded(*parts) if name in self.masked else parts[0])
        key = tuple(tree.leaves(inputs))
        # A search for branches must run the code, and its graphs have its own kind of numbers.
        traces = self._traces if tracing.state.size_reader is None else {}
        if key not in traces:
            if len(traces) == _TRACES_KEPT:
                del traces[next(iter(traces))]
            with tracing.for_any_size():
                traces[key] = transforms.make_graph(infer)(self._weights, inputs)
        return traces[key]

    def _attempt(self, steps: Mapping[str, int]) -> Graph | UnsupportedError:
        try:
            return self._trace({**self._steps, **steps})
        except MODEL_FAILURES as error:
            return _failure(error, f"a length of {max(steps.values()):,}", list(steps))

    def _trace_at(self, point: Point) -> Graph:
        steps: dict[str, int] = {}
        for length in self.lengths:
            steps |= length.steps(point[length.name])
        try:
            return self._trace(steps, point.get(BATCH))
        except MODEL_FAILURES as error:
            # The lengths are ones that the model took with the example's rows.
            axes = [BATCH] if BATCH in point else list(point)
            raise _failure(error, " and ".join(self._described(point).values()), axes) from error

    def _described(self, point: Point) -> dict[str, str]:
        units = {length.name: length.unit for length in self.lengths}
        return {
            axis: f"a length of {size * units[axis]:,}" if axis in units else f"a batch of {size:,}"
            for axis, size in point.items()
        }


def _failure(error: Exception, sizes: str, axes: Collection[str]) -> UnsupportedError:
    failure = cannot_export(
        getattr(error, "layer", ""), f"it fails on {sizes}. {error} {advice(axes)}"
    )
    failure.__cause__ = error
    return failure


def _sizes_in(graph: Graph) -> set[int]:
    variables = (var for each in graph.walk() for var in (*each.inputs, *each.outputs))
    return {size for var in variables for size in var.spec.shape}


def _names(specs: dict[str, Spec], given: Iterable[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if name not in specs:
            raise unknown_name("input", name, specs)
    return names


def _batched_inputs(specs: dict[str, Spec], batched: Iterable[str] | None) -> list[str]:
    if batched is None:
        batched = [name for name, spec in specs.items() if spec.ndim]
    names = _names(specs, batched)
    rows = {specs[name].shape[:1] for name in names}
    if len(rows) > 1 or () in rows:
        shapes = {name: specs[name].shape for name in names}
        raise ShapeError(
            f"The inputs {shapes} share no first axis. Name those that have the batch axis in "
            "batched=[...]."
        )
    return names


def _sequence_inputs(specs: dict[str, Spec], given: Iterable[str], masked: list[str]) -> list[str]:
    """The inputs whose second axis is dynamic."""
    names = [name for name in _names(specs, given) if name not in masked]
    for name in names:
        if specs[name].ndim < 2 or specs[name].shape[1] < 2:
            raise ArgumentError(
                f"An input in sequences= needs an example of shape (batch, steps, ...), with two "
                f"steps or more, but {name!r} has the shape {specs[name].shape}."
            )
    return [name for name in specs if name in names or name in masked]


def _joined(path: Path) -> str:
    return "/".join(map(str, path))


def _output_name(path: Path) -> str:
    return (
        _joined(path)
        if path and isinstance(path[0], str) and path[0]
        else _joined(("output", *path))
    )
