"""Making tensors: from data, from constants and from ranges."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ranvier.core import devices, dtypes, intake, operators
from ranvier.core import primitives as p
from ranvier.core.arguments import whole_number
from ranvier.core.contents import placement_of
from ranvier.core.conversion import TensorLike, checked_scalar, from_array, to_tensor
from ranvier.core.dtypes import DType, DTypeLike
from ranvier.core.errors import ArgumentError, DLPackError, DTypeError, unknown_name
from ranvier.core.promotion import promote
from ranvier.core.spec import Spec, as_shape
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import as_axis, placed

ShapeLike: TypeAlias = int | Sequence[int]


def asarray(
    obj: Any,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    copy: bool | None = None,
) -> Tensor:
    """A tensor of `obj`: a tensor, array, frame, buffer or Python scalar, or nested lists.

    Python floats become float32 and integers int64, while arrays keep their dtype. The data is
    copied, unless `copy=False` lends an array's memory, which nobody may change afterwards.

    >>> rv.asarray([[1, 2], [3, 4.5]])
    Tensor([[1. , 2. ],
            [3. , 4.5]], dtype=float32, device='native')
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    with made_on(device):
        tensor = _borrowed(obj, dtype) if copy is False else to_tensor(obj, dtype)
    tensor = placed(tensor, device)
    return tensor.__copy__() if copy and tensor is obj else tensor


def _borrowed(obj: Any, dtype: DType | None) -> Tensor:
    with contextlib.suppress(ValueError):
        source = obj if isinstance(obj, Tensor) else intake.borrow(obj)
        if dtypes.is_supported(source.dtype) and (dtype is None or dtype == source.dtype):
            return source if isinstance(source, Tensor) else from_array(source)
    raise ArgumentError(
        f"A tensor of this {type(obj).__name__} needs a copy. Leave out copy=False."
    )


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor of another library's array. As in `asarray`, only `copy=False` shares memory.

    >>> rv.from_dlpack(np.arange(3)).tolist()
    [0, 1, 2]
    """
    if not hasattr(x, "__dlpack__"):
        raise DTypeError(f"A {type(x).__name__} does not support DLPack. Try rv.asarray.")
    # NumPy takes no bfloat16 through DLPack, but `asarray` reads it from PyTorch and JAX.
    source = x
    if not isinstance(x, Tensor) and "bfloat16" not in str(getattr(x, "dtype", "")):
        try:
            source = np.from_dlpack(x, device="cpu")
        except (BufferError, RuntimeError, TypeError) as error:
            raise DLPackError(f"Cannot take over this {type(x).__name__}: {error}") from error
    return asarray(source, device=device, copy=copy)


def full(
    shape: ShapeLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Tensor:
    """A tensor filled with `fill_value`, whose dtype it has by default.

    >>> rv.full((2,), 7).tolist()
    [7, 7]
    """
    shape, dtype = as_shape(shape), None if dtype is None else dtypes.as_dtype(dtype)
    with made_on(device):
        if isinstance(fill_value, int | float | complex) and type(fill_value) in dtypes.DEFAULTS:
            dtype = dtypes.DEFAULTS[type(fill_value)] if dtype is None else dtype
            result = p.filled(checked_scalar(fill_value, dtype), Spec(shape, dtype))
        else:
            result = p.broadcast_to(to_tensor(fill_value, dtype), shape)
    return placed(result, device)


def zeros(shape: ShapeLike, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """A tensor of zeros, float32 by default.

    >>> rv.zeros(2)
    Tensor([0., 0.], dtype=float32, device='native')
    """
    return full(shape, 0.0, dtype, device=device)


def ones(shape: ShapeLike, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """A tensor of ones, float32 by default.

    >>> rv.ones(2, dtype=rv.int8)
    Tensor([1, 1], dtype=int8, device='native')
    """
    return full(shape, 1.0, dtype, device=device)


def empty(shape: ShapeLike, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """The standard's uninitialised tensor. Nothing could fill it later, so it holds zeros.

    >>> rv.empty((2, 3)).shape
    (2, 3)
    """
    return zeros(shape, dtype, device=device)


def full_like(
    x: TensorLike | Spec,
    /,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Tensor:
    """A tensor filled with `fill_value`, with the shape, dtype and device of `x`.

    >>> rv.full_like([1, 2], 7).tolist()
    [7, 7]
    """
    like = x if isinstance(x, Spec) else to_tensor(x)
    if device is None and isinstance(like, Tensor):
        device = placement_of(like)
    return full(like.shape, fill_value, like.dtype if dtype is None else dtype, device=device)


def zeros_like(
    x: TensorLike | Spec, /, dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """Zeros with the shape, dtype and device of `x`.

    >>> rv.zeros_like([1, 2]).tolist()
    [0, 0]
    """
    return full_like(x, 0, dtype, device=device)


def ones_like(
    x: TensorLike | Spec, /, dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """Ones with the shape, dtype and device of `x`.

    >>> rv.ones_like([1.5, 2.5]).tolist()
    [1.0, 1.0]
    """
    return full_like(x, 1, dtype, device=device)


def empty_like(
    x: TensorLike | Spec, /, dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """`empty` with the shape, dtype and device of `x`.

    >>> rv.empty_like([1, 2]).shape
    (2,)
    """
    return zeros_like(x, dtype, device=device)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Tensor:
    """The numbers from `start` up to but without `stop`: int64, or float32 if any is a float.

    >>> rv.arange(1, 10, 4).tolist()
    [1, 5, 9]
    """
    bounds = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = map(_finite_number, bounds)
    if not step:
        raise ArgumentError("The step of arange cannot be zero.")
    is_whole = all(isinstance(number, int) for number in (start, stop, step))
    count = max(0, int(-((start - stop) // step)) if is_whole else math.ceil((stop - start) / step))
    dtype = dtypes.as_dtype(dtypes.DEFAULTS[int if is_whole else float] if dtype is None else dtype)
    if is_whole and dtypes.is_integer(dtype):
        for end in (start, start + step * (count - 1)) if count else ():
            checked_scalar(end, dtype)
        # Arithmetic wraps, so a step that does not fit the dtype still lands on the right values.
        low, span = int(dtypes.limits(dtype)[0].real), 1 << 8 * dtype.itemsize
        start, step, working = (start - low) % span + low, (step - low) % span + low, dtype
    else:
        working = dtypes.float64
    with made_on(device):
        values = p.cast(p.count_to(count), working)
        values = values if step == 1 else values * step
        return placed(p.cast(values + start if start else values, dtype), device)


def _finite_number(value: Any) -> float:
    number = value.item() if isinstance(value, Tensor | np.generic | np.ndarray) else value
    if not isinstance(number, int | float) or not math.isfinite(number):
        raise ArgumentError(f"arange takes finite real numbers, not {value!r}.")
    return number


def linspace(
    start: TensorLike,
    stop: TensorLike,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, along a new first axis.

    As in NumPy, an integer `dtype` rounds them down.

    >>> rv.linspace(0, 1, 5).tolist()
    [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    num = whole_number("number of points", num, least=0)
    with made_on(device):
        ends = [float(end) if type(end) is int else end for end in (start, stop)]
        natural = promote(*ends, inexact=True)[0].dtype
        wide = dtypes.promote(natural, dtypes.float64)
        first, last = (to_tensor(end, wide) for end in ends)
        spec = Spec((num,) + (1,) * max(first.ndim, last.ndim), dtypes.int64)
        index, steps = p.iota(spec=spec, axis=0), max(num - endpoint, 1)
        values = first + p.cast(index, wide) * (last / steps - first / steps)
        values = operators.where(index == 0, first, operators.where(index == steps, last, values))
        dtype = natural if dtype is None else dtypes.as_dtype(dtype)
        return placed(
            p.cast(p.floor(values) if dtypes.is_integer(dtype) else values, dtype), device
        )


def meshgrid(*arrays: TensorLike, indexing: Literal["xy", "ij"] = "xy") -> list[Tensor]:
    """One grid of coordinates for each vector. With "xy", the first two axes are swapped.

    >>> [grid.tolist() for grid in rv.meshgrid([1, 2], [5])]
    [[[1, 2]], [[5, 5]]]
    """
    if indexing not in ("xy", "ij"):
        raise unknown_name("indexing", indexing, ("xy", "ij"))
    vectors = [to_tensor(array) for array in arrays]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = tuple(vectors[axis].size for axis in axes)
    return [
        p.broadcast_to(p.reshape_to(vector, (vector.size,) + (1,) * (len(axes) - 1 - axis)), shape)
        for vector, axis in zip(vectors, axes, strict=True)
    ]


def one_hot(
    labels: TensorLike, /, num_classes: int, *, axis: int = -1, dtype: DTypeLike | None = None
) -> Tensor:
    """A new `axis` with 1 at each label and 0 elsewhere, float32 by default.

    A label outside `range(num_classes)` is an `IndexError`.

    >>> rv.one_hot([0, 2], 3).tolist()
    [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
    """
    size = whole_number("number of classes", num_classes, least=0)
    checked = p.check_index(to_tensor(labels), size=size, wrap=False, what="label")
    axis = as_axis(axis, checked.ndim + 1)
    before, after = checked.shape[:axis], checked.shape[axis:]
    classes = p.iota(spec=Spec((*before, size, *after), dtypes.int64), axis=axis)
    hot = p.reshape(checked, shape=(*before, 1, *after)) == classes
    return p.cast(hot, dtypes.as_dtype(dtypes.float32 if dtype is None else dtype))


def made_on(device: str | None) -> contextlib.AbstractContextManager[None]:
    """Make new tensors on `device` at once, and not on the default device first."""
    return contextlib.nullcontext() if device is None else devices.use_backend(device)
