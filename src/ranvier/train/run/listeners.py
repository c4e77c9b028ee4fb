"""The listeners of one run: which are due, and what becomes of the states that they return."""

import operator
from collections.abc import Callable, Iterable

from ranvier.train import carry as carries
from ranvier.train.events import EPOCH_ENDS, EVENTS, NEVER, OPENED
from ranvier.train.handlers.base import Handler, Listener, RunContext
from ranvier.train.interrupts import Interrupts
from ranvier.train.placement import Placement
from ranvier.train.record import StateRecord
from ranvier.train.run import pending


class Listeners:
    """The listeners of each event, in the order in which they run."""

    def __init__(
        self,
        placement: Placement,
        interrupts: Interrupts,
        check_carry: Callable[[StateRecord, StateRecord], None],
    ) -> None:
        """`check_carry(new, old)` raises if a listener has spoilt the carry."""
        self.of: dict[str, list[Listener]] = {event: [] for event in (OPENED, *EVENTS)}
        #: How often a listener has changed the carry.
        self.changes = 0
        self._placement = placement
        self._interrupts = interrupts
        self._check_carry = check_carry
        self._memory_keys: list[str] = []

    def attach(self, handlers: Iterable[Handler], run: RunContext) -> None:
        """Take the listeners that `handlers` have for `run`."""
        # Listeners refer back to the run. Letting go of them frees its data with no collector.
        run.resources.callback(self.of.clear)
        for handler in sorted(handlers, key=lambda handler: handler.rank):
            if key := handler.memory_key:
                self._memory_keys.append(key)
            for listener in handler.attach(run):
                self.of[listener.event].append(listener)
        for event in set(EVENTS) - {"halted", "completed"}:  # Those two end every run anyway.
            self.of[event] = pending.marking(self.of[event])

    def fire(
        self, event: str, state: StateRecord, only: list[Listener] | None = None
    ) -> StateRecord:
        """The state after the listeners that are due. They may assign to its memory."""
        number = _occurrence(event, state)
        for listener in self.of[event] if only is None else only:
            if number % listener.every or listener.once not in (None, number):
                continue
            try:
                result = listener.call(state)
            except (KeyboardInterrupt, SystemExit) as interrupt:
                if listener.built_in:
                    raise
                self._interrupts.defer(interrupt)  # The event's other handlers still run.
                continue
            if result is not None and result is not state:
                state = self._accepted(result, state)
        return state

    def epochs_unwatched(self, state: StateRecord, length: int) -> int:
        """How many epochs of `length` steps can follow `state` with nothing due on the way."""
        epochs = [NEVER]
        for event in ("iteration_started", "iteration_completed"):
            epochs += [(x.next_due(state.step) - state.step - 1) // length for x in self.of[event]]
        epochs += [x.next_due(state.epoch) - state.epoch - 1 for x in self.of["epoch_started"]]
        epochs += [x.next_due(state.epoch) - state.epoch for x in self.of["epoch_completed"]]
        return min(epochs)

    def fire_pending(self, state: StateRecord) -> StateRecord:
        """The state after the listeners that had yet to see it when it was kept."""
        left = pending.among(self.of[state.event], state.pending)
        return self.fire(state.event, state.at(state.event)._replace(pending=()), left)

    def _accepted(self, new: StateRecord, old: StateRecord) -> StateRecord:
        """What a listener returned, checked and made ready for the next step."""
        if new.leaves is not old.leaves:
            complaint = (
                "A handler cannot change the shapes or dtypes in the carry, nor what is frozen. "
                "End this run, and start another on the new weights."
            )
            carries.check_fit((new.leaves, new.structure), (old.leaves, old.structure), complaint)
            self._check_carry(new, old)
            self.changes += any(map(operator.is_not, new.leaves, old.leaves))
            # The old structure has the names of the columns, which the new weights may lack.
            new = new._replace(leaves=self._placement.resident(new.leaves), structure=old.structure)
        for key in self._memory_keys:
            if key in old.memory and key not in new.memory:
                new = new.remembering(key, old.memory[key])
        return new


def _occurrence(event: str, state: StateRecord) -> int:
    """Which occurrence of `event` this is. It follows from the state, so it survives a resume."""
    if event == "iteration_completed":
        return state.step
    if event == "iteration_started":
        return state.step + 1
    if event == "epoch_started":
        return state.epoch + 1
    return state.epoch if event in EPOCH_ENDS else 1
