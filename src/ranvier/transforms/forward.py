"""Forward mode: running a graph with a tangent beside each value."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from ranvier.core import passes, tracing
from ranvier.core.graph import Equation, Graph
from ranvier.core.primitive import Tangents
from ranvier.core.tensor import Tensor
from ranvier.transforms import ties
from ranvier.transforms.rules import RULES, present


def push(
    graph: Graph, primals: Sequence[Tensor], tangents: Tangents
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The outputs of `graph` and their tangents."""
    graph = ties.guarded(graph, present(tangents))
    values = dict(zip(graph.inputs, primals, strict=True))
    slopes = dict(zip(graph.inputs, tangents, strict=True))
    for equation, dying in zip(graph.equations, passes.last_uses(graph), strict=True):
        primitive, inputs, outputs, params, _ = equation
        operands, moving = [values[var] for var in inputs], [slopes.get(var) for var in inputs]
        if any(present(moving)):
            with deriving(equation):
                results, moved = (RULES.get(primitive) or primitive).jvp(operands, moving, params)
            slopes.update(zip(outputs, moved, strict=True))
        else:
            with tracing.replaying(equation):
                results = primitive.bind(operands, params)
        values.update(zip(outputs, results, strict=True))
        for var in dying:
            del values[var]
            slopes.pop(var, None)
    return [values[var] for var in graph.outputs], [slopes.get(var) for var in graph.outputs]


def deriving(equation: Equation) -> AbstractContextManager[None]:
    """Give the operations traced in this block the origin of the derivative of `equation`."""
    line = equation.origin.line
    if line and not line.endswith(")"):
        line = f"{line} (in the derivative of {equation.primitive.name})"
        equation = equation._replace(origin=equation.origin._replace(line=line))
    return tracing.replaying(equation)
