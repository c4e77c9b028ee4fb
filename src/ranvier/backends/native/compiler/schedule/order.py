"""Ordering a graph's equations so that values can be updated in place.

An update waits for the other readers of the value that it replaces. A write to state also waits
for whatever can fail, so that a failure leaves the state whole. Neither waits for an equation that
needs its result. A check that needs no product, such as that of a batch's labels, goes first, where
it splits no run of kernels that threads could share.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ranvier.backends.native.compiler.schedule.simplify import runs_on_host
from ranvier.core.graph import Equation, Graph, Var, has_effects, nested_graphs

_VIEWS = ("reshape", "permute", "slice", "split", "broadcast", "windows")
_PRODUCTS = {"dot", "conv", "panel_dot", "panel_conv", "winograd_conv", "panel_quantized"}
_PRODUCTS |= {"paired_dot", "panel_paired_dot"}


class _Update(NamedTuple):
    """Any of `results` might take over the memory of any of `operands`."""

    operands: Sequence[Var]
    results: Sequence[Var]


def updated(equation: Equation) -> list[Var]:
    """The operands whose memory a result of `equation` might take over."""
    return [var for update in _updates(equation) for var in update.operands]


def _updates(equation: Equation) -> list[_Update]:
    primitive, inputs, outputs, params, _ = equation
    if primitive.name == "scatter":
        return [_Update(inputs[:1], outputs)]
    if primitive.name == "cond":
        return _by_type(inputs[1:], [var for var in outputs if var.spec.size > 1])
    if primitive.name in ("scan", "while"):
        first, count = params["consts"], params.get("carries", len(outputs))
        rows = _by_type(inputs[first + count :], outputs[count:])
        return _in_turn(inputs[first:], outputs[:count]) + rows
    return []


def _in_turn(operands: Sequence[Var], results: Sequence[Var]) -> list[_Update]:
    return [_Update([x], [y]) for x, y in zip(operands, results, strict=False)]


def _by_type(operands: Sequence[Var], results: Sequence[Var]) -> list[_Update]:
    return [
        _Update(*[[var for var in side if var.spec is spec] for side in (operands, results)])
        for spec in dict.fromkeys([var.spec for var in results])
    ]


def versions(graph: Graph, state: Iterable[Var]) -> set[Var]:
    """The outputs `state`, and the earlier values that might lie in the same memory."""
    found = set(state)
    for each in reversed(graph.equations) if found else ():
        is_same = each.primitive.name in ("reshape", "barrier")
        for operands, results in _in_turn(each.inputs, each.outputs) if is_same else _updates(each):
            if not found.isdisjoint(results):
                found.update(operands)
    return found


def reorder(graph: Graph, state: Collection[Var]) -> Graph:
    """`graph` in such an order. `state` has every version of each piece of state."""
    equations = graph.equations
    names = [each.primitive.name for each in equations]
    checks_late = "check_index" in itertools.dropwhile(lambda name: name not in _PRODUCTS, names)
    if not (state or checks_late or any(map(_updates, equations))):
        return graph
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
        for before in updated(equations[number]):
            yield from readers[before]
        if any(var in state for var in equations[number].outputs):
            yield from list(fallible)

    done: dict[int, Equation] = {}
    products = sum(1 << n for n, each in enumerate(equations) if each.primitive.name in _PRODUCTS)
    checks = [n for n in fallible if equations[n].primitive.name == "check_index"]
    for start in (*[n for n in checks if not ancestors[n] & products], *range(len(equations))):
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
