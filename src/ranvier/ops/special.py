"""The gamma function's logarithm and its derivative, and the logarithms that likelihoods need.

Each is a formula of other operations, so it has derivatives of every order on every backend. Each
branch of a formula gets a harmless argument where it is not chosen, or its NaN would reach them.
"""

import math
from collections.abc import Sequence

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike
from ranvier.core.operators import where
from ranvier.core.promotion import align, to_inexact, widened
from ranvier.core.tensor import Tensor
from ranvier.ops.elementwise import isinf

HALF_LOG_TWO_PI = 0.9189385332046728

# From here on, the asymptotic series are exact in float64.
_FAR = 10
# The Bernoulli numbers B(2), B(4) and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
# digamma is zero at 1 plus the sum of these.
_ROOT_HIGH, _ROOT_LOW = 0.46163214496836236, -1.5522348162858677e-17

# fmt: off
# Taylor's series of lgamma(2 + z) / z: 1 less Euler's constant, then (-1)**k * (zeta(k) - 1) / k.
_AROUND_TWO = (
    0.42278433509846713, 0.3224670334241132, -0.0673523010531981, 0.020580808427784546,
    -0.007385551028673986, 0.0028905103307415234, -0.001192753911703261, 0.0005096695247430425,
    -0.00022315475845357939, 9.945751278180853e-05, -4.492623673813314e-05, 2.050721277567069e-05,
    -9.439488275268397e-06, 4.374866789907488e-06, -2.039215753801366e-06, 9.55141213040742e-07,
    -4.492469198764566e-07, 2.1207184805554665e-07, -1.0043224823968099e-07, 4.7698101693639804e-08,
    -2.2711094608943164e-08, 1.0838659214896955e-08, -5.183475041970047e-09, 2.4836745438024785e-09,
    -1.1921401405860912e-09, 5.731367241678862e-10, -2.7595228851242334e-10,
)
# That of (digamma(r + w) - digamma(r)) / w, where r is the root plus 1: (-1)**k * zeta(k + 2, r).
_PAST_ROOT = (
    0.49958821066342546, -0.12251567278862602, 0.03939709733579885, -0.014039965293930434,
    0.00526559187211755, -0.0020324818225491725, 0.0007983109588290198, -0.0003170368244016943,
    0.0001268167281965579, -5.097190255450742e-05, 2.055414125395239e-05, -8.306859775003972e-06,
    3.3623594458438883e-06, -1.3624395717959079e-06, 5.524792977920754e-07, -2.241523416103308e-07,
    9.097694978453553e-08, -3.6934557862649377e-08, 1.499735247478639e-08, -6.090500964947203e-09,
    2.473612210913063e-09, -1.0047053252261424e-09, 4.08099443984292e-10, -1.6577065288159067e-10,
    6.733788627268473e-11,
)
# fmt: on


def lgamma(x: TensorLike, /) -> Tensor:
    """`log(abs(gamma(x)))`, which is SciPy's `gammaln`. It is inf at 0, -1, -2 and both infinities.

    >>> print(f"{rv.exp(rv.lgamma(5)):.4g}")
    24
    """
    x, dtype = _in_double("lgamma", x)
    is_infinite, is_mirrored = isinf(x), x < -0.5
    size = where(is_infinite, 1, where(is_mirrored, -x, x))
    is_far = size >= _FAR

    # gamma(x + 1) = x gamma(x) leads to within a half of 2.
    near = where(is_far, 2, size)
    whole = p.round_(near)
    factors = where(whole < 2, abs(near), 1) * where(whole < 1, near + 1, 1)
    for step in range(1, _FAR - 1):
        factors = factors * where(whole >= step + 2, near - step, 1)
    logarithm = p.log(where(is_far, size, factors))
    z = near - whole
    shifted = z * polynomial(_AROUND_TWO[::-1], z) + where(whole < 2, -logarithm, logarithm)

    far = where(is_far, size, _FAR)
    stirling = (far - 0.5) * (where(is_far, logarithm, 0) - 1) + (
        stirling_remainder(far) + (HALF_LOG_TWO_PI - 0.5)
    )
    direct = where(is_far, stirling, shifted)

    left = where(is_mirrored & ~is_infinite, x, -0.5)
    sine = p.sin(math.pi * (left - p.round_(left)))
    mirrored = where(sine == 0, math.inf, -p.log(abs(left * sine) / math.pi) - direct)
    endless = where(is_infinite, x, 0)
    return p.cast(
        where(is_infinite, endless * endless, where(is_mirrored, mirrored, direct)), dtype
    )


def digamma(x: TensorLike, /) -> Tensor:
    """The derivative of `lgamma`. As in SciPy, it is -inf at 0 and NaN at negative integers.

    >>> print(f"{rv.digamma(1):.4f}")
    -0.5772
    """
    x, dtype = _in_double("digamma", x)
    is_mirrored = x < 0
    size = where(is_mirrored, 1 - x, x)
    is_far = size >= _FAR

    # digamma(x + 1) = digamma(x) + 1 / x leads to between 1 and 2, where the root is a factor.
    near = where(is_far, 1, size)
    whole = p.floor(near)
    fraction = near - whole
    w = fraction - _ROOT_HIGH - _ROOT_LOW
    shifted = w * (polynomial(_PAST_ROOT[::-1], w) + 1 / (1 + _ROOT_HIGH) / (1 + fraction))
    for step in reversed(range(1, _FAR - 1)):
        shifted = shifted + where(whole > step, 1 / (fraction + step), 0)
    shifted = shifted - where(whole < 1, 1 / near, 0)

    far = where(is_far, size, _FAR)
    inverse = 1 / far
    series = [number / (2 * k) for k, number in enumerate(_BERNOULLI, 1)]
    tail = inverse * (0.5 + inverse * polynomial(series[::-1], inverse * inverse))
    direct = where(is_far, p.log(far) - tail, shifted)

    left = where(is_mirrored, x, -0.5)
    tangent = p.tan(math.pi * (left - p.round_(left)))
    mirrored = where(tangent == 0, math.nan, direct - math.pi / tangent)
    return p.cast(where(is_mirrored, mirrored, direct), dtype)


def xlogy(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`x * log(y)`, but 0 where `x` is 0 and `y` is not NaN.

    Where that takes the place of NaN, as at `(0, 0)`, the gradient is 0 too. JAX's is not finite.

    >>> rv.xlogy([0, 2], [0, 1]).tolist()
    [0.0, 0.0]
    """
    first, second = align(x, y, inexact=True)
    dtypes.require("xlogy", first.dtype, "f")
    x, y = widened(first), widened(second)
    is_void = (x == 0) & ((y <= 0) | isinf(y))
    return p.cast(x * p.log(where(is_void, 1, y)), first.dtype)


def logit(x: TensorLike, /) -> Tensor:
    """`log(x / (1 - x))`, the inverse of `sigmoid`. It is NaN outside 0 to 1.

    >>> rv.logit([0, 0.5, 1]).tolist()
    [-inf, 0.0, inf]
    """
    x = to_inexact(x)
    dtypes.require("logit", x.dtype, "f")
    wide = widened(x)
    # From a quarter on, 2x - 1 is exact, and so the result keeps its digits around a half.
    is_low = wide < 0.25
    low, high = where(is_low, wide, 0.25), where(is_low, 0.25, wide)
    return p.cast(where(is_low, p.log(low) - p.log1p(-low), 2 * p.atanh(2 * high - 1)), x.dtype)


def stirling_remainder(x: Tensor, terms: int = len(_BERNOULLI)) -> Tensor:
    """What `lgamma(x)` has beyond `(x - 1/2) log(x) - x + log(2π) / 2`, for large `x`."""
    series = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI[:terms], 1)]
    inverse = 1 / x
    return inverse * polynomial(series[::-1], inverse * inverse)


def polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """The polynomial at `x`. Its two or more `coefficients` go from the highest power down."""
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _in_double(name: str, value: TensorLike) -> tuple[Tensor, dtypes.DType]:
    """The argument as float64, where cancellation costs no narrower type a digit, and its dtype."""
    x = to_inexact(value)
    dtypes.require(name, x.dtype, "f")
    return p.cast(x, dtypes.float64), x.dtype
