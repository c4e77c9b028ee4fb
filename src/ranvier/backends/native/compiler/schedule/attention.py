"""Attention rewritten as loops over blocks of queries and keys, in memory linear in the length.

A block of queries meets the keys twice: for its scores and their maximum, and then for the weighted
sum. So nothing is rescaled, as an online softmax would. The gradient computes the scores again.

Blocks start at 0 and have a fixed size, and their sums are added in order. One whose keys are all
hidden would add zeros, so neither skipping it nor padding changes a bit.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ranvier.core import dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.graph import Graph, Var
from ranvier.core.primitives import control
from ranvier.core.primitives.attention import (
    Attention,
    Operands,
    Scores,
    as_top,
    attention,
    greatest,
    positions,
)
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

BLOCK = 128

_NUMBER = Spec((), dtypes.int64)
_QUERY_AXIS, _KEY_AXIS = -3, -2
_OF_KEYS, _OF_SCORES = ("keys", "values", "seen"), ("allowed", "bias")

# From a block's number and the carry, the next carry and then any results for that block.
_Step: TypeAlias = Callable[..., Sequence[Tensor]]


def in_blocks(primitive: Attention, tensors: Sequence[Tensor], params: Mapping[str, Any]) -> Graph:
    """A graph to stand in for the primitive's body. That is the body itself for a single block."""
    whole = Operands.of(tensors, params)
    longest = max(whole.queries.shape[_QUERY_AXIS], whole.keys.shape[_KEY_AXIS])
    if longest <= BLOCK or not all(x.size for x in tensors):
        body: Graph = params["body"]
        return body

    def run(*inputs: Tensor) -> list[Tensor]:
        blocks = _Blocks(Operands.of(inputs, params), params["rate"])
        return blocks.forward() if primitive is attention else blocks.backward()

    return tracing.trace(run, [x.spec for x in tensors]).graph


class _Axis:
    """The queries or the keys, cut into `count` blocks of `size`."""

    def __init__(self, length: int) -> None:
        self.length, self.size = length, min(length, BLOCK)
        self.count = math.ceil(length / BLOCK)
        self.excess = self.count * self.size - length

    def places(self, number: Tensor) -> Tensor:
        return positions(self.size) + p.cast(number, dtypes.int32) * self.size

    def rows(self, x: Tensor, axis: int, number: Tensor) -> Tensor:
        """Block `number` of `x` along `axis`. Past the end, a gather repeats the last row."""
        if x.shape[axis] == 1 or self.count == 1:
            return x
        if not self.excess:
            return p.gather(self.split(x, axis), number)
        spec = Spec((*x.shape[:axis], self.size), dtypes.int64)
        *batch, place = (p.iota(spec=spec, axis=each) for each in range(spec.ndim))
        return p.gather(x, *batch, place + number * self.size)

    def split(self, x: Tensor, axis: int) -> Tensor:
        """The blocks of `x` along a new first axis, with zeros past the end."""
        axis %= x.ndim
        if self.excess:
            widths = tuple((0, self.excess * (each == axis), 0) for each in range(x.ndim))
            x = p.pad(x, widths=widths, value=0)
        shape = (*x.shape[:axis], self.count, self.size, *x.shape[axis + 1 :])
        return p.move_axis(p.reshape_to(x, shape), axis, 0)

    def joined(self, blocks: Tensor, axis: int) -> Tensor:
        """The inverse of `split`."""
        shape = list(blocks.shape[1:])
        axis %= len(shape)
        shape[axis] *= self.count
        whole = p.reshape_to(p.move_axis(blocks, 0, axis), tuple(shape))
        return p.slice_axis(whole, axis, 0, self.length)


class _Blocks:
    """One use of attention or of its gradient."""

    def __init__(self, whole: Operands, rate: float) -> None:
        self.rate = rate
        self.queries = _Axis(whole.queries.shape[_QUERY_AXIS])
        self.keys = _Axis(whole.keys.shape[_KEY_AXIS])
        self.reach = p.filled(self.keys.length - 1, Spec((), dtypes.int32))
        if whole.seen is not None:
            places = p.reshape_to(positions(self.keys.length) + 1, (self.keys.length, 1))
            self.reach = _maximum(places * whole.seen) - 1
        # Masks are read in vectors along the keys, so their blocks must lie in order.
        masks = {name: self.keys.split(x, -1) for name, x in _among(whole, _OF_SCORES).items()}
        self.whole = whole._replace(**masks)

    def forward(self) -> list[Tensor]:
        queries, values = self.whole.queries, self.whole.values
        rows = (*queries.shape[:_QUERY_AXIS], self.queries.size, queries.shape[-2])

        def filled(value: float, width: int) -> Tensor:
            return p.filled(value, Spec((*rows, width), queries.dtype))

        def of_queries(number: Tensor, kept: Tensor) -> list[Tensor]:
            count, block = self._row(number)

            def score(number: Tensor, kept: Tensor, most: Tensor) -> list[Tensor]:
                scores = block(number).compute()
                return [p.scatter(kept, scores, number, op="set"), p.max_(most, greatest(scores))]

            def mix(number: Tensor, *sums: Tensor) -> list[Tensor]:
                return [*map(p.add, sums, block(number).mix(p.gather(kept, number), top))]

            kept, most = _repeat(count, score, [kept, filled(-math.inf, 1)])
            top = as_top(most)
            return [kept, *_repeat(count, mix, [filled(0, values.shape[-1]), filled(0, 1)]), top]

        kept = p.add_batch_axis(filled(0, self.keys.size), self.keys.count)
        _, *results = _scan(self.queries.count, of_queries, [kept])
        return [self.queries.joined(x, _QUERY_AXIS) for x in results]

    def backward(self) -> list[Tensor]:
        queries, keys, values = self.whole[:3]

        def zeros(x: Tensor, axis: int, size: int) -> Tensor:
            return p.filled(0, Spec((*x.shape[:axis], size, *x.shape[axis + 1 :]), queries.dtype))

        def of_queries(number: Tensor, *sums: Tensor) -> list[Tensor]:
            count, block = self._row(number)

            def add(number: Tensor, *sums: Tensor) -> list[Tensor]:
                own, *parts = block(number).gradients()
                pairs = zip(sums, parts, strict=False)
                return [*[p.scatter(*pair, number, op="add") for pair in pairs], sums[-1] + own]

            return _repeat(count, add, [*sums, zeros(queries, _QUERY_AXIS, self.queries.size)])

        first = [zeros(x, _KEY_AXIS, self.keys.size) for x in (keys, values)]
        first = [p.add_batch_axis(x, self.keys.count) for x in first]
        *sums, own = _scan(self.queries.count, of_queries, first)
        pairs = zip(sums, (keys, values), strict=True)
        shared = [p.cast(self.keys.joined(total, _KEY_AXIS), x.dtype) for total, x in pairs]
        return [self.queries.joined(own, _QUERY_AXIS), *shared]

    def _row(self, number: Tensor) -> tuple[Tensor, Callable[[Tensor], Scores]]:
        """For a block of queries, how many blocks of keys it sees, and its scores against each."""
        names = [name for name in Operands._fields if name not in _OF_KEYS]
        parts = _among(self.whole, names)
        parts = {name: self.queries.rows(x, _QUERY_AXIS, number) for name, x in parts.items()}
        last = parts.get("last", self.reach)
        if self.keys.excess or self.queries.excess:  # What lies past either end is hidden.
            is_real = self.queries.places(number) < self.queries.length
            last = _least(last, self.reach) + 1
            parts["last"] = last = last * p.reshape_to(is_real, (self.queries.size, 1, 1)) - 1
        count = p.cast(_least(_maximum(last), self.reach), dtypes.int64) // BLOCK + 1
        return count, functools.partial(self._block, self.whole._replace(**parts))

    def _block(self, row: Operands, number: Tensor) -> Scores:
        parts = {name: p.gather(x, number) for name, x in _among(row, _OF_SCORES).items()}
        for name, x in _among(row, _OF_KEYS).items():
            parts[name] = self.keys.rows(x, _KEY_AXIS, number)
        return Scores(row._replace(**parts), self.keys.places(number), self.rate)


def _among(operands: Operands, names: Sequence[str]) -> dict[str, Tensor]:
    return {name: x for name in names if (x := getattr(operands, name)) is not None}


def _maximum(x: Tensor) -> Tensor:
    return p.reduce(x, op="max", axes=tuple(range(x.ndim)))


def _least(x: Tensor, limit: Tensor) -> Tensor:
    return p.min_(x, p.broadcast_to(limit, x.shape))


def _scan(count: int, step: _Step, carry: Sequence[Tensor]) -> list[Tensor]:
    """The carry after `step` for each number below `count`, and then its stacked results."""
    specs = [*[x.spec for x in carry], _NUMBER]
    body, consts = tracing.trace(lambda *inputs: step(inputs[-1], *inputs[:-1]), specs)
    numbers = p.iota(spec=_NUMBER.with_shape((count,)), axis=0)
    counts = {"length": count, "consts": len(consts), "carries": len(carry)}
    return control.scan.bind([*consts, *carry, numbers], {"body": body, "reverse": False, **counts})


def _repeat(count: Tensor, step: _Step, carry: Sequence[Tensor]) -> list[Tensor]:
    """The carry after `step` for each number below a `count` that is known only at run time."""
    carry = [p.filled(0, _NUMBER), *carry]
    body, captured = tracing.trace(lambda n, *xs: [n + 1, *step(n, *xs)], [x.spec for x in carry])
    consts = [count, *captured]
    body = Graph([Var(count.spec), *body.inputs], body.equations, body.outputs)
    test = tracing.trace(lambda *xs: [xs[len(consts)] < xs[0]], body.input_specs).graph
    params = {"test": test, "body": body, "consts": len(consts)}
    return control.while_.bind([*consts, *carry], params)[1:]
