"""Cutting a prefill into pieces of a few sizes, for few compiles."""

from collections.abc import Iterator

import numpy as np

from ranvier.core.ragged import Indices

#: The sizes of a prefill's pieces.
PREFILL_STEPS = (16, 32, 64, 128, 256)
# One more call reads the weights once more, which takes about as long as this many steps.
_STEPS_FOR_A_CALL = 32


def prefill_pieces(lengths: Indices) -> Iterator[tuple[int, int, Indices]]:
    """The start and the size of each piece of a prefill, and how many of its steps each row has."""
    done = 0
    while (left := int(lengths.max()) - done) > 0:
        covering = [size for size in PREFILL_STEPS if left <= size < left + 2 * _STEPS_FOR_A_CALL]
        size = covering[0] if covering else max(n for n in PREFILL_STEPS if n <= left)
        yield done, size, np.clip(lengths - done, 0, size)
        done += size
