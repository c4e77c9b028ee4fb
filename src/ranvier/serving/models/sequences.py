"""Sequences of any lengths, in the few shapes that `predict` pads them to."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ranvier.core.ragged import Ragged, round_length
from ranvier.nn.graph.pieces import groups_by_length

_MORE_THAN_A_CALL = 64


def as_ragged(sequences: Sequence[Any], name: str) -> Ragged:
    """A list that happened to have one length would be read as an array, and compiled as it is."""
    return Ragged(list(map(np.asarray, sequences)), range(len(sequences)), f"input {name!r}")


def shapes_to_warm(longest: int) -> Iterator[tuple[int, int]]:
    """The rows and steps of batches that between them make every call that any other does."""
    length = 0
    while length < longest:
        length = min(round_length(length + 1), longest)
        counts = {
            len(next(groups_by_length(np.full(rows, length), 1, _MORE_THAN_A_CALL)))
            for rows in range(1, _MORE_THAN_A_CALL + 1)
        }
        yield from ((rows, length) for rows in sorted(counts))
