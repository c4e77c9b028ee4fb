"""The steps of an epoch: how many go into each compiled call, and whose state is shown.

A state that nobody has been shown is written over by the next call. One that is to be shown, to a
handler or at an epoch's end, passes the guard first.
"""

import contextlib
from collections.abc import Sized

from ranvier.train.events import NEVER
from ranvier.train.feeds.base import Source
from ranvier.train.handlers.progress import Progress
from ranvier.train.options import Options
from ranvier.train.record import StateRecord
from ranvier.train.run.guard import Guard
from ranvier.train.run.listeners import Listeners
from ranvier.train.run.spill import is_large, spilled
from ranvier.train.step.stepper import Stepper


class Pacer:
    """Holds a run's state, and takes it through the batches of the stepper's feed."""

    def __init__(
        self,
        state: StateRecord,
        options: Options,
        stepper: Stepper,
        guard: Guard,
        listeners: Listeners,
    ) -> None:
        #: The latest state that is fit to go on from: every handler of its last event has run.
        self.state = state
        #: The most steps that an epoch may have, and the number that it is expected to have.
        self.most_steps = NEVER if options.iterations is None else options.iterations
        self.epoch_length = min(self.most_steps, _length(options.batches))
        self._stepper = stepper
        self._guard = guard
        self._listeners = listeners
        # A monitor is read after the call, and then needs the state from before it.
        self._may_spend = not guard.monitors
        #: Whether the state is too large to hold twice, so that its fallback goes to the disk.
        self.may_spill = self._may_spend and stepper.placement.on_host and is_large(state.leaves)
        # Whether nothing else has been shown the tensors of the state's carry.
        self._is_unseen = False

    def take_steps(self, progress: Progress | None) -> None:
        """Go on until the epoch has no more batches, or a handler halts it or the run."""
        stepper, guard, fire = self._stepper, self._guard, self._listeners.fire
        feed, interrupts = stepper.feed, stepper.interrupts
        before = self._listeners.of["iteration_started"]
        after = self._listeners.of["iteration_completed"]
        shows_all = any(each.every == 1 and each.once is None for each in after)
        while True:
            interrupts.check()
            state = self.state
            left = self.most_steps - state.iteration
            if state.halted or state.epoch_halted or left <= 0:
                break
            if not (limit := feed.ready(state.iteration)):
                break
            if before and state.event != "iteration_started":
                self.state = fire("iteration_started", state.at("iteration_started"))
                continue
            if not self._is_unseen:
                guard.keep(state)
                showing = state.step + 1 if shows_all else self._next_showing(state)
                # A handler that only one process has must end the others' calls too.
                stepper.inspect_at = stepper.placement.agreed(showing)
                if self.may_spill and stepper.inspect_at > state.step + 1:
                    state = self._with_fallback_on_disk()
            elif self._may_spend and guard.wants_a_state():
                stepper.inspect_at = state.step + 1
            until_shown = stepper.inspect_at - state.step
            if limit > 1:
                limit = 1 if until_shown == 1 else min(limit, left, until_shown)
            # A stop during a handler goes back to the state from before the call.
            spent = self._may_spend and self._is_unseen and not (after and limit == until_shown)
            advanced = stepper.advance(state, limit, spent)
            self._is_unseen = True
            guard.after_call(state, advanced, is_shown := advanced.step == stepper.inspect_at)
            self._is_unseen = not is_shown
            feed.consume()
            self.state = fire("iteration_completed", advanced) if is_shown else advanced
            del advanced  # It would count as a reader of that memory.
            if progress is not None:
                progress.show(self.state)
        if self._is_unseen:
            guard.before_showing(state)
            self._is_unseen = False

    def fall_back(self) -> None:
        """After an error, go back to the last state that is whole and sound."""
        if self._is_unseen:
            self.state, self._is_unseen = self._guard.salvage(self.state), False

    def _with_fallback_on_disk(self) -> StateRecord:
        """The state, in memory that the next call may write over if the guard's copy could move."""
        if (both := spilled(self.state)) is not None:
            self._guard.keep(both[0])
            self.state, self._is_unseen = both[1], True
        return self.state

    def _next_showing(self, state: StateRecord) -> int:
        """The next step after which the state is shown, as far as that is known."""
        step, left = state.step, self.epoch_length - state.iteration
        showing = step + left if left > 0 else NEVER
        for listener in self._listeners.of["iteration_started"]:
            showing = min(showing, listener.next_due(step + 1) - 1)
        for listener in self._listeners.of["iteration_completed"]:
            showing = min(showing, listener.next_due(step))
        return showing


def _length(source: Source) -> int:
    """How many batches `source` says that an epoch has, or `NEVER`."""
    if isinstance(source, Sized):
        with contextlib.suppress(TypeError):  # A PyTorch loader has __len__ even for a stream.
            return len(source)
    return NEVER
