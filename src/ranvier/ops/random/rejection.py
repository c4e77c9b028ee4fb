"""Sampling by rejection, for all elements at once."""

from collections.abc import Callable

from ranvier import transforms
from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.operators import where
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.ops import reductions
from ranvier.ops.random.keys import split


def first_accepted(
    key: Tensor, propose: Callable[[Tensor], tuple[Tensor, Tensor]], spec: Spec
) -> Tensor:
    """Each element's first candidate that passes. `propose(key)` gives candidates and verdicts.

    An element's result owes nothing to how many rounds the others take.
    """

    def attempt(carry: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        key, values, is_done = carry
        later, now = split(key)
        candidates, passes = propose(now)
        return later, where(is_done, values, candidates), is_done | passes

    start = key, p.filled(0, spec), p.filled(False, spec.with_dtype(dtypes.bool_))
    values: Tensor = transforms.while_loop(lambda c: ~reductions.all(c[2]), attempt, start)[1]
    return values
