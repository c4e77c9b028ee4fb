"""A source is a tree of columns of equal length, each an array or a dataset."""

import hashlib
import mmap
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core import tree
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.tensor import Tensor
from ranvier.data import frames
from ranvier.data.collation import check_numeric, collate
from ranvier.storage.arrays import host_tensor, memory_of

Indices = NDArray[np.int64]

_CHUNK_BYTES = 16 << 20
_MAPPED_BYTES_TO_READ = 256 << 20


class ArrayColumn:
    """Rows of an array, a memory map or a tensor, which is neither copied nor changed."""

    def __init__(self, where: str, values: NDArray[Any] | Tensor) -> None:
        self.where = where
        self.values = values

    def __len__(self) -> int:
        return self.values.shape[0]

    @property
    def in_memory(self) -> bool:
        owner: object = self.values
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        return not isinstance(owner.obj if isinstance(owner, memoryview) else owner, mmap.mmap)

    def reader(self) -> Callable[[Indices], Any]:
        array = np.asarray(self.values)  # A tensor leaves its device once an epoch.
        return lambda indices: as_tensor(array[indices])

    def digest(self) -> str:
        array = np.asarray(self.values)
        row_bytes = max(array[0].nbytes, 1)
        if not self.in_memory and array.nbytes > _MAPPED_BYTES_TO_READ:
            samples = min(max(_CHUNK_BYTES // row_bytes, 2), 1024)
            chunks = [array[np.arange(samples) * (len(array) - 1) // (samples - 1)]]
        else:
            rows = max(_CHUNK_BYTES // row_bytes, 1)
            chunks = [array[start : start + rows] for start in range(0, len(array), rows)]
        checksum = 0
        for chunk in chunks:
            checksum = zlib.crc32(memory_of(_native(chunk)), checksum)
        return f"{array.dtype.name} {array.shape} {checksum}"


class DatasetColumn:
    """Examples that an object with `__len__` and `__getitem__` gives one at a time."""

    in_memory = False

    def __init__(self, where: str, values: Any) -> None:
        self.where = where
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def reader(self) -> Callable[[Indices], Any]:
        return self._read

    def digest(self) -> str:
        # Reading examples would be slow, and they may be augmented at random.
        fingerprint = getattr(self.values, "fingerprint", "")
        return f"dataset {fingerprint if isinstance(fingerprint, str) else ''}"

    def _read(self, indices: Indices) -> Any:
        numbers = indices.tolist()
        examples = []
        for index in numbers:
            try:
                examples.append(self.values[index])
            except StopIteration as error:  # It would end the epoch early, and silently.
                raise ArgumentError(f"Example {index} of {self.where} raised {error!r}.") from error
            except Exception as error:
                error.add_note(f"While reading example {index} of {self.where}.")
                raise
        return tree.map(as_tensor, collate(examples, numbers, self.where))


class Source:
    """The checked columns of whatever was passed to `batches`."""

    def __init__(self, source: Any) -> None:
        self._tree = _columns(source, "the source")
        self._columns: list[ArrayColumn | DatasetColumn] = tree.leaves(self._tree)
        lengths = [len(column) for column in self._columns]
        if len(set(lengths)) > 1:
            listed = ", ".join(f"{column.where} has {len(column):,}" for column in self._columns)
            raise ShapeError(
                f"The arrays of a source need the same length, one row an example, but {listed}."
            )
        if not any(lengths):
            raise _empty("the source")
        self.examples = lengths[0]

    def tensors(self) -> Any:
        """The whole source as tensors, or None if part of it is not in memory."""
        if not all(column.in_memory for column in self._columns):
            return None
        return tree.map(lambda column: as_tensor(column.values), self._tree)

    def reader(self) -> Callable[[Indices], Any]:
        """A function from the numbers of examples to the batch of them."""
        readers = tree.map(lambda column: column.reader(), self._tree)
        return lambda indices: tree.map(lambda read: read(indices), readers)

    def digest(self) -> str:
        """A hash of the structure and contents, equal in every process."""
        paths, columns, _ = tree.flatten_with_paths(self._tree)
        lines = [
            f"{'/'.join(map(str, path))} {column.digest()}"
            for path, column in zip(paths, columns, strict=True)
        ]
        return hashlib.sha256(ascii(lines).encode()).hexdigest()[:32]


def as_tensor(values: NDArray[Any] | Tensor) -> Tensor:
    """`values` as a tensor, sharing their memory if its layout allows."""
    return values if isinstance(values, Tensor) else host_tensor(_native(values))


def _native(array: NDArray[Any]) -> NDArray[Any]:
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _columns(source: Any, where: str) -> Any:
    if source is None:
        return None
    if isinstance(source, Mapping):
        return {key: _columns(part, f"{where}[{key!r}]") for key, part in source.items()}
    if isinstance(source, tuple):
        parts = [_columns(part, f"{where}[{place}]") for place, part in enumerate(source)]
        return type(source)(*parts) if hasattr(source, "_fields") else tuple(parts)
    if type(source) in (list, range):  # Already in memory, so it may as well be arrays.
        if not source:
            raise _empty(where)
        return _columns(collate(source, range(len(source)), where), where)
    if isinstance(source, np.ndarray | Tensor):
        return _array_column(source, where)
    if frames.library_of(source):
        return _array_column(frames.to_array(source, where), where)
    if hasattr(source, "__dlpack__") and hasattr(source, "__array__"):
        return _array_column(_foreign_array(source, where), where)
    if hasattr(source, "toarray"):
        raise DTypeError(f"Tensors are dense, but {where} is sparse. Call its toarray() first.")
    is_indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if is_indexable and not isinstance(source, str | bytes):
        return DatasetColumn(where, source)
    raise DTypeError(
        f"Cannot make batches of {where}, of type {type(source).__name__}. Pass arrays or frames, "
        "in tuples and dicts, or an object with __len__ and __getitem__. An iterable of ready "
        "batches goes straight to the loop, and a folder of images to data.image_folder."
    )


def _foreign_array(source: Any, where: str) -> NDArray[Any]:
    try:
        return np.asarray(source)
    except (TypeError, RuntimeError) as error:
        raise DTypeError(f"NumPy cannot read {where}: {error}") from error


def _array_column(values: NDArray[Any] | Tensor, where: str) -> ArrayColumn:
    if not values.shape:
        raise ShapeError(f"A source needs one row an example, but {where} has the shape ().")
    if isinstance(values, np.ndarray):
        if type(values) is not np.ndarray and np.ma.is_masked(values):
            raise ArgumentError(f"There are masked values in {where}. Call its filled() first.")
        values = np.asarray(values)
        check_numeric(values, where)
    return ArrayColumn(where, values)


def _empty(where: str) -> ArgumentError:
    return ArgumentError(f"There are no examples in {where}, so every epoch would be empty.")
