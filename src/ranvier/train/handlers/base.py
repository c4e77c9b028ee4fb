"""What every handler is: something that gives a run listeners for its events."""

import abc
import contextlib
import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, TypeAlias

from ranvier.data.matching import Matcher
from ranvier.train.checkpoints.folder import Folder
from ranvier.train.events import EPOCH_ENDS, NEVER
from ranvier.train.feeds.base import Feed, Source
from ranvier.train.interrupts import Interrupts
from ranvier.train.options import Options
from ranvier.train.placement import Placement
from ranvier.train.record import StateRecord
from ranvier.train.step.traced import StepDefinition

Callback: TypeAlias = Callable[[StateRecord], StateRecord | None]


class Listener(NamedTuple):
    """A function to call at some occurrences of an event. Occurrences count from 1."""

    event: str
    call: Callback
    every: int = 1
    once: int | None = None
    built_in: bool = True
    #: What a later run knows it by, if it may change the state in the order of chaining.
    name: str = ""

    def next_due(self, after: int) -> int:
        """The first occurrence later than `after` that the counting filters let through."""
        if self.once is not None:
            return self.once if self.once > after else NEVER
        return after + self.every - after % self.every


def at_epoch_end(call: Callback, every: int = 1) -> list[Listener]:
    """Listeners that call `call` when an epoch ends, whether it was completed or halted."""
    return [Listener(event, call, every) for event in EPOCH_ENDS]


class Rank(enum.IntEnum):
    """The order in which handlers run. Those of one rank run in the order they were chained."""

    VALIDATION = enum.auto()
    ORDINARY = enum.auto()
    CHECKPOINT = enum.auto()
    REPORT = enum.auto()  # Last, so that a log never has an epoch that a resume would lack.


class RunContext(Protocol):
    """What a handler may use of the run that it is attached to."""

    definition: StepDefinition
    options: Options
    placement: Placement
    interrupts: Interrupts
    resources: contextlib.ExitStack
    folder: Folder | None
    #: The figures known before any step is taken, and whether less or more is better.
    modes: dict[str, str | None]
    is_resumed: bool
    is_guarded: bool

    @property
    def state(self) -> StateRecord:
        """The latest state that is fit to go on from."""

    def is_over(self) -> bool:
        """Whether no step is left to take."""

    def is_sound(self, state: StateRecord) -> bool:
        """Whether a state that is being shown has finite weights."""

    def feed(self, name: str, source: Source, matcher: Matcher | None) -> Feed:
        """The feed of one of the run's sources."""


class Handler(abc.ABC):
    """Something attached to a loop. It is immutable: what it must remember goes in the state."""

    rank = Rank.ORDINARY

    @property
    def memory_key(self) -> str | None:
        """The key of `state.memory` that this handler owns, if any."""
        return None

    @abc.abstractmethod
    def attach(self, run: RunContext) -> Iterable[Listener]:
        """The listeners for one run. Whatever they hold open goes on `run.resources`."""
