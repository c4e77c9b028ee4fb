"""The columns of a source: arrays, labels, frames, sequences and datasets."""

import functools
import mmap
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core import intake, tree
from ranvier.core.cells import Labels
from ranvier.core.columns import Table
from ranvier.core.errors import ArgumentError, Error
from ranvier.core.ragged import Indices, Ragged, round_length
from ranvier.core.structure import Path
from ranvier.core.tensor import Tensor
from ranvier.data.collation import collate, frames_in, with_parts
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
            # A run may read little of it. What it does read is in its ledger.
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
    #: Given a path in an example and the frames or series that a batch has there, it matches them.
    match: Callable[[Path, list[Any]], list[Any]] | None = None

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
        if self.match is not None:
            for path in frames_in(examples[0]):
                examples = with_parts(examples, path, functools.partial(self.match, path))
        return collate(examples, numbers, self.where)


Column: TypeAlias = ArrayColumn | FrameColumn | RaggedColumn | DatasetColumn


def as_tensor(values: NDArray[Any] | Tensor) -> Tensor:
    """`values` as a tensor, sharing their memory if its layout allows."""
    return values if isinstance(values, Tensor) else host_tensor(intake.contiguous(values))
