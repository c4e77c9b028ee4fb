"""The exponential, and the functions that are ratios and sums of exponentials."""

from ranvier.backends.native.compiler.elementary import coefficients
from ranvier.backends.native.compiler.elementary.floats import (
    FORMATS,
    at_least,
    at_most,
    clamp,
    polynomial,
    power_of_two,
    scale,
    unless_tiny,
)
from ranvier.backends.native.compiler.elementary.pairs import (
    Pair,
    choose,
    exact_product,
    exact_sum,
    ordered_sum,
)
from ranvier.backends.native.compiler.ir import Value, copysign, fma, rint, select

# Beside 1, a term smaller by this many powers of two is lost in either format.
_NEGLIGIBLE = 64


def exp_parts(x: Value, low: Value | None = None) -> tuple[Pair, Value]:
    """A pair near 1 and a whole number `n`, whose product with `2 ** n` is `e ** (x + low)`."""
    excess, n = _excess(x, low)
    total = ordered_sum(x.like(1), excess.high)
    return ordered_sum(total.high, total.low + excess.low), n


def exp(x: Value) -> Value:
    """`e ** x`."""
    near, n = exp_parts(x)
    return scale(near.high, n)


def expm1(x: Value) -> Value:
    """`e ** x - 1`."""
    near, n = _expm1_parts(x)
    return copysign(scale(near.high, n), x)


def sigmoid(x: Value) -> Value:
    """`1 / (1 + e ** -x)`, from an exponential that cannot overflow."""
    near, n = exp_parts(-abs(x))
    total = near.scaled(power_of_two(at_least(n, -_NEGLIGIBLE))) + 1
    ratio = choose(x < 0, near, Pair.of(x.like(1))) / total
    return scale(ratio.rounded(), select(x < 0, n, 0))


def tanh(x: Value) -> Value:
    """`m / (m + 2)` for `m = expm1(2 * x)`, in which nothing cancels."""
    near, n = _expm1_parts(at_most(abs(x), 20) * 2)
    growth = near.scaled(power_of_two(n))
    return unless_tiny(x, copysign((growth / (growth + 2)).rounded(), x))


def sinh(x: Value) -> Value:
    """`(e ** x - e ** -x) / 2`."""
    return unless_tiny(x, copysign(_half_sum(abs(x), -1), x))


def cosh(x: Value) -> Value:
    """`(e ** x + e ** -x) / 2`."""
    return _half_sum(abs(x), 1)


def _excess(x: Value, low: Value | None) -> tuple[Pair, Value]:
    """`e ** (x + low) / 2 ** n - 1`, and the whole number `n` that makes it smallest."""
    ln_2, ln_2_rest = coefficients.LN_2[x.dtype]
    limit = FORMATS[x.dtype].bias  # Past every finite, nonzero result, but within `scale`'s reach.
    inside = clamp(x, -limit, limit)
    n = rint(inside * coefficients.LOG2_E[x.dtype][0])
    rest = n * -ln_2_rest if low is None else fma(n, -ln_2_rest, select(inside == x, low, 0))
    reduced = exact_sum(fma(n, -ln_2, inside), rest)
    r = reduced.high
    half_square = exact_product(r, r * 0.5)
    cubic = half_square.high * (r + r)
    small = fma(reduced.low, r, reduced.low) + half_square.low
    head = ordered_sum(r, half_square.high)
    tail = fma(cubic, polynomial(r, coefficients.EXP[x.dtype]), small + head.low)
    return ordered_sum(head.high, tail), n


def _expm1_parts(x: Value) -> tuple[Pair, Value]:
    excess, n = _excess(at_least(x, -_NEGLIGIBLE), None)
    return exact_sum(-power_of_two(-at_most(n, _NEGLIGIBLE)), 1) + excess, n


def _half_sum(size: Value, sign: int) -> Value:
    """`(e ** size + sign * e ** -size) / 2`, which may be finite where the exponential is not."""
    near, n = exp_parts(size)
    weight = power_of_two(at_least(n * -2, -_NEGLIGIBLE)) * sign
    return scale((near + Pair.of(weight) / near).high, n - 1)
