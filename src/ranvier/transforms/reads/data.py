"""Bulk data that can change in place: arrays, buffers, frames, images and PyTorch's tensors.

Each is reduced to a few settings and the arrays that hold its elements, whose memory is compared.
No library's own record of changes would do. PyTorch's version counter misses a write through
`.data` or `.numpy()`, and pandas' copy-on-write misses one through `.array`. A frame of any library
may lie in the memory of the NumPy array that it was made from.
"""

import array
import ctypes
import hashlib
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core.ownership import Loan
from ranvier.transforms.reads.bytecode import Link
from ranvier.transforms.reads.objects import definitions, package_of
from ranvier.transforms.reads.places import ITEM_COST, SCALARS, is_same

_Array: TypeAlias = NDArray[Any]
_State: TypeAlias = tuple[object, list[_Array]]
_Reader: TypeAlias = Callable[[Any], _State]

# It is quicker to compare all of this than to pick a part of it.
_TINY_BYTES = 1 << 12
_SMALL_BYTES = 1 << 18
# A larger array is hashed, which is slower than comparing it with a copy but takes no memory.
_MOST_COPIED_BYTES = 1 << 28
_HASHED_AT_ONCE = 1 << 16

_BUFFERS = (bytearray, memoryview, array.array, ctypes.Array)
_PICKLED_PACKAGES = ("pandas", "polars", "pyarrow", "PIL")
_INDEXERS = ("loc", "iloc", "at", "iat")
# Attributes that tell nothing of the elements.
_DESCRIPTIONS = frozenset(
    ["shape", "ndim", "size", "dtype", "dtypes", "columns", "column_names", "num_rows", "height"]
)

_readers: weakref.WeakKeyDictionary[type, _Reader | None] = weakref.WeakKeyDictionary()


def is_data(value: object) -> bool:
    """Whether a `Snapshot` can be taken of it."""
    return _reader_of(value) is not None


def is_small(value: object) -> bool:
    """Whether it is an array that takes microseconds to compare."""
    if not isinstance(value, np.ndarray):
        return False
    return value.nbytes <= (_TINY_BYTES if value.dtype.hasobject else _SMALL_BYTES)


def is_torch_tensor(value: object) -> bool:
    """Whether it is one of PyTorch's tensors or parameters."""
    return _reader_of(value) is _torch_state


def narrowed(value: Any, links: Iterable[Link]) -> tuple[Link, ...]:
    """The first of `links` that pick a part of `value`, as in `x[0]`, `x.price` and `x.shape`."""
    if isinstance(value, np.ndarray) and value.nbytes <= _TINY_BYTES:
        return ()
    steps: list[Link] = []
    taken = 0
    for kind, key in links:
        name = key if kind == "attribute" else None
        if name == "size" and is_torch_tensor(value):  # A method, which reads only that.
            name = key = "shape"
        is_frame = _reader_of(value) is _pickled_state
        is_column = name is not None and is_frame and not definitions(value, name)
        is_item = kind == "item" and not (isinstance(value, np.ndarray) and value.dtype.hasobject)
        is_last = kind == "length" or name in _DESCRIPTIONS
        if not (is_last or is_item or is_column or name in _INDEXERS):
            break
        steps.append((kind, key))
        try:
            value = _part(value, steps[-1:])
        except Exception:  # It is in a branch that never runs.
            break
        if name not in _INDEXERS:
            taken = len(steps)
            if is_last or not is_data(value):
                break
    return tuple(steps[:taken])


class Snapshot:
    """What some data holds now, in the part that `steps` lead to."""

    def __init__(self, value: object, steps: tuple[Link, ...]) -> None:
        self._steps = steps
        self._settings, arrays = _state(value, steps)
        self._arrays = list(map(_Elements, arrays))
        #: How many bytes it takes to find that nothing has changed.
        self.cost = sum(elements.cost for elements in self._arrays)

    def matches(self, value: object, absent: object = None) -> bool:
        """Whether `value` holds the same."""
        if type(value) is np.ndarray and self._settings is None and not self._steps:
            return self._arrays[0].matches(value)
        settings, arrays = _state(value, self._steps)
        return (
            is_same(settings, self._settings)
            and len(arrays) == len(self._arrays)
            and all(map(_Elements.matches, self._arrays, arrays))
        )


_snapshots: weakref.WeakValueDictionary[Hashable, Snapshot] = weakref.WeakValueDictionary()


def snapshot(value: object, steps: tuple[Link, ...]) -> Snapshot:
    """One that all traces share, for as long as the data stays the same."""
    key = id(value), repr(steps)
    found = _snapshots.get(key)
    if found is None or not found.matches(value):
        found = _snapshots[key] = Snapshot(value, steps)
    return found


class _Elements:
    """Those of one array: as a copy, as a hash, or by their address if they cannot change."""

    def __init__(self, array: _Array) -> None:
        self._type = array.shape, array.strides, array.dtype
        self._copy: bytes | None = None
        self._has: Callable[[_Array], bool]
        self.cost = array.nbytes
        if array.dtype.hasobject:
            items = tuple(array.ravel().tolist())
            self._has = lambda now: is_same(tuple(now.ravel().tolist()), items)
            self.cost = array.size * ITEM_COST
        elif array.nbytes > _SMALL_BYTES and _is_frozen(array):
            self._has = lambda now: now.ctypes.data == array.ctypes.data and _is_frozen(now)
            self.cost = 0
        elif array.nbytes > _MOST_COPIED_BYTES:
            digest = _digest(array)
            self._has = lambda now: _digest(now) == digest
        else:
            self._copy = array.ravel("K").tobytes()

    def matches(self, array: _Array) -> bool:
        if (array.shape, array.strides, array.dtype) != self._type:
            return False
        if self._copy is None:
            return self._has(array)
        # Unlike `==`, this compares with an array's memory where it lies.
        memory: Any = array.ravel("K")  # NumPy's types call it a buffer only from Python 3.12 on.
        return self._copy.startswith(memory)


def _is_frozen(memory: Any) -> bool:
    """Whether an array is read-only, and so is all that it is a view of."""
    if isinstance(memory, np.ndarray):
        if isinstance(memory, Loan):  # It is a tensor's.
            return True
        is_owner = memory.base is None and memory.flags.owndata
        return not memory.flags.writeable and (is_owner or _is_frozen(memory.base))
    if isinstance(memory, memoryview):
        return _is_frozen(memory.obj)
    try:
        return memoryview(memory).readonly
    except TypeError:
        return False


def _digest(array: _Array) -> bytes:
    digest = hashlib.sha256()
    for piece in np.nditer(array, ["external_loop", "buffered"], buffersize=_HASHED_AT_ONCE):
        digest.update(np.ascontiguousarray(piece).view(np.uint8).data)
    return digest.digest()


def _part(value: Any, steps: Iterable[Link]) -> Any:
    for kind, key in steps:
        if kind == "item":
            value = value[key]
        else:
            value = len(value) if kind == "length" else getattr(value, key)
    return value


def _state(value: object, steps: tuple[Link, ...]) -> _State:
    try:
        part = _part(value, steps)
        if isinstance(part, (*SCALARS, np.dtype)):
            return (part,), []
        if steps[-1:] == (("attribute", "shape"),):
            return tuple(part), []
        return (_reader_of(part) or _pickled_state)(part)
    except Exception as error:  # Such as a column that is gone, or a tensor with no elements yet.
        return type(error), []


def _reader_of(value: object) -> _Reader | None:
    kind: type = type(value)
    if kind not in _readers:
        _readers[kind] = _reader_for(kind)
    return _readers[kind]


def _reader_for(kind: type) -> _Reader | None:
    if issubclass(kind, np.ndarray) and hasattr(kind, "mask"):
        return lambda value: ((), [np.asarray(value), np.asarray(value.mask)])
    if issubclass(kind, np.ndarray | np.void):
        return lambda value: (None, [np.asarray(value)])
    if issubclass(kind, _BUFFERS):
        return lambda value: (None, [np.asarray(memoryview(value))])
    is_sized = hasattr(kind, "__len__") or hasattr(kind, "__array_interface__")
    for cls in kind.__mro__:
        if (package_of(cls), cls.__name__) == ("torch", "Tensor"):
            return _torch_state
        if is_sized and package_of(cls) in _PICKLED_PACKAGES:
            return _pickled_state
    return None


def _torch_state(tensor: Any) -> _State:
    torch, tensor = sys.modules["torch"], tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    parts = [tensor]
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        parts = [entries.indices(), entries.values()]
    parts = [part.cpu().resolve_conj().resolve_neg().contiguous() for part in parts]
    # Not by `.numpy()`, which lacks some dtypes and forbids the tensor ever to grow again.
    flat = [part.as_strided((part.numel(),), (1,)).view(torch.uint8) for part in parts]
    return (tuple(tensor.shape), tensor.dtype), list(map(np.from_dlpack, flat))


def _pickled_state(value: object) -> _State:
    """A pickle is the one public account of all that a frame holds, without its caches."""
    try:
        return _Pickler(by_address=False).state_of(value)
    except Exception:  # Some cell holds a cycle, or an object that cannot be pickled.
        return _Pickler(by_address=True).state_of(value)


def _is_like_an_array(series: Any) -> bool:
    dtype = series.dtype
    is_number = dtype.is_float() or (dtype.is_integer() and "128" not in str(dtype))
    return bool(dtype.is_object() or (is_number and not series.null_count()))


class _Pickler(pickle.Pickler):
    """Leaves arrays where they are, and strange objects too if `by_address`. Nothing is loaded."""

    def __init__(self, by_address: bool) -> None:
        file, arrays = io.BytesIO(), list[_Array]()
        super().__init__(file, 5, buffer_callback=lambda b: arrays.append(np.asarray(b.raw())))
        self.fast = True  # Or the bytes would depend on which equal values are one object.
        self._file, self._arrays, self._by_address = file, arrays, by_address

    def state_of(self, value: object) -> _State:
        self.dump(value)
        return (), [np.frombuffer(self._file.getbuffer(), np.uint8), *self._arrays]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self._arrays.append(value)
            return int, ()
        # Polars would write its columns out, though one of numbers can be seen as an array.
        if (polars := sys.modules.get("polars")) and isinstance(value, polars.DataFrame):
            return int, tuple(value.get_columns())
        if polars and isinstance(value, polars.Series) and _is_like_an_array(value):
            return int, (value.name, value.to_numpy())
        is_strange = self._by_address and package_of(value) not in (*_PICKLED_PACKAGES, "numpy")
        # Pickle refuses the classes and functions that it cannot find by name.
        if (is_strange or isinstance(value, type | types.FunctionType)) and value is not int:
            return int, (id(value),)
        return NotImplemented
