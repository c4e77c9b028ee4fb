"""Choosing a text's next token, by its logits, its seed and its length alone."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranvier import ops, transforms
from ranvier.core import dtypes
from ranvier.core.arguments import finite, whole_number
from ranvier.core.errors import ArgumentError
from ranvier.core.tensor import Tensor
from ranvier.ops.random.discrete import categorical
from ranvier.ops.random.keys import fold_in, key

_EVERY = 2**62
# Chances are counted in these parts of the likeliest token's, so that their sums are exact.
_PARTS = 2.0**36


class Sampling(NamedTuple):
    """How one text's tokens are chosen. A temperature of 0 takes the likeliest."""

    temperature: float
    top_k: int
    top_p: float
    seed: int

    @classmethod
    def checked(
        cls, temperature: float, top_k: int | None, top_p: float | None, seed: int
    ) -> Sampling:
        """From a user's arguments."""
        if top_p is not None and not 0 < finite("top_p", top_p) <= 1:
            raise ArgumentError(f"top_p must be above 0 and at most 1, but got {top_p!r}.")
        if not -(2**63) <= whole_number("seed", seed) < 2**64:
            raise ArgumentError(f"The seed must fit in 64 bits, but is {seed}.")
        return cls(
            finite("temperature", temperature, least=0),
            _EVERY if top_k is None else min(whole_number("top_k", top_k, least=1), _EVERY),
            1.0 if top_p is None else float(top_p),
            int(seed) % 2**64,
        )


def choose(logits: NDArray[Any], how: Sampling, count: int) -> int:
    """The token for one row of `logits`, whose text has `count` new tokens so far."""
    likeliest = int(logits.argmax())
    if not np.isfinite(logits[likeliest]):
        raise ArgumentError("The model's logits are not finite. Check its weights for NaN or inf.")
    if not how.temperature:
        return likeliest
    temperature = np.float32(min(max(how.temperature, 1e-30), 1e30))
    cuts = np.int64(how.top_k), np.float64(how.top_p)
    return int(_draw(logits, temperature, *cuts, np.uint64(how.seed), np.int64(count)))


@transforms.jit
def _draw(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, seed: Tensor, count: Tensor
) -> Tensor:
    """The temperature, then `top_k`, then `top_p`, in the order of `transformers`."""
    gaps = ops.astype(ops.max(logits) - logits, dtypes.float32)
    scores = -gaps / temperature
    # The bits of floats from 0 up are in the floats' order.
    ranks = ops.bitcast(ops.abs(gaps), dtypes.int32)
    kept = _fewest(ranks, ops.ones(ranks.shape, dtype=dtypes.int64), top_k)
    chances = ops.where(kept, ops.astype(ops.exp(scores) * _PARTS, dtypes.int64), 0)
    needed = ops.ceil(top_p * ops.astype(ops.sum(chances), dtypes.float64))
    kept = kept & _fewest(ranks, chances, ops.astype(needed, dtypes.int64))
    return categorical(fold_in(key(seed), count), ops.where(kept, scores, -np.inf))


def _fewest(ranks: Tensor, amounts: Tensor, needed: Tensor) -> Tensor:
    """Which tokens are the fewest of the lowest ranks whose amounts reach `needed`, with any ties.

    The last rank is found a bit at a time, which costs far less than sorting the vocabulary.
    """

    def settle(last: Tensor, bit: Tensor) -> tuple[Tensor, None]:
        falls_short = ops.sum(ops.where(ranks < (last | bit), amounts, 0)) < needed
        return ops.where(falls_short, last | bit, last), None

    bits = 1 << np.arange(31, dtype=np.int32)[::-1]
    last: Tensor = transforms.scan(settle, ops.zeros((), dtype=dtypes.int32), bits)[0]
    return ranks <= last
