"""A user's function of a batch, read as a formula in sums and extremes over its examples.

Such a formula can leave examples out, weigh them, and go on over many batches.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from ranvier import ops
from ranvier.core import dtypes, passes, tracing, tree
from ranvier.core import primitives as p
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.primitives.reductions import identity
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor
from ranvier.nn.graph.analysis.mixing import Axes, MixingError, follow, leading_axes
from ranvier.nn.sample_weights import examples_shape, spread_weights
from ranvier.nn.targets import Operands, for_users, takes_weights

_COMBINED = {"add": ops.add, "mul": ops.multiply, "max": ops.maximum, "min": ops.minimum}

_NOT_WHOLE = (
    "A function that counts examples in integers cannot take sample weights that are fractions. "
    "Convert what it sums to floats, or give it a sample_weight argument."
)


class Count(NamedTuple):
    """A number in a trace that is `(each * examples + offset) ** power`, as a mean's divisor is."""

    each: float
    offset: float
    power: int


class Formula(NamedTuple):
    """A trace in which examples meet only in `pools`, and their number is only in `counts`."""

    graph: Graph
    inputs: list[Tensor]
    #: What each example's terms are multiplied by. Those of weight 0 reach no pool.
    weights: Tensor
    #: Each reduction or product over all the examples, and where they lie in its first operand.
    pools: dict[Var, Axes]
    counts: dict[Var, Count]

    @property
    def is_mean(self) -> bool:
        """Whether the result is a mean over the examples."""
        graph = self.graph
        sums = {
            equation.outputs[0]
            for equation in graph.equations
            if equation.outputs[0] in self.pools and _op(equation) == "add"
        }
        for equation in graph.equations:
            if equation.primitive is p.convert and equation.inputs[0] in sums:
                sums.update(equation.outputs)

        def is_average(total: Var, count: Var) -> bool:
            return total in sums and count in self.counts and self.counts[count][1:] == (0, 1)

        return is_sum_of_means(graph, [*self.pools, *self.counts], is_average)

    def apply(self, earlier: Tensor | None = None, any_yet: Any = True) -> tuple[Tensor, Tensor]:
        """The function's value, and the float64 vector of the totals behind it.

        If `any_yet`, the `earlier` totals of other batches count too.
        """
        totals = [ops.zeros(0, dtypes.float64)]

        def so_far(own: Tensor, op: str) -> Tensor:
            if earlier is not None:
                before = earlier[sum(total.size for total in totals) :][: own.size]
                own = ops.where(any_yet, _COMBINED[op](ops.reshape(before, own.shape), own), own)
            totals.append(ops.reshape(own, (own.size,)))
            return own

        def step(equation: Equation, inputs: list[Tensor]) -> Sequence[Tensor]:
            var = equation.outputs[0]
            if var in self.pools:
                own = _pooled(equation, inputs, self.weights, self.pools[var])
                value = so_far(own, _op(equation))
            elif var in self.counts:
                each, offset, power = self.counts[var]
                value = (so_far(each * ops.sum(self.weights), "add") + offset) ** power
            else:
                return equation.primitive.bind(inputs, equation.params)
            if dtypes.KINDS[var.spec.dtype] in "iu":
                value = p.provided(ops.all(value == ops.floor(value)), value, _NOT_WHOLE)
            return [ops.broadcast_to(ops.astype(value, var.spec.dtype), var.spec.shape)]

        (value,) = tracing.interpret(self.graph, self.inputs, step)
        return value, ops.concat(totals)


def formula_of(
    function: Callable[..., Any], y_true: Any, y_pred: Any, sample_weight: Any
) -> Formula | None:
    """`function` as a formula over the rows, or all that `sample_weight` covers, if it is one.

    A median is none. Nor is a variance, whose terms need the mean of all the examples.
    """
    batch = for_users(function, y_true, y_pred, None)[:2]
    weights = _weights_of_examples(batch[1], sample_weight)
    axes, sizes = weights.ndim, tuple(max(size, 2) for size in weights.shape)
    if not axes or any(x.shape[:axes] != weights.shape for x in tree.leaves(batch)):
        return None
    # An axis of size 1 cannot be followed, so a lone example gets a copy of weight 0.
    batch = tree.map(lambda x: ops.broadcast_to(x, sizes + x.shape[axes:]), batch)
    weights = ops.pad(weights, [(0, int(size == 1)) for size in weights.shape])
    given = None if sample_weight is None else ops.astype(weights, ops.asarray(sample_weight).dtype)
    operands = for_users(function, batch[0], batch[1], given)
    if given is not None and takes_weights(function):
        weights = ops.astype(weights != 0, dtypes.float64)
    else:
        operands = operands._replace(sample_weight=None)
    # The number of examples is a plain number in a trace. Traces of other sizes show which it is.
    shapes = [sizes, tuple(size + 2 for size in sizes)]
    shapes += [(*sizes[:axis], sizes[axis] + 1, *sizes[axis + 1 :]) for axis in range(axes)]
    try:
        traces = [_traced(function, operands, shape) for shape in shapes]
    except Exception:  # It needs one size, or is faulty, which the call with the batch reports.
        return None
    graph, captured = traces[0]
    inputs = {var: leading_axes(var.spec.shape, axes) for var in graph.inputs[len(captured) :]}
    try:
        counts = _counts(traces, list(map(math.prod, shapes)))
        pools = _pools(traces, inputs, sizes, counts)
    except MixingError:
        return None
    return Formula(graph, [*captured, *tree.leaves(operands)], weights, pools, counts)


def _weights_of_examples(y_pred: Any, sample_weight: Any) -> Tensor:
    """A float64 weight for each row of a batch, or for all that `sample_weight` covers."""
    covered = () if sample_weight is None else examples_shape(ops.asarray(sample_weight))
    return spread_weights(
        sample_weight, covered or tree.leaves(y_pred)[0].shape[:1], dtypes.float64
    )


def is_sum_of_means(
    graph: Graph, varying: Sequence[Var], is_average: Callable[[Var, Var], bool]
) -> bool:
    """Whether the result is a sum of multiples of quotients that `is_average` accepts."""
    makers = {var: equation for equation in graph.equations for var in equation.outputs}
    dependent = passes.dependents(graph.equations, varying)

    def is_mean(var: Var) -> bool:
        if var not in dependent or var not in makers:
            return var not in dependent
        name, inputs = makers[var].primitive.name, makers[var].inputs
        if name == "div" and is_average(*inputs):
            return True
        is_scaled = (name == "mul" and not dependent.issuperset(inputs)) or (
            name == "div" and inputs[1] not in dependent
        )
        return (is_scaled or name in ("add", "sub", "neg")) and all(map(is_mean, inputs))

    return all(not var.spec.shape and is_mean(var) for var in graph.outputs)


def _traced(function: Callable[..., Any], operands: Operands, examples: Shape) -> tracing.Traced:
    leaves, structure = tree.flatten(operands)

    def flat(*stand_ins: Tensor) -> list[Tensor]:
        return list(
            map(ops.asarray, tree.leaves(structure.unflatten(stand_ins).passed_to(function)))
        )

    return tracing.trace(
        flat, [x.spec.with_shape(examples + x.shape[len(examples) :]) for x in leaves]
    )


def _counts(traces: Sequence[tracing.Traced], examples: Sequence[int]) -> dict[Var, Count]:
    """The numbers that differ between `traces`, which have so many `examples`."""
    forms = {(len(own), *(e.primitive for e in graph.equations)) for graph, own in traces}
    if len(forms) > 1 or not all(map(_are_equal, zip(*(own for _, own in traces), strict=True))):
        raise MixingError("size")
    counts = {}
    numbers = [_numbers(graph) for graph, _ in traces]
    for var, *values in zip(numbers[0], *(each.values() for each in numbers), strict=True):
        if len(set(map(repr, values))) > 1:
            counts[var] = _count(values, examples)
    return counts


def _count(values: Sequence[float], examples: Sequence[int]) -> Count:
    """The count that has these `values` for so many `examples`."""
    for power in (1, -1) if all(values) else (1,):
        line = np.array(values, float) ** power
        each = (line[1] - line[0]) / (examples[1] - examples[0])
        offset = line[0] - each * examples[0]
        if np.allclose(each * np.array(examples) + offset, line, rtol=1e-7, atol=0):
            return Count(float(each), float(offset), power)
    raise MixingError("size")


def _numbers(graph: Graph) -> dict[Var, Any]:
    """The values that are one number throughout, as in `sum(ones_like(y))`, in their order."""
    numbers: dict[Var, Any] = {}
    for primitive, inputs, outputs, params, _ in graph.equations:
        if primitive is p.full:
            numbers[outputs[0]] = params["value"]
        elif primitive is p.broadcast and inputs[0] in numbers:
            numbers[outputs[0]] = numbers[inputs[0]]
        elif primitive is p.reduce and params["op"] == "add" and inputs[0] in numbers:
            terms = math.prod(inputs[0].spec.shape[axis] for axis in params["axes"])
            numbers[outputs[0]] = numbers[inputs[0]] * terms
    return numbers


def _are_equal(captured: Sequence[Tensor]) -> bool:
    first = captured[0]
    return all(
        other is first
        or (not isinstance(first, tracing.Tracer) and np.array_equal(first, other, equal_nan=True))
        for other in captured
    )


def _pools(
    traces: Sequence[tracing.Traced], inputs: dict[Var, Axes], sizes: Shape, counts: Container[Var]
) -> dict[Var, Axes]:
    """The reductions over all examples. Any other way for examples to meet is a `MixingError`."""
    graph, larger = traces[0].graph, traces[1].graph
    pools: dict[Var, Axes] = {}
    before: list[Equation] = []
    of_each, of_all = set(inputs), set[Var]()
    for equation, twin in zip(graph.equations, larger.equations, strict=True):
        var = equation.outputs[0]
        has_examples = not of_each.isdisjoint(equation.inputs)
        is_resized = [x.spec for x in equation.inputs] != [x.spec for x in twin.inputs]
        if var in counts or not of_all.isdisjoint(equation.inputs):
            if has_examples or var.spec != twin.outputs[0].spec:
                raise MixingError(equation.primitive.name)
            if equation.primitive is not p.check_index or equation.params["size"] != 1:
                of_all.update(equation.outputs)  # A check of the whole batch gives only a 0.
            continue
        if equation.primitive in (p.reduce, p.dot) and has_examples:
            axes, *other = follow(Graph(graph.inputs, before, equation.inputs), inputs)
            if axes is not None and _is_over_all(equation, axes, other, sizes):
                pools[var] = axes
                of_all.add(var)
                continue
        if has_examples:
            of_each.update(equation.outputs)
        elif is_resized and var.spec == twin.outputs[0].spec:  # It hides a count.
            raise MixingError(equation.primitive.name)
        before.append(equation)
    if any(follow(Graph(graph.inputs, before, graph.outputs), inputs)):
        raise MixingError("result")
    return pools


def _op(pool: Equation) -> str:
    return str(pool.params["op"]) if pool.primitive is p.reduce else "add"


def _is_over_all(pool: Equation, axes: Axes, other: list[Axes | None], sizes: Shape) -> bool:
    """Whether `pool` combines all the examples. A product must pair each with itself."""
    shape = pool.inputs[0].spec.shape
    if pool.primitive is p.dot:
        columns = pool.inputs[1].spec.shape[-1]
        if other != [tuple(axis and axis._replace(stride=axis.stride * columns) for axis in axes)]:
            return False
    combined = pool.params["axes"] if pool.primitive is p.reduce else [len(shape) - 1]
    spans = [(math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in combined]
    return all(
        axis is not None
        and axis.positions == range(size)
        and any(low <= axis.stride and axis.stride * size <= high for low, high in spans)
        for axis, size in zip(axes, sizes, strict=True)
    )


def _pooled(pool: Equation, operands: list[Tensor], weights: Tensor, axes: Axes) -> Tensor:
    """The result of `pool` in float64, without the examples of weight 0."""
    terms, *other = (ops.astype(x, dtypes.float64) for x in operands)
    # In the order of their strides, the examples' axes cut the terms into runs of one weight.
    strides = [axis.stride for axis in axes if axis is not None]
    order = sorted(range(len(strides)), key=lambda place: -strides[place])
    cut, rest = [], terms.size
    for place in order:
        cut += [rest // (strides[place] * weights.shape[place]), weights.shape[place]]
        rest = strides[place]
    lone = [size if place % 2 else 1 for place, size in enumerate(cut)]
    weights = ops.reshape(ops.permute_dims(weights, order), (*lone, 1))
    weights = ops.reshape(ops.broadcast_to(weights, (*cut, rest)), terms.shape)
    nothing = float(identity(_op(pool), operands[0].dtype).real)
    terms = ops.where(weights == 0, nothing, terms * weights if _op(pool) == "add" else terms)
    pooled: Tensor = ops.matmul(terms, *other) if other else p.reduce(terms, **pool.params)
    return pooled
