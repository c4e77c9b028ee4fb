"""The feed of `Draws`, which shows compiled code one window of rows, of fixed length, at a time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ranvier.core import dtypes, tree
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.data.draws import Draws
from ranvier.storage.arrays import host_tensor
from ranvier.train.feeds.base import BatchTypes, Feed
from ranvier.train.placement import Placement

_MOST_STEPS = 128
_MOST_BYTES = 1 << 20


class WindowFeed(Feed):
    """Copies the rows of many steps together, which a call then takes as if they were all."""

    _placement: Placement

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        leaves, self._structure = tree.flatten(draws.tensors())
        self._arrays = list(map(np.asarray, leaves))
        batch_bytes = draws.size * sum(array[0].nbytes for array in self._arrays)
        self._steps = min(max(_MOST_BYTES // batch_bytes, 1), _MOST_STEPS)
        self._length = self._steps * draws.size
        batch, window = (
            tuple(Spec((rows, *array.shape[1:]), array.dtype) for array in self._arrays)
            for rows in (draws.size, self._length)
        )
        order = Spec((self._length,), dtypes.int64)
        self.types = BatchTypes(self._structure, batch, (*window, order))
        self._in_turn = Tensor(order, np.arange(self._length, dtype=np.int64))

    def check_with(self, check: Callable[[Tree], None]) -> None:
        check(self._structure.unflatten(self._arrays))

    def _open(self, epoch: int, iteration: int, position: int, placement: Placement) -> None:
        self._order, self._placement, self._window = self._draws.order(epoch), placement, -1

    def ready(self, iteration: int) -> int:
        if iteration >= len(self._draws):
            return 0
        window, step = divmod(iteration, self._steps)
        if window != self._window:
            rows = self._order[window * self._length :][: self._length]
            copies = [np.zeros((self._length, *x.shape[1:]), x.dtype) for x in self._arrays]
            for array, copy in zip(self._arrays, copies, strict=True):
                array.take(rows, axis=0, out=copy[: len(rows)], mode="clip")  # Unbuffered.
            self.arguments = self._placement.resident([*map(host_tensor, copies), self._in_turn])
            self._window = window
        self.first_row = step * self._draws.size
        return min(self._steps - step, len(self._draws) - iteration)

    def example(self) -> Tree:
        rows = self._order[self._window * self._length + self.first_row :][: self._draws.size]
        return self._structure.unflatten(host_tensor(array[rows]) for array in self._arrays)
