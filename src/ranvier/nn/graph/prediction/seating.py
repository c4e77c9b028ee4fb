"""Which sequences share the rows of a call, so that almost none of its steps are padding."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ranvier.core.ragged import Indices, round_length
from ranvier.nn.graph.prediction.pieces import STEPS_IN_A_CALL

#: The most sequences in one row.
SEATS = 8
# Attention sums the keys in blocks of this many. A sequence that lies within one block, or starts
# with the first, gets the bits that it has alone: its place only rotates the lanes of a sum.
_BLOCK = 128
_LEAST_FILLED = 7 / 8
#: The most sequences in one call, and the fewest steps that can fill one.
MOST_SEATED, LEAST_STEPS = SEATS * 2 * STEPS_IN_A_CALL // _BLOCK, STEPS_IN_A_CALL // 2


class Seating(NamedTuple):
    """The rows of one call, each of `steps` steps, and the examples of each from its start."""

    steps: int
    rows: list[list[int]]


def seatings(lengths: Indices) -> Iterator[Seating]:
    """Calls that are nearly full, from the longest sequences down. Other examples are left out."""
    waiting = sorted(zip(lengths.tolist(), range(len(lengths)), strict=True))
    while waiting:
        for steps in _row_lengths(waiting[-1][0]):
            rows = [_row(waiting, steps) for _ in range(_rows_of(steps))]
            seated = [each for row in rows for each in row]
            is_full = sum(length for length, _ in seated) >= _LEAST_FILLED * len(rows) * steps
            if is_full and all(rows):
                yield Seating(steps, [[example for _, example in row] for row in rows])
                break
            for each in seated:
                bisect.insort(waiting, each)
        else:
            waiting.pop()


def lengths_for_each_call(longest: int) -> Iterator[list[int]]:
    """Lists of lengths that between them make every shape of call that any up to `longest` do."""
    yield [min(longest, _BLOCK // 2 // SEATS)] * MOST_SEATED
    if longest > (least := _BLOCK // SEATS):  # These fill a long row well, and a short one badly.
        yield [least + 1] * (SEATS - 1) * _rows_of(_BLOCK)
    steps = _BLOCK
    while steps < longest:
        row = [min(steps := round_length(steps + 1), longest)]
        while room := _room(sum(row), steps):
            row.append(room)
        yield row * _rows_of(steps)


def _row_lengths(longest: int) -> list[int]:
    """The lengths of row that may suit sequences up to the `longest`, with the cheapest first."""
    return [n for n in (_BLOCK // 2, _BLOCK) if longest <= n] or [round_length(longest)]


def _rows_of(steps: int) -> int:
    return max(STEPS_IN_A_CALL // steps, 1)


def _room(used: int, steps: int) -> int:
    """The longest sequence that may follow others in a row."""
    return min(steps - used, _BLOCK - used % _BLOCK)


def _row(waiting: list[tuple[int, int]], steps: int) -> list[tuple[int, int]]:
    """Take from the sorted lengths and examples the longest that fits, again and again."""
    row: list[tuple[int, int]] = []
    used, room = 0, steps
    while len(row) < SEATS and (place := bisect.bisect(waiting, (room, np.inf))):
        row.append(waiting.pop(place - 1))
        used += row[-1][0]
        room = _room(used, steps)
    return row
