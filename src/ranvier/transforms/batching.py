"""Running a graph on a batch. A value has the batch axis first, or is the same in every lane."""

from collections.abc import Sequence

from ranvier.core import primitives as p
from ranvier.core import tracing
from ranvier.core.graph import Equation, Graph
from ranvier.core.primitive import Primitive, batch_size
from ranvier.core.primitives import control
from ranvier.core.tensor import Tensor
from ranvier.transforms import flat
from ranvier.transforms.graphs import Mask, among
from ranvier.transforms.rules import RULES, Params


def run(graph: Graph, arguments: Sequence[Tensor], batched: Mask) -> tuple[list[Tensor], Mask]:
    """The outputs of `graph` for a batch, and which of them have the batch axis."""
    has_axis = {var for var, marked in zip(graph.inputs, batched, strict=True) if marked}

    def apply(equation: Equation, operands: list[Tensor]) -> Sequence[Tensor]:
        primitive, inputs, outputs, params, _ = equation
        if has_axis.isdisjoint(inputs):
            return primitive.bind(operands, params)
        rules = RULES.get(primitive) or primitive
        results, mask = rules.batch(operands, among(inputs, has_axis), params)
        has_axis.update([var for var, marked in zip(outputs, mask, strict=True) if marked])
        return results

    return tracing.interpret(graph, arguments, apply), among(graph.outputs, has_axis)


def run_to(
    graph: Graph, arguments: Sequence[Tensor], batched: Mask, size: int, wanted: Mask | None = None
) -> list[Tensor]:
    """The outputs of `graph` for a batch. The `wanted` ones, by default all, have its axis."""
    results, found = run(graph, arguments, batched)
    return widen(results, found, [True] * len(results) if wanted is None else wanted, size)


def widen(values: Sequence[Tensor], batched: Mask, wanted: Mask, size: int) -> list[Tensor]:
    """`values`, with the batch axis added to the `wanted` ones that lack it."""
    return [
        p.add_batch_axis(value, size) if needs_axis and not has_axis else value
        for value, has_axis, needs_axis in zip(values, batched, wanted, strict=True)
    ]


def lane_by_lane(
    primitive: Primitive, operands: Sequence[Tensor], batched: Mask, params: Params
) -> tuple[Sequence[Tensor], Mask]:
    """The batching rule that loops, so that effects happen once for each lane that has them."""

    def step(_: Sequence[Tensor], rows: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(rows)
        pairs = zip(operands, batched, strict=True)
        return primitive.bind([next(remaining) if marked else x for x, marked in pairs], params)

    xs = [operand for operand, marked in zip(operands, batched, strict=True) if marked]
    results = flat.scan(step, [], xs, batch_size(operands, batched))
    return results, [True] * len(results)


def any_lane(live: Tensor) -> Tensor:
    """Whether some lane is live."""
    return p.reduce(live, op="max", axes=(0,))


def choose(live: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    """`x` in the live lanes and `otherwise` in the rest."""
    column = p.reshape_to(live, live.shape + (1,) * (x.ndim - 1))
    return p.select(p.broadcast_to(column, x.shape), x, otherwise)


def shadow(live: Tensor, operands: Sequence[Tensor], mask: Mask) -> list[Tensor]:
    """`operands`, where in those of `mask` each idle lane is a copy of the first live lane.

    Idle lanes run code that was not meant for their values. As copies they can meet no bad index,
    endless loop or NaN of their own.
    """
    if not any(mask):
        return list(operands)
    lanes = p.count_to(live.size)
    last = p.filled(max(live.size - 1, 0), lanes.spec)
    first = p.reduce(p.select(live, lanes, last), op="min", axes=(0,))
    return [
        choose(live, x, p.broadcast_to(p.gather(p.stop_gradient(x), first), x.shape))
        if marked
        else x
        for x, marked in zip(operands, mask, strict=True)
    ]


def can_fail(primitive: Primitive) -> bool:
    """Whether `primitive` may raise, or never end, on values that it was not meant for."""
    return primitive in (p.check_index, control.while_)
