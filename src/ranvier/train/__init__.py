"""Training: loops, their state, handlers, checkpoints and exact resume."""

import importlib
from typing import TYPE_CHECKING, Any

from ranvier.train.guard import NonFiniteError
from ranvier.train.loop import Loop, evaluator, trainer
from ranvier.train.state import State

if TYPE_CHECKING:
    from ranvier.train.files import load_state, save_state
    from ranvier.train.plotting import plot

_LAZY = {"load_state": "files", "plot": "plotting", "save_state": "files"}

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


def __getattr__(name: str) -> Any:
    """Import what deals with files and plots on first use, so that a plain run starts sooner."""
    if name not in _LAZY:
        raise AttributeError(f"module 'ranvier.train' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ranvier.train.{_LAZY[name]}"), name)
