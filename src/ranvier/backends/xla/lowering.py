"""A graph as a JAX computation."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax.numpy as jnp

from ranvier.backends.xla import (
    elementwise,
    indexing,
    layout,
    linalg,
    products,
    reductions,
    sliding,
)
from ranvier.backends.xla.callbacks import callback
from ranvier.backends.xla.control import ControlFlow
from ranvier.backends.xla.faults import Faults
from ranvier.backends.xla.rule import Array, Rule
from ranvier.core.errors import UnsupportedError
from ranvier.core.graph import Equation, Graph, Var, has_effects, nested_graphs

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **indexing.RULES,
    **layout.RULES,
    **linalg.RULES,
    **products.RULES,
    **reductions.RULES,
    **sliding.RULES,
}


class Lowering:
    """Applies the rule for each primitive of a graph to JAX's tracers."""

    def __init__(self, rules: Mapping[str, Rule], faults: Faults) -> None:
        self._rules: dict[str, Rule] = {
            **rules,
            **ControlFlow(self, faults).rules,
            "check_index": faults.check_index,
            "callback": partial(callback, faults),
        }

    def __call__(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        values = dict(zip(graph.inputs, arguments, strict=True))
        permuted = _permuted(graph)
        for equation in graph.equations:
            operands = [values[var] for var in equation.inputs]
            if _gathers_few(equation) and equation.inputs[0] in permuted:
                source, axes = permuted[equation.inputs[0]]
                gathered = indexing.gather_permuted(values[source], axes, *operands[1:])
                results: Sequence[Array] = [gathered]
            else:
                results = self._apply(equation, operands)
            values.update(zip(equation.outputs, results, strict=True))
        return [values[var] for var in graph.outputs]

    def _apply(self, equation: Equation, operands: Sequence[Array]) -> Sequence[Array]:
        name, params = equation.primitive.name, equation.params
        specs = [var.spec for var in equation.outputs]
        # No rule need think about empty results, many of which JAX refuses.
        is_plain = not has_effects(equation) and not any(nested_graphs(params))
        if is_plain and not any(spec.size for spec in specs):
            return [jnp.zeros(spec.shape, spec.dtype) for spec in specs]
        if name not in self._rules:
            raise UnsupportedError(f"The xla backend has no rule for the primitive {name}.")
        results = self._rules[name](*operands, **params)
        return results if isinstance(results, list | tuple) else [results]


def _permuted(graph: Graph) -> dict[Var, tuple[Var, tuple[int, ...]]]:
    """For each value that is another with its axes permuted, that other and the permutation."""
    found: dict[Var, tuple[Var, tuple[int, ...]]] = {}
    for primitive, inputs, outputs, params, _ in graph.equations:
        if primitive.name == "permute":
            source, axes = found.get(inputs[0], (inputs[0], range(inputs[0].spec.ndim)))
            found[outputs[0]] = source, tuple(axes[axis] for axis in params["axes"])
    return found


def _gathers_few(equation: Equation) -> bool:
    if equation.primitive.name != "gather":
        return False
    return 0 < equation.outputs[0].spec.size < equation.inputs[0].spec.size
