"""Attention rewritten as loops over blocks of queries and keys, in memory linear in the length.

A block of queries meets the keys twice: for its scores and their maximum, and then for the weighted
sum. So nothing is rescaled, as an online softmax would. The gradient computes the scores again.

Blocks start at 0 and have a fixed size, and their sums are added in order. One whose keys are all
hidden would add zeros, so neither skipping it nor padding changes a bit.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ranvier.core import dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.graph import Graph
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

_BLOCK = 128
# Up to this length, holding every score costs less time than loops and computing them again.
_SHORT = 3 * _BLOCK
_CACHED_BYTES = 1 << 20

_NUMBER = Spec((), dtypes.int64)
_QUERY_AXIS, _KEY_AXIS = -3, -2
_OF_KEYS, _OF_SCORES = ("keys", "values", "seen"), ("allowed", "bias")

# From a block's number and the carry, the next carry and then any results for that block.
_Step: TypeAlias = Callable[..., Sequence[Tensor]]


def in_blocks(
    primitive: Attention,
    tensors: Sequence[Tensor],
    params: Mapping[str, Any],
    for_gradients: bool,
) -> Graph:
    """A graph to stand in for the primitive's body.

    `for_gradients`, short attention makes its scores just as its gradient does, which shares them.
    """

    def run(*inputs: Tensor) -> list[Tensor]:
        whole, rate = Operands.of(inputs, params), params["rate"]
        if not all(x.size for x in inputs):
            return tracing.evaluate(params["body"], inputs)
        queries, keys = whole.queries.shape[_QUERY_AXIS], whole.keys.shape[_KEY_AXIS]
        # Causal queries skip whole blocks: those after their own, such as a cache's unused ones.
        skips = queries <= _BLOCK or not (keys % _BLOCK or for_gradients)
        if (whole.last is not None and keys > _BLOCK and skips) or max(queries, keys) > _SHORT:
            loops = _Loops(whole, rate, primitive is not attention)
            return loops.forward() if primitive is attention else loops.backward()
        if for_gradients or not _crowds_the_cache(whole):
            return primitive.define(_AllScores(whole, None, rate, for_gradients))
        results = primitive.define(_AllScores(_head_by_head(whole), None, rate, for_gradients))
        batch = whole.queries.shape[:_QUERY_AXIS]
        return [p.reshape_to(y, (*batch, *y.shape[1:])) for y in control.barrier.bind(results, {})]

    return tracing.trace(run, [x.spec for x in tensors]).graph


def _crowds_the_cache(whole: Operands) -> bool:
    """Whether one example's scores, which would be the least chunk, are too many for a core."""
    examples, *others, _ = whole.queries.shape
    size = math.prod(others) * whole.keys.shape[_KEY_AXIS] * whole.queries.dtype.itemsize
    return examples > 1 and size >= _CACHED_BYTES and whole.bias is None


def _head_by_head(whole: Operands) -> Operands:
    """`whole` with one axis for the examples and their heads, along which chunks can be cut."""
    batch = whole.queries.shape[:_QUERY_AXIS]

    def merged(x: Tensor) -> Tensor:
        own = x.shape[len(batch) :]
        return p.reshape_to(p.broadcast_to(x, (*batch, *own)), (math.prod(batch), *own))

    # Without a barrier on each side, the kernels around would impose their chunks of examples.
    given = _among(whole, whole._fields)
    apart = control.barrier.bind([merged(x) for x in given.values()], {})
    return Operands(**dict(zip(given, apart, strict=True)))


class _AllScores(Scores):
    """Every score at once, with each sum in the order that the loops would take."""

    def total(self, x: Tensor) -> Tensor:
        return functools.reduce(p.add, map(super().total, _cut(x, -1)))

    def over_keys(self, x: Tensor, y: Tensor) -> Tensor:
        return functools.reduce(p.add, map(super().over_keys, _cut(x, -1), _cut(y, _KEY_AXIS)))

    def over_queries(self, x: Tensor, y: Tensor) -> Tensor:
        parts = map(super().over_queries, _cut(x, _QUERY_AXIS), _cut(y, _QUERY_AXIS))
        return functools.reduce(p.add, parts)


def _cut(x: Tensor, axis: int) -> list[Tensor]:
    length = x.shape[axis]
    firsts = range(0, length, _BLOCK)
    return [p.slice_axis(x, axis % x.ndim, first, min(_BLOCK, length - first)) for first in firsts]


class _Run(NamedTuple):
    """Some blocks of one size, from position `first` on."""

    first: int
    blocks: int
    size: int

    def split(self, x: Tensor, axis: int) -> Tensor:
        """These blocks of `x`, along a new first axis."""
        axis %= x.ndim
        x = p.slice_axis(x, axis, self.first, self.blocks * self.size)
        shape = (*x.shape[:axis], self.blocks, self.size, *x.shape[axis + 1 :])
        return p.move_axis(p.reshape_to(x, shape), axis, 0)


def _runs(length: int) -> list[_Run]:
    """The whole blocks, and then the short one."""
    whole, rest = divmod(length, _BLOCK)
    runs = _Run(0, whole, _BLOCK), _Run(length - rest, 1, rest)
    return [run for run in runs if run.blocks and run.size]


def _joined(runs: Sequence[Tensor], axis: int) -> Tensor:
    """One tensor from the blocks of each run."""
    parts = []
    for blocks in runs:
        count, *shape = blocks.shape
        shape[axis] *= count
        parts.append(p.reshape_to(p.move_axis(blocks, 0, axis % len(shape)), tuple(shape)))
    return parts[0] if len(parts) == 1 else p.concatenate(*parts, axis=axis % parts[0].ndim)


class _Loops:
    """One use of attention or of its gradient: for each block of queries, each block of keys."""

    def __init__(self, whole: Operands, rate: float, for_gradients: bool) -> None:
        self.whole, self.rate, self.for_gradients = whole, rate, for_gradients
        length = whole.keys.shape[_KEY_AXIS]
        self.query_runs = _runs(whole.queries.shape[_QUERY_AXIS])
        self.key_runs = {run: self._split_keys(run) for run in _runs(length)}
        self.last_seen = p.filled(length - 1, Spec((), dtypes.int32))
        if whole.seen is not None:
            counts = p.reshape_to(positions(length) + 1, (length, 1))
            self.last_seen = _maximum(counts * whole.seen) - 1

    def forward(self) -> list[Tensor]:
        results = zip(*map(self._forward, self.query_runs), strict=True)
        return [_joined(runs, _QUERY_AXIS) for runs in results]

    def _forward(self, queries: _Run) -> list[Tensor]:
        def filled(value: float, width: int) -> Tensor:
            *batch, _, group, _ = self.whole.queries.shape
            shape = (*batch, queries.size, group, width)
            return p.filled(value, self.whole.queries.spec.with_shape(shape))

        def step(number: Tensor, *buffers: Tensor) -> list[Tensor]:
            row, most, scores = self._row(queries, number), filled(-math.inf, 1), []
            for run, buffer in zip(self.key_runs, buffers, strict=True):
                buffer, most = self._for_keys(row, run, _score, [buffer, most])
                scores.append(buffer)
            top, sums = as_top(most), [filled(0, self.whole.values.shape[-1]), filled(0, 1)]
            for run, buffer in zip(self.key_runs, scores, strict=True):
                sums = self._for_keys(row, run, functools.partial(_mix, buffer, top), sums)
            return [*scores, *sums, top]

        buffers = [p.add_batch_axis(filled(0, run.size), run.blocks) for run in self.key_runs]
        return _scan(queries.blocks, step, buffers)[len(buffers) :]

    def backward(self) -> list[Tensor]:
        whole = self.whole

        def step(queries: _Run, number: Tensor, *sums: Tensor) -> list[Tensor]:
            row, updated = self._row(queries, number), []
            own = p.filled(0, row.queries.spec)
            for run, *shared in zip(self.key_runs, sums[::2], sums[1::2], strict=True):
                own, *shared = self._for_keys(row, run, _add_gradients, [own, *shared])
                updated += shared
            return [*updated, own]

        blocks = [parts[name] for parts in self.key_runs.values() for name in ("keys", "values")]
        sums, of_queries = [p.filled(0, x.spec.with_dtype(whole.queries.dtype)) for x in blocks], []
        for queries in self.query_runs:
            *sums, own = _scan(queries.blocks, functools.partial(step, queries), sums)
            of_queries.append(own)
        of_keys = p.cast(_joined(sums[::2], _KEY_AXIS), whole.keys.dtype)
        of_values = p.cast(_joined(sums[1::2], _KEY_AXIS), whole.values.dtype)
        return [_joined(of_queries, _QUERY_AXIS), of_keys, of_values]

    def _split_keys(self, run: _Run) -> dict[str, Tensor]:
        parts = {name: run.split(x, _KEY_AXIS) for name, x in _among(self.whole, _OF_KEYS).items()}
        if self.whole.queries.shape[_QUERY_AXIS] <= _BLOCK:  # Read once, as a cache is.
            return parts
        return {name: _with_even_batch(blocks) for name, blocks in parts.items()}

    def _row(self, run: _Run, number: Tensor) -> Operands:
        """The operands for one block of queries."""
        parts = {
            name: p.gather(run.split(x, _QUERY_AXIS), number)
            for name, x in self.whole._asdict().items()
            if x is not None and name not in _OF_KEYS and x.shape[_QUERY_AXIS] > 1
        }
        return self.whole._replace(**parts)

    def _for_keys(self, row: Operands, run: _Run, step: _Step, carry: list[Tensor]) -> list[Tensor]:
        """The carry after `step(scores, number, *carry)` for each block that `row` may see."""
        masks = {name: run.split(x, -1) for name, x in _among(row, _OF_SCORES).items()}
        last = self.last_seen if row.last is None else p.min_(self.last_seen, _maximum(row.last))

        blocks = self.key_runs[run] | masks

        def if_seen(number: Tensor, *given: Tensor) -> Sequence[Tensor]:
            parts = dict(zip(blocks, given[len(carry) :], strict=True))
            first = p.cast(number, dtypes.int32) * run.size + run.first

            def with_scores(*carry: Tensor) -> Sequence[Tensor]:
                scores = Scores(row._replace(**parts), first, self.rate, self.for_gradients)
                return step(scores, number, *carry)

            return _when(first <= last, with_scores, given[: len(carry)])

        # A scan's rows are read where they lie, and gathered ones would be copied.
        return _scan(run.blocks, if_seen, carry, list(blocks.values()))


def _score(block: Scores, number: Tensor, buffer: Tensor, most: Tensor) -> list[Tensor]:
    scores = block.compute()
    return [p.scatter(buffer, scores, number, op="set"), p.max_(most, greatest(scores))]


def _mix(buffer: Tensor, top: Tensor, block: Scores, number: Tensor, *sums: Tensor) -> list[Tensor]:
    return list(map(p.add, sums, block.mix(p.gather(buffer, number), top)))


def _add_gradients(block: Scores, number: Tensor, own: Tensor, *shared: Tensor) -> list[Tensor]:
    of_queries, *others = block.gradients()
    pairs = zip(shared, others, strict=True)
    return [own + of_queries, *[p.scatter(total, part, number, op="add") for total, part in pairs]]


def _among(operands: Operands, names: Sequence[str]) -> dict[str, Tensor]:
    return {name: x for name in names if (x := getattr(operands, name)) is not None}


def _with_even_batch(blocks: Tensor) -> Tensor:
    """`blocks`, copied unless one stride walks the batch and the heads, for threads to share."""
    count, *batch, size, width = blocks.shape
    return p.reshape_to(p.reshape_to(blocks, (count, math.prod(batch), size, width)), blocks.shape)


def _maximum(x: Tensor) -> Tensor:
    return p.reduce(x, op="max", axes=tuple(range(x.ndim)))


def _scan(
    count: int, step: _Step, carry: Sequence[Tensor], xs: Sequence[Tensor] = ()
) -> list[Tensor]:
    """The carry after `step(number, *carry, *rows of xs)` for each number, then its results."""
    rows = [p.row_of(x) for x in xs]
    specs = [*[x.spec for x in carry], *rows, _NUMBER]
    body, consts = tracing.trace(lambda *inputs: step(inputs[-1], *inputs[:-1]), specs)
    numbers = p.count_to(count)
    counts = {"length": count, "consts": len(consts), "carries": len(carry)}
    operands = [*consts, *carry, *xs, numbers]
    return control.scan.bind(operands, {"body": body, "reverse": False, **counts})


def _when(condition: Tensor, step: _Step, carry: Sequence[Tensor]) -> list[Tensor]:
    """`step(*carry)` if the condition holds, and else the carry as it is."""
    body, captured = tracing.trace(step, [x.spec for x in carry])
    skip = tracing.trace(lambda *inputs: inputs[len(captured) :], body.input_specs).graph
    return control.cond.bind([condition, *captured, *carry], {"if_true": body, "if_false": skip})
