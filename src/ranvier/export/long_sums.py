"""Ranvier widens a long `scatter_add`, so its traces differ between small and large batches."""

from collections import Counter

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.graph import Equation, Graph


def without_widening(graph: Graph) -> list[Equation]:
    """The equations, less the conversions around such a sum. The file widens every one anyway."""
    uses = Counter([*graph.outputs, *[var for each in graph.equations for var in each.inputs]])
    kept: list[Equation] = []
    for equation in graph.equations:
        kept.append(equation)
        if [each.primitive for each in kept[-4:]] != [p.convert, p.convert, p.scatter, p.convert]:
            continue
        x, updates, scatter, result = kept[-4:]
        wide = (*x.outputs, *updates.outputs, *scatter.outputs)
        narrow = {var.spec.dtype for var in (*x.inputs, *updates.inputs, *result.outputs)}
        if (
            scatter.params["op"] == "add"
            and (*scatter.inputs[:2], *result.inputs) == wide
            and all(uses[var] == 1 and var.spec.dtype == dtypes.float64 for var in wide)
            and len(narrow) == 1
            and dtypes.is_floating(*narrow)
        ):
            inputs = (*x.inputs, *updates.inputs, *scatter.inputs[2:])
            kept[-4:] = [scatter._replace(inputs=inputs, outputs=result.outputs)]
    return kept
