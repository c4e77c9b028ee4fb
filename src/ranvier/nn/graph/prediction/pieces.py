"""Cutting the input of `predict` into pieces of few shapes, for few compiles."""

from collections.abc import Iterator

import numpy as np

from ranvier.core.ragged import Indices, round_length

#: Fewer steps than this in a call leave products too thin to run at full speed.
STEPS_IN_A_CALL = 512


def row_counts(rows: int, least: int, most: int) -> list[int]:
    """The sizes of the calls that take `rows` rows. The last may need filling, by a quarter of all.

    The sizes are the powers of 2 up to 64, and from there the powers of 4.
    """
    sizes = [1 << bits for bits in range(rows.bit_length() + 2) if bits <= 6 or bits % 2 == 0]
    sizes = [size for size in sizes if least <= size <= most]
    counts: list[int] = []
    while (left := rows - sum(counts)) > 0:
        covering = [size for size in sizes if left <= size <= left + rows // 4]
        fitting = [size for size in sizes if size <= left]
        counts.append(covering[0] if covering else max(fitting, default=sizes[0]))
    return counts


def groups_by_length(lengths: Indices, least: int, most: int) -> Iterator[Indices]:
    """The examples of each call, from the longest down. The last is repeated to fill its call.

    Calls that pad to one length have one number of rows.
    """
    order = np.argsort(-lengths, kind="stable")
    start = rows = steps = 0
    while start < len(order):
        if (own := round_length(int(lengths[order[start]]))) != steps:
            steps, many = own, max(1 << (STEPS_IN_A_CALL // own).bit_length() >> 1, 4)
            padded = [round_length(length) for length in lengths[order[start:][:many]].tolist()]
            choices = (min(many, most), min(4, most))
            rows = next((n for n in choices if 10 * sum(padded[:n]) >= 7 * n * steps), least)
        yield order[np.minimum(np.arange(start, start + rows), len(order) - 1)]
        start += rows
