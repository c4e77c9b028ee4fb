"""Sorts, as ONNX's TopK."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.export.tracing.sizes import Shape, Size
from ranvier.export.writing.builder import Builder, Value, integers
from ranvier.export.writing.rules.layout import padded

_PAST_THE_END = 2**63 - 1


def top(b: Builder, name: str, shape: Shape, axis: int, count: Size, largest: bool) -> list[str]:
    """The `count` largest or smallest values along `axis`, in stable order, and their indices."""
    # ONNX Runtime 1.22 crashes on a TopK of no rows, so there is always a spare one.
    varying = [a for a, size in enumerate(shape) if a != axis and not isinstance(size, int)]
    name = padded(b, name, [(int(a in varying), 0) for a in range(len(shape))], "")
    results = b.ops("TopK", [name, b.vector([count])], 2, axis=axis, largest=int(largest))
    if not varying:
        return results
    bounds = [integers([1] * len(varying)), integers([_PAST_THE_END] * len(varying))]
    return [b.op("Slice", result, *bounds, integers(varying)) for result in results]


def _argsort(b: Builder, shape: Shape, x: Value) -> str:
    def order(keys: str) -> str:
        return top(b, keys, shape, len(shape) - 1, shape[-1], largest=False)[1]

    keys = b.dense(x)
    if not dtypes.is_floating(x.dtype):
        return order(b.cast(keys, dtypes.int64))
    # TopK is stable but has no place for NaN, so a second sort moves those to the end.
    is_nan = b.op("IsNaN", keys)
    first = order(b.op("Where", is_nan, b.number(0, x.dtype), keys))
    second = order(b.op("GatherElements", b.cast(is_nan, dtypes.int64), first, axis=-1))
    return b.op("GatherElements", first, second, axis=-1)


def _top_k(b: Builder, shape: Shape, x: Value, *, k: Size) -> str:
    def greatest(keys: str, shape: Shape) -> str:
        return top(b, keys, shape, len(shape) - 1, k, largest=True)[1]

    keys = b.dense(x)
    if not dtypes.is_floating(x.dtype):
        return greatest(b.cast(keys, dtypes.int64), x.shape)
    # TopK has no place for NaN. So take `k` that are NaN if any are, and then `k` that are the
    # greatest if NaN is the least. The first `k` of those that are what they should be are wanted.
    is_nan = b.op("IsNaN", keys)
    nans = b.cast(is_nan, dtypes.int64)
    numbers = greatest(b.op("Where", is_nan, b.number(-np.inf, x.dtype), keys), x.shape)
    first = greatest(nans, x.shape)
    fits = [b.op("GatherElements", nans, each, axis=-1) for each in (first, numbers)]
    fits[1] = b.op("Sub", integers(1), fits[1])
    wanted = greatest(b.op("Concat", *fits, axis=-1), shape)
    return b.op("GatherElements", b.op("Concat", first, numbers, axis=-1), wanted, axis=-1)


RULES: dict[str, Callable[..., Any]] = {"argsort": _argsort, "top_k": _top_k}
