"""Ordering a graph's equations so that values can be updated in place.

An update waits for the other readers of the value that it replaces. A write to state also waits
for whatever can fail, so that a failure leaves the state whole. Neither waits for an equation that
needs its result.
"""

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence

from ranvier.backends.native.compiler.schedule.simplify import runs_on_host
from ranvier.core.graph import Equation, Graph, Var, has_effects, nested_graphs

_VIEWS = ("reshape", "permute", "slice", "split", "broadcast", "windows")


def updated(equation: Equation) -> list[tuple[Var, Var]]:
    """Each operand whose memory a result of `equation` might take over, with that result."""
    primitive, inputs, outputs, params, _ = equation
    if primitive.name == "scatter":
        return [(inputs[0], outputs[0])]
    if primitive.name == "cond":
        return [(x, y) for y in outputs if y.spec.size > 1 for x in inputs[1:] if x.spec is y.spec]
    if primitive.name in ("scan", "while"):
        first, count = params["consts"], params.get("carries", len(outputs))
        rows = [
            (x, y) for y in outputs[count:] for x in inputs[first + count :] if x.spec is y.spec
        ]
        return [*zip(inputs[first:], outputs[:count], strict=False), *rows]
    return []


def versions(graph: Graph, state: Iterable[Var]) -> set[Var]:
    """The outputs `state`, and the earlier values that might lie in the same memory."""
    found = set(state)
    for equation in reversed(graph.equations) if found else ():
        is_same = equation.primitive.name in ("reshape", "barrier")
        pairs = (
            zip(equation.inputs, equation.outputs, strict=True) if is_same else updated(equation)
        )
        found.update([before for before, after in pairs if after in found])
    return found


def reorder(graph: Graph, state: Collection[Var]) -> Graph:
    """`graph` in such an order. `state` has every version of each piece of state."""
    equations = graph.equations
    fallible = dict.fromkeys(n for n, each in enumerate(equations) if _can_fail(each))
    readers = _readers(equations)
    needs = _needs(equations, fallible)
    # The equations that each depends on, as the bits of a number.
    ancestors: list[int] = []
    for number, direct in enumerate(needs):
        ancestors.append(1 << number)
        for other in direct:
            ancestors[number] |= ancestors[other]

    def first(number: int) -> Iterator[int]:
        yield from needs[number]
        for before, _ in updated(equations[number]):
            yield from readers[before]
        if any(var in state for var in equations[number].outputs):
            yield from list(fallible)

    done: dict[int, Equation] = {}
    for start in range(len(equations)):
        stack, waiting = [] if start in done else [(start, first(start))], 1 << start
        while stack:
            number, others = stack[-1]
            ready = next((n for n in others if n not in done and not ancestors[n] & waiting), None)
            if ready is None:
                done[number] = equations[number]
                fallible.pop(number, None)
                stack.pop()
            else:
                stack.append((ready, first(ready)))
            waiting ^= 1 << (number if ready is None else ready)
    return Graph(graph.inputs, list(done.values()), graph.outputs, graph.constants)


def _can_fail(equation: Equation) -> bool:
    if equation.primitive.name == "check_index" or runs_on_host(equation):
        return True
    return any(any(map(_can_fail, graph.equations)) for graph in nested_graphs(equation.params))


def _readers(equations: Sequence[Equation]) -> dict[Var, list[int]]:
    """For each value, the equations that read it or a view of it."""
    readers: dict[Var, list[int]] = collections.defaultdict(list)
    shared: dict[Var, list[int]] = collections.defaultdict(list)
    for number, equation in enumerate(equations):
        for var in equation.inputs:
            readers[var] = shared[var]
            shared[var].append(number)
        if equation.primitive.name in _VIEWS:
            shared.update(dict.fromkeys(equation.outputs, shared[equation.inputs[0]]))
    return readers


def _needs(equations: Sequence[Equation], fallible: Collection[int]) -> list[list[int]]:
    """What must run before each equation. Nothing that can fail passes a callback."""
    makers = {var: number for number, each in enumerate(equations) for var in each.outputs}
    needs = [[makers[var] for var in each.inputs if var in makers] for each in equations]
    callback: list[int] = []
    since: list[int] = []
    for number in fallible:
        needs[number] += callback
        if has_effects(equations[number]):
            needs[number] += since
            callback, since = [number], []
        else:
            since.append(number)
    return needs
