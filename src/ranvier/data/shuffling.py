"""The order of an epoch, from SplitMix64 (Steele, Lea and Flood, 2014).

It uses integer arithmetic and a sort of distinct keys, so no CPU or NumPy release can change it,
as one could `np.random`'s. It needs no compiler either: a whole epoch may take under a millisecond.
"""

import numpy as np
from numpy.typing import NDArray

_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_MASK = 2**64 - 1

# NumPy takes 0-d arrays faster than scalars, which it would convert on every call.
_ARRAY_GAMMA = np.array(_GAMMA, np.uint64)
_ARRAY_ROUNDS = [(np.array(s, np.uint64), np.array(m, np.uint64)) for s, m in _ROUNDS]


def mix(*words: int) -> int:
    """A 64-bit hash of some integers, each taken modulo 2**64."""
    state = 0
    for word in words:
        state = (state + word + _GAMMA) & _MASK
        for shift, multiplier in _ROUNDS:
            state = ((state ^ (state >> shift)) * multiplier) & _MASK
        state ^= state >> 31
    return state


def permutation(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """The numbers below `count`, sorted by a random key each."""
    indices = np.arange(count, dtype=np.uint64)
    keys = indices * _ARRAY_GAMMA
    keys += np.array(mix(seed, epoch), np.uint64)
    for shift, multiplier in _ARRAY_ROUNDS:
        keys ^= keys >> shift
        keys *= multiplier
    # Each key's low bits give way to its index. That makes the keys distinct, so every sorting
    # algorithm agrees, and lets a plain sort do the work of the slower argsort.
    low_bits = np.array((1 << count.bit_length()) - 1, np.uint64)
    keys &= ~low_bits
    keys |= indices
    keys.sort()
    keys &= low_bits
    return keys.view(np.int64)
