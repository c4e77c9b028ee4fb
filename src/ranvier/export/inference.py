"""A model's inference, traced for any batch size."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ranvier import transforms
from ranvier.core import tracing, tree
from ranvier.core.errors import Error, ShapeError, UnsupportedError, unknown_name
from ranvier.core.graph import Graph
from ranvier.core.spec import Spec
from ranvier.core.structure import Path
from ranvier.export import instances, program, suspects
from ranvier.export.program import FIXED_BATCH_ADVICE, GeneralGraph, cannot_export
from ranvier.nn import Model, Weights


class Inference:
    """A model's inference as a program, whose inputs are `constants` and then those of `specs`."""

    def __init__(
        self, model: Model, weights: Weights, specs: dict[str, Spec], batched: Iterable[str] | None
    ) -> None:
        self._apply, self._weights = model.build()[1], weights
        self.specs = {name: specs[name] for name in model.plan.inputs if name in specs}
        self.batched = _batched_inputs(self.specs, batched)
        self.output_names: list[str] = []
        graph = self._trace(list(self.specs.values()))
        for equation in graph.walk():
            if equation.primitive.has_effects:
                reason = "it calls back into Python. Take out its hooks, prints and callbacks."
                raise cannot_export(equation.origin.scope, reason)
        self.program: GeneralGraph
        if self.batched:
            self.program, graph = program.for_any_batch(self._trace_batch)
            self._check_other_batches(model, graph)
        else:
            self.program = program.merge({0: graph})
        paths, leaves, _ = tree.flatten_with_paths(weights)
        self.constants = [("", np.asarray(constant)) for constant in graph.constants]
        self.constants += [(_joined(p), np.asarray(x)) for p, x in zip(paths, leaves, strict=True)]

    def _check_other_batches(self, model: Model, fitted: Graph) -> None:
        example = self.specs[self.batched[0]].shape[0]
        for batch in sorted({example, *suspects.suspect_batches(model, self.program)} - {0}):
            try:
                graph = self._trace_batch(batch)
            except UnsupportedError:
                continue  # The model itself has no result for this size.
            instances.require_instance(self.program, batch, program.merge({batch: graph}))
            program.require_same_constants(self.program, [fitted, graph])

    def _trace(self, specs: list[Spec]) -> Graph:
        def infer(weights: Weights, inputs: list[Any]) -> list[Any]:
            output = self._apply(weights, dict(zip(self.specs, inputs, strict=True)))
            paths, leaves, _ = tree.flatten_with_paths(output)
            self.output_names = [_output_name(path) for path in paths]
            return leaves

        with tracing.for_any_size():
            graph: Graph = transforms.make_graph(infer)(self._weights, specs)
        return graph

    def _trace_batch(self, batch: int) -> Graph:
        specs = [
            spec.with_shape((batch, *spec.shape[1:])) if name in self.batched else spec
            for name, spec in self.specs.items()
        ]
        try:
            return self._trace(specs)
        except (Error, ArithmeticError, AssertionError, LookupError, ValueError) as error:
            reason = f"it fails on a batch of {batch}. {error} {FIXED_BATCH_ADVICE}"
            raise cannot_export("", reason) from error


def _batched_inputs(specs: dict[str, Spec], batched: Iterable[str] | None) -> list[str]:
    if batched is None:
        batched = [name for name, spec in specs.items() if spec.ndim]
    names = [batched] if isinstance(batched, str) else list(batched)
    for name in names:
        if name not in specs:
            raise unknown_name("input", name, specs)
    lengths = {specs[name].shape[:1] for name in names}
    if len(lengths) > 1 or () in lengths:
        shapes = {name: specs[name].shape for name in names}
        raise ShapeError(
            f"The inputs {shapes} share no first axis. Name those that have the batch axis in "
            "batched=[...]."
        )
    return names


def _joined(path: Path) -> str:
    return "/".join(map(str, path))


def _output_name(path: Path) -> str:
    return (
        _joined(path)
        if path and isinstance(path[0], str) and path[0]
        else _joined(("output", *path))
    )
