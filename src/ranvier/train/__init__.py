"""Training: loops, their state, handlers, checkpoints and exact resume."""

from typing import TYPE_CHECKING

from ranvier.core.lazy import on_first_use
from ranvier.train.errors import NonFiniteError
from ranvier.train.loop import Loop, evaluator, trainer
from ranvier.train.state import State

if TYPE_CHECKING:
    from ranvier.train.files import load_state, save_state
    from ranvier.train.plotting import plot

_LAZY = {"files": ("load_state", "save_state"), "plotting": ("plot",)}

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

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.
    __getattr__, __dir__ = on_first_use(globals(), _LAZY)
