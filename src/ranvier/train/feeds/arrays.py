"""The feed of arrays in memory, from which a compiled call gathers its own batches."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ranvier import data
from ranvier.core import dtypes, intake, tree
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.storage.arrays import host_tensor
from ranvier.train.feeds.base import EPOCHS_A_CALL, BatchTypes, Feed
from ranvier.train.placement import Placement

# A call is passed the shuffles of as many epochs as have this many rows. Beside more, it is free.
_ROWS_A_CALL = 1 << 15


class ArrayFeed(Feed):
    """Passes the whole arrays and the order of their rows, so one call can take many steps."""

    def __init__(self, batches: data.Batches, whole: Tree) -> None:
        self._batches = batches
        self._arrays, structure = tree.flatten(whole)
        self._orders = 1
        if batches.shuffle:
            self.stride = batches.examples
            self._orders = min(max(_ROWS_A_CALL // batches.examples, 1), EPOCHS_A_CALL)
        self._order_spec = Spec((self._orders * batches.examples,), dtypes.int64)
        self._count = len(batches)
        last = batches.rows(self._count - 1)
        self._full = self._count if last == batches.size else self._count - 1
        specs = (*(array.spec for array in self._arrays), self._order_spec)
        self._full_types, self._last_types = (
            BatchTypes(structure, tuple(s.with_shape((n, *s.shape[1:])) for s in specs[:-1]), specs)
            for n in (batches.rows(0), last)
        )
        self.arguments = []

    def tensors(self) -> list[Tensor]:
        return self._arrays

    def check_with(self, check: Callable[[Tree], None]) -> None:
        check(self._full_types.structure.unflatten(self._arrays))

    def go_through(self, epoch: int, most: int, placement: Placement) -> int:
        """Go to the start of `epoch`, with up to `most` epochs at hand. Gives their number."""
        batches, self._epoch = self._batches, epoch
        count = min(most, self._orders if batches.shuffle else EPOCHS_A_CALL)
        if batches.shuffle or not self.arguments:
            orders = batches.order(epoch)
            if self._orders > 1:
                rest = np.zeros((self._orders - count) * batches.examples, orders.dtype)
                later = map(batches.order, range(epoch + 1, epoch + count))
                orders = np.concatenate([orders, *later, rest])
            arrays = self.arguments[:-1] or self._arrays
            self.arguments = placement.resident([*arrays, Tensor(self._order_spec, orders)])
        return count

    def _open(self, epoch: int, iteration: int, position: int, placement: Placement) -> None:
        self.go_through(epoch, 1, placement)

    def ready(self, iteration: int) -> int:
        self.first_row = iteration * self._batches.size
        if iteration < self._full:
            self.types = self._full_types
            return self._full - iteration
        self.types = self._last_types
        return 1 if iteration < self._count else 0

    def example(self) -> Tree:
        assert self.types is not None
        # Not the copies on the device, which would all have to come back from it.
        *arrays, order = map(np.asarray, [*self._arrays, self.arguments[-1]])
        rows = order[self.first_row : self.first_row + self.types.batch[0].shape[0]]
        return self.types.structure.unflatten(
            host_tensor(intake.contiguous(array[rows])) for array in arrays
        )
