"""Epochs of a chosen length, whose batches are all full, drawn from arrays by rows' weights."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core.ragged import Indices
from ranvier.data import shuffling
from ranvier.data.batching import Batches
from ranvier.data.sources import Source


@dataclass(frozen=True, eq=False)
class Draws(Batches):
    """Batches whose shapes say nothing of the source's length, so all lengths share compiled code.

    In each epoch a row is drawn as often as its share of the weights says, rounded up or down.
    """

    steps: int = field(kw_only=True)
    #: Where each row's share of the weights ends, rising to 1.
    _ends: NDArray[np.float64] = field(kw_only=True, repr=False)

    @property
    def examples(self) -> int:
        """The number of rows that an epoch draws."""
        return self.steps * self.size

    def order(self, epoch: int) -> Indices:
        # Systematic sampling: points one apart from a random start, on a line of all the shares.
        start = (shuffling.mix(self.seed, epoch, 0) >> 44) / 2**20
        reached = (self._ends * self.examples + start).astype(np.int64)
        rows = np.repeat(np.arange(len(reached)), np.diff(reached, prepend=0))
        return rows[shuffling.permutation(self.examples, self.seed, epoch)]


def draws(arrays: Any, weights: NDArray[np.float64], size: int, steps: int, seed: int) -> Draws:
    """Epochs of `steps` batches from a tree of `arrays`, whose rows have these `weights`."""
    ends = np.cumsum(weights)
    return Draws(size, True, seed, False, Source(arrays), steps=steps, _ends=ends / ends[-1])
