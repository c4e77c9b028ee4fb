"""Events, the listeners that wait for them, and the base of the built-in handlers."""

from __future__ import annotations

import abc
import enum
import functools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from ranvier.train.run.runner import Run
    from ranvier.train.state import State

EVENTS = (
    "started",
    "epoch_started",
    "iteration_started",
    "iteration_completed",
    "epoch_completed",
    "epoch_halted",
    "halted",
    "completed",
)
EPOCH_ENDS = ("epoch_completed", "epoch_halted")

# Fires first in every call of `run`, resumed or not. Only built-in handlers can listen to it.
OPENED = "opened"

NEVER = sys.maxsize

Callback: TypeAlias = "Callable[[State], State | None]"


class Listener(NamedTuple):
    """A function to call at some occurrences of an event. Occurrences count from 1."""

    event: str
    call: Callback
    every: int = 1
    once: int | None = None
    when: Callable[[State], object] | None = None
    built_in: bool = True
    #: What a later run knows it by, if it may change the state in the order of chaining.
    name: str = ""

    def next_due(self, after: int) -> int:
        """The first occurrence later than `after` that the counting filters let through."""
        if self.once is not None:
            return self.once if self.once > after else NEVER
        return after + self.every - after % self.every


def occurrence(event: str, state: State) -> int:
    """Which occurrence of `event` this is. It follows from the state, so it survives a resume."""
    if event == "iteration_completed":
        return state.step
    if event == "iteration_started":
        return state.step + 1
    if event == "epoch_started":
        return state.epoch + 1
    return state.epoch if event in EPOCH_ENDS else 1


def at_epoch_end(call: Callback, every: int = 1) -> list[Listener]:
    """Listeners that call `call` when an epoch ends, whether it was completed or halted."""
    return [Listener(event, call, every) for event in EPOCH_ENDS]


class Rank(enum.IntEnum):
    """The order in which handlers run. Those of one rank run in the order they were chained."""

    VALIDATION = enum.auto()
    ORDINARY = enum.auto()
    CHECKPOINT = enum.auto()
    REPORT = enum.auto()  # Last, so that a log never has an epoch that a resume would lack.


class Handler(abc.ABC):
    """Something attached to a loop. It is immutable: what it must remember goes in the state."""

    rank = Rank.ORDINARY

    @property
    def memory_key(self) -> str | None:
        """The key of `state.memory` that this handler owns, if any."""
        return None

    @abc.abstractmethod
    def attach(self, run: Run) -> Iterable[Listener]:
        """The listeners for one run. Whatever they hold open goes on `run.resources`."""


class UserHandler(Handler):
    """A function given to `Loop.on`."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def attach(self, run: Run) -> Iterable[Listener]:
        return [self._listener._replace(name=_name_of(self._listener.call))]


def _name_of(call: Callback) -> str:
    function = call.func if isinstance(call, functools.partial) else call
    name: str = getattr(function, "__qualname__", type(function).__qualname__)
    # Lambdas are told apart by the names that they use.
    return " ".join([name, *function.__code__.co_names]) if name.endswith("<lambda>") else name
