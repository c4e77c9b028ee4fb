"""Dynamic loss scaling (Micikevicius and others, 2018), which keeps float16 gradients in range.

The loss is multiplied by a power of two before it is differentiated. A step whose gradients
overflow is dropped and halves the scale; a long run of good steps doubles it.
"""

import functools
import math
import operator
from typing import TypeAlias

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.conversion import to_tensor
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree

LossScale: TypeAlias = dict[str, Tensor]

_FIRST_SCALE = float(1 << 15)
_LEAST_SCALE = 1.0
_GREATEST_SCALE = float(1 << 24)
_STEPS_TO_DOUBLE = 2000


def initial() -> LossScale:
    """The scale at the start of training."""
    return {"scale": to_tensor(_FIRST_SCALE), "good_steps": to_tensor(0, dtypes.int32)}


def unscaled(gradients: Tree, state: LossScale) -> tuple[Tree, Tensor]:
    """The true gradients, in float32 or wider, and whether all of them are finite."""
    inverse = 1 / state["scale"]  # Exact, for a power of two.
    true = tree.map(lambda gradient: gradient * inverse, gradients)
    checks = (ops.all(ops.isfinite(gradient)) for gradient in tree.leaves(true))
    return true, functools.reduce(operator.and_, checks, to_tensor(True))


def adjusted(state: LossScale, finite: Tensor) -> LossScale:
    """The scale for the next step."""
    scale, good_steps = state["scale"], state["good_steps"] + 1
    doubles = good_steps >= _STEPS_TO_DOUBLE
    grown = ops.where(doubles, ops.minimum(scale * 2, _GREATEST_SCALE), scale)
    return {
        "scale": ops.where(finite, grown, ops.maximum(scale / 2, _LEAST_SCALE)),
        "good_steps": ops.where(finite & ~doubles, good_steps, 0),
    }


def is_stuck(old: LossScale, new: LossScale) -> Tensor:
    """Whether a step overflowed at the least scale, just after another had overflowed."""
    return (old["scale"] == _LEAST_SCALE) & (old["good_steps"] == 0) & (new["good_steps"] == 0)


def dropped_all(state: LossScale, steps: int) -> bool:
    """Whether each of the first `steps` overflowed. Past the least scale, `is_stuck` tells."""
    return float(state["scale"]) == math.ldexp(_FIRST_SCALE, -steps)
