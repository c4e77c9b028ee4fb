"""Operators that read shapes, make tensors from them, or move elements about."""

import itertools
import math
from typing import Any, Literal

import numpy as np

from ranvier import ops
from ranvier.core.errors import ShapeError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.pretrained.onnx.graph import Array, dtype_of
from ranvier.pretrained.onnx.rules import Channels, Held, Known, NodeCall, operator

# Exporters write these for a slice with no end, and ONNX Runtime reads them so in both directions.
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@operator("Identity")
def identity(x: Held, /) -> Any:
    return x


@operator("Shape")
def shape_of(x: Spec, /, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Spec, /) -> Array:
    return np.array(math.prod(x.shape), np.int64)


@operator("ConstantOfShape")
def filled(shape: Known, /, *, value: Array | None = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else np.asarray(value).reshape(())
    return ops.broadcast_to(fill, tuple(shape))


@operator("EyeLike")
def eye_like(x: Spec, /, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return ops.eye(rows, columns, k, x.dtype if dtype is None else dtype_of(dtype))


@operator("Range")
def counting(
    call: NodeCall, start: Known, limit: Known, delta: Known, /, *, stash_type: Literal[1] = 1
) -> Tensor:
    first, last, step = (np.asarray(value).item() for value in (start, limit, delta))
    count = -((first - last) // step) if isinstance(step, int) else math.ceil((last - first) / step)
    return ops.asarray((first + np.arange(max(count, 0)) * step).astype(call.dtypes[0]))


@operator("Reshape")
def reshape(x: Tensor, /, shape: Known, *, allowzero: int = 0) -> Tensor:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)]
    return ops.reshape(x, tuple(sizes))


@operator("Flatten")
def flatten(x: Tensor, /, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, /, axes: Known = None) -> Tensor:
    """As in ONNX Runtime, an empty list of axes is the same as none."""
    return ops.squeeze(x, None if axes in (None, []) else tuple(np.ravel(axes).tolist()))


@operator("Unsqueeze")
def unsqueeze(x: Tensor, /, axes: Known) -> Tensor:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), axes).shape)


@operator("Transpose")
def transpose(x: Tensor, /, *, perm: list[int] | None = None) -> Tensor:
    return ops.permute_dims(x, tuple(reversed(range(x.ndim)) if perm is None else perm))


@operator("Expand")
def expand(x: Tensor, shape: Known, /) -> Tensor:
    return ops.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


@operator("Tile", since=6)
def tile(x: Tensor, repeats: Known, /) -> Tensor:
    return ops.tile(x, tuple(repeats))


@operator("Concat", Channels.FIRST_INPUT)
def concat(call: NodeCall, /, *parts: Tensor, axis: int) -> Tensor:
    return ops.concat(parts, call.axis(axis, parts[0].ndim))


@operator("Split", Channels.FIRST_INPUT)
def parts_of(
    call: NodeCall,
    x: Tensor,
    /,
    split: Known = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    axis, count = call.axis(axis, x.ndim), num_outputs or len(call.node["outputs"])
    if split is None:
        most = -(-x.shape[axis] // count)
        return tuple(ops.split(x, [min(most * i, x.shape[axis]) for i in range(1, count)], axis))
    return tuple(cut(x, split, axis))


def cut(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    """`x` in parts of these sizes."""
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ShapeError(f"The sizes {sizes} do not make up an axis of {x.shape[axis]}.")
    return list(ops.split(x, list(itertools.accumulate(sizes[:-1])), axis))


@operator("Slice", Channels.FIRST_INPUT)
def part_of(
    call: NodeCall,
    x: Tensor,
    /,
    starts: Known,
    ends: Known,
    axes: Known = None,
    steps: Known = None,
) -> Tensor:
    index = [slice(None)] * x.ndim
    axes = range(len(starts)) if axes is None else axes
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(starts), strict=True):
        axis = call.axis(axis, x.ndim)
        # Going backwards from before the first element, Python takes nothing and ONNX takes that.
        index[axis] = slice(max(start, -x.shape[axis]), None if end in _OPEN_ENDS else end, step)
    return x[tuple(index)]


@operator("Pad", Channels.FIRST_INPUT)
def pad(
    call: NodeCall,
    x: Tensor,
    /,
    pads: Known,
    value: Any = None,
    axes: Known = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Tensor:
    axes = range(x.ndim) if axes is None else axes
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[call.axis(axis, x.ndim)] = (before, after)
    fill = value.reshape(()) if isinstance(value, Tensor) else value or 0
    return padded_or_cropped(x, widths, mode, fill)


def padded_or_cropped(
    x: Tensor, widths: list[tuple[int, int]], mode: Any = "constant", fill: Any = 0
) -> Tensor:
    """`x` padded, where a negative width takes elements away."""
    kept = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    if mode == "constant" and x.ndim:  # It may take away what it has added at the other end.
        return ops.pad(x, added, constant_values=fill)[kept]
    return ops.pad(x[kept], added, mode) if x.ndim else x


@operator("DepthToSpace")
def depth_to_space(x: Tensor, /, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    sizes = (blocksize, blocksize, depth) if mode == "DCR" else (depth, blocksize, blocksize)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = ops.permute_dims(x.reshape(batch, *sizes, height, width), order)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, /, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return ops.permute_dims(blocks, order).reshape(batch, channels * blocksize**2, rows, columns)
