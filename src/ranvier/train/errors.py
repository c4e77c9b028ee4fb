"""The error of a run that has gone wrong."""

from ranvier.core.errors import Error
from ranvier.train.state import State

WAY_ON = "To go on regardless, use loop.keep_going()."


class NonFiniteError(Error, FloatingPointError):
    """A loss, a weight or a figure became NaN or infinite. `state` is the last sound state."""

    state: State
