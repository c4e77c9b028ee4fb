"""Graphs traced at several sizes of the dynamic axes become one program for any.

A graph's shapes are plain numbers. Where they, or an operation's parameters, differ between the
traces, the program has the rule that they follow in their place.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ranvier.core.errors import Error, UnsupportedError
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.primitive import Primitive
from ranvier.core.spec import Spec
from ranvier.export.tracing import sizes
from ranvier.export.tracing.sizes import BATCH, Grid, Shape

#: What a model's code raises for sizes that it cannot take.
MODEL_FAILURES = (Error, ArithmeticError, AssertionError, LookupError, ValueError)


@dataclass(frozen=True)
class GeneralEquation:
    """An equation for any sizes. `is_fixed` if nothing in it depends on them."""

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
    """A graph for any sizes."""

    inputs: tuple[Var, ...]
    steps: tuple[GeneralEquation, ...]
    outputs: tuple[Var, ...]

    def walk(self) -> Iterator[GeneralEquation]:
        """Every step, and those nested in it."""
        for step in self.steps:
            yield step
            for nested in step.params.values():
                if isinstance(nested, GeneralGraph):
                    yield from nested.walk()


def cannot_export(layer: str, reason: str) -> UnsupportedError:
    """The error for something in `layer` that ONNX cannot express."""
    subject = f"the layer {layer!r}" if layer else "this model"
    return UnsupportedError(f"Cannot export {subject} to ONNX: {reason}")


def advice(axes: Collection[str]) -> str:
    """What to do about a model that cannot have these dynamic axes."""
    if set(axes) == {BATCH}:
        return "To export for the example's batch size alone, pass batched=()."
    return "To export for one length alone, give arrays as the example, without sequences=."


def merge(grid: Grid, graphs: Sequence[Graph]) -> GeneralGraph:
    """One program from the graphs at the points of `grid`. It has the variables of the first."""
    program = _Merger(grid).program(graphs, "")
    require_same_constants(program, graphs, grid.axes)
    return program


def require_same_constants(
    program: GeneralGraph, graphs: Sequence[Graph], axes: Collection[str]
) -> None:
    """Raise unless the traces close over equal arrays. `program` has the first's variables."""
    columns = zip(*[graph.constants for graph in graphs], strict=True)
    for var, constants in zip(program.inputs, columns, strict=False):
        if len(set(map(id, constants))) > 1 and (
            len({(array.shape, array.tobytes()) for array in map(np.asarray, constants)}) > 1
        ):
            user = next((step.layer for step in program.steps if var in step.inputs), "")
            raise _depends_on(axes, user, "an array that it makes outside the graph changes")


class _Merger:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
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
                raise _depends_on(self._grid.axes, layer, "its operations change")
            steps.append(self._step(equations, layer))
            for number, equation in zip(numbers, equations, strict=True):
                number.update(zip(equation.outputs, itertools.count(len(number))))
        if len(wiring([graph.outputs for graph in graphs])) > 1:
            raise _depends_on(self._grid.axes, outer_layer, "its results change")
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
                self._fitted[key] = self._grid.fit(values)
            if self._fitted[key] is not None:
                return self._fitted[key]
        raise _depends_on(self._grid.axes, layer, "one of its sizes or numbers changes irregularly")


def _is_fixed(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return not isinstance(value, sizes.Polynomial | sizes.Power | GeneralGraph)


def _depends_on(axes: Collection[str], layer: str, what: str) -> UnsupportedError:
    size = "batch size" if set(axes) == {BATCH} else "length"
    return cannot_export(layer, f"{what} with the {size}. {advice(axes)}")
