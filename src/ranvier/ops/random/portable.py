"""Functions of float32 and float64 made only of operations that round alike on every machine.

NumPy's `log` and `exp`, which serve un-jitted calls, change their last bits with the CPU.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.operators import where
from ranvier.core.tensor import Tensor
from ranvier.ops.elementwise import maximum, minimum
from ranvier.ops.special import polynomial

# The coefficients of a numerator and a denominator, from the highest power down.
_Ratio: TypeAlias = tuple[Sequence[float], Sequence[float]]

LEAST_EXPONENT = -708

_LN_2 = 0.6931471805599453
# The first part has so few bits that its product with an exponent is exact.
_LN_2_HIGH, _LN_2_LOW = 0.6931471803691238, 1.9082149292705877e-10

# For each dtype: the integers as wide, the bits of the fraction, and the bits of sqrt(1/2).
_FORMATS = {
    dtypes.float32: (dtypes.int32, 23, 0x3F3504F3),
    dtypes.float64: (dtypes.int64, 52, 0x3FE6A09E667F3BCD),
}

# Wichura's Algorithm AS 241 (1988), for the centre, the near tail and the far tail.
# fmt: off
_SINGLE: Sequence[_Ratio] = (
    ((59.109374720, 159.29113202, 50.434271938, 3.3871327179),
     (67.187563600, 78.757757664, 17.895169469, 1.0)),
    ((0.17023821103, 1.3067284816, 2.7568153900, 1.4234372777),
     (0.12021132975, 0.73700164250, 1.0)),
)
_DOUBLE: Sequence[_Ratio] = (
    ((2509.0809287301227, 33430.57558358813, 67265.7709270087,
      45921.95393154987, 13731.69376550946, 1971.5909503065513,
      133.14166789178438, 3.3871328727963665),
     (5226.495278852854, 28729.085735721943, 39307.89580009271,
      21213.794301586597, 5394.196021424751, 687.1870074920579,
      42.31333070160091, 1.0)),
    ((0.0007745450142783414, 0.022723844989269184, 0.2417807251774506,
      1.2704582524523684, 3.6478483247632045, 5.769497221460691,
      4.630337846156546, 1.4234371107496835),
     (1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457,
      0.14810397642748008, 0.6897673349851, 1.6763848301838038,
      2.053191626637759, 1.0)),
    ((2.0103343992922881e-07, 2.7115555687434876e-05, 0.0012426609473880784,
      0.026532189526576124, 0.29656057182850487, 1.7848265399172913,
      5.463784911164114, 6.657904643501103),
     (2.0442631033899397e-15, 1.421511758316446e-07, 1.8463183175100548e-05,
      0.0007868691311456133, 0.014875361290850615, 0.1369298809227358,
      0.599832206555888, 1.0)),
)
# exp(-node**2) at the nodes 1/4, 3/4, 5/4 and so on.
_NODE_WEIGHTS = (0.9394130628134758, 0.569782824730923, 0.2096113871510978,
                 0.04677062238395898, 0.006329715427485747, 0.0005195746821548384,
                 2.586810022265412e-05, 7.811489408304491e-07, 1.4307241918567688e-08,
                 1.5893910094516368e-10, 1.0709232382508077e-12, 4.37661850287085e-15,
                 1.0848552640429378e-17)
# fmt: on


def log(x: Tensor) -> Tensor:
    """The natural logarithm of positive normal numbers."""
    integer, fraction_bits, root_half = _FORMATS[x.dtype]
    bits = p.bitcast(x, dtype=integer)
    exponent = (bits - root_half) >> fraction_bits
    # Scaling by a power of two is exact and, unlike editing the bits, has a derivative.
    one = (1 << (8 * x.dtype.itemsize - 2)) - (1 << fraction_bits)
    mantissa = x * p.bitcast(one - (exponent << fraction_bits), dtype=x.dtype)
    # log(m) = 2 atanh(s), whose series gains five bits a term for m between sqrt(1/2) and sqrt(2).
    s = (mantissa - 1) / (mantissa + 1)
    series = [2 / (2 * n + 1) for n in reversed(range(fraction_bits // 5 + 1))]
    return p.cast(exponent, x.dtype) * _LN_2 + s * polynomial(series, s * s)


def normal_quantile(offset: Tensor, tail: Tensor) -> Tensor:
    """The normal value with probability `0.5 + offset` below it.

    `tail` is `0.5 - abs(offset)`, given apart so that it keeps its precision. In float32 it must
    be above 1e-11.
    """
    centre, near, *far = _DOUBLE if offset.dtype == dtypes.float64 else _SINGLE
    depth = p.sqrt(-log(tail))
    size = _ratio(near, depth - 1.6)
    if far:
        size = p.select(depth > 5, _ratio(far[0], depth - 5), size)
    central = offset * _ratio(centre, 0.180625 - offset * offset)
    return p.select(tail >= 0.075, central, p.select(offset < 0, -size, size))


def normal_cdf(z: Tensor) -> Tensor:
    """The probability below `z`, in float64, with a small relative error far into the left tail."""
    # The midpoint rule with step 1/2 on an integral for erfc, plus the residue at its pole.
    # It needs no second formula for small or large arguments.
    x = minimum(p.select(z > 0, z, -z), 40) * math.sqrt(0.5)
    square = x * x
    nodes = [(2 * n + 1) / 4 for n in range(len(_NODE_WEIGHTS))]
    terms = [w / (square + node * node) for node, w in zip(nodes, _NODE_WEIGHTS, strict=True)]
    decay = exp(-4 * math.pi * x)
    residue = where(x < 2 * math.pi, decay / (1 + decay), 0)
    tail = x * exp(-square) * sum(reversed(terms[:-1]), terms[-1]) / (2 * math.pi) + residue
    return p.select(z > 0, 1 - tail, tail)


def exp(x: Tensor) -> Tensor:
    """The exponential of float64 numbers up to 709. It stops falling at `LEAST_EXPONENT`."""
    x = maximum(x, LEAST_EXPONENT)
    twos = p.round_(x / _LN_2)
    rest = x - twos * _LN_2_HIGH - twos * _LN_2_LOW
    scale = p.bitcast((p.cast(twos, dtypes.int64) + 1023) << 52, dtype=dtypes.float64)
    return scale * polynomial([1 / math.factorial(n) for n in reversed(range(14))], rest)


def _ratio(ratio: _Ratio, x: Tensor) -> Tensor:
    return polynomial(ratio[0], x) / polynomial(ratio[1], x)
