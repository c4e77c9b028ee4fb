"""Graphs traced at several batch sizes become one program for any batch size.

A graph's shapes are plain numbers. Where they, or an operation's parameters, differ between the
traces, the program has the rule that they follow in their place.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ranvier.core.errors import UnsupportedError
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.primitive import Primitive
from ranvier.core.spec import Spec
from ranvier.export import sizes
from ranvier.export.sizes import Shape

FIXED_BATCH_ADVICE = "To export for the example's batch size alone, pass batched=()."

_LARGE_BATCH = 1009


@dataclass(frozen=True)
class GeneralEquation:
    """An equation for any batch size. `is_fixed` if nothing in it depends on that."""

    primitive: Primitive
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    input_shapes: tuple[Shape, ...]
    shapes: tuple[Shape, ...]
    params: dict[str, Any]
    layer: str
    is_fixed: bool


@dataclass(frozen=True)
class GeneralGraph:
    """A graph for any batch size."""

    inputs: tuple[Var, ...]
    steps: tuple[GeneralEquation, ...]
    outputs: tuple[Var, ...]


def cannot_export(layer: str, reason: str) -> UnsupportedError:
    """The error for something in `layer` that ONNX cannot express."""
    subject = f"the layer {layer!r}" if layer else "this model"
    return UnsupportedError(f"Cannot export {subject} to ONNX: {reason}")


def for_any_batch(trace: Callable[[int], Graph]) -> tuple[GeneralGraph, Graph]:
    """The program of which each `trace(batch)` is an instance, and the one with its variables."""
    graphs = {_LARGE_BATCH: trace(_LARGE_BATCH)}
    # Tracing drops a reshape or broadcast that changes nothing, so a batch size that happens to
    # match another size could give another graph.
    taken = {
        size
        for equation in graphs[_LARGE_BATCH].walk()
        for var in (*equation.inputs, *equation.outputs)
        for size in var.spec.shape
        if 0 < size < _LARGE_BATCH // 2
    }
    free = (n for n in itertools.count(3) if all(size % n for size in taken))
    # Small and large, odd and even, so that clipping and rounding do not pass for a polynomial.
    small = next(free)
    even = next(n for n in free if n % 2 == 0)
    graphs |= {batch: trace(batch) for batch in (small, even, next(free))}
    assert len(graphs) == sizes.SAMPLES
    return merge(graphs), graphs[_LARGE_BATCH]


def merge(graphs: dict[int, Graph]) -> GeneralGraph:
    """One program from graphs by batch size. It has the variables of the first."""
    program = _Merger(list(graphs)).program(list(graphs.values()), "")
    require_same_constants(program, list(graphs.values()))
    return program


def require_same_constants(program: GeneralGraph, graphs: Sequence[Graph]) -> None:
    """Raise unless the traces close over equal arrays. `program` has the first's variables."""
    columns = zip(*[graph.constants for graph in graphs], strict=True)
    for var, constants in zip(program.inputs, columns, strict=False):
        if len(set(map(id, constants))) > 1 and (
            len({(array.shape, array.tobytes()) for array in map(np.asarray, constants)}) > 1
        ):
            user = next((step.layer for step in program.steps if var in step.inputs), "")
            raise _depends_on_batch(user, "an array that it makes outside the graph changes")


class _Merger:
    def __init__(self, batches: list[int]) -> None:
        self._batches = batches
        self._fitted: dict[tuple[float, ...], object] = {}

    def program(self, graphs: Sequence[Graph], outer_layer: str) -> GeneralGraph:
        numbers = [{var: place for place, var in enumerate(graph.inputs)} for graph in graphs]

        def wiring(variables: Sequence[Sequence[Var]]) -> set[tuple[int, ...]]:
            pairs = zip(numbers, variables, strict=True)
            return {tuple(number[var] for var in used) for number, used in pairs}

        steps: list[GeneralEquation] = []
        for equations in itertools.zip_longest(*[graph.equations for graph in graphs]):
            layers = [equation.origin.scope for equation in equations if equation]
            # Where the traces part ways, one of them may already be in the next layer.
            lingering = steps and steps[-1].layer in layers and len(set(layers)) > 1
            layer = (steps[-1].layer if lingering else layers[0]) or outer_layer
            kinds = {e and (e.primitive, len(e.outputs), *sorted(e.params)) for e in equations}
            if len(kinds) > 1 or len(wiring([equation.inputs for equation in equations])) > 1:
                raise _depends_on_batch(layer, "its operations change")
            steps.append(self._step(equations, layer))
            for number, equation in zip(numbers, equations, strict=True):
                number.update(zip(equation.outputs, itertools.count(len(number))))
        if len(wiring([graph.outputs for graph in graphs])) > 1:
            raise _depends_on_batch(outer_layer, "its results change")
        return GeneralGraph(graphs[0].inputs, tuple(steps), graphs[0].outputs)

    def _step(self, equations: Sequence[Equation], layer: str) -> GeneralEquation:
        first = equations[0]
        given = self._value([tuple(v.spec.shape for v in e.inputs) for e in equations], layer)
        shapes = self._value([tuple(v.spec.shape for v in e.outputs) for e in equations], layer)
        params = {
            name: self._value([equation.params[name] for equation in equations], layer)
            for name, value in first.params.items()
            if not isinstance(value, Spec)  # It is the result's, which `shapes` has.
        }
        is_fixed = _is_fixed((shapes, *params.values()))
        return GeneralEquation(
            first.primitive, first.inputs, first.outputs, given, shapes, params, layer, is_fixed
        )

    def _value(self, values: Sequence[Any], layer: str) -> Any:
        first = values[0]
        if isinstance(first, Graph):
            return self.program(values, layer)
        if isinstance(first, tuple) and all(len(value) == len(first) for value in values):
            items = [self._value(column, layer) for column in zip(*values, strict=True)]
            return type(first)(*items) if hasattr(first, "_fields") else tuple(items)
        if all(value == first or (value != value and first != first) for value in values):
            return first
        if all(type(value) in (int, float) for value in values):
            key = tuple(values)
            if key not in self._fitted:
                self._fitted[key] = sizes.fit(self._batches, values)
            if self._fitted[key] is not None:
                return self._fitted[key]
        raise _depends_on_batch(layer, "one of its sizes or numbers changes irregularly")


def _is_fixed(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return not isinstance(value, sizes.Polynomial | sizes.Power | GeneralGraph)


def _depends_on_batch(layer: str, what: str) -> UnsupportedError:
    return cannot_export(layer, f"{what} with the batch size. {FIXED_BATCH_ADVICE}")
