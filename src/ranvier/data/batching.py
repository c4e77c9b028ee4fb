"""Batches of a source, in an order that depends on the seed and the epoch alone."""

import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.core import habits, tree
from ranvier.core.arguments import require_function, whole_number
from ranvier.core.errors import ArgumentError, DTypeError, OutOfRangeError
from ranvier.core.ragged import Indices
from ranvier.core.structure import Path
from ranvier.core.tensor import Tensor
from ranvier.data import grouping, shuffling
from ranvier.data.background import read_ahead
from ranvier.data.columns import Column, as_tensor
from ranvier.data.regrouping import has_padding, regrouped
from ranvier.data.sources import Source

#: The process's number, how many there are, and what the rows of each must be a multiple of.
Share = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Batches:
    """The epochs of a source, cut into batches. Make one with `batches`.

    It is immutable and has no position: iterating over it always gives epoch 0, and a loop asks
    for each `epoch` by number.
    """

    size: int
    shuffle: bool
    seed: int
    drop_last: bool
    _source: Source = field(repr=False)
    _maps: tuple[Callable[[Any, Tensor], Any], ...] = field(default=(), repr=False)
    _read_ahead: int = field(default=0, repr=False)
    _in_any_order: bool = field(default=False, repr=False)

    @property
    def examples(self) -> int:
        """The number of examples in the source."""
        return self._source.examples

    def __len__(self) -> int:
        return self.examples // self.size if self.drop_last else -(-self.examples // self.size)

    def __iter__(self) -> Iterator[Any]:
        return self.epoch(0)

    def map(self, fn: Callable[[Any, Tensor], Any]) -> "Batches":
        """These batches, each replaced by `fn(batch, key)`.

        The random key depends on the seed, the epoch, the batch's number and the place of `fn`
        among the maps, so augmentation repeats exactly in a resumed run.

        >>> clean = data.batches(np.zeros((4, 3)), 2)
        >>> noisy = clean.map(lambda x, key: x + rv.random.normal(key, x.shape))
        >>> [x.tolist() for x in noisy] == [x.tolist() for x in noisy]
        True
        """
        require_function("What map applies", fn, "batch", "key")
        return replace(self, _maps=(*self._maps, fn))

    def prefetch(self, depth: int = 2) -> "Batches":
        """These batches, with up to `depth` of them read and mapped ahead in a thread."""
        return replace(self, _read_ahead=whole_number("depth", depth, 1))

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        """The batches of one epoch from number `start` on. Those before it are not read.

        >>> [x.tolist() for x in data.batches(np.arange(7), 3).epoch(0, start=1)]
        [[3, 4, 5], [6]]
        """
        return self._open(epoch, start, None)

    def share(self, epoch: int, start: int, share: Share) -> Generator[Any, None, None]:
        """As `epoch`, reading only one process's rows of each batch. A map needs them all.

        :meta private:
        """
        assert not self._maps
        return self._open(epoch, start, share)

    def rows(self, number: int) -> int:
        """The number of examples in batch `number`: `size`, but for a short last batch.

        :meta private:
        """
        if not 0 <= number < len(self):
            raise OutOfRangeError(f"There is no batch {number}: an epoch has {len(self)}.")
        return min(self.size, self.examples - number * self.size)

    def order(self, epoch: int) -> Indices:
        """The numbers of all the examples, in the order in which `epoch` takes them.

        Shuffled sequences of a dataset with no `lengths` are read in this order, and then grouped.
        """
        epoch = whole_number("epoch", epoch, 0)
        if self.shuffle:
            order = shuffling.permutation(self.examples, self.seed, epoch)
        else:
            order = np.arange(self.examples, dtype=np.int64)
        if self._buckets is None or not self._is_grouped:
            return order
        return grouping.grouped(order, self._buckets, self.size, self.drop_last)

    def in_any_order(self) -> "Batches":
        """These batches for a reader that only adds them up, so that like lengths may be grouped.

        :meta private:
        """
        return replace(self, _in_any_order=not self._maps)

    def tensors(self) -> Any:
        """The whole source as tensors, from which a loop can gather batches in compiled code.

        None if batches must be made one at a time: for memory maps, windows, sequences, datasets
        and `map`.

        :meta private:
        """
        return None if self._maps else self._source.tensors()

    @property
    def is_mapped(self) -> bool:
        """Whether a function changes the source's batches.

        :meta private:
        """
        return bool(self._maps)

    @property
    def has_dataset(self) -> bool:
        """Whether some examples come from a user's object, which is read only as they are used.

        :meta private:
        """
        return self._source.has_dataset

    def with_columns(self, change: Callable[[Path, Column], Column]) -> "Batches":
        """These batches, with `change(path, column)` in place of each part of the source.

        :meta private:
        """
        return replace(self, _source=self._source.with_columns(change))

    def identity(self) -> dict[str, int | bool | str]:
        """What decides these batches, by name and equal in every process, for a resume to check.

        It reads all the data that is in memory, and a sample of a memory map past 256 MiB. Of a
        dataset it knows the length, and the `fingerprint` attribute if that is a string.

        :meta private:
        """
        return {
            "batch size": self.size,
            "shuffle": self.shuffle,
            "shuffle seed": self.seed if self.shuffle or self._maps else 0,
            "drop_last": self.drop_last,
            "examples": self.examples,
            "maps": len(self._maps),
            "contents": self._source.digest(),
        }

    @property
    def _is_grouped(self) -> bool:
        return self.shuffle or self._in_any_order

    @functools.cached_property
    def _buckets(self) -> Indices | None:
        lengths = self._source.lengths()
        return None if lengths is None else grouping.buckets_for(lengths, self.size)

    def _open(self, epoch: int, start: int, share: Share | None) -> Generator[Any, None, None]:
        epoch, start = whole_number("epoch", epoch, 0), whole_number("start", start, 0)
        if start > len(self):
            raise OutOfRangeError(f"Cannot start at batch {start}: an epoch has {len(self)}.")
        produced = self._produce(epoch, start, share)
        return read_ahead(produced, self._read_ahead) if self._read_ahead else produced

    def _produce(self, epoch: int, start: int, share: Share | None) -> Generator[Any, None, None]:
        read = self._source.reader(self._buckets)
        order = self.order(epoch) if self.shuffle or self._buckets is not None else None

        def indices_of(number: int) -> Indices:
            begin = number * self.size
            end = begin + self.rows(number)
            return np.arange(begin, end) if order is None else order[begin:end]

        if share is None and self._buckets is None and self._is_grouped:
            full = self.examples // self.size
            for number, batch in enumerate(regrouped(read, indices_of, start, full), start):
                yield self._mapped(batch, epoch, number)
            start = max(start, full)
        for number in range(start, len(self)):
            if share is None:
                yield self._mapped(read(indices_of(number)), epoch, number)
            else:
                yield self._read_share(read, indices_of(number), share)

    def _read_share(self, read: Callable[[Indices], Any], indices: Indices, share: Share) -> Any:
        own = share_positions(len(indices), *share)
        if self._buckets is not None:  # Every process must pad to the length of the whole batch.
            return tree.map(lambda x: as_tensor(np.asarray(x)[own]), read(indices))
        batch = read(indices[own])
        if share[1] > 1 and has_padding(batch):
            raise ArgumentError(
                "Several processes must pad a batch to one length, but each reads only its own "
                "examples of a dataset. Give the dataset `lengths`, with one for each example."
            )
        return batch

    def _mapped(self, batch: Any, epoch: int, number: int) -> Any:
        for place, fn in enumerate(self._maps):
            seed = shuffling.mix(self.seed, epoch, number, place) >> 1  # It must fit an int64.
            batch = fn(batch, ops.random.key(seed))
            if batch is None:
                raise DTypeError(f"The function {fn!r} given to map must return the new batch.")
        return batch


@habits.with_keyword_advice
def batches(
    source: Any, size: int, shuffle: bool = False, seed: int = 0, drop_last: bool = False
) -> Batches:
    """Cut `source` into batches of `size` examples, the last one shorter unless `drop_last`.

    The source is a tree of arrays (NumPy's, memory maps, tensors, data frames) in tuples and dicts,
    with one row an example, or anything with `__len__` and `__getitem__`. A batch is a tree of
    tensors with the source's structure and dtypes. Arrays are not copied, so leave them unchanged
    during a run. With `shuffle` each epoch has its own order, which depends on `seed` and the epoch
    alone.

    Examples that differ in their first axis arrive as a `Padded`. With `shuffle`, those of like
    length are put in one batch. Without it, examples come in the source's order.

    >>> x, y = np.zeros((5, 3), np.float32), np.arange(5)
    >>> [(x.shape, y.tolist()) for x, y in data.batches((x, y), 2)]
    [((2, 3), [0, 1]), ((2, 3), [2, 3]), ((1, 3), [4])]
    """
    if isinstance(size, np.ndarray | Tensor | list) and np.ndim(size):
        raise DTypeError("The batch size is an array. Arrays go in a tuple: batches((x, y), size).")
    size, seed = whole_number("batch size", size, 1), whole_number("seed", seed)
    checked = Source(source)
    if drop_last and checked.examples < size:
        raise ArgumentError(
            f"Every epoch would be empty: the source has {checked.examples} examples, fewer than "
            f"one batch of {size}, and drop_last drops them. Use a smaller size or drop_last=False."
        )
    return Batches(size, bool(shuffle), seed, bool(drop_last), checked)


def share_positions(rows: int, index: int, count: int, multiple: int) -> Indices:
    """Part `index` of `count` equal parts of a batch, filled up with its own first rows."""
    width = -(-rows // (count * multiple)) * multiple
    return np.arange(index * width, (index + 1) * width) % rows
