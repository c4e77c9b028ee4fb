"""Feeds: how the batches of an epoch reach the compiled step."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from ranvier import data
from ranvier.core import dtypes, intake, tree
from ranvier.core.conversion import host_array
from ranvier.core.spec import Spec
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.data.collation import narrowed
from ranvier.data.matching import Matcher
from ranvier.storage.arrays import host_tensor
from ranvier.train.placement import Placement

if TYPE_CHECKING:
    from ranvier.train.ledger import Ledger

Source: TypeAlias = Any


class Layout(NamedTuple):
    """The types of one batch, and of the data arguments from which a call makes its batches."""

    structure: Structure
    batch: tuple[Spec, ...]
    #: The whole arrays and then the order of their rows, or None if the batch itself is passed.
    whole: tuple[Spec, ...] | None = None


class Feed(abc.ABC):
    """The batches of one source, for one run. `ready` sets the attributes for the next call."""

    layout: Layout | None = None
    arguments: list[Tensor]
    #: The place in the order of rows at which the next batch starts.
    first_row = 0
    #: Whether an epoch that is cut short leaves the rest of its batches to the next.
    one_shot = False
    #: What the run's states must keep alive for a later run to find its place in the source.
    bookmark: object = None
    #: What matches the columns of batches that could not be matched ahead of time.
    matcher: Matcher | None = None
    _epoch: int | None = None

    def tensors(self) -> list[Tensor]:
        """The data that is on some device already, and so has a say in where the run happens."""
        return []

    @abc.abstractmethod
    def check_with(self, check: Callable[[Tree], None]) -> None:
        """Have `check` see the data before any step does: whole, or a batch at a time."""

    def go_to(self, epoch: int, iteration: int, position: int, placement: Placement) -> None:
        """Go to batch `iteration` of `epoch`, or `position` of a stream, unless it is open."""
        if epoch != self._epoch:
            self._open(epoch, iteration, position, placement)
            self._epoch = epoch

    @abc.abstractmethod
    def _open(self, epoch: int, iteration: int, position: int, placement: Placement) -> None: ...

    @abc.abstractmethod
    def ready(self, iteration: int) -> int:
        """How many batches of one layout are at hand from `iteration` on: 0 at the epoch's end."""

    @abc.abstractmethod
    def example(self) -> Tree:
        """The batch that `ready` came to."""

    def consume(self) -> None:  # noqa: B027 - Feeds that go by index have no position.
        """Note that what `ready` offered has been used."""

    def close(self) -> None:  # noqa: B027
        """Leave the current epoch."""


def feed_for(source: Source) -> Feed:
    """The fastest feed that `source` allows."""
    if isinstance(source, data.Batches) and (whole := source.tensors()) is not None:
        return _ArrayFeed(source, whole)
    return IterableFeed(source)


class _ArrayFeed(Feed):
    """Arrays in memory. The compiled call gathers its own batches from them."""

    def __init__(self, batches: data.Batches, whole: Tree) -> None:
        self._batches = batches
        self._arrays, structure = tree.flatten(whole)
        self._order_spec = Spec((batches.examples,), dtypes.int64)
        self._count = len(batches)
        last = batches.rows(self._count - 1)
        self._full = self._count if last == batches.size else self._count - 1
        specs = (*(array.spec for array in self._arrays), self._order_spec)
        self._full_layout, self._last_layout = (
            Layout(structure, tuple(s.with_shape((n, *s.shape[1:])) for s in specs[:-1]), specs)
            for n in (batches.rows(0), last)
        )
        self.arguments = []

    def tensors(self) -> list[Tensor]:
        return self._arrays

    def check_with(self, check: Callable[[Tree], None]) -> None:
        check(self._full_layout.structure.unflatten(self._arrays))

    def _open(self, epoch: int, iteration: int, position: int, placement: Placement) -> None:
        if self.arguments and not self._batches.shuffle:
            return
        order = Tensor(self._order_spec, self._batches.order(epoch))
        self.arguments = placement.resident([*(self.arguments[:-1] or self._arrays), order])

    def ready(self, iteration: int) -> int:
        self.first_row = iteration * self._batches.size
        if iteration < self._full:
            self.layout = self._full_layout
            return self._full - iteration
        self.layout = self._last_layout
        return 1 if iteration < self._count else 0

    def example(self) -> Tree:
        assert self.layout is not None
        # Not the copies on the device, which would all have to come back from it.
        *arrays, order = map(np.asarray, [*self._arrays, self.arguments[-1]])
        rows = order[self.first_row : self.first_row + self.layout.batch[0].shape[0]]
        return self.layout.structure.unflatten(
            host_tensor(intake.contiguous(array[rows])) for array in arrays
        )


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
    """Any other source. Batches are passed in one at a time."""

    # A run gives these before it asks for a batch.
    _check: Callable[[Tree], None]
    _placement: Placement
    #: If only this process's rows are read: how many processes there are, and their devices each.
    share: tuple[int, int] | None = None

    def __init__(self, source: Source) -> None:
        self.source = source
        #: What notes each batch that is used, in a run with checkpoints.
        self.ledger: Ledger | None = None
        self.one_shot = data.is_one_shot(source)
        self._cursor = _Cursor()
        if self.one_shot:
            try:
                self._cursor = _cursors.setdefault(source, self._cursor)
            except TypeError:
                self.bookmark = self._cursor = _cursors_by_id.setdefault(
                    id(source), _Cursor(source)
                )
        self._batches: Generator[Tree, None, None] | None = None
        self._flat: Layout | None = None  # The last layout, if it is that of a plain tuple.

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
        return data.open_epoch(self.source, epoch, start)

    def ready(self, iteration: int) -> int:
        cursor = self._cursor
        if cursor.held is None:
            assert self._batches is not None
            for batch in self._batches:
                cursor.held = _copied_like(self._flat, batch) or self._flattened(batch)
                self._check(batch)
                break
            if self.ledger is not None:
                self.ledger.ask(found=cursor.held is not None)
            if cursor.held is None:
                return 0
        tensors, structure = cursor.held
        specs = tuple([tensor.spec for tensor in tensors])
        last = self.layout
        if last is None or (structure, specs) != last[:2]:
            self.layout = Layout(structure, specs)
            self._flat = self.layout if structure == tree.flatten(specs)[1] else None
        self.arguments = self._placement.passing(tensors)
        return 1

    def _flattened(self, batch: Tree) -> tuple[list[Tensor], Structure]:
        if self.matcher is not None and not isinstance(self.source, data.Batches):
            batch = self.matcher.batch(batch)
        return flatten_batch(batch)

    def example(self) -> Tree:
        assert self.layout is not None
        return self.layout.structure.unflatten(self.arguments)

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


def _copied_like(flat: Layout | None, batch: Tree) -> tuple[list[Tensor], Structure] | None:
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
            array = narrowed(intake.read(value), value)
    else:
        array = intake.contiguous(intake.read(value, "a batch", finite=True), copy=True)
    return host_tensor(array)
