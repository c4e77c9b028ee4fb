"""The exponential of a matrix, from products alone, so that it keeps its bits on any CPU."""

import math

from ranvier import transforms
from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.arguments import whole_number
from ranvier.core.conversion import TensorLike
from ranvier.core.operators import where
from ranvier.core.primitives import matrices
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.ops import reductions
from ranvier.ops.creation import arange
from ranvier.ops.elementwise import ceil, maximum

# Taylor's series is summed in blocks of four terms. Twenty are exact in float64 up to a norm of 1.
_BLOCKS = 5


def expm(x: TensorLike, /, *, max_squarings: int = 40) -> Tensor:
    """The exponential of each matrix of `(..., n, n)`, computed in double precision.

    A matrix is halved until it is small, and the result squared as often. As in JAX, one that needs
    more than `max_squarings` gives NaN. By default that takes a norm above 1e12.

    >>> rv.linalg.expm([[0.0, 2.0], [0.0, 0.0]]).tolist()
    [[1.0, 2.0], [0.0, 1.0]]
    """
    x, limit = to_full_precision(x), whole_number("max_squarings", max_squarings, least=0)
    matrices.require_matrices("expm", x, square=True)
    if not x.size:
        return x
    a = p.cast(x, dtypes.doubled(x.dtype))
    square = a @ a
    powers = [a, square, square @ a, square @ square]
    # Al-Mohy and Higham (2009): these roots bound the series' tail as the norm does. They can be
    # far smaller, and each needless squaring costs a bit.
    reach = maximum(p.cbrt(_norm(powers[2])), p.sqrt(p.sqrt(_norm(powers[3]))))
    needed = ceil(p.log2(maximum(reach, 1)))
    is_possible = needed <= limit
    halvings = p.cast(where(is_possible, needed, 0), dtypes.int64)
    scale = p.bitcast((1023 - halvings) << 52, dtype=dtypes.float64)
    for degree in range(len(powers)):
        powers[degree:] = [power * scale for power in powers[degree:]]

    def square_once(result: Tensor, step: Tensor) -> tuple[Tensor, None]:
        is_due = step < halvings

        def squared(result: Tensor) -> Tensor:
            factor = where(is_due, result, 0)  # The others could overflow, and spoil a gradient.
            return where(is_due, factor @ factor, result)

        return transforms.cond(reductions.any(is_due), squared, lambda same: same, result), None

    result = transforms.scan(square_once, _series(powers), arange(limit))[0]
    return p.cast(where(is_possible, result, math.nan), x.dtype)


def _norm(a: Tensor) -> Tensor:
    columns = reductions.sum(abs(p.stop_gradient(a)), -2, keepdims=True)
    return reductions.max(columns, -1, keepdims=True)


def _series(powers: list[Tensor]) -> Tensor:
    """Taylor's series from the first four powers, by Horner's rule in the fourth."""
    *lower, fourth = matrices.identity_like(powers[0]), *powers

    def block(number: int) -> Tensor:
        terms = [power / math.factorial(k) for k, power in enumerate(lower, 4 * number)]
        return sum(reversed(terms[:-1]), terms[-1])

    total = block(_BLOCKS - 1)
    for number in reversed(range(_BLOCKS - 1)):
        total = total @ fourth + block(number)
    return total
