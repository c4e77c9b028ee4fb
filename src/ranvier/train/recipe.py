"""The inputs of a run: what its loop is made of, and the arguments it was given."""

from typing import Any, NamedTuple

from ranvier.train.events import Handler
from ranvier.train.feeds.base import Source
from ranvier.train.state import State
from ranvier.train.step.traced import StepDefinition
from ranvier.train.strategies.single import Strategy

#: The name of a run's own source. That of a validation pass is "{name} data".
TRAINING = "data"


class Recipe(NamedTuple):
    """What a loop is made of."""

    definition: StepDefinition
    handlers: tuple[Handler, ...] = ()
    #: The state given to `from_state`.
    origin: State | None = None
    #: The figures given to `stop_on_non_finite`.
    monitors: tuple[str, ...] = ()
    keeps_going: bool = False
    strategy: Strategy = Strategy()


class Options(NamedTuple):
    """The arguments of one run."""

    batches: Source
    weights: Any
    epochs: int | None = 1
    iterations: int | None = None
    resume: bool = False
    overwrite: bool = False
    progress: bool = False
