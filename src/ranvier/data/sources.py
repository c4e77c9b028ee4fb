"""A source is a tree of columns of equal length, each an array, a dataset or sequences."""

import copy
import functools
import hashlib
import mmap
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core import intake, tree
from ranvier.core.cells import Labels, text_labels
from ranvier.core.columns import Table
from ranvier.core.errors import ArgumentError, DTypeError, Error, ShapeError
from ranvier.core.ragged import Indices, Ragged, round_length
from ranvier.core.structure import Path
from ranvier.core.tensor import Tensor
from ranvier.data.collation import collate
from ranvier.data.grouping import padded_lengths
from ranvier.storage.arrays import host_tensor, memory_of

_CHUNK_BYTES = 16 << 20
_MAPPED_BYTES_TO_READ = 256 << 20


class ArrayColumn:
    """Rows of an array, a memory map or a tensor, which is neither copied nor changed."""

    lengths = None

    def __init__(self, where: str, values: NDArray[Any] | Tensor) -> None:
        self.where = where
        #: The examples, if each was a frame.
        self.frames: list[Any] = []
        self.values = values

    def __len__(self) -> int:
        return self.values.shape[0]

    @property
    def fits_one_tensor(self) -> bool:
        """Whether it is in memory, and is no view that repeats it, as sliding windows do."""
        if isinstance(self.values, Tensor):
            return True
        start, end = np.lib.array_utils.byte_bounds(self.values)
        return self._in_memory and self.values.nbytes <= end - start + _CHUNK_BYTES

    @property
    def _in_memory(self) -> bool:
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
        if not self._in_memory and array.nbytes > _MAPPED_BYTES_TO_READ:
            samples = min(max(_CHUNK_BYTES // row_bytes, 2), 1024)
            chunks = [array[np.arange(samples) * (len(array) - 1) // (samples - 1)]]
        else:
            rows = max(_CHUNK_BYTES // row_bytes, 1)
            chunks = [array[start : start + rows] for start in range(0, len(array), rows)]
        checksum = 0
        for chunk in chunks:
            checksum = zlib.crc32(memory_of(intake.contiguous(chunk)), checksum)
        return f"{array.dtype.name} {array.shape} {checksum}"


class LabelColumn(ArrayColumn):
    """Targets that are text, as the place of each among `classes`."""

    def __init__(self, where: str, labels: Labels) -> None:
        super().__init__(where, labels.codes)
        self.labels = labels

    def digest(self) -> str:
        return f"{super().digest()} {self.labels.classes}"


class FrameColumn:
    """Rows of a frame. It is read on first use, so that a loop can first leave columns out."""

    fits_one_tensor = True
    lengths = None

    def __init__(self, where: str, frame: Any) -> None:
        self.where = where
        self.frame = frame
        self.columns = intake.columns_of(frame) or ()

    def __len__(self) -> int:
        return len(self.frame)

    @functools.cached_property
    def values(self) -> NDArray[Any]:
        return intake.contiguous(intake.read(self.frame, self.where, finite=True))

    def reader(self) -> Callable[[Indices], Any]:
        values = self.values
        return lambda indices: Table(host_tensor(values[indices]), self.columns)

    def digest(self) -> str:
        return ArrayColumn(self.where, self.values).digest()


class RaggedColumn:
    """Sequences of unequal length, which are padded a batch at a time."""

    fits_one_tensor = False

    def __init__(self, where: str, ragged: Ragged) -> None:
        self.where = where
        self.ragged = ragged
        self.frames: list[Any] = []
        self.lengths = ragged.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def reader(self, padded: Indices) -> Callable[[Indices], Any]:
        return lambda indices: self.ragged.padded(indices, padded[indices].max())

    def digest(self) -> str:
        parts = (self.ragged.values, self.lengths)
        return " ".join(ArrayColumn(self.where, part).digest() for part in parts)


class DatasetColumn:
    """Examples that an object with `__len__` and `__getitem__` gives one at a time.

    None is read before its batch is, so sequences are grouped only if the object has `lengths`.
    """

    fits_one_tensor = False

    def __init__(self, where: str, values: Any) -> None:
        self.where = where
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    @property
    def lengths(self) -> Indices | None:
        """What the dataset says of the length of each example, if they turn out to differ."""
        return self._declared[0]

    def reader(self, padded: Indices | None = None) -> Callable[[Indices], Any]:
        lengths, ragged_paths = self._declared

        def finished(indices: Indices, path: Path, part: Any) -> Any:
            if path in ragged_paths and not isinstance(part, Ragged):
                part = Ragged(part, indices.tolist(), self.where)
            if not isinstance(part, Ragged):
                return as_tensor(part)
            if padded is not None and lengths is not None and all(part.lengths == lengths[indices]):
                return part.padded(steps=padded[indices].max())
            return part.padded(steps=round_length(part.shape[1]))

        def read(indices: Indices) -> Any:
            paths, parts, structure = tree.flatten_with_paths(self._read(indices))
            return structure.unflatten(map(functools.partial(finished, indices), paths, parts))

        return read

    def digest(self) -> str:
        # Reading examples would be slow, and they may be augmented at random.
        fingerprint = getattr(self.values, "fingerprint", "")
        order = "" if self.lengths is None else ArrayColumn(self.where, self.lengths).digest()
        return f"dataset {fingerprint if isinstance(fingerprint, str) else ''}{order}"

    @functools.cached_property
    def _declared(self) -> tuple[Indices | None, list[Path]]:
        """`lengths`, and the parts in which the shortest example differs from the longest."""
        try:
            lengths = intake.read(getattr(self.values, "lengths", ()))
        except Error:  # The attribute means something else.
            return None, []
        if lengths.shape != (len(self),) or lengths.dtype.kind not in "iu":
            return None, []
        # A dataset that pads its own examples may have such an attribute too.
        ends = self._read(np.array([lengths.argmin(), lengths.argmax()]))
        paths, parts, _ = tree.flatten_with_paths(ends)
        ragged = [path for path, part in zip(paths, parts, strict=True) if type(part) is Ragged]
        return lengths.astype(np.int64) if ragged else None, ragged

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
        return collate(examples, numbers, self.where)


Column: TypeAlias = ArrayColumn | FrameColumn | RaggedColumn | DatasetColumn


class Source:
    """The checked columns of whatever was passed to `batches`."""

    def __init__(self, source: Any) -> None:
        frames: dict[str, Any] = {}
        self._tree = _columns(_with_labels(source, frames), "the source", frames)
        lengths = [len(column) for column in self._columns]
        if len(set(lengths)) > 1:
            listed = ", ".join(f"{column.where} has {len(column):,}" for column in self._columns)
            raise ShapeError(
                f"The arrays of a source need the same length, one row an example, but {listed}."
            )
        if not any(lengths):
            raise _empty("the source")
        intake.require_paired_rows(frames)
        self.examples = lengths[0]

    @property
    def _columns(self) -> list[Column]:
        return tree.leaves(self._tree)

    def with_columns(self, change: Callable[[Path, Column], Column]) -> "Source":
        """This source with `change(path, column)`, of the same length, in place of each column."""
        paths, columns, structure = tree.flatten_with_paths(self._tree)
        changed = copy.copy(self)
        changed._tree = structure.unflatten(map(change, paths, columns))
        return changed

    def tensors(self) -> Any:
        """The whole source as tensors, or None if part of it must be read a batch at a time."""
        if not all(column.fits_one_tensor for column in self._columns):
            return None
        return tree.map(lambda column: as_tensor(column.values), self._tree)

    def lengths(self) -> Indices | None:
        """The length of each example's longest sequence, or None if none is known to vary."""
        known = [column.lengths for column in self._columns if column.lengths is not None]
        return np.max(known, axis=0) if known else None

    def reader(self, buckets: Indices | None) -> Callable[[Indices], Any]:
        """A function from the numbers of examples to the batch of them, padded by `buckets`."""

        def reader(column: Any) -> Any:
            if buckets is None or column.lengths is None:
                return column.reader()
            return column.reader(padded_lengths(column.lengths, buckets))

        readers = tree.map(reader, self._tree)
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
    return values if isinstance(values, Tensor) else host_tensor(intake.contiguous(values))


def column_of_frames(frames: Any, where: str) -> ArrayColumn | RaggedColumn:
    """A column whose examples are `frames`. It keeps them, so that a loop can match their names."""
    collated = collate(frames, range(len(frames)), where)
    column: ArrayColumn | RaggedColumn = _columns(collated, where, {})
    column.frames = list(frames)
    return column


def _with_labels(source: Any, frames: dict[str, Any]) -> Any:
    """`source` with a column for each target that is text, if it is `(x, y, ...)`."""

    def labelled(targets: Any, where: str) -> Any:
        if isinstance(targets, Mapping):
            return {key: labelled(part, f"{where}[{key!r}]") for key, part in targets.items()}
        if (labels := text_labels(targets, where)) is None:
            return targets
        frames[where] = targets
        return LabelColumn(where, labels)

    if type(source) is not tuple or len(source) < 2:
        return source
    return source[0], labelled(source[1], "the source[1]"), *source[2:]


def _columns(source: Any, where: str, frames: dict[str, Any]) -> Any:
    """The tree of the columns of `source`. Its frames and series join `frames`."""
    if source is None or isinstance(source, LabelColumn):
        return source
    if isinstance(source, Ragged):
        return RaggedColumn(where, source)
    if isinstance(source, Mapping):
        return {key: _columns(part, f"{where}[{key!r}]", frames) for key, part in source.items()}
    if isinstance(source, tuple):
        parts = [_columns(part, f"{where}[{place}]", frames) for place, part in enumerate(source)]
        return type(source)(*parts) if hasattr(source, "_fields") else tuple(parts)
    if type(source) in (list, range):  # Already in memory, so it may as well be arrays.
        if not source:
            raise _empty(where)
        if intake.is_list_of_frames(source):
            return column_of_frames(source, where)
        try:
            collated = collate(source, range(len(source)), where)
        except DTypeError as error:
            error.add_note("For a model with nn.Features, pass a frame or features.encode(table).")
            raise
        return _columns(collated, where, frames)
    if intake.is_frame(source):
        frames[where] = source
        if not len(source):
            raise _empty(where)
        if intake.columns_of(source):
            return FrameColumn(where, intake.snapshot(source))
        return _array_column(source, where)
    if intake.is_lazy(source) or (hasattr(source, "__dlpack__") and hasattr(source, "__array__")):
        return _array_column(source, where)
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


def _array_column(source: Any, where: str) -> ArrayColumn:
    values = source if isinstance(source, Tensor) else intake.read(source, where, finite=True)
    if not values.shape:
        raise ShapeError(f"A source needs one row an example, but {where} has the shape ().")
    return ArrayColumn(where, values)


def _empty(where: str) -> ArgumentError:
    return ArgumentError(f"There are no examples in {where}, so every epoch would be empty.")
