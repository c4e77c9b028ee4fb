"""Turning Python and NumPy data into tensors."""

import functools
import itertools
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core import devices, dtypes, intake, primitives, tracing
from ranvier.core.columns import Table
from ranvier.core.dtypes import DType, Scalar
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

TensorLike: TypeAlias = Tensor | NDArray[Any] | np.generic | Scalar | Sequence[Any]

_SCALAR_TYPES: dict[str, type] = {"b": bool, "i": int, "f": float, "c": complex}
_DOUBLES = (dtypes.float64, dtypes.complex128)
_DEEPEST_LISTS = 8
#: Python's types of scalar, and any subclass that must promote as one of them does.
PYTHON_SCALARS: dict[type, type] = {kind: kind for kind in dtypes.DEFAULTS}


def scalar_type(value: object) -> type | None:
    """The type of a Python scalar, traced or not, and None for anything else."""
    kind = type(value)
    if kind in PYTHON_SCALARS:
        return PYTHON_SCALARS[kind]
    if isinstance(value, tracing.ScalarTracer):
        return _SCALAR_TYPES[dtypes.KINDS[value.dtype]]
    return None


def to_tensor(value: object, dtype: DType | None = None) -> Tensor:
    """`value` as a tensor of `dtype`. By default arrays keep their dtype and floats get float32."""
    if type(value) is Tensor and dtype is None:
        return value
    if (kind := scalar_type(value)) is not None:
        dtype = dtypes.DEFAULTS[kind] if dtype is None else dtype
        if isinstance(value, tracing.ScalarTracer):
            return _converted(
                _checked_tracer(tracing.Tracer(value.trace, value.variable), dtype), dtype
            )
        return primitives.filled(checked_scalar(value, dtype), Spec((), dtype))
    if isinstance(value, np.generic) and dtypes.is_supported(value.dtype):
        value = primitives.filled(value.item(), Spec((), value.dtype))
    if isinstance(value, Tensor):
        tensor = value
    elif (floats := _listed_floats(value, dtype)) is not None:
        tensor = from_array(floats)
    elif isinstance(value, list | tuple) and _holds_tensors(value):
        tensor = _assembled(value, dtype)
    else:
        tensor = from_array(host_array(value, dtype))
        if columns := intake.columns_of(value):
            return Table(tensor if dtype is None else _converted(tensor, dtype), columns)
    return tensor if dtype is None else _converted(tensor, dtype)


def _listed_floats(value: object, dtype: DType | None) -> NDArray[Any] | None:
    """Evenly nested lists of Python floats, the usual kind, read faster than NumPy reads them."""
    if dtype is not None and not dtypes.is_floating(dtype):
        return None
    shape: list[int] = []
    rows: list[Any] = [value]
    while True:
        if set(map(type, rows)) != {list} or len(set(map(len, rows))) > 1 or not rows[0]:
            return None
        shape.append(len(rows[0]))
        if type(rows[0][0]) is not list or len(shape) == _DEEPEST_LISTS:
            break
        rows = list(itertools.chain.from_iterable(rows))
    try:
        # The quickest check of every element: anything but Python's real numbers spoils the sum.
        if type(rows[0][0]) is not float or set(map(type, map(sum, rows))) != {float}:
            return None
        packed = b"".join(itertools.starmap(struct.Struct(f"{shape[-1]}d").pack, rows))
    except (TypeError, OverflowError, struct.error):
        return None
    doubles = np.ndarray(shape, dtypes.float64, packed)
    with np.errstate(over="ignore"):
        return doubles.astype(dtypes.float32 if dtype is None else dtype)


def _converted(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype != dtype and dtypes.is_complex(x.dtype) and dtypes.KINDS[dtype] not in "bc":
        raise DTypeError(f"{dtype} cannot hold {x.dtype}. Take rv.real or rv.abs first.")
    return primitives.cast(x, dtype)


def from_array(array: NDArray[Any]) -> Tensor:
    """A tensor on the default device, which takes over `array`: nobody may change it afterwards."""
    spec = Spec(array.shape, array.dtype)
    device = devices.default_device()
    backend = devices.backend_of(device)
    if backend.on_host:
        return Tensor(spec, array)
    return Tensor(spec, backend.put(array, device), devices.implied_placement(device))


def host_array(value: object, dtype: DType | None = None, where: str = "the data") -> NDArray[Any]:
    """A new C-ordered array of `value`. Nested lists get `dtype`; arrays keep their own."""
    is_python = isinstance(value, list | tuple | range | int | float | complex)
    array = intake.contiguous(intake.read(value, where, dtype), copy=not is_python)
    if not is_python or dtype is not None or array.dtype not in _DOUBLES:
        return array
    # NumPy has chosen double precision, which the elements themselves may not call for.
    samples = _samples(value)
    common = common_dtype(samples.values()) if samples else dtypes.float32
    if not dtypes.is_inexact(common):
        if samples.keys() <= {int, bool}:
            raise ArgumentError("Some integers do not fit int64. Pass dtype=, such as uint64.")
        return host_array(value, common, where)
    with np.errstate(over="ignore"):
        return array.astype(common, copy=False)


def _samples(value: object) -> dict[str | type, object]:
    """A zero for each Python type and each dtype in nested lists."""
    if not isinstance(value, list | tuple | range):
        for kind in dtypes.DEFAULTS:
            if isinstance(value, kind) and not isinstance(value, np.generic):
                return {kind: kind()}
        dtype = np.asarray(value).dtype
        return {dtype.str: np.zeros((), dtype)}
    kinds = set(map(type, value))
    if kinds <= dtypes.DEFAULTS.keys():
        return {kind: kind() for kind in kinds}
    return {key: zero for item in value for key, zero in _samples(item).items()}


def common_dtype(values: Iterable[object]) -> DType:
    """The dtype of arithmetic on arrays, tensors and Python scalars, which adapt to the others."""
    dtype, scalars = dtypes.bool_, []
    for value in values:
        if kind := scalar_type(value):
            scalars.append(kind)
        else:
            dtype = dtypes.promote(dtype, to_tensor(value).dtype)
    return functools.reduce(dtypes.promote_scalar, scalars, dtype)


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _holds_tensors(items: Sequence[Any]) -> bool:
    kinds = set(map(type, items))
    if kinds <= dtypes.DEFAULTS.keys():
        return False
    return any(issubclass(kind, Tensor) for kind in kinds) or any(
        _holds_tensors(item) for item in items if isinstance(item, list | tuple)
    )


def _assembled(items: Sequence[Any], dtype: DType | None) -> Tensor:
    """Nested lists with tensors in them, stacked by primitives so that derivatives flow."""
    dtype = common_dtype(_leaves(items)) if dtype is None else dtype
    parts = [to_tensor(item, dtype) for item in items]
    if len(shapes := {part.shape for part in parts}) > 1:
        raise ShapeError(f"The nested lists are ragged: their items have shapes {sorted(shapes)}.")
    return primitives.concatenate(*[primitives.add_batch_axis(part, 1) for part in parts], axis=0)


def _checked_tracer(x: Tensor, dtype: DType) -> Tensor:
    """The traced Python scalar `x`. An integer that does not fit `dtype` raises at run time."""
    if x.dtype != dtypes.int64 or dtype == dtypes.int64 or not dtypes.is_integer(dtype):
        return x
    info, what = np.iinfo(dtype), _does_not_fit("{}", dtype)
    size = min(info.max + 1, 2**63 - 1)
    checked = primitives.check_index(x, size=size, wrap=info.min < 0, what=what)
    return primitives.select(x < 0, x, checked) if info.min < 0 else checked


def _does_not_fit(number: object, dtype: DType) -> str:
    least, greatest = dtypes.limits(dtype)
    return (
        f"The number {number} does not fit {dtype}, which holds {least} to {greatest}. "
        "Convert the tensor to a wider dtype with rv.astype."
    )


def checked_scalar(value: Any, dtype: DType) -> Scalar:
    """The Python scalar `value`, which must fit `dtype`."""
    if isinstance(value, complex) and dtypes.KINDS[dtype] not in "bc":
        raise DTypeError(f"The complex number {value} does not fit {dtype}. Take its real part.")
    if dtypes.is_integer(dtype):
        info = np.iinfo(dtype)
        if not info.min <= value <= info.max:
            raise ArgumentError(_does_not_fit(value, dtype))
    elif isinstance(value, int) and abs(value) >= 2**63 and dtypes.is_inexact(dtype):
        if abs(value) > sys.float_info.max:
            raise ArgumentError(f"An integer of {value.bit_length()} bits does not fit {dtype}.")
        return float(value)  # bfloat16 takes no integers past 64 bits.
    return value  # type: ignore[no-any-return]
