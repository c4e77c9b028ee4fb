"""Errors in compiled code: an index out of range, or an exception in a callback.

XLA cannot raise. So a graph that may fault carries a record of its first fault through every loop
and branch, and returns it with its outputs; the host reads it once, when the call is over.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from ranvier.backends.xla.rule import Array
from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.core.errors import BackendError, index_out_of_range
from ranvier.core.graph import Graph
from ranvier.core.spec import Spec

# Zeros while all is well. Else the number of the check that failed, counted from 1, and the index
# that failed it; or `_EXCEPTION` and a key of `_exceptions`.
RECORD = Spec((2,), dtypes.int64)

_EXCEPTION = -1
_exceptions: dict[int, BaseException] = {}
_keys = itertools.count()


def can_fault(graph: Graph) -> bool:
    """Whether running `graph` may end in an error."""
    return any(step.primitive.name in ("check_index", "callback") for step in graph.walk())


def record_of(error: BaseException) -> NDArray[np.int64]:
    """A record that stands for `error`, which is kept until the record is read."""
    key = next(_keys)
    _exceptions[key] = error
    return np.array([_EXCEPTION, key], RECORD.dtype)


class _Check(NamedTuple):
    what: str
    size: int
    wrap: bool
    dtype: DType


class Faults:
    """The index checks of one graph and, while it is lowered, its record so far."""

    def __init__(self) -> None:
        self.checks: list[_Check] = []
        self.record: Array | None = None

    def current(self) -> Array:
        """The record, which before the first check is clean."""
        return jnp.zeros(RECORD.shape, RECORD.dtype) if self.record is None else self.record

    def check_index(self, index: Array, *, size: int, wrap: bool, what: str) -> Array:
        """The lowering of `check_index`."""
        wide = index.astype(dtypes.int64)
        # An unsigned index that turns negative as int64 is too large, not one from the end.
        least = -size if wrap and dtypes.KINDS[index.dtype] == "i" else 0
        outside = ((wide < least) | (wide >= size)).ravel()
        self.checks.append(_Check(what, size, wrap, index.dtype))
        first = jnp.min(jnp.where(outside, jnp.arange(outside.size), outside.size))
        value = lax.dynamic_index_in_dim(wide.ravel(), first, keepdims=False)
        earlier = self.current()
        is_first = (first < outside.size) & (earlier[0] == 0)
        self.record = jnp.where(is_first, jnp.array([len(self.checks), value]), earlier)
        return jnp.where(wide < 0, wide + size, wide) if least else wide

    def raise_any(self, record: Array) -> None:
        """Raise the error that a finished call's `record` describes, if there is one."""
        number, value = np.asarray(record)
        if number == _EXCEPTION:
            raise _exceptions.pop(value, BackendError("A callback raised in another process."))
        if number:
            what, size, wrap, dtype = self.checks[number - 1]
            raise index_out_of_range(what, int(value.astype(dtype)), size, wrap)
