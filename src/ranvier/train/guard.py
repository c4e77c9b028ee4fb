"""The guard against a loss that is NaN or infinite."""

import math
from collections.abc import Iterable

from ranvier.core.errors import Error, unknown_name
from ranvier.train.state import State


class NonFiniteError(Error, FloatingPointError):
    """A step made a figure NaN or infinite. `state` is the state just before that step."""

    state: State


def stayed_finite(names: Iterable[str], before: State, after: State) -> bool:
    """Whether these figures are finite after a call. If it took only one step, not so raises."""
    for name in names:
        if name not in after.metrics:
            raise unknown_name("figure to guard", name, after.metrics)
        if math.isfinite(after.metrics[name]):
            continue
        if after.step > before.step + 1:
            return False
        error = NonFiniteError(
            f"The {name} became {after.metrics[name]} at step {after.step}, which is step "
            f"{after.iteration} of epoch {after.epoch + 1}. Look for NaN in that batch, lower the "
            "learning rate, or clip the gradients. This exception's .state is the state just "
            "before the step."
        )
        error.state = before
        raise error
    return True
