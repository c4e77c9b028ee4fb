"""A step along a line that meets the strong Wolfe conditions (Nocedal and Wright, chapter 3)."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ranvier import ops, transforms
from ranvier.core import dtypes, tree
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree

# The share of the first slope's promise that a step must keep, and how much slope may be left.
_DECREASE, _CURVATURE = 1e-4, 0.9


class Trial(NamedTuple):
    """A step's length, and the value and the slope at its end, as float64 scalars."""

    length: Tensor
    value: Tensor
    slope: Tensor


class _Search(NamedTuple):
    best: Trial
    gradient: Tensor
    #: A step that meets the conditions lies between this and `best`. Its length starts infinite.
    bound: Trial
    next_length: Tensor
    tries: Tensor
    is_done: Tensor


def search(
    evaluate: Callable[[Tensor], tuple[Trial, Tensor]],
    start: Trial,
    gradient: Tensor,
    first_length: Tensor,
    most_tries: int,
) -> tuple[Trial, Tensor]:
    """The trial that was accepted and its gradient, or else the lowest, which may be `start`.

    `evaluate(length)` gives such a pair. A step whose value or slope is not finite was too long.
    """
    rounding = 8 * ops.finfo(gradient.dtype).eps * abs(start.value)

    def attempt(state: _Search) -> _Search:
        (trial, gradient), best, bound = evaluate(state.next_length), state.best, state.bound
        promised = start.value + _DECREASE * trial.length * start.slope
        has_fallen = (trial.value <= promised) & (trial.value < best.value)
        # Close to a minimum, values differ only by rounding and slopes must decide (Hager and
        # Zhang, 2005).
        is_level = abs(trial.value - best.value) <= rounding
        is_flat = abs(trial.slope) <= -_CURVATURE * start.slope
        has_fallen |= is_level & (is_flat | (ops.isinf(bound.length) & (trial.slope < 0)))
        is_better = has_fallen & ops.isfinite(trial.value) & ops.isfinite(trial.slope)
        has_passed = trial.slope * ops.sign(bound.length - best.length) >= 0
        bound = choose(is_better, choose(has_passed, best, bound), trial)
        best, gradient = choose(is_better, (trial, gradient), (best, state.gradient))
        length = ops.where(ops.isinf(bound.length), 4 * trial.length, _lowest_between(best, bound))
        return _Search(best, gradient, bound, length, state.tries + 1, is_better & is_flat)

    unbounded = start._replace(length=ops.full_like(start.length, math.inf))
    tries = ops.zeros((), dtypes.int64)
    first = _Search(start, gradient, unbounded, first_length, tries, ~(start.slope < 0))
    last = transforms.while_loop(lambda s: ~s.is_done & (s.tries < most_tries), attempt, first)
    return last.best, last.gradient


def choose(condition: Tensor, first: Tree, second: Tree) -> Tree:
    """One of two trees, by a scalar."""
    return tree.map(lambda a, b: ops.where(condition, a, b), first, second)


def _lowest_between(best: Trial, bound: Trial) -> Tensor:
    """The minimum of the cubic through two trials, kept away from both."""
    width, rise = bound.length - best.length, bound.value - best.value
    near, far = best.slope * width, bound.slope * width
    square, cube = 3 * rise - 2 * near - far, near + far - 2 * rise
    share = -near / (square + ops.sqrt(square * square - 3 * cube * near))
    return best.length + width * ops.where(share > 0, ops.clip(share, 0.05, 0.9), 0.25)
