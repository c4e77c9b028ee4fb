"""Bringing the columns and classes of all the data of one run into one order."""

import contextlib
import functools
import operator
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from ranvier.core import intake, tree
from ranvier.core.cells import Labels, text_labels
from ranvier.core.columns import Columns, Table
from ranvier.core.errors import ArgumentError
from ranvier.core.structure import Path
from ranvier.core.tree import Tree
from ranvier.data.batching import Batches
from ranvier.data.columns import (
    ArrayColumn,
    Column,
    DatasetColumn,
    FrameColumn,
    LabelColumn,
)
from ranvier.data.sources import column_of_frames
from ranvier.data.streams import call_source, is_function


class Matcher:
    """The wanted `columns` and `classes`, by their path in a batch.

    Where none are wanted yet, those of the first data to have any are wanted from then on, in
    one of the `orders` if that has the same columns. Raw tables go through `encoders`, and
    labels that are text become numbers. Those can name classes only if the run `learns` from them.
    If the batches are `for_model`, a list of frames in one is a list of examples.
    """

    def __init__(
        self,
        columns: Mapping[Path, Columns],
        classes: Mapping[Path, Columns],
        orders: Iterable[Columns] = (),
        encoders: Mapping[Path, Callable[[Any, str], Any]] | None = None,
        learns: bool = False,
        for_model: bool = False,
    ) -> None:
        self.columns = dict(columns)
        self.classes = dict(classes)
        self._orders = {frozenset(order): order for order in orders}
        self._encoders = dict(encoders or {})
        self._learns = learns
        self._for_model = for_model
        #: The paths whose classes are only the labels that have been seen so far.
        self.found_classes: set[Path] = set()
        self._is_gathering = False
        # The paths whose columns were taken from the labels of series.
        self._of_series: set[Path] = set()

    def joined(self, other: "Matcher") -> "Matcher":
        """A new matcher that wants what this one does so far, and elsewhere what `other` does."""
        columns, classes = other.columns | self.columns, other.classes | self.classes
        orders = other._orders.values()
        return Matcher(columns, classes, orders, other._encoders, for_model=other._for_model)

    @contextlib.contextmanager
    def gathering(self) -> Generator[None, None, None]:
        """A block in which new labels join the `found_classes`, and so change their numbers."""
        self._is_gathering = True
        try:
            yield
        finally:
            self._is_gathering = False

    def source(self, source: Any) -> Any:
        """`source` with all that can be matched ahead of time. `batch` does the rest."""
        if isinstance(source, Batches):
            return source.with_columns(functools.partial(self._column, source.is_mapped))
        # A tuple of frames is the mistake of passing (x, y), which opening the source explains.
        if isinstance(source, list) or (
            type(source) is tuple and not any(map(intake.is_frame, source))
        ):
            self._gather_classes(source)
            matched = list(map(self.batch, source))
            return source if all(map(operator.is_, matched, source)) else matched
        if is_function(source):
            return lambda epoch: self.source(call_source(source, epoch))
        return source

    def batch(self, batch: Tree) -> Tree:
        """`batch` with the wanted columns of each frame, and of each tensor made of one."""
        batch = self._encoded(batch)
        leaves, structure = tree.flatten(batch)
        if not any(intake.is_frame(leaf) or intake.columns_of(leaf) for leaf in leaves):
            return batch
        paths = structure.paths()
        places = list(map(_place, paths))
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

    def _encoded(self, batch: Tree) -> Tree:
        """`batch` with numbers for its raw tables and its labels, or itself if it has none."""
        parts = self._parts(batch)
        new = {}
        for path, part in parts.items():
            if path in self._encoders:
                new[path] = self._encoders[path](part, _place(path))
            elif self._for_model and intake.is_list_of_frames(part):
                examples = self._examples(path, part, _place(path))
                new[path] = [intake.read(each, _place(path), finite=True) for each in examples]
            elif path[0] == 1 and (labels := text_labels(part, _place(path))):
                new[path] = self._numbered(path, labels, _place(path)).codes
        if all(part is parts[path] for path, part in new.items()):
            return batch
        intake.require_paired_rows({_place(path): part for path, part in parts.items()})
        return tuple(
            {key: new.get((place, key), each) for key, each in part.items()}
            if (place,) not in parts
            else new.get((place,), part)
            for place, part in enumerate(batch)
        )

    def _parts(self, batch: Tree) -> dict[Path, Any]:
        """Each input, target and weight of a batch `(x, y, ...)`. A dict of columns is one."""
        parts: dict[Path, Any] = {}
        for place, part in enumerate(batch if type(batch) in (tuple, list) else ()):
            named = {(place, key): part[key] for key in part} if isinstance(part, Mapping) else {}
            is_table = (place,) in self._encoders and self._encoders.keys().isdisjoint(named)
            parts |= named if named and not is_table else {(place,): part}
        return parts

    def _gather_classes(self, batches: Iterable[Tree]) -> None:
        """Want the classes of all of `batches`, since the first may lack some."""
        found: dict[Path, set[str]] = {}
        for batch in batches if self._learns else ():
            for path, part in self._parts(batch).items():
                if path[0] == 1 and (labels := text_labels(part, _place(path))):
                    found.setdefault(path, set()).update(labels.classes)
        self.found_classes |= found.keys() - self.classes.keys()
        self.classes = {path: tuple(sorted(own)) for path, own in found.items()} | self.classes

    def _numbered(self, path: Path, labels: Labels, where: str) -> Labels:
        if path not in self.classes and not self._learns:
            raise ArgumentError(
                f"The labels in {where} are text, but the model was not trained on such labels, so "
                "nothing says which class each is. Give them as the numbers that training had."
            )
        if path not in self.classes:
            self.found_classes.add(path)
        classes = self.classes.setdefault(path, labels.classes)
        if self._is_gathering and path in self.found_classes:
            classes = self.classes[path] = tuple(sorted({*classes, *labels.classes}))
        try:
            return Labels(classes, labels.numbered_by(classes, where))
        except ArgumentError as error:
            if not self._learns:
                raise
            raise ArgumentError(
                f"{error} If the model has an output to spare, the run can go on from its state or "
                "its checkpoint: give the labels as numbers, with the classes so far in their "
                "sorted order and the new ones after them."
            ) from None

    def _selected(self, path: Path, value: Any, where: str) -> Any:
        given = intake.columns_of(value)
        if given is None:  # A series is a column, unless its labels are those of a row.
            is_row = path in self.columns and intake.is_frame(value)
            return intake.select(value, self.columns[path], where) if is_row else value
        wanted = self._wanted(path, given)
        return value if given == wanted else intake.select(value, wanted, where)

    def _wanted(self, path: Path, given: Columns) -> Columns:
        if path not in self.columns:
            self.columns[path] = self._orders.get(frozenset(given), given)
        return self.columns[path]

    def _examples(self, path: Path, examples: list[Any], where: str) -> list[Any]:
        """Examples that are frames, or rows of one, with the wanted columns of each."""
        if path not in self.columns and (given := intake.shared_columns(examples)):
            self._wanted(path, given)
            if intake.columns_of(examples[0]) is None:
                self._of_series.add(path)
        if path not in self.columns:
            return examples
        wanted = self.columns[path]
        if path in self._of_series and any(len(each) > len(wanted) for each in examples):
            raise ArgumentError(
                f"The examples of {where} are series, and the labels of the first were taken for "
                "the names of columns, but a later one has more. Give each the same labels or, if "
                "they are steps of a sequence, give its .to_numpy()."
            )
        return [intake.select(each, wanted, f"an example of {where}") for each in examples]

    def _mapped_examples(self, path: Path, examples: list[Any], where: str) -> list[Any]:
        """As `_examples`, but a map may move them to another place or make other columns."""
        given = intake.shared_columns(examples)
        if given and set(self.columns.get(path, given)).isdisjoint(given):
            return examples
        return self._examples(path, examples, where)

    def _column(self, is_mapped: bool, path: Path, column: Column) -> Column:
        if isinstance(column, LabelColumn):
            return LabelColumn(column.where, self._numbered(path, column.labels, column.where))
        if isinstance(column, ArrayColumn) and path in self._encoders:
            return ArrayColumn(column.where, self._encoders[path](column.values, column.where))
        if isinstance(column, FrameColumn):
            # A map may move the frame to another place in the batch, or make other columns of it.
            wanted = self.columns.get(path, column.columns)
            if is_mapped and set(wanted).isdisjoint(column.columns):
                return column
            if path in self._encoders:
                return ArrayColumn(column.where, self._encoders[path](column.frame, column.where))
            frame = self._selected(path, column.frame, column.where)
            return column if frame is column.frame else FrameColumn(column.where, frame)
        where, match = column.where, self._mapped_examples if is_mapped else self._examples
        if isinstance(column, DatasetColumn):
            dataset = column.values
            if hasattr(dataset, "relabelled"):
                dataset = dataset.relabelled(self.classes.setdefault((*path, 1), dataset.classes))
            column = DatasetColumn(where, dataset)
            column.match = lambda inner, examples: match((*path, *inner), examples, where)
        elif column.frames:
            frames = match(path, column.frames, where)
            if not all(map(operator.is_, frames, column.frames)):
                return column_of_frames(frames, where)
        return column


def _place(path: Path) -> str:
    return "a batch" + "".join(f"[{key!r}]" for key in path)
