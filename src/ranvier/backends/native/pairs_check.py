"""Checking this CPU's `vdpbf16ps` against the definition in `pairs`, before any code may use it.

The manuals give its order of rounding only as pseudocode, and an emulator may not follow that.
"""

import ctypes
from collections.abc import Callable

import numpy as np

from ranvier.backends.native import disk
from ranvier.backends.native.library import Library
from ranvier.backends.numpy.kernel import Array

# A function of three vectors: the sums, and the two factors' words. They come in rdx, which is the
# second argument on Windows and the third elsewhere.
_CODE = bytes.fromhex(
    "62f17c481002 62f17c48104a01 "  # vmovups zmm0, [rdx]; vmovups zmm1, [rdx + 64]
    "62f27648524202 "  # vdpbf16ps zmm0, zmm1, [rdx + 128]
    "62f17c481102 c5f877 c3"  # vmovups [rdx], zmm0; vzeroupper; ret
)
_LANES, _CHAINS, _LENGTH = 16, 48, 8

# Of each chain's factors, the least and greatest biased exponent. Neighbouring sizes round the
# most. The next are the least that a product has, and the last overflow or are not finite.
_EXPONENTS = ((125, 129), (115, 139), (71, 73), (71, 183), (189, 191), (253, 255))


def run_instruction() -> Callable[[Array], None]:
    """A function that adds, to the first of three vectors of uint32, the others' products."""
    library = Library(disk.Entry(_CODE, {"exports": {"add": 0}, "imports": {}}))
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)
    return lambda x: prototype(library.addresses["add"])(None, x.ctypes.data, x.ctypes.data)


@np.errstate(all="ignore")
def follows_definition(add: Callable[[Array], None]) -> bool:
    """Whether `add` gives the bits of two FMAs, odd element first, in thousands of sums."""
    random = np.random.default_rng(0)
    for chain in range(_CHAINS):
        least, most = _EXPONENTS[chain % len(_EXPONENTS)]
        shape = (_LENGTH, 2, _LANES, 2)  # A step, a factor, a lane and its pair.
        halves = random.integers(least << 7, (most + 1) << 7, shape, np.uint16)
        halves[random.random(shape) < 0.05] = 0
        halves |= random.integers(2, size=shape, dtype=np.uint16) << 15
        vectors, total = np.zeros((3, _LANES), np.uint32), np.zeros(_LANES, np.float32)
        for factors in halves:
            vectors[1:] = factors.view(np.uint32)[..., 0]
            add(vectors)
            a, b = (factors.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
            for place in (1, 0):  # Float64 has so many more digits that rounding twice is harmless.
                total = (total + a[:, place] * b[:, place]).astype(np.float32)
            if not np.array_equal(vectors[0].view(np.float32), total, equal_nan=True):
                return False
    return True
