"""Random numbers, as pure functions of a key.

A key gives the same bits on any CPU, jitted or not: these functions use only integer operations,
`+ - * /` and square roots.
"""

from typing import TYPE_CHECKING

from ranvier.core.lazy import on_first_use
from ranvier.ops.random.continuous import (
    exponential,
    gumbel,
    multivariate_normal,
    normal,
    truncated_normal,
    uniform,
)
from ranvier.ops.random.keys import bits, fold_in, key, split

if TYPE_CHECKING:
    from ranvier.ops.random.discrete import bernoulli, categorical, choice, permutation, randint

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "choice",
    "exponential",
    "fold_in",
    "gumbel",
    "key",
    "multivariate_normal",
    "normal",
    "permutation",
    "randint",
    "split",
    "truncated_normal",
    "uniform",
]

_LAZY = {
    "discrete": ("bernoulli", "categorical", "choice", "permutation", "randint"),
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.
    __getattr__, __dir__ = on_first_use(globals(), _LAZY)
