"""The circular functions and their inverses."""

import math

from ranvier.backends.native.compiler.elementary import coefficients
from ranvier.backends.native.compiler.elementary.floats import (
    FORMATS,
    at_most,
    bits_of,
    is_sign_set,
    polynomial,
    times_sign,
    two_to,
)
from ranvier.backends.native.compiler.elementary.pairs import (
    Pair,
    choose,
    exact_product,
    exact_sum,
    ordered_sum,
)
from ranvier.backends.native.compiler.ir import (
    Value,
    Variable,
    any_lane,
    cast,
    copysign,
    fma,
    lookup,
    rint,
    select,
)
from ranvier.core.dtypes import float32, float64

# Up to here, three parts of pi / 2 leave full precision however much of the argument cancels.
_MODERATE = {float32: two_to(17), float64: two_to(40)}
# The words of 2 / pi that reach 128 bits below the point for the largest number of each format.
_WORDS = {float32: 5, float64: 22}


def sin(x: Value) -> Value:
    """The sine."""
    r, quadrant = _reduce(abs(x))
    return times_sign(_sine_in(quadrant, r), x)


def cos(x: Value) -> Value:
    """The cosine."""
    r, quadrant = _reduce(abs(x))
    return _sine_in(quadrant + 1, r)


def tan(x: Value) -> Value:
    """The tangent."""
    r, quadrant = _reduce(abs(x))
    sine, cosine, is_odd = _sine(r), _cosine(r), (quadrant & 1) != 0
    ratio = choose(is_odd, -cosine, sine) / choose(is_odd, sine, cosine)
    return times_sign(ratio.rounded(), x)


def asin(x: Value) -> Value:
    """The inverse sine."""
    return copysign(_angle(Pair.of(abs(x)), _other_leg(x)), x)


def acos(x: Value) -> Value:
    """The inverse cosine."""
    return _angle(_other_leg(x), Pair.of(abs(x)), is_leftward=x < 0)


def atan(x: Value) -> Value:
    """The inverse tangent."""
    size = at_most(abs(x), two_to(64))
    return copysign(_angle(Pair.of(size), Pair.of(x.like(1))), x)


def atan2(y: Value, x: Value) -> Value:
    """The angle of the point `(x, y)`, with the special cases of C99."""
    x, y = y.like(x), x.like(y)
    form = FORMATS[x.dtype]
    rise, run = abs(y), abs(x)
    larger = select(rise > run, rise, run)
    # Only the ratio matters. Scale it to where no sum overflows and no residual underflows.
    is_large = larger > two_to(form.bias // 2)
    factor = select(is_large, x.like(0.125), two_to(2 * form.fraction_bits))
    factor = select(larger == math.inf, 0, factor)
    rise, run = (select(side == math.inf, 1, side * factor) for side in (rise, run))
    run = select((y == 0) & (x == 0), 1, run)
    return copysign(_angle(Pair.of(rise), Pair.of(run), is_leftward=is_sign_set(x)), y)


def _reduce(x: Value) -> tuple[Pair, Value]:
    """For `x >= 0`, `r = x - n * pi / 2` within about `pi / 4` of zero, and the low bits of `n`."""
    first, second, third = coefficients.HALF_PI[x.dtype]
    rounder = FORMATS[x.dtype].rounder
    rounded = fma(x, 2 / math.pi, rounder)
    n = rounded - rounder
    middle = exact_product(n, -second)
    head = exact_sum(fma(n, -first, x), middle.high)
    r = ordered_sum(head.high, head.low + fma(n, -third, middle.low))

    results = [Variable(value) for value in (r.high, r.low, rounded)]
    is_huge = x > _MODERATE[x.dtype]
    with x.function.when(any_lane(is_huge), results):
        wide, turns = _reduce_huge(cast(x, float64), _WORDS[x.dtype])
        high = cast(wide.high, x.dtype)
        low = cast((wide.high - cast(high, float64)) + wide.low, x.dtype)
        for result, value in zip(results, (high, low, cast(turns, x.dtype) + rounder), strict=True):
            result.value = select(is_huge, value, result.value)
    high, low, rounded = (result.value for result in results)
    return Pair(high, low), bits_of(rounded)


def _reduce_huge(x: Value, words: int) -> tuple[Pair, Value]:
    """Payne and Hanek's reduction: `x * 2 / pi` modulo 4, a word of `2 / pi` at a time.

    Each exact product is cut at 2 ** -40 and 2 ** -80, so that the pieces add without rounding.
    Every lane takes every word, which is less code than finding the few that matter to it.
    """
    scaled = x * two_to(-200)  # The table is scaled up to keep its last words from underflowing.
    sums = [Variable(x.like(0)) for _ in range(3)]
    with x.function.loop(words, changing=sums) as index:
        word = lookup(coefficients.TWO_OVER_PI[:words], float64, x.function.index(index))
        product = exact_product(scaled, word)
        for term in (product.high, product.low):
            rest = fma(rint(term * 0.25), -4, term)
            for total, cut in zip(sums, (-40, -80), strict=False):
                rounder = FORMATS[float64].rounder * two_to(cut)
                piece = (rest + rounder) - rounder
                total.value, rest = total.value + piece, rest - piece
            sums[-1].value += rest
    coarse, fine, finest = (total.value for total in sums)
    turns = rint(coarse)
    fraction = exact_sum(coarse - turns, fine) + finest
    return fraction * Pair.constant(coefficients.HALF_PI[float64], x), turns


def _sine(r: Pair) -> Pair:
    square = r.high * r.high
    series = polynomial(square, coefficients.SIN[square.dtype])
    return ordered_sum(r.high, fma(square, fma(r.high, series, r.low * -0.5), r.low))


def _cosine(r: Pair) -> Pair:
    square = r * r
    z = square.high
    head = ordered_sum(z.like(1), z * -0.5)
    small = fma(square.low, -0.5, head.low)
    return ordered_sum(head.high, fma(z * z, polynomial(z, coefficients.COS[z.dtype]), small))


def _sine_in(quadrant: Value, r: Pair) -> Value:
    """`sin(r + quadrant * pi / 2)`."""
    y = select((quadrant & 1) != 0, _cosine(r).high, _sine(r).high)
    return select((quadrant & 2) != 0, -y, y)


def _other_leg(x: Value) -> Pair:
    """`sqrt(1 - x * x)`."""
    return (exact_product(x, -x) + 1).sqrt()


def _angle(rise: Pair, run: Pair, is_leftward: Value | None = None) -> Value:
    """The angle up to `rise` from `run`, which are not negative, or its supplement."""
    is_steep = rise.high > run.high
    short, long = choose(is_steep, run, rise), choose(is_steep, rise, run)
    # Past pi / 8, measure from the diagonal.
    is_diagonal = short.high > long.high * (math.sqrt(2) - 1)
    t = choose(is_diagonal, short - long, short) / choose(is_diagonal, short + long, long)
    square = t.high * t.high
    series = polynomial(square, coefficients.ATAN[square.dtype])
    offset = ordered_sum(t.high, fma(square, fma(t.high, series, -t.low), t.low))

    right_angles = select(is_diagonal, square.like(0.5), 0)
    right_angles, is_mirrored = select(is_steep, 1 - right_angles, right_angles), is_steep
    if is_leftward is not None:
        right_angles = select(is_leftward, 2 - right_angles, right_angles)
        is_mirrored = is_mirrored ^ is_leftward
    base = Pair.constant(coefficients.HALF_PI[square.dtype], square) * right_angles
    return (base + choose(is_mirrored, -offset, offset)).high
