"""Running averages that never hold or produce a subnormal number.

The moments of a dead unit decay for ever, and arithmetic on subnormals is tens of times slower. So
values are set to zero at floors that leave room for the products that follow. In float32 they are
4e-16 for what is squared, 5e-26 for a first moment and 3e-36 for a second.
"""

import math
from typing import Any

import numpy as np

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.errors import ArgumentError
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.optim.leaves import map_leaves


def squarable(x: Tensor) -> Tensor:
    """`x`, or 0 where a small multiple of its square could be subnormal."""
    return _zero_below(x, _least_exponent(x) // 2 + 12)


def first_moment(x: Tensor) -> Tensor:
    """`x`, or 0 where it could turn subnormal on its way to being an update."""
    return _zero_below(x, _least_exponent(x) * 2 // 3)


def second_moment(x: Tensor) -> Tensor:
    """`x`, which is not negative, or 0 where its next decay could be subnormal."""
    return ops.where(x < math.ldexp(1, _least_exponent(x) + 8), 0, x)


def mean_step(means: Tree, grads: Tree, decay: float) -> Tree:
    """The next running means of `grads`."""
    return map_leaves(
        lambda grad, mean: first_moment(ops.astype(mean, grad.dtype) * decay + grad * (1 - decay)),
        grads,
        means,
    )


def square_step(squares: Tree, grads: Tree, decay: float) -> Tree:
    """The next running means of the squares of `grads`, which must be `squarable`."""
    return map_leaves(
        lambda grad, square: second_moment(square * decay + grad * grad * (1 - decay)),
        grads,
        squares,
    )


def new_mass() -> Tensor:
    """The mass of a running mean that has seen nothing."""
    return ops.zeros((), dtype=dtypes.float64)


def mass_step(mass: Tensor, decay: float) -> Tensor:
    """The next running mean of ones. Dividing by it removes a mean's bias toward its start at 0.

    It equals `1 - decay ** count`, but needs no power, cancels nothing and never underflows.
    """
    return mass * decay + (1 - decay)


def filled_like(params: Tree, value: float = 0.0, dtype: Any = None) -> Tree:
    """A moment for each parameter."""
    return tree.map(lambda param: ops.full_like(param, value, dtype=dtype), params)


def stored(moments: Tree, dtype: Any) -> Tree:
    """`moments` in the dtype in which the user keeps them, if any."""
    return moments if dtype is None else tree.map(lambda x: ops.astype(x, dtype), moments)


def storage_dtype(name: str, dtype: Any, decay: float) -> dtypes.DType | None:
    """The checked value of an option such as `mu_dtype`, for an average that decays by `decay`."""
    if dtype is None:
        return None
    dtypes.require(name, found := dtypes.as_dtype(dtype), "f")
    # A step moves an average by `1 - decay` of its distance from the gradient. It stalls where that
    # rounds away, and these are the decays at which it can stall a tenth short.
    slowest = {"bfloat16": 0.96, "float16": 0.995}.get(found.name, math.inf)
    if decay > slowest:
        raise ArgumentError(
            f"{name}={found} is too coarse for a decay of {decay}: the average would stop moving. "
            f"Leave {name} out, or use a decay of at most {slowest}."
        )
    return found


def nonzero_eps(eps: float, x: Tensor) -> float:
    """`eps` for adding to the root `x`, or a tiny number for 0, so that 0 / 0 never arises."""
    return max(eps, math.ldexp(1, _least_exponent(x) // 2))


def _least_exponent(x: Tensor) -> int:
    return int(np.finfo(x.dtype).minexp)


def _zero_below(x: Tensor, exponent: int) -> Tensor:
    return ops.where(ops.abs(x) < math.ldexp(1, exponent), 0, x)
