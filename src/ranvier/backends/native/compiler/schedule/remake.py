"""Giving each reader of a normalised or padded image its own computation of it.

An image that is normalised by its own statistics must lie in memory until those are known. Its
centred, scaled, activated and padded forms are each a few instructions away from it, and a gradient
reads them all again. Made anew by each reader, they stay in registers or in a chunk's cache, and
never go out to memory. No bit changes.
"""

import collections

from ranvier.core import passes
from ranvier.core import primitives as p
from ranvier.core.graph import Equation, Graph, Var

_CHEAP = frozenset(
    {"add", "sub", "mul", "neg", "max", "min", "select", "convert", "lt", "le", "and", "or", "not"}
)
# Counting a value as often as it is used, though a kernel computes it once.
_MOST_OPERATIONS = 32
_LARGE = 1 << 17  # Fewer elements stay in a core's cache anyway.


def with_remade_images(graph: Graph) -> Graph:
    """`graph` in which such values have one reader each."""
    remade = _worth_remaking(graph)
    if not remade:
        return graph
    equations: list[Equation] = []

    def own(var: Var) -> Var:
        if var not in remade:
            return var
        maker, copy = remade[var], Var(var.spec)
        equations.append(maker._replace(inputs=tuple(map(own, maker.inputs)), outputs=(copy,)))
        return copy

    for each in graph.equations:
        if remade.keys().isdisjoint(each.outputs) or each.outputs[0] in graph.outputs:
            each = each._replace(inputs=tuple(map(own, each.inputs)))
        equations.append(each)
    return passes.prune(Graph(graph.inputs, equations, graph.outputs, graph.constants))


def _worth_remaking(graph: Graph) -> dict[Var, Equation]:
    """Those values, and what makes each."""
    reduced = {each.inputs[0] for each in graph.equations if each.primitive is p.reduce}
    readers = collections.Counter(var for each in graph.equations for var in each.inputs)
    constants: set[Var] = set()
    by_channel: set[Var] = set()
    remade: dict[Var, Equation] = {}
    # For each cheap value, the one image that it is made from, and in how many operations.
    origins: dict[Var, tuple[Var, int]] = {}
    for each in graph.equations:
        primitive, inputs, outputs, _, _ = each
        if len(outputs) != 1 or outputs[0].spec.size < _LARGE:
            continue
        (value,) = outputs
        if primitive is p.full:
            constants.add(value)
        elif primitive is p.broadcast and inputs[0].spec.size < value.spec.size:
            is_uniform = inputs[0].spec.size == 1
            if is_uniform or inputs[0].spec.shape[-1] > 1:
                (constants if is_uniform else by_channel).add(value)
        elif primitive is p.pad:
            if inputs[0] in origins or readers[inputs[0]] > 1:
                remade[value] = each
        elif primitive.name in _CHEAP or primitive is p.reshape:
            images = [var for var in inputs if var not in constants and var not in by_channel]
            sources = {origins.get(var, (var, 0))[0] for var in images}
            operations = 1 + sum(origins.get(var, (var, 0))[1] for var in images)
            starts = sources <= reduced and not by_channel.isdisjoint(inputs)
            if len(sources) == 1 and operations <= _MOST_OPERATIONS and (operations > 1 or starts):
                origins[value], remade[value] = (sources.pop(), operations), each
    return remade
