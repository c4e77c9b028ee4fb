"""Reductions, running totals and the greatest elements."""

from collections.abc import Callable
from typing import Any

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.primitives.reductions import identity
from ranvier.core.tensor import Tensor
from ranvier.pretrained.onnx.rules import Channels, Known, NodeCall, from_start, operator


def _extreme(kind: Any, reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`reduce`, which in ONNX takes an axis of no elements too."""

    def extreme(x: Tensor, axis: tuple[int, ...], keepdims: bool) -> Tensor:
        if x.size:
            return reduce(x, axis, keepdims=keepdims)
        shape = ops.sum(x, axis, keepdims=keepdims).shape
        return ops.full(shape, identity(kind, x.dtype), x.dtype)

    return extreme


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": lambda x, **how: ops.sum(ops.abs(x), **how),
    "ReduceL2": lambda x, axis, **how: ops.linalg.vector_norm(x * 1.0, axis=axis, **how),
    "ReduceLogSum": lambda x, **how: ops.log(ops.sum(x, **how)),
    "ReduceLogSumExp": ops.logsumexp,
    "ReduceMax": _extreme("max", ops.max),
    "ReduceMean": ops.mean,
    "ReduceMin": _extreme("min", ops.min),
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, **how: ops.sum(x * x, **how),
}


def reduce(
    call: NodeCall,
    x: Tensor,
    /,
    axes: Known = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if not axes:
        axes = () if noop_with_empty_axes else range(x.ndim)
    axes = tuple({from_start(axis, x.ndim) for axis in axes})
    name = call.node["operator"]
    is_rounded = name in ("ReduceMean", "ReduceL2") and not dtypes.is_floating(x.dtype)
    wide = ops.astype(x, dtypes.float64) if is_rounded else x
    held = tuple(call.axis(axis, x.ndim) for axis in axes)
    y = ops.astype(_REDUCTIONS[name](wide, axis=held, keepdims=True), x.dtype)
    return y if keepdims or not axes else ops.squeeze(call.in_file_order(y), axes)


for _name in _REDUCTIONS:
    operator(_name, Channels.FIRST_INPUT)(reduce)


@operator("ArgMax")
@operator("ArgMin")
def position(
    call: NodeCall, x: Tensor, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    find = ops.argmax if call.node["operator"] == "ArgMax" else ops.argmin
    found = find(ops.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    return ops.astype(x.shape[axis] - 1 - found if select_last_index else found, dtypes.int64)


@operator("CumSum")
@operator("CumProd")
def running(
    call: NodeCall, x: Tensor, axis: Known, /, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    axis = from_start(_single(axis), x.ndim)
    scan = ops.cumulative_sum if call.node["operator"] == "CumSum" else ops.cumulative_prod
    y = scan(ops.flip(x, axis) if reverse else x, axis, include_initial=bool(exclusive))
    y = ops.astype(y[(slice(None),) * axis + (slice(x.shape[axis]),)], x.dtype)
    return ops.flip(y, axis) if reverse else y


@operator("TopK")
def top(
    x: Tensor, /, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """The results are always sorted, which is one of the orders that `sorted=0` allows."""
    turned = x if largest else -x if dtypes.is_floating(x.dtype) else ~x
    places = ops.astype(ops.top_k(turned, _single(k), axis=axis)[1], dtypes.int64)
    return ops.take_along_axis(x, places, axis), places


def _single(value: Any) -> int:
    (number,) = value if isinstance(value, list) else [value]
    return int(number)
