"""Users' own handlers, which are given a `State` and may give one back."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

from ranvier.core.errors import ArgumentError, DTypeError
from ranvier.train.handlers.base import Callback, Handler, Listener, RunContext
from ranvier.train.record import StateRecord
from ranvier.train.state import State, record_of, view_of


@dataclasses.dataclass(eq=False, repr=False)
class UserHandler(Handler):
    """A function given to `Loop.on`."""

    event: str
    function: Callable[[State], State | None]
    every: int
    once: int | None
    when: Callable[[State], object] | None

    @property
    def name(self) -> str:
        """What a later run, and a message, know it by."""
        return _name_of(self.function)

    def attach(self, run: RunContext) -> Iterable[Listener]:
        call: Callback = self._call
        if run.folder is not None:
            call = functools.partial(run.folder.own_handlers.call, self, call)
        return [Listener(self.event, call, self.every, self.once, built_in=False, name=self.name)]

    def _call(self, record: StateRecord) -> StateRecord | None:
        state = view_of(record)
        result = self.function(state) if self.when is None or self.when(state) else None
        if result is None:
            return None
        if not isinstance(result, State):
            raise DTypeError(
                "A handler must return None, state.replace(...), state.halt_epoch() or "
                f"state.halt(), but one returned {result!r}."
            )
        new = record_of(result)
        if (new.step, new.epoch, new.event) != (record.step, record.epoch, record.event):
            raise ArgumentError(
                f"A handler returned a state from another point of a run: {result}. To go back to "
                "earlier values, return state.replace(carry=earlier.carry)."
            )
        return new


def _name_of(call: Callable[..., object]) -> str:
    function = call.func if isinstance(call, functools.partial) else call
    name: str = getattr(function, "__qualname__", type(function).__qualname__)
    # Lambdas are told apart by the names that they use.
    return " ".join([name, *function.__code__.co_names]) if name.endswith("<lambda>") else name
