"""Updating half-precision parameters, which would round most updates away.

In bfloat16, 1 + 0.003 is 1. So what each update loses to rounding is kept in float32 and joins the
next. A parameter and its remainder make a float32 master copy, and yet a handler may replace the
parameters alone. A trainer has the remainders in its carry. For a step of the user's, they are in
the optimizer's state.
"""

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.tree import Tree
from ranvier.optim.leaves import map_leaves

#: The entry of an optimizer's state that `tracked` makes.
ENTRY = "half_precision"


def initial(params: Tree) -> Tree:
    """The remainders at the start of training."""
    return tree.map(lambda param: ops.zeros(param.shape, dtype=dtypes.float32), params)


def updated(params: Tree, remainders: Tree, updates: Tree) -> tuple[Tree, Tree]:
    """The parameters after `updates`, and their remainders."""
    exact = tree.map(lambda param, rest, step: param + (rest + step), params, remainders, updates)
    rounded = tree.map(lambda new, old: ops.astype(new, old.dtype), exact, params)
    lost = tree.map(lambda new, kept: ops.astype(new - kept, dtypes.float32), exact, rounded)
    return rounded, lost


def tracked(params: Tree) -> dict[str, Tree]:
    """What an optimizer's state needs for `params`, which is nothing unless some are half.

    By its place among the leaves, each of those has its remainder and its value, since `update`
    need not be given the parameters.
    """
    leaves = enumerate(map(ops.asarray, tree.leaves(params)))
    halves = {str(place): (x, initial(x)) for place, x in leaves if dtypes.is_half(x.dtype)}
    return {ENTRY: halves} if halves else {}


def rounded_updates(updates: Tree, halves: Tree, params: Tree) -> tuple[Tree, Tree]:
    """`updates` in steps that half-precision parameters can take, and the next `halves`."""
    steps, structure = tree.flatten(updates)
    given, halves = tree.leaves(params), dict(halves)
    for place, step in enumerate(steps):
        if str(place) not in halves:
            continue
        expected, rest = halves[str(place)]
        param = ops.asarray(given[place]) if given else expected
        if param.dtype != expected.dtype:  # The user has a master copy.
            continue
        wanted, rest = updated(param, rest, map_leaves(lambda _, own: own, param, step))
        steps[place] = wanted - param
        # After a long step, that difference may itself be rounded.
        reached = param + steps[place]
        missed = ops.astype(wanted, rest.dtype) - ops.astype(reached, rest.dtype)
        halves[str(place)] = reached, rest + missed
    return structure.unflatten(steps), halves


def untracked(values: Tree) -> Tree:
    """`values`, with no `ENTRY` in the optimizers' states among them."""

    def has_entry(node: Tree) -> bool:
        return isinstance(node, dict) and {ENTRY, "memory"} <= node.keys()

    def without(node: Tree) -> Tree:
        return {name: x for name, x in node.items() if name != ENTRY} if has_entry(node) else node

    return tree.map(without, values, is_leaf=has_entry)
