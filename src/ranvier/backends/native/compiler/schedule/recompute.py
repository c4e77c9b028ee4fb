"""Computing large values again, where that is cheap, in place of keeping them.

A gradient keeps much that is a few instructions away from something else that it keeps: a scaled
copy, a masked one, an activation's output. At the point where the most bytes are alive, each such
value is dropped, and its later readers get a second computation of it. No bit changes.
"""

import collections
import itertools
from collections.abc import Mapping

from ranvier.core import passes
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.primitives import control

PRODUCTS = frozenset(
    {"dot", "conv", "conv_kernel_grad", "panel_dot", "panel_conv", "panel_quantized"}
    | {"winograd_conv", "winograd_kernel_grad", "paired_dot", "panel_paired_dot"}
)
_VIEWS = frozenset({"reshape", "permute", "broadcast", "full"})
_CHEAP = frozenset({"add", "sub", "mul", "neg", "max", "select", "convert", "lt", "le", "and"})
# A lone reader computes these too where it stands, so it is their operands that are kept.
_DEFERRED = _VIEWS | _CHEAP | {"div", "exp"}

# Computing these takes about as long as storing them and reading them back.
_AFFORDABLE = _CHEAP | {"exp"}
# So does a batched product that adds up this few terms, such as attention's scores.
_MOST_TERMS = 64

# What is this many times smaller than a dropped value, as its rows' maxima are, is kept for it.
_SMALL_RATIO = 32

_MOST_OPERATIONS = 8
_LARGE_BYTES = 1 << 20
# A program that would save less keeps its values, and so all its speed.
_LEAST_SAVING = 32 << 20


def with_less_kept(graph: Graph, uses: Mapping[Var, int]) -> Graph:
    """`graph` with a lower peak of memory. A value with several `uses` is one in memory."""
    sizes = (var.spec.nbytes for each in graph.equations for var in each.outputs)
    if sum(size for size in sizes if size >= _LARGE_BYTES) < _LEAST_SAVING:
        return graph
    peak = _Peak(graph, uses)
    saving = sum(var.spec.nbytes for var in peak.dropped)
    return peak.rewritten() if saving >= _LEAST_SAVING else graph


class _Peak:
    """The values that are alive at the graph's peak, and which of them can be dropped."""

    def __init__(self, graph: Graph, uses: Mapping[Var, int]) -> None:
        self._graph = graph
        self._makers = {var: each for each in graph.equations for var in each.outputs}
        self._times, lives = _lives(graph, uses)
        changes = [0] * (len(graph.equations) + 1)
        for var, (first, last) in lives.items():
            changes[first] += var.spec.nbytes
            changes[last] -= var.spec.nbytes
        alive = list(itertools.accumulate(changes))
        # Elsewhere, as in an optimizer's update, fusion may keep the values in registers.
        products = [n for n, each in enumerate(graph.equations) if each.primitive.name in PRODUCTS]
        self._time = max(products, key=alive.__getitem__, default=0)
        self._kept = {var for var, (first, last) in lives.items() if first <= self._time < last}
        self.dropped: set[Var] = set()
        # The large values that the dropped ones are made from, in a fixed order.
        self._sources: dict[Var, None] = {}
        for var in [var for var in self._makers if var in self._kept]:
            if var.spec.nbytes < _LARGE_BYTES or var in graph.outputs:
                continue
            if (sources := self._sources_of(var)) is not None:
                self._kept.remove(var)
                self._kept.update(sources)
                self.dropped.add(var)
                self._sources.update(dict.fromkeys(sources))

    def _is_at_hand(self, var: Var) -> bool:
        return var in self._kept or var not in self._makers or var.spec.nbytes < _LARGE_BYTES // 16

    def _sources_of(self, value: Var) -> list[Var] | None:
        """Kept or small values from which a few cheap operations make `value`, if any do."""
        sources, waiting, seen, operations = [], [value], {value}, 0
        while waiting:
            maker = self._makers[waiting.pop()]
            if maker.primitive.name not in _VIEWS:
                operations += 1
                if operations > _MOST_OPERATIONS or not _is_affordable(maker):
                    return None
            for var in dict.fromkeys(var for var in maker.inputs if var not in seen):
                seen.add(var)
                if var in self._kept:
                    sources.append(var)
                elif not self._is_at_hand(var):
                    is_small = var.spec.nbytes * _SMALL_RATIO <= value.spec.nbytes
                    (sources if is_small and var not in self.dropped else waiting).append(var)
        return sources

    def rewritten(self) -> Graph:
        """The graph in which nothing after the peak reads a dropped value."""
        timed = sorted(zip(self._times, self._graph.equations, strict=True), key=lambda x: x[0])
        equations = [each for time, each in timed if time <= self._time]
        # Without the barrier, fusion would move each second computation back to the first.
        again = {var: Var(var.spec) for var in self._sources}
        equations.append(Equation(control.barrier, tuple(again), tuple(again.values()), {}))
        stale = set(self.dropped)
        for each in equations:
            if each.primitive.name in _VIEWS and not stale.isdisjoint(each.inputs):
                stale.update(each.outputs)

        def remade(var: Var) -> Var:
            if var not in again and not self._is_at_hand(var):
                maker = self._makers[var]
                inputs, again[var] = tuple(map(remade, maker.inputs)), Var(var.spec)
                equations.append(maker._replace(inputs=inputs, outputs=(again[var],)))
            return again.get(var, var)

        for each in (each for time, each in timed if time > self._time):
            inputs = tuple([remade(var) if var in stale else var for var in each.inputs])
            equations.append(each._replace(inputs=inputs))
        graph = self._graph
        return passes.prune(Graph(graph.inputs, equations, graph.outputs, graph.constants))


def _is_affordable(equation: Equation) -> bool:
    if equation.primitive.name != "dot":
        return equation.primitive.name in _AFFORDABLE
    left, result = equation.inputs[0].spec, equation.outputs[0].spec
    return result.ndim > 2 and left.shape[-1] <= min(_MOST_TERMS, result.shape[-1] // 2)


def _lives(graph: Graph, uses: Mapping[Var, int]) -> tuple[list[int], dict[Var, tuple[int, int]]]:
    """When each equation is really computed, and when each stored value is made and last read."""
    count = len(graph.equations)
    times = list(range(count))
    reads = collections.defaultdict(list, {var: [count] for var in graph.outputs})
    lives = {}
    for number, (primitive, inputs, outputs, _, _) in reversed(list(enumerate(graph.equations))):
        when = [number]
        if primitive.name in _VIEWS or (primitive.name in _DEFERRED and uses[outputs[0]] == 1):
            when = reads[outputs[0]] or when
            times[number] = min(when)
        else:
            lives.update({var: (number, max(reads[var], default=number)) for var in outputs})
        for var in inputs:
            reads[var] += {min(when), max(when)}
    return times, lives
