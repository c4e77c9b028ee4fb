"""A source is a tree of columns of equal length, each an array, a dataset or sequences."""

import copy
import functools
import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ranvier.core import intake, tree
from ranvier.core.cells import text_labels
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.ragged import Indices, Ragged
from ranvier.core.structure import Path
from ranvier.core.tensor import Tensor
from ranvier.data.collation import collate, frames_in
from ranvier.data.columns import (
    ArrayColumn,
    Column,
    DatasetColumn,
    FrameColumn,
    LabelColumn,
    RaggedColumn,
    as_tensor,
)
from ranvier.data.grouping import padded_lengths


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

    @property
    def has_dataset(self) -> bool:
        """Whether some examples come from a user's object, which is read only as they are used."""
        return any(isinstance(column, DatasetColumn) for column in self._columns)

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


def column_of_frames(frames: Any, where: str) -> ArrayColumn | RaggedColumn:
    """A column whose examples are `frames`. It keeps them, so that a loop can match their names."""
    column: ArrayColumn | RaggedColumn = _columns(list(frames), where, {})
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
        try:
            collated = collate(source, range(len(source)), where)
        except DTypeError as error:
            error.add_note("For a model with nn.Features, pass a frame or features.encode(table).")
            raise
        return _with_frames(_columns(collated, where, frames), source)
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


def _with_frames(columns: Any, examples: Sequence[Any]) -> Any:
    """`columns`, each of which keeps its part of `examples` if that is a frame or a series."""
    for path in frames_in(examples[0]):
        column, *parts = (functools.reduce(operator.getitem, path, x) for x in (columns, *examples))
        column.frames = parts
    return columns


def _array_column(source: Any, where: str) -> ArrayColumn:
    values = source if isinstance(source, Tensor) else intake.read(source, where, finite=True)
    if not values.shape:
        raise ShapeError(f"A source needs one row an example, but {where} has the shape ().")
    return ArrayColumn(where, values)


def _empty(where: str) -> ArgumentError:
    return ArgumentError(f"There are no examples in {where}, so every epoch would be empty.")
