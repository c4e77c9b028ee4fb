"""Attention and its gradient: calls with a portable `body`, which a backend may replace.

The scores have the axes `(*batch, queries, group, keys)`, where a group is the query heads that
share their keys. The functions here work on whole tensors, and equally on blocks of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ranvier.core import dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.graph import Graph
from ranvier.core.primitives import control
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

_FRACTION_BITS = 23  # Of the float32 numbers that `random.bernoulli` draws.


class Operands(NamedTuple):
    """What attention takes. Any axis of the optional ones may be 1, but for that of the keys."""

    queries: Tensor  # (*batch, queries, group, width), scaled, in the dtype of the arithmetic.
    keys: Tensor  # (*batch, keys, width)
    values: Tensor  # (*batch, keys, width)
    seen: Tensor | None = None  # (*batch, keys, 1): other keys and values are read as zeros.
    allowed: Tensor | None = None  # Like the scores.
    bias: Tensor | None = None  # Like the scores.
    # The rest have a number for each row of scores: (*batch, queries, group, 1).
    last: Tensor | None = None  # The last key that it may see.
    seed: Tensor | None = None  # Dropout encrypts `counter` plus a key's position under this.
    counter: Tensor | None = None
    # Only the gradient has these: a result of attention, and the cotangents of the other two.
    top: Tensor | None = None
    of_total: Tensor | None = None
    of_mixed: Tensor | None = None  # Like `queries`, with the width of `values`.

    @classmethod
    def of(cls, tensors: Sequence[Tensor], params: Mapping[str, Any]) -> Operands:
        """The operands of an equation, by name."""
        return cls(**dict(zip(params["given"], tensors, strict=True)))


class Attention(control.Call):
    """The results of `define`. `given` names the operands, and `rate` is that of dropout."""

    def __init__(self, name: str, define: Callable[[Scores], list[Tensor]]) -> None:
        super().__init__(name)
        self.define = define

    def of(self, operands: Operands, rate: float) -> list[Tensor]:
        """Apply the primitive."""
        given = {name: x for name, x in operands._asdict().items() if x is not None}
        params = {"given": tuple(given), "rate": rate}
        body = self.body([x.spec for x in given.values()], params)
        return self.bind(list(given.values()), {**params, "body": body})

    def portable(self, *operands: Tensor, body: Graph, **_: Any) -> list[Tensor]:
        return tracing.evaluate(body, operands)

    def body(self, specs: Sequence[Spec], params: Mapping[str, Any]) -> Graph:
        """The portable definition, for operands of these types."""

        def run(*tensors: Tensor) -> list[Tensor]:
            return self.define(Scores(Operands.of(tensors, params), None, params["rate"]))

        return tracing.trace(run, specs).graph


class Scores:
    """Some queries against the keys that start at position `first`, or at 0.

    An unseen key's scores are all hidden, so it is cleared only `for_gradients`.
    """

    def __init__(
        self, operands: Operands, first: Tensor | None, rate: float, for_gradients: bool = True
    ) -> None:
        self.operands, self._rate = operands, rate
        self._places = positions(operands.keys.shape[-2])
        if first is not None:  # Broadcast first, the sum fuses with the product that makes scores.
            shape = (*operands.queries.shape[:-1], operands.keys.shape[-2])
            self._places = p.broadcast_to(self._places, shape) + first
        keys, values = (p.cast(x, operands.queries.dtype) for x in (operands.keys, operands.values))
        self._keys = _kept(operands.seen, keys, 0) if for_gradients else keys
        self._values = _kept(operands.seen, values, 0)
        self._allowed = operands.allowed
        if operands.last is not None:
            earlier = self._places <= operands.last
            self._allowed = earlier if self._allowed is None else self._allowed & earlier

    def compute(self) -> Tensor:
        """The scores, which are -inf where a query may not look."""
        scores = _rows_times(self.operands.queries, p.matrix_transpose(self._keys))
        if self.operands.bias is not None:
            scores = scores + p.cast(self.operands.bias, scores.dtype)
        return _kept(self._allowed, scores, -math.inf)

    def mix(self, scores: Tensor, top: Tensor) -> list[Tensor]:
        """The values' sum, weighted by `exp(scores - top)`, and the weights' total."""
        weights = p.exp(scores - top)
        return [self.over_keys(self._dropped(weights), self._values), self.total(weights)]

    def gradients(self) -> list[Tensor]:
        """The cotangents of the queries, keys and values, in the dtype of the arithmetic."""
        top, of_total, of_mixed = self.operands[-3:]
        assert top is not None and of_total is not None and of_mixed is not None
        weights = p.exp(self.compute() - top)
        of_weights = self._dropped(_rows_times(of_mixed, p.matrix_transpose(self._values)))
        of_scores = _kept(self._allowed, (of_weights + of_total) * weights, 0)
        of_values = self.over_queries(self._dropped(weights), of_mixed)
        of_keys = self.over_queries(of_scores, self.operands.queries)
        return [self.over_keys(of_scores, self._keys), of_keys, of_values]

    def total(self, x: Tensor) -> Tensor:
        """The sum of each row of `x`, which is like the scores."""
        return _of_rows("add", x)

    def over_keys(self, x: Tensor, y: Tensor) -> Tensor:
        """The product of `x`, which is like the scores, and `y`, which is like the keys."""
        return _rows_times(x, y)

    def over_queries(self, x: Tensor, y: Tensor) -> Tensor:
        """The product of `x`, which is like the scores, and `y`, which is like the queries."""
        return p.dot(p.matrix_transpose(_as_matrices(x)), _as_matrices(y))

    def _dropped(self, x: Tensor) -> Tensor:
        seed, counter = self.operands.seed, self.operands.counter
        if seed is None or counter is None:
            return x
        counters = p.broadcast_to(counter, x.shape) + p.cast(self._places, dtypes.uint64)
        words = p.threefry(p.broadcast_to(seed, x.shape), counters)
        drawn = p.cast(words ^ (words >> 32), dtypes.uint32) >> (32 - _FRACTION_BITS)
        is_kept = p.cast(drawn, dtypes.float32) < (1 - self._rate) * 2**_FRACTION_BITS
        return _kept(is_kept, x * (1 / (1 - self._rate)), 0)


def positions(count: int) -> Tensor:
    """The numbers below `count`, in the dtype of `Operands.last`."""
    return p.count_to(count, dtypes.int32)


def greatest(scores: Tensor) -> Tensor:
    """The greatest score of each row."""
    return _of_rows("max", p.stop_gradient(scores))


def as_top(most: Tensor) -> Tensor:
    """What to take off rows with these greatest scores. One that sees no key gets weights of 0."""
    return _kept(most != -math.inf, most, 0)


def _forward(block: Scores) -> list[Tensor]:
    """The mixed values, their divisor and `top`, which cancels and so has no derivative."""
    scores = block.compute()
    top = as_top(greatest(scores))
    return [*block.mix(scores, top), top]


def _backward(block: Scores) -> list[Tensor]:
    pairs = zip(block.gradients(), block.operands[:3], strict=True)
    return [p.cast(gradient, x.dtype) for gradient, x in pairs]


attention = Attention("attention", _forward)
attention_grad = Attention("attention_grad", _backward)


def _kept(mask: Tensor | None, x: Tensor, otherwise: float) -> Tensor:
    return x if mask is None else p.masked(mask, x, otherwise)


def _of_rows(op: str, x: Tensor) -> Tensor:
    return p.reshape_to(p.reduce(x, op=op, axes=(x.ndim - 1,)), (*x.shape[:-1], 1))


def _as_matrices(x: Tensor) -> Tensor:
    """A group's heads become rows, query by query, so that padded queries are the last rows."""
    *batch, queries, group, width = x.shape
    return p.reshape_to(x, (*batch, queries * group, width))


def _rows_times(x: Tensor, matrices: Tensor) -> Tensor:
    return p.reshape_to(p.dot(_as_matrices(x), matrices), (*x.shape[:-1], matrices.shape[-1]))
