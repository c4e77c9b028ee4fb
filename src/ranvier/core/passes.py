"""Walks of a graph, and rewrites of it that change no result."""

from collections.abc import Container, Iterable, Sequence

from ranvier.core.graph import Equation, Graph, Var, has_effects, params_key


def needed_equations(
    equations: Sequence[Equation],
    outputs: Iterable[Var],
    *,
    known: Container[Var] = (),
    effects: bool = True,
) -> list[Equation]:
    """The equations that lead to `outputs`, or that have effects, given the values in `known`."""
    live = {var for var in outputs if var not in known}
    needed = []
    for equation in reversed(equations):
        if not live.isdisjoint(equation.outputs) or (effects and has_effects(equation)):
            needed.append(equation)
            live.update([var for var in equation.inputs if var not in known])
    return needed[::-1]


def dependents(equations: Iterable[Equation], sources: Iterable[Var]) -> set[Var]:
    """`sources`, and every value that `equations` make from any of them."""
    found = set(sources)
    for equation in equations:
        if not found.isdisjoint(equation.inputs):
            found.update(equation.outputs)
    return found


def prune(graph: Graph) -> Graph:
    """`graph` without the equations that nothing uses."""
    equations = needed_equations(graph.equations, graph.outputs)
    return Graph(graph.inputs, equations, graph.outputs, graph.constants)


def computing_first(graph: Graph, value: Var) -> list[Equation]:
    """The equations of `graph`, with those that `value` needs first, unless any has an effect."""
    first = [] if graph.has_effects else needed_equations(graph.equations, [value])
    early = set(map(id, first))
    return first + [equation for equation in graph.equations if id(equation) not in early]


def merge_duplicates(graph: Graph) -> Graph:
    """`graph` with each repeated computation done once."""
    replaced: dict[Var, Var] = {}
    seen: dict[object, Equation] = {}
    equations = []
    for equation in graph.equations:
        inputs = tuple([replaced.get(var, var) for var in equation.inputs])
        equation = equation._replace(inputs=inputs)
        key = (equation.primitive, inputs, params_key(equation.params))
        first = equation if has_effects(equation) else seen.setdefault(key, equation)
        if first is equation:
            equations.append(equation)
        else:
            replaced.update(zip(equation.outputs, first.outputs, strict=True))
    outputs = [replaced.get(var, var) for var in graph.outputs]
    return Graph(graph.inputs, equations, outputs, graph.constants)


def last_uses(graph: Graph) -> list[list[Var]]:
    """For each equation, the values that nothing needs once it has run."""
    seen = set(graph.outputs)
    dying = []
    for equation in reversed(graph.equations):
        touched = dict.fromkeys(equation.inputs + equation.outputs)
        dying.append([var for var in touched if var not in seen])
        seen.update(touched)
    return dying[::-1]
