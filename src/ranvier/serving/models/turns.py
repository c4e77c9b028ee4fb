"""Which pieces of requests make a server's next batch."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from ranvier.nn.graph.pieces import STEPS_IN_A_CALL
from ranvier.serving import limits
from ranvier.serving.batching import Serving

_MOST_PIECES = 64
# Sequences with this many steps in all usually fill one call of shared rows, and leave none over.
_FULL_CALL = STEPS_IN_A_CALL * 63 // 64
_MOST_CALLS = 8


class Piece(NamedTuple):
    """Some rows of one request. Pieces of one `kind` are joined for one call."""

    kind: Hashable
    #: For each input, an array with an entry for each row, or a list of sequences.
    rows: Mapping[str, Any]

    @property
    def size(self) -> int:
        return len(next(iter(self.rows.values())))

    @property
    def steps(self) -> int:
        """Those of all its sequences, if it has any."""
        return next((sum(map(len, x)) for x in self.rows.values() if isinstance(x, list)), 0)


class Turns(Serving):
    """Runs whole calls of shared rows while it can, and leaves the rest to start the next batch.

    It never waits for company. Requests are read while a batch runs, which a wait would stop.
    """

    def __init__(self, fn: Callable[[list[Piece]], list[Any]]) -> None:
        # A piece that was cancelled may linger for a moment after its request's place is free.
        super().__init__(fn, _MOST_PIECES, max_queue=2 * limits.REQUESTS)

    def _gather(self) -> int:
        first = itertools.islice(self._waiting, _MOST_PIECES)
        totals = list(itertools.accumulate(each.example.steps for each in first))
        calls = min(totals[-1] // _FULL_CALL, _MOST_CALLS)
        return max(bisect.bisect(totals, calls * _FULL_CALL), 1) if calls else _MOST_PIECES
