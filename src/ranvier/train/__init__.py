"""Training: loops, their state, handlers, checkpoints and exact resume."""

from ranvier.core import exports
from ranvier.train import state
from ranvier.train.checkpoints.files import load_state as load_state
from ranvier.train.checkpoints.files import save_state as save_state
from ranvier.train.errors import NonFiniteError as NonFiniteError
from ranvier.train.handlers.plotting import plot as plot
from ranvier.train.loop import Loop as Loop
from ranvier.train.loop import evaluator as evaluator
from ranvier.train.loop import trainer as trainer
from ranvier.train.state import State as State

exports.publish(globals(), pickled=[state.from_tree])
