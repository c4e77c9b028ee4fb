"""When a server's next batch starts, and which pieces of requests are in it."""

from __future__ import annotations

import bisect
import itertools
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from ranvier.nn.graph.pieces import STEPS_IN_A_CALL
from ranvier.serving import limits
from ranvier.serving.batching import Serving

_MOST_PIECES = 64
# Sequences with this many steps in all usually fill one call of shared rows, and leave none over.
_FULL_CALL = STEPS_IN_A_CALL * 63 // 64
_MOST_CALLS = 8
# The wait for company is at most this share of the last batch's time, and this many seconds.
_PATIENCE, _LONGEST_WAIT = 0.25, 0.02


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
    """Waits briefly for the callers that it has just answered, since most come straight back.

    So a lone caller never waits, and a crowd does not split into batches that are half empty.
    """

    def __init__(self, fn: Callable[[list[Piece]], list[Any]]) -> None:
        # A piece that was cancelled may linger for a moment after its request's place is free.
        super().__init__(fn, _MOST_PIECES, max_queue=2 * limits.REQUESTS)
        self._expected, self._started, self._deadline = 0, 0.0, 0.0

    def _work(self) -> None:
        super()._work()
        now = time.monotonic()
        self._deadline = now + min(_PATIENCE * (now - self._started), _LONGEST_WAIT)

    def _gather(self) -> int:
        self._changed.wait_for(self._is_full, self._deadline - time.monotonic())
        self._expected, self._started = min(len(self._waiting), _MOST_PIECES), time.monotonic()
        totals = self._totals()
        if not totals or not (calls := min(totals[-1] // _FULL_CALL, _MOST_CALLS)):
            return _MOST_PIECES
        return max(bisect.bisect(totals, calls * _FULL_CALL), 1)

    def _is_full(self) -> bool:
        return len(self._waiting) >= self._expected or sum(self._totals()[-1:]) >= _FULL_CALL

    def _totals(self) -> list[int]:
        """The steps of the first pieces that wait, up to and with each."""
        first = itertools.islice(self._waiting, _MOST_PIECES)
        return list(itertools.accumulate(each.example.steps for each in first))
