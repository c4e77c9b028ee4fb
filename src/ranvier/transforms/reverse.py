"""Reverse mode: a forward sweep over a graph, and a backward sweep that transposes each tangent.

A primitive's derivative is written once, as a tangent rule. The backward sweep traces that rule
for one equation at a time, and runs its linear part backwards. So the factors of a derivative are
computed where they are used, and only values of the original graph live from sweep to sweep.
"""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import compress

from ranvier.core import passes, primitives, tracing
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.primitive import Primitive, Tangents, add_tangents
from ranvier.core.tensor import Tensor
from ranvier.transforms import graphs, ties
from ranvier.transforms.forward import deriving
from ranvier.transforms.graphs import Mask, among, differentiably
from ranvier.transforms.rules import RULES, Pullback, present

# These cost nothing to repeat, and their results are no smaller than their operands.
VIEWS = frozenset(
    [
        primitives.full,
        primitives.iota,
        primitives.broadcast,
        primitives.reshape,
        primitives.permute,
        primitives.stop_gradient,
    ]
)


def sweep(
    graph: Graph, arguments: Sequence[Tensor], active: Mask, seeded: Mask
) -> tuple[list[Tensor], Pullback]:
    """Record `graph`. Gives its outputs, and a pullback from the `seeded` ones to `active` inputs.

    This and the pullback must be called inside a trace.
    """
    graph = ties.guarded(graph, active)
    live = graphs.downstream(graph, active, differentiably)
    live &= graphs.upstream(graph, compress(graph.outputs, seeded), differentiably)
    values = dict(zip(graph.inputs, arguments, strict=True))
    tape: list[tuple[Equation, Pullback]] = []
    for equation in graph.equations:
        primitive, inputs, outputs, params, _ = equation
        operands = [values[var] for var in inputs]
        with tracing.replaying(equation):
            if live.isdisjoint(outputs):
                results: Sequence[Tensor] = primitive.bind(operands, params)
            elif rules := RULES.get(primitive):
                masks = among(inputs, live), among(outputs, live)
                results, pull = rules.vjp(operands, *masks, params)
                tape.append((equation, pull))
            else:
                results = primitive.bind(operands, params)
                pull = functools.partial(_pull, equation, operands, results, among(inputs, live))
                tape.append((equation, pull))
        values.update(zip(outputs, results, strict=True))

    def pullback(seeds: Tangents) -> Tangents:
        totals: dict[Var, Tensor | None] = {}
        _accumulate(totals, graph.outputs, seeds, live)
        for equation, pull in reversed(tape):
            cotangents = [totals.pop(var, None) for var in equation.outputs]
            if any(present(cotangents)):
                with deriving(equation):
                    _accumulate(totals, equation.inputs, pull(cotangents), live)
        return [totals.get(var) for var in graph.inputs]

    return [values[var] for var in graph.outputs], pullback


class Sweeps:
    """The two sweeps over a graph as lists of equations, for callers that run them apart.

    `forward` leads from `inputs` to `outputs`. `backward` leads from `seeds`, one for each seeded
    output, and from values of the forward sweep, to `cotangents`, one or None for each input.
    """

    def __init__(self, graph: Graph, active: Mask, seeded: Mask) -> None:
        count = len(graph.inputs)
        early: list[Equation] = []
        reached: list[bool] = []

        def both(*arguments: Tensor) -> list[Tensor]:
            outputs, pullback = sweep(graph, arguments[:count], active, seeded)
            early.extend(_current_trace().equations)
            cotangents = pullback(graphs.expand(arguments[count:], seeded))
            reached.extend(present(cotangents))
            return outputs + [cotangent for cotangent in cotangents if cotangent is not None]

        seeds = compress(graph.output_specs, seeded)
        joint, captured = tracing.trace(both, [*graph.input_specs, *seeds])
        constants, self.inputs, self.seeds = graphs.cut(joint.inputs, len(captured), count)
        self.outputs, found = graphs.cut(joint.outputs, len(graph.outputs))
        self.cotangents = graphs.expand(found, reached)
        self.constants = dict(zip(constants, captured, strict=True))
        is_early = set(map(id, early))
        self.forward = [equation for equation in joint.equations if id(equation) in is_early]
        views = [equation for equation in self.forward if equation.primitive in VIEWS]
        self.backward = views + list(joint.equations[len(self.forward) :])

    def given(self, arguments: Sequence[Tensor]) -> dict[Var, Tensor]:
        """The values known before either sweep, from those of the inputs."""
        return self.constants | dict(zip(self.inputs, arguments, strict=True))

    def residuals(self, wanted: Sequence[Var | None], at_hand: Iterable[Var]) -> list[Var]:
        """The values that the forward sweep must save for the backward one to compute `wanted`."""
        known = {*at_hand, *self.seeds, *self.constants}
        targets = [var for var in wanted if var is not None]
        needed = passes.needed_equations(self.backward, targets, known=known)
        known.update([var for equation in needed for var in equation.outputs])
        read = [*[var for equation in needed for var in equation.inputs], *targets]
        return [var for var in dict.fromkeys(read) if var not in known]

    def pull(self, known: Mapping[Var, Tensor], seeds: Sequence[Tensor]) -> list[Tensor | None]:
        """Run the backward sweep, from the values of the inputs and the residuals."""
        values = {**known, **dict(zip(self.seeds, seeds, strict=True))}
        wanted = [var for var in self.cotangents if var is not None]
        found = graphs.compute(self.backward, values, wanted)
        return graphs.expand(found, [var is not None for var in self.cotangents])


def transpose(
    equations: Sequence[Equation],
    linear: Container[Var],
    outputs: Sequence[Var],
    seeds: Tangents,
    value_of: Callable[[Var], Tensor],
) -> dict[Var, Tensor | None]:
    """The cotangents of the `linear` values that `equations`, which are linear in them, read."""
    totals: dict[Var, Tensor | None] = {}
    _accumulate(totals, outputs, seeds, linear)
    for primitive, inputs, results, params, _ in reversed(equations):
        cotangents = [totals.pop(var, None) for var in results]
        if any(present(cotangents)):
            operands = [var.spec if var in linear else value_of(var) for var in inputs]
            seed = cotangents if primitive.has_many_results else cotangents[0]
            _accumulate(totals, inputs, primitive.transpose(seed, *operands, **params), linear)
    return totals


def partition(
    equations: Iterable[Equation], linear: set[Var]
) -> tuple[list[Equation], list[Equation]]:
    """The equations that do not depend on `linear`, and those that do, whose outputs join it."""
    fixed, dependent = [], []
    for equation in equations:
        if linear.isdisjoint(equation.inputs):
            fixed.append(equation)
        else:
            dependent.append(equation)
            linear.update(equation.outputs)
    return fixed, dependent


def _pull(
    equation: Equation,
    operands: Sequence[Tensor],
    results: Sequence[Tensor],
    active: Mask,
    cotangents: Tangents,
) -> Tangents:
    """Trace one primitive's tangent rule, and put its transpose in place of its linear part."""
    trace, primitive = _current_trace(), equation.primitive
    start = len(trace.equations)
    sources = [Var(x.spec) for x in compress(operands, active)]
    tangents = graphs.expand([tracing.Tracer(trace, var) for var in sources], active)
    repeats: dict[Var, Var] = {}
    if type(primitive).jvp is Primitive.jvp:
        moved: Tangents = [primitive.tangent(tangents, *results, *operands, **equation.params)]
    else:
        again, moved = primitive.jvp(operands, tangents, equation.params)
        repeats = {trace.var_of(a): trace.var_of(b) for a, b in zip(again, results, strict=True)}
    linear = set(sources)
    fixed, dependent = partition(graphs.rename(trace.equations[start:], repeats), linear)
    trace.equations[start:] = fixed
    outputs = [trace.var_of(tangent) for tangent in moved if tangent is not None]
    seeds = list(compress(cotangents, present(moved)))
    totals = transpose(dependent, linear, outputs, seeds, functools.partial(tracing.Tracer, trace))
    return graphs.expand(map(totals.get, sources), active)


def _accumulate(
    totals: dict[Var, Tensor | None],
    variables: Sequence[Var],
    parts: Tangents,
    live: Container[Var],
) -> None:
    for var, part in zip(variables, parts, strict=True):
        if part is not None and var in live:
            totals[var] = add_tangents(totals.get(var), part)


def _current_trace() -> tracing.Trace:
    trace = tracing.state.trace
    assert trace is not None
    return trace
