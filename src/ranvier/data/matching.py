"""Bringing the columns and classes of all the data of one run into one order."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from ranvier.core import intake, tree
from ranvier.core.columns import Columns, Table
from ranvier.core.structure import Path
from ranvier.core.tree import Tree
from ranvier.data.batching import Batches
from ranvier.data.sources import (
    ArrayColumn,
    Column,
    DatasetColumn,
    FrameColumn,
    RaggedColumn,
    column_of_frames,
)
from ranvier.data.streams import call_source, is_function


class Matcher:
    """The wanted `columns` and `classes`, by their path in a batch.

    Where none are wanted yet, those of the first data to have any are wanted from then on, in
    one of the `orders` if that has the same columns.
    """

    def __init__(
        self,
        columns: Mapping[Path, Columns],
        classes: Mapping[Path, Columns],
        orders: Iterable[Columns] = (),
    ) -> None:
        self.columns = dict(columns)
        self.classes = dict(classes)
        self._orders = {frozenset(order): order for order in orders}

    def joined(self, other: "Matcher") -> "Matcher":
        """A new matcher that wants what this one does so far, and elsewhere what `other` does."""
        columns, classes = other.columns | self.columns, other.classes | self.classes
        return Matcher(columns, classes, other._orders.values())

    def source(self, source: Any) -> Any:
        """`source` with all that can be matched ahead of time. `batch` does the rest."""
        if isinstance(source, Batches):
            return source.with_columns(functools.partial(self._column, source.is_mapped))
        # A tuple of frames is the mistake of passing (x, y), which opening the source explains.
        if isinstance(source, list) or (
            type(source) is tuple and not any(map(intake.is_frame, source))
        ):
            matched = list(map(self.batch, source))
            return source if all(map(operator.is_, matched, source)) else matched
        if is_function(source):
            return lambda epoch: self.source(call_source(source, epoch))
        return source

    def batch(self, batch: Tree) -> Tree:
        """`batch` with the wanted columns of each frame, and of each tensor made of one."""
        leaves, structure = tree.flatten(batch)
        if not any(intake.is_frame(leaf) or intake.columns_of(leaf) for leaf in leaves):
            return batch
        paths = structure.paths()
        places = ["a batch" + "".join(f"[{key!r}]" for key in path) for path in paths]
        intake.require_paired_rows(dict(zip(places, leaves, strict=True)))
        return structure.unflatten(map(self._selected, paths, leaves, places))

    def labelled(self, batch: Tree) -> Tree:
        """A matched batch of tensors, with the names of the columns on those that have them."""
        if not self.columns:
            return batch
        paths, leaves, structure = tree.flatten_with_paths(batch)
        for place, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
            # A map may have made other columns of them.
            if path in self.columns and leaf.shape[1:] == (len(self.columns[path]),):
                leaves[place] = Table(leaf, self.columns[path])
        return structure.unflatten(leaves)

    def _selected(self, path: Path, value: Any, where: str) -> Any:
        given = intake.columns_of(value)
        if given is None:
            return value
        if path not in self.columns:
            self.columns[path] = self._orders.get(frozenset(given), given)
        wanted = self.columns[path]
        return value if given == wanted else intake.select(value, wanted, where)

    def _column(self, is_mapped: bool, path: Path, column: Column) -> Column:
        if isinstance(column, FrameColumn):
            # A map may move the frame to another place in the batch, or make other columns of it.
            wanted = self.columns.get(path, column.columns)
            if is_mapped and set(wanted).isdisjoint(column.columns):
                return column
            frame = self._selected(path, column.frame, column.where)
            return column if frame is column.frame else FrameColumn(column.where, frame)
        if isinstance(column, ArrayColumn | RaggedColumn) and column.frames:
            first = self._selected(path, column.frames[0], column.where)
            if first is not column.frames[0]:  # The others are matched to the first.
                return column_of_frames([first, *column.frames[1:]], column.where)
        if isinstance(column, DatasetColumn) and hasattr(column.values, "relabelled"):
            classes = self.classes.setdefault((*path, 1), column.values.classes)
            return DatasetColumn(column.where, column.values.relabelled(classes))
        return column
