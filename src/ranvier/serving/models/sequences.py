"""Sequences of any lengths, in the few shapes that `predict` pads them to."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ranvier.core.ragged import Ragged, round_length
from ranvier.nn.graph.prediction.pieces import groups_by_length
from ranvier.nn.graph.prediction.seating import lengths_for_each_call

_MORE_THAN_A_CALL = 64
_LEAST_STEPS = 12  # A window may need a few.


def as_ragged(sequences: Sequence[Any], name: str) -> Ragged:
    """A list that happened to have one length would be read as an array, and compiled as it is."""
    return Ragged(list(map(np.asarray, sequences)), range(len(sequences)), f"input {name!r}")


def lengths_to_warm(longest: int) -> Iterator[list[int]]:
    """The lengths of batches that between them make every call that any other does."""
    padded = 0
    while padded < longest:
        # Too short to fill rows that they would share, so they run in rows of their own.
        length = max(padded + 1, min(_LEAST_STEPS, longest))
        padded = round_length(length)
        counts = {
            len(next(groups_by_length(np.full(rows, length), 1, _MORE_THAN_A_CALL)))
            for rows in range(1, _MORE_THAN_A_CALL + 1)
        }
        yield from ([length] * rows for rows in sorted(counts))
    yield from lengths_for_each_call(longest)
