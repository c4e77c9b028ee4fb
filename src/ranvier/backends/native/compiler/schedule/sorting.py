"""Rewriting sorts and selections as sorts of unsigned keys, which is all that has a kernel."""

import math
from collections.abc import Callable

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.primitive import Primitive
from ranvier.core.tensor import Tensor

# With fewer elements than this for each that is wanted, or in all, sorting them all costs less.
_LEAST_RATIO, _LEAST_LENGTH = 9, 32


def _keys(x: Tensor) -> Tensor:
    """Unsigned keys that have the order of `x`."""
    top = 1 << 63
    if dtypes.is_floating(x.dtype):
        # Adding zero makes -0 equal to +0.
        bits = p.bitcast(p.cast(x, dtypes.float64) + 0.0, dtype=dtypes.uint64)
        ordered = p.select(bits >= top, ~bits, bits | top)
        return p.select(x == x, ordered, p.filled(2 * top - 1, ordered.spec))
    keys = p.cast(x, dtypes.uint64)
    return keys + top if dtypes.KINDS[x.dtype] == "i" else keys


def _top_k(x: Tensor, *, k: int) -> Tensor:
    """Cut each row into blocks. Its `k` greatest lie in the `k` blocks with the greatest maxima.

    That leaves two shorter selections: one among the maxima, and one within those blocks.
    """
    *rows, length = x.shape
    last = len(rows)
    if not k or length < max(_LEAST_RATIO * k, _LEAST_LENGTH):
        return p.slice_axis(p.argsort(~_keys(x)), last, 0, k)
    size = 1 << round(math.log2(length / k) / 2)
    count = -(-length // size)
    if spare := count * size - length:  # Ties go to the first, so the padding is never chosen.
        x = p.pad_axis(x, last, 0, spare, dtypes.limits(x.dtype)[0])
    blocks = p.reshape_to(x, (*rows, count, size))
    chosen = _top_k(p.reduce(blocks, op="max", axes=(last + 1,)), k=k)
    chosen = p.take_along(chosen, p.argsort(_keys(chosen)), last)
    candidates = p.gather(blocks, *[p.iota(spec=chosen.spec, axis=a) for a in range(last)], chosen)
    places = _top_k(p.reshape_to(candidates, (*rows, k * size)), k=k)
    starts = p.take_along(chosen, places >> (size.bit_length() - 1), last) * size
    return starts + (places & size - 1)


REWRITES: dict[Primitive, Callable[..., Tensor]] = {
    p.argsort: lambda x: p.argsort(_keys(x)),
    p.top_k: _top_k,
}
