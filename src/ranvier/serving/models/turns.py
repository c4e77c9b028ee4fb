"""Which pieces of requests make a server's next batch."""

from __future__ import annotations

import bisect
import itertools
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ranvier.nn.graph.prediction.pieces import STEPS_IN_A_CALL
from ranvier.nn.graph.prediction.seating import seatings
from ranvier.serving import limits
from ranvier.serving.batching import Serving

_MOST_PIECES = 64
# A call with no more padding than this counts as full.
_SPARE_STEPS = STEPS_IN_A_CALL // 8
# The longest wait for company, as a share of the time that the last batch took.
_PATIENCE = 0.5
_MOST_CALLS = 8
_MOST_TRIES = 16


class Piece(NamedTuple):
    """Some rows of one request. Pieces of one `kind` are joined for one call."""

    kind: Hashable
    #: For each input, an array with an entry for each row, or a list of sequences.
    rows: Mapping[str, Any]

    @property
    def size(self) -> int:
        return len(next(iter(self.rows.values())))

    @property
    def lengths(self) -> list[int]:
        """Those of its sequences, if it has any."""
        return next((list(map(len, x)) for x in self.rows.values() if isinstance(x, list)), [])


class Turns(Serving):
    """Runs whole calls of shared rows while it can, and leaves the rest to start the next batch.

    It waits for company only after a full call of a crowd, whose clients are about to ask again.
    Those that were left over would otherwise run with much padding.
    """

    def __init__(self, fn: Callable[[list[Piece]], list[Any]]) -> None:
        # A piece that was cancelled may linger for a moment after its request's place is free.
        super().__init__(self._timed, _MOST_PIECES, max_queue=2 * limits.REQUESTS)
        self._run_pieces = fn
        #: How many pieces to wait for, unless fewer fill a call, and until when.
        self._crowd, self._deadline = 0, 0.0

    def _gather(self) -> int:
        self._changed.wait_for(self._has_company, self._deadline - time.perf_counter())
        first = list(itertools.islice(self._waiting, _MOST_PIECES))
        chosen = filling([each.example.lengths for each in first])
        for place in reversed(chosen):
            self._waiting.move_to_end(first[place], last=False)
        return len(chosen)

    def _has_company(self) -> bool:
        return (
            self._is_closed
            or len(self._waiting) >= self._crowd
            or _steps(each.example for each in self._waiting) >= STEPS_IN_A_CALL + _SPARE_STEPS
        )

    def _timed(self, pieces: list[Piece]) -> list[Any]:
        """The crowd is counted before any of these is answered, so that no client counts twice."""
        start = time.perf_counter()
        results = self._run_pieces(pieces)
        is_full = _steps(pieces) >= STEPS_IN_A_CALL - _SPARE_STEPS
        self._crowd = min(len(pieces) + self.stats.waiting, _MOST_PIECES) * is_full
        self._deadline = (end := time.perf_counter()) + (end - start) * _PATIENCE
        return results


def filling(pieces: Sequence[list[int]]) -> list[int]:
    """The places of pieces of these lengths that fill whole calls, or all if they are too few.

    The first is always among them, so none waits for longer than its turn would take.
    """
    totals = list(itertools.accumulate(map(sum, pieces), initial=0))
    if not (room := min(totals[-1] // STEPS_IN_A_CALL, _MOST_CALLS) * STEPS_IN_A_CALL):
        return list(range(len(pieces)))

    def fit(places: Iterable[int]) -> bool:
        lengths = np.array([length for place in places for length in pieces[place]], np.int64)
        if not room - _SPARE_STEPS <= lengths.sum() <= room:
            return False
        return sum(len(row) for call in seatings(lengths) for row in call.rows) == len(lengths)

    first = list(range(max(bisect.bisect(totals, room) - 1, 1)))
    but_one = ([*first[:place], *first[place + 1 :]] for place in first[:0:-1][:_MOST_TRIES])
    chosen = next(filter(fit, itertools.chain([first], but_one)), first)
    for place in range(len(first), len(pieces)):
        if fit([*chosen, place]):
            chosen.append(place)
    return chosen


def _steps(pieces: Iterable[Piece]) -> int:
    return sum(sum(each.lengths) for each in pieces)
