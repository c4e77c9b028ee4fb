"""Training: loops, their state, handlers, checkpoints and exact resume."""

from ranvier.train.files import load_state, save_state
from ranvier.train.guard import NonFiniteError
from ranvier.train.loop import Loop, evaluator, trainer
from ranvier.train.plotting import plot
from ranvier.train.state import State

__all__ = [
    "Loop",
    "NonFiniteError",
    "State",
    "evaluator",
    "load_state",
    "plot",
    "save_state",
    "trainer",
]
