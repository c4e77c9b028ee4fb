"""The one source of randomness: the Threefry-2x32 block cipher (Salmon and others, 2011)."""

from typing import Any

from ranvier.core import dtypes
from ranvier.core.errors import DTypeError
from ranvier.core.primitives.elementwise import Elementwise
from ranvier.core.spec import Spec

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


class Threefry(Elementwise):
    """`counter` encrypted under `key`. Each uint64 holds two words, the first in its high half."""

    def infer(self, *operands: Spec) -> Spec:
        if operands[0].dtype != dtypes.uint64:
            raise DTypeError(f"threefry takes uint64 tensors, not {operands[0].dtype}.")
        return super().infer(*operands)


threefry = Threefry("threefry", 2, "u")


def threefry_rounds(key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """The cipher's 20 rounds, on any backend's arrays of uint32 that have Python's operators."""
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    left, right = counter[0] + key[0], counter[1] + key[1]
    for block in range(1, 6):
        for distance in _ROTATIONS[(block - 1) % 2]:
            left = left + right
            right = ((right << distance) | (right >> (32 - distance))) ^ left
        left = left + schedule[block % 3]
        right = right + schedule[(block + 1) % 3] + block
    return left, right
