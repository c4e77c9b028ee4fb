"""Random dropping of values."""

import math

from ranvier import ops
from ranvier.core.errors import ArgumentError
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.shapes import spatial_rank

# The value that SELU tends to for very negative inputs: -scale * alpha.
_SELU_FLOOR = -1.7580993408473766


def dropout(key: Tensor, x: Tensor, rate: float, *, whole_channels: bool = False) -> Tensor:
    """Zero each element with probability `rate`, and divide the rest by `1 - rate`.

    With `whole_channels`, a channel of `(batch, *space, channels)` is kept or dropped as one.

    >>> set(nn.functional.dropout(rv.random.key(0), rv.ones(99), 0.5).tolist()) == {0.0, 2.0}
    True
    """
    return ops.where(_kept(key, x, rate, whole_channels), x * (1 / (1 - rate)), 0)


def alpha_dropout(key: Tensor, x: Tensor, rate: float, *, whole_channels: bool = False) -> Tensor:
    """Dropout that keeps a mean of 0 and a variance of 1 (Klambauer and others, 2017)."""
    kept = _kept(key, x, rate, whole_channels)
    scale = 1 / math.sqrt((1 - rate) * (1 + rate * _SELU_FLOOR * _SELU_FLOOR))
    return ops.where(kept, x, _SELU_FLOOR) * scale - scale * rate * _SELU_FLOOR


def require_rate(rate: float) -> None:
    """Raise unless `rate` is a share of values that can be dropped."""
    if not 0 <= rate < 1:
        raise ArgumentError(f"A dropout rate must be in [0, 1), but is {rate!r}.")


def _kept(key: Tensor, x: Tensor, rate: float, whole_channels: bool) -> Tensor:
    require_rate(rate)
    shape = (x.shape[0], *[1] * spatial_rank(x), x.shape[-1]) if whole_channels else x.shape
    return ops.random.bernoulli(key, 1 - rate, shape)
