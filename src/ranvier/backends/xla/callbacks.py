"""Calling Python from compiled code.

Values cross as bytes. A callback runs on a thread of XLA's, outside the scope in which 64-bit types
are enabled, so JAX would otherwise narrow them.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from numpy.typing import NDArray

from ranvier.backends.xla.faults import RECORD, Faults, record_of
from ranvier.backends.xla.rule import Array
from ranvier.core import devices, dtypes
from ranvier.core.primitives import control
from ranvier.core.spec import Spec


def callback(faults: Faults, *operands: Array, results: tuple[Spec, ...]) -> list[Array]:
    """The lowering of `callback`, whose first operand is the function's handle.

    Each takes the fault record and gives the next. That keeps callbacks in order, skips those after
    a fault, and lets the caller raise the very exception that the function raised.
    """
    taken = [RECORD, *[Spec(x.shape, x.dtype) for x in operands]]
    given = [RECORD, *results]

    def on_host(data: Array) -> NDArray[np.uint8]:
        record, handle, *arrays = _unpack_on_host(np.asarray(data), taken)
        values: Sequence[NDArray[Any]] = [np.zeros(spec.shape, spec.dtype) for spec in results]
        if not record[0]:
            try:
                # Work sent to the device from here could wait for ever behind its own caller.
                with devices.use_backend("numpy"):
                    values = control.function_of(int(handle))(*arrays)
            except BaseException as error:
                record = record_of(error)
        return np.concatenate([x.ravel().view(np.uint8) for x in (record, *values)])

    sizes = [spec.nbytes for spec in given]
    sent = jnp.concatenate([_to_bytes(x) for x in (faults.current(), *operands)])
    received = io_callback(on_host, Spec((sum(sizes),), dtypes.uint8), sent)
    faults.record, *values = map(_from_bytes, lax.split(received, sizes), given)
    return values


def _unpack_on_host(data: NDArray[np.uint8], specs: Sequence[Spec]) -> list[NDArray[Any]]:
    parts = np.split(data, np.cumsum([spec.nbytes for spec in specs[:-1]]))
    return [
        x.copy().view(spec.dtype).reshape(spec.shape) for x, spec in zip(parts, specs, strict=True)
    ]


def _to_bytes(x: Array) -> Array:
    if x.dtype == dtypes.bool_:
        return x.astype(np.uint8).ravel()
    if dtypes.is_complex(x.dtype):
        x = jnp.stack([x.real, x.imag], axis=-1)
    return lax.bitcast_convert_type(x, np.uint8).ravel()


def _from_bytes(data: Array, spec: Spec) -> Array:
    if spec.dtype == dtypes.bool_:
        return data.astype(bool).reshape(spec.shape)
    if dtypes.is_complex(spec.dtype):
        parts = _from_bytes(data, Spec((*spec.shape, 2), dtypes.real_dtype(spec.dtype)))
        return lax.complex(parts[..., 0], parts[..., 1])
    width = spec.dtype.itemsize
    elements = data.reshape(spec.size, width) if width > 1 else data
    return lax.bitcast_convert_type(elements, spec.dtype).reshape(spec.shape)
