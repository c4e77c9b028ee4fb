"""The feed of any other source, whose batches are copied and passed in one at a time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from ranvier import data
from ranvier.core import dtypes, intake, tree
from ranvier.core.conversion import host_array
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.data.collation import narrowed, with_lists_padded
from ranvier.data.streams import is_one_shot, open_epoch
from ranvier.storage.arrays import host_tensor
from ranvier.train.feeds.base import BatchTypes, Feed, Source
from ranvier.train.feeds.ledger import Ledger
from ranvier.train.placement import Placement


class _Cursor:
    """How far an iterator has been read: `used` batches, and perhaps one more that is `held`."""

    def __init__(self, owner: object = None) -> None:
        self.owner = owner
        self.used = 0
        self.held: tuple[list[Tensor], Structure] | None = None


# A generator that one run leaves halfway is taken up at that place by a run that goes on from it.
_cursors: weakref.WeakKeyDictionary[Any, _Cursor] = weakref.WeakKeyDictionary()
# Iterators written in C, such as `itertools.cycle`, have no weak references. Their cursors go by
# `id`, own them so that it stays theirs, and last as long as a state of the run does.
_cursors_by_id: weakref.WeakValueDictionary[int, _Cursor] = weakref.WeakValueDictionary()


class IterableFeed(Feed):
    """Reads a batch when it is asked for one, and holds it until a step has used it."""

    # A run gives these before it asks for a batch.
    _check: Callable[[Tree], None]
    _placement: Placement
    #: If only this process's rows are read: how many processes there are, and their devices each.
    share: tuple[int, int] | None = None

    def __init__(self, source: Source) -> None:
        self.source = source
        #: What notes each batch that is used, in a run with checkpoints.
        self.ledger: Ledger | None = None
        self.one_shot = is_one_shot(source)
        self._cursor = _Cursor()
        if self.one_shot:
            try:
                self._cursor = _cursors.setdefault(source, self._cursor)
            except TypeError:
                self.bookmark = self._cursor = _cursors_by_id.setdefault(
                    id(source), _Cursor(source)
                )
        self._batches: Generator[Tree, None, None] | None = None
        self._flat: BatchTypes | None = None  # The last types, if they are those of a plain tuple.

    def check_with(self, check: Callable[[Tree], None]) -> None:
        self._check = check

    def _open(self, epoch: int, iteration: int, position: int, placement: Placement) -> None:
        self.close()
        self._placement = placement
        cursor, skip = self._cursor, iteration
        if not self.one_shot:
            cursor.held = None
        else:
            skip = max(position - cursor.used, 0)
            if skip and cursor.held:
                cursor.held, skip = None, skip - 1
            cursor.used = position
        self._batches = self._read(epoch, skip)
        if self.ledger is not None:
            self.ledger.open(epoch, iteration, position)

    def _read(self, epoch: int, start: int) -> Generator[Tree, None, None]:
        return open_epoch(self.source, epoch, start)

    def ready(self, iteration: int) -> int:
        cursor, is_like_last = self._cursor, False
        if cursor.held is None:
            assert self._batches is not None
            for batch in self._batches:
                cursor.held = _copied_like(self._flat, batch)
                is_like_last = cursor.held is not None and self._flat is self.types
                if cursor.held is None:
                    batch = self._prepared(batch)
                    cursor.held = flatten_batch(batch)
                self._check(batch)
                break
            if self.ledger is not None:
                self.ledger.ask(found=cursor.held is not None)
            if cursor.held is None:
                return 0
        tensors, structure = cursor.held
        if is_like_last:  # They are new copies on the host, of the types at hand.
            self.arguments = tensors.copy()
            return 1
        specs = tuple([tensor.spec for tensor in tensors])
        last = self.types
        if last is None or (structure, specs) != last[:2]:
            self.types = BatchTypes(structure, specs)
            self._flat = self.types if structure == tree.flatten(specs)[1] else None
        self.arguments = self._placement.passing(tensors)
        return 1

    def _prepared(self, batch: Tree) -> Tree:
        if self.matcher is not None and not isinstance(self.source, data.Batches):
            batch = self.matcher.batch(batch)
        return with_lists_padded(batch) if self.feeds_model else batch

    def example(self) -> Tree:
        assert self.types is not None
        return self.types.structure.unflatten(self.arguments)

    def consume(self) -> None:
        cursor = self._cursor
        if self.ledger is not None and cursor.held is not None:
            self.ledger.add(*cursor.held)
        cursor.held = None
        cursor.used += 1

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = self._epoch = None

    @property
    def position(self) -> int:
        """How many batches of a one-shot source have been used, by any run in this process."""
        return self._cursor.used


def flatten_batch(batch: Tree) -> tuple[list[Tensor], Structure]:
    """The arrays of a batch as tensors, and its structure. A list of numbers is one array."""
    leaves, structure = tree.flatten(batch)
    if leaves and not _SCALARS.isdisjoint(map(type, leaves)):
        leaves, structure = tree.flatten(batch, _is_list_of_numbers)
    return [leaf if type(leaf) is Tensor else _copied(leaf) for leaf in leaves], structure


def _copied_like(flat: BatchTypes | None, batch: Tree) -> tuple[list[Tensor], Structure] | None:
    """`flatten_batch`, sooner, if `batch` is a tuple of NumPy arrays with the types of `flat`."""
    if flat is None or type(batch) is not tuple or len(batch) != len(flat.batch):
        return None
    copies = []
    for place, spec in enumerate(flat.batch):
        array = batch[place]
        if type(array) is not np.ndarray or array.dtype != spec.dtype or array.shape != spec.shape:
            return None
        copies.append(Tensor(spec, array.copy()))
    return copies, flat.structure


_SCALARS = frozenset(dtypes.DEFAULTS)


def _is_list_of_numbers(value: object) -> bool:
    if type(value) is not list or not value:
        return False
    return all(type(item) in _SCALARS or _is_list_of_numbers(item) for item in value)


def _copied(value: Any) -> Tensor:
    """Always a copy: an iterator may refill its array while a device is still reading it."""
    if type(value) in _SCALARS or type(value) is list:
        array = host_array(value, where="a batch")
        if array.dtype == dtypes.float32 and type(value) is list:
            array = narrowed(intake.read(value))
    else:
        array = intake.contiguous(intake.read(value, "a batch", finite=True), copy=True)
    return host_tensor(array)
