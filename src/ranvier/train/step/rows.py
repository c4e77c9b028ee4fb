"""Updating only those rows of a table that a batch looked up.

The gradient of a lookup is traced as zeros the size of the table, with rows added in. The same
operations on a small table, with a slot for each id, give those rows with the same bits. The
optimizer gets these and the same rows of its moments, and its results are scattered back. Nothing
then uses the large gradient, so it drops out of the graph.
"""

from collections.abc import Mapping, Sequence

from ranvier import ops, optim
from ranvier.core import primitives as p
from ranvier.core import tracing, tree
from ranvier.core.graph import Equation, Var
from ranvier.core.structure import Path
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Tracer
from ranvier.core.tree import Tree
from ranvier.optim.tables import map_tables

# With fewer rows than this for each id, a pass over the table costs less than picking them out.
_ROWS_PER_ID = 4


class Rows:
    """The rows that one step updates. Parameters that are not picked from pass through whole."""

    def __init__(self, gradients: Sequence[Tree], params: Tree, optimizer: optim.Transform) -> None:
        """`gradients` has one tree for each term of the loss that is differentiated apart."""
        #: How many rows each table has. A table is a parameter that is only looked up.
        self.tables: dict[Path, int] = {}
        self._params = params
        self._ids: dict[Path, Tensor] = {}
        self._gradients: dict[Path, Tensor] = {}
        makers, paths = _makers(), tree.flatten_with_paths(params)[0]
        for path, *terms in zip(paths, *map(tree.leaves, gradients), strict=True):
            steps = _sum_of_rows(terms, makers)
            count = sum(step.inputs[2].spec.size for step in steps if step.primitive is p.scatter)
            if not count:
                continue
            rows = self.tables[path] = terms[0].shape[0]
            is_worthwhile = len(terms) == 1 and rows > _ROWS_PER_ID * count
            if is_worthwhile and optimizer.can_skip_rows(path, params):
                self._ids[path], self._gradients[path] = _in_slots(steps)

    def of_gradients(self, gradients: Tree) -> Tree:
        """`gradients`, with a table's in the order of `take`, and a repeated id's in one row."""
        return map_tables(lambda path, _: self._gradients[path], self._ids, self._params, gradients)

    def take(self, values: Tree) -> Tree:
        """`values`, with only the step's rows of each table and of whatever goes with one."""
        ids = self._ids
        return map_tables(lambda path, whole: p.gather(whole, ids[path]), ids, self._params, values)

    def put(self, values: Tree, new: Tree) -> Tree:
        """`new`, which follows from `take(values)`, with its rows back in their tables."""

        def write(path: Path, whole: Tensor, rows: Tensor) -> Tensor:
            return p.scatter(whole, rows, self._ids[path], op="set")

        if not self._ids:
            return new
        written = map_tables(write, self._ids, self._params, values, new)
        return tree.map(lambda old, a, b: b if a is old else a, values, written, new)


def kept_if(is_good: Tensor, new: Tree, old: Tree) -> Tree:
    """`new` if the scalar `is_good`, and else `old`. A write of some rows costs only those rows."""
    makers = _makers()

    def choose(new: Tensor, old: Tensor) -> Tensor:
        if new is old:
            return new
        if isinstance(new, Tracer) and isinstance(old, Tracer):
            write = makers.get(new.variable)
            if write and write.primitive is p.scatter and write.inputs[0] is old.variable:
                _, rows, *at = map(_value, write.inputs)
                if write.params["op"] == "set":
                    return p.scatter(
                        old, ops.where(is_good, rows, p.gather(old, *at)), *at, op="set"
                    )
        return ops.where(is_good, new, old)

    return tree.map(choose, new, old)


def _makers() -> dict[Var, Equation]:
    """The equation that made each value of the trace at hand."""
    equations = tracing.state.trace.equations if tracing.state.trace else ()
    return {var: equation for equation in equations for var in equation.outputs}


def _value(var: Var) -> Tensor:
    assert tracing.state.trace is not None
    return Tracer(tracing.state.trace, var)


def _sum_of_rows(gradients: Sequence[Tensor], makers: Mapping[Var, Equation]) -> list[Equation]:
    """The equations of `gradients`, in order, if all that they do is add rows to zeros."""
    if not all(isinstance(gradient, Tracer) for gradient in gradients):
        return []
    found = set[Var]()
    waiting = [gradient.variable for gradient in gradients if isinstance(gradient, Tracer)]
    while waiting:
        if (var := waiting.pop()) in found:
            continue
        if (step := makers.get(var)) is None:
            return []
        if step.primitive in (p.add, p.convert):
            waiting += step.inputs
        elif step.primitive is p.scatter and step.params["op"] == "add":
            waiting.append(step.inputs[0])
        elif step.primitive is not p.full or step.params["value"]:
            return []
        found.add(var)
    return [step for var, step in makers.items() if var in found]


def _in_slots(steps: Sequence[Equation]) -> tuple[Tensor, Tensor]:
    """The sorted ids of such a sum, and its rows: in the last slot of each id, and else zero.

    Writing the slots back in order therefore leaves each row with its one true update.
    """
    lookups = [_value(step.inputs[2]) for step in steps if step.primitive is p.scatter]
    ids = ops.concat([lookup.flatten() for lookup in lookups])
    count, order = ids.size, p.argsort(ids)
    ids = p.gather(ids, order)
    is_last = ids != ops.pad(ids[1:], (0, 1), constant_values=-1)
    last = ops.cumulative_min(ops.where(is_last, ops.arange(count), count)[::-1])[::-1]
    slots = p.scatter(ops.zeros_like(order), last, order, op="set")
    small: dict[Var, Tensor] = {}
    start = 0
    for primitive, inputs, (output,), params, _ in steps:
        operands = [small[var] if var in small else _value(var) for var in inputs]
        if primitive is p.scatter:
            lookup = operands[2]
            operands[2] = slots[start : start + lookup.size].reshape(lookup.shape)
            start += lookup.size
        if primitive is p.full:
            params = {**params, "spec": output.spec.with_shape((count, *output.spec.shape[1:]))}
        small[output] = primitive(*operands, **params)
    return ids, small[steps[-1].outputs[0]]
