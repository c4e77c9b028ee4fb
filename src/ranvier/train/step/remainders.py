"""Updating half-precision parameters, which would round most updates away.

In bfloat16, 1 + 0.003 is 1. So what each update loses to rounding is kept in float32 and joins the
next. A parameter and its remainder make a float32 master copy, and yet a handler may replace the
parameters alone.
"""

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.tree import Tree


def initial(params: Tree) -> Tree:
    """The remainders at the start of training."""
    return tree.map(lambda param: ops.zeros(param.shape, dtype=dtypes.float32), params)


def updated(params: Tree, remainders: Tree, updates: Tree) -> tuple[Tree, Tree]:
    """The parameters after `updates`, and their remainders."""
    exact = tree.map(lambda param, rest, step: param + (rest + step), params, remainders, updates)
    rounded = tree.map(lambda new, old: ops.astype(new, old.dtype), exact, params)
    lost = tree.map(lambda new, kept: ops.astype(new - kept, dtypes.float32), exact, rounded)
    return rounded, lost
