"""Dropping the results of loops and branches that nothing reads, with the work behind them."""

from itertools import compress

from ranvier.core.graph import Equation, Graph, has_effects
from ranvier.core.primitives import control
from ranvier.transforms.graphs import Mask, among

_NESTED = {control.scan: ("body",), control.cond: ("if_true", "if_false")}


def trim(graph: Graph) -> Graph:
    """`graph` with no unread `ys` of a scan or results of a cond."""
    read, kept = set(graph.outputs), []
    for equation in reversed(graph.equations):
        if not read.isdisjoint(equation.outputs) or has_effects(equation):
            if equation.primitive in _NESTED:
                equation = _with_results(equation, among(equation.outputs, read))
            kept.append(equation)
            read.update(equation.inputs)
    return Graph(graph.inputs, reversed(kept), graph.outputs)


def _with_results(equation: Equation, wanted: Mask) -> Equation:
    params = dict(equation.params)
    carries = params.get("carries", 0)
    wanted = [*[True] * carries, *wanted[carries:]]
    for name in _NESTED[equation.primitive]:
        inner = params[name]
        params[name] = trim(Graph(inner.inputs, inner.equations, compress(inner.outputs, wanted)))
    return equation._replace(outputs=tuple(compress(equation.outputs, wanted)), params=params)
