"""Reading and writing at run-time indices, which are clamped to their axes.

A GPU applies the updates to one place in whatever order its threads arrive. Asked for a fixed
order, XLA applies all updates one at a time. So each place is given a single update here.
"""

import math
from functools import partial

import jax.numpy as jnp
from jax import lax

from ranvier.backends.xla.rule import Array, Rule, widened
from ranvier.core import dtypes

# With more places than this for each update, sorting the updates beats a table of the places.
_SPARSE = 256


def gather(x: Array, *indices: Array) -> Array:
    if not x.size:
        return jnp.zeros(indices[0].shape + x.shape[len(indices) :], x.dtype)
    return x.at[indices].get(mode="clip", wrap_negative_indices=False)


def gather_permuted(x: Array, axes: tuple[int, ...], *indices: Array) -> Array:
    """`gather` from `x` transposed by `axes`, without the copy that XLA would make of that."""
    picks, rank = dict(zip(axes, indices, strict=False)), indices[0].ndim
    others = sorted(axes[len(indices) :])
    between = [axis for axis in others if axis < max(picks)]
    shape = indices[0].shape + tuple(x.shape[axis] for axis in between)
    at = {a: lax.broadcast_in_dim(index, shape, range(rank)) for a, index in picks.items()}
    at |= {a: lax.broadcasted_iota(dtypes.int64, shape, n) for n, a in enumerate(between, rank)}
    order = [*range(rank), *[rank + others.index(axis) for axis in axes[len(indices) :]]]
    return gather(x, *[at[axis] for axis in sorted(at)]).transpose(order)


def scatter(x: Array, updates: Array, *indices: Array, op: str) -> Array:
    if not updates.size:
        return x
    indexed, row = x.shape[: len(indices)], x.shape[len(indices) :]
    places = jnp.zeros(indices[0].size, dtypes.int64)
    for index, size in zip(indices, indexed, strict=True):
        places = places * size + jnp.clip(index.ravel(), 0, size - 1)
    write: Rule = _set_rows if op == "set" else widened(partial(_combine_rows, op=op))
    rows: Array = write(x.reshape(math.prod(indexed), *row), updates.reshape(-1, *row), places)
    return rows.reshape(x.shape)


def _set_rows(x: Array, rows: Array, places: Array) -> Array:
    if len(places) > 1:
        places = _only(_is_last(places, len(x)), places, len(x))
    return x.at[places].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)


def _is_last(places: Array, size: int) -> Array:
    """Whether no later one of `places`, which are below `size`, is the same."""
    order = jnp.arange(len(places))
    if size <= _SPARSE * len(places):
        latest = jnp.zeros(size, order.dtype).at[places].max(order, mode="clip")
        return gather(latest, places) == order
    ordered, sources = lax.sort((places, order), num_keys=1, is_stable=True)
    ends = ordered != jnp.append(ordered[1:], -1)
    return jnp.zeros_like(ends).at[sources].set(ends, unique_indices=True)


def _combine_rows(x: Array, rows: Array, places: Array, op: str) -> Array:
    def directly(x: Array, rows: Array, places: Array) -> Array:
        combined: Array = getattr(x.at[places], op)(rows, mode="clip", wrap_negative_indices=False)
        return combined

    if not dtypes.is_inexact(x.dtype) or op in ("max", "min"):  # Their order does not matter.
        return directly(x, rows, places)
    in_order = partial(_combine_sorted, op=op)
    result: Array = lax.platform_dependent(x, rows, places, cuda=in_order, default=directly)
    return result


def _combine_sorted(x: Array, rows: Array, places: Array, op: str) -> Array:
    """`x` plus or times `rows` at `places`. Those for one place are first combined, as a tree."""
    order = jnp.arange(len(places))
    places, sources = lax.sort((places, order), num_keys=1, is_stable=True)
    sums = gather(rows, sources)
    # After each round a row holds the sum of twice as many of its run of equal places.
    for reach in (1 << level for level in range((len(places) - 1).bit_length())):
        joins = (order >= reach) & (places == jnp.roll(places, reach))
        joins = lax.expand_dims(joins, range(1, sums.ndim))
        sums = jnp.where(joins, getattr(lax, op)(sums, jnp.roll(sums, reach, axis=0)), sums)
    ends = _only(places != jnp.append(places[1:], -1), places, len(x))
    combine = getattr(x.at[ends], op)
    result: Array = combine(sums, mode="drop", unique_indices=True, wrap_negative_indices=False)
    return result


def _only(kept: Array, places: Array, size: int) -> Array:
    """`places`, with each that is not `kept` moved to one of its own beyond `size`."""
    return jnp.where(kept, places, size + jnp.arange(len(places)))


RULES: dict[str, Rule] = {"gather": gather, "scatter": scatter}
