"""What the lowering rules have in common."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from ranvier.core import dtypes

Array: TypeAlias = jax.Array

# Takes a primitive's operands and parameters. Gives an array, or a list of them.
Rule: TypeAlias = Callable[..., Any]


def widened(rule: Rule) -> Rule:
    """`rule`, computing half types in float32 and rounding once at the end."""

    @functools.wraps(rule)
    def lower(*operands: Array, **params: Any) -> Any:
        dtype = operands[0].dtype
        if not dtypes.is_half(dtype):
            return rule(*operands, **params)
        wide = [x.astype(dtypes.float32) if x.dtype == dtype else x for x in operands]
        return rule(*wide, **params).astype(dtype)

    return lower
