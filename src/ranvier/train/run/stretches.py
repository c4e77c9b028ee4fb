"""Stretches: whole epochs of arrays, taken one after another with no look at the state between.

A stretch is a bet that nothing goes wrong. It lasts about as long as a call may, and leaves the
state that it starts from whole. If anything in it is amiss it is thrown away, and the pacer takes
the same steps again. Those have the same bits, so the guard stops the run just where it would have.
"""

import time

from ranvier.core.errors import ArgumentError, OutOfRangeError
from ranvier.train.events import EPOCH_ENDS
from ranvier.train.feeds.arrays import ArrayFeed
from ranvier.train.record import StateRecord
from ranvier.train.run.guard import Guard
from ranvier.train.run.listeners import Listeners
from ranvier.train.run.pacer import Pacer
from ranvier.train.step.stepper import CallLog, Stepper, steps_in_time


class Stretches:
    """Takes the pacer's state through the epochs that no handler watches."""

    def __init__(self, stepper: Stepper, pacer: Pacer, guard: Guard, listeners: Listeners) -> None:
        self._stepper = stepper
        self._pacer = pacer
        self._guard = guard
        self._listeners = listeners
        self._is_worth_trying = not pacer.may_spill
        # The step and the time at the last `take`, which give the run's pace.
        self._last = pacer.state.step, time.perf_counter()

    def take(self, last_epoch: int) -> list[dict[str, float]]:
        """Go to the last step of a later epoch, if that can be done, up to `last_epoch`.

        Gives the figures of the epochs that were passed on the way, which are now in the history.
        """
        feed, start = self._stepper.feed, self._pacer.state
        if not (self._is_worth_trying and isinstance(feed, ArrayFeed)):
            return []
        if (epochs := self._epochs_to_take(last_epoch)) < 2:
            return []
        feed.ready(0)
        self._stepper.select(start)  # A handler may have changed a value that the step reads.
        if not self._stepper.can_speculate:
            self._is_worth_trying = False
            return []
        self._stepper.interrupts.check()
        self._guard.keep(start)
        try:
            end, logs = self._run(feed, start, epochs)
            rows = [row for log in logs for row in log.figures() if self._guard.passes(row)]
        except (ArgumentError, OutOfRangeError):  # What the checks in a step raise.
            rows = []
        if len(rows) < epochs:
            # If the run goes on, the cause is by design, such as an infinity in the carry.
            self._is_worth_trying = False
            return []
        *passed, figures = rows
        start.rows.extend([start.metrics, *passed])
        length = self._pacer.epoch_length
        self._pacer.state = end._replace(
            epoch=start.epoch + len(passed),
            iteration=length,
            figures=figures,
            epoch_halted=False,
            source_start=end.step - length,
        )
        return passed

    def _epochs_to_take(self, last_epoch: int) -> int:
        state, length = self._pacer.state, self._pacer.epoch_length
        (step, started), self._last = self._last, (state.step, time.perf_counter())
        if state.event not in EPOCH_ENDS:
            return 0
        in_time = steps_in_time(state.step - step, started) // length
        unwatched = self._listeners.epochs_unwatched(state, length)
        return self._stepper.placement.agreed(min(last_epoch - state.epoch, in_time, unwatched))

    def _run(
        self, feed: ArrayFeed, state: StateRecord, epochs: int
    ) -> tuple[StateRecord, list[CallLog]]:
        """Make all the calls, and wait for none. Of the state, the epoch is left as it was."""
        stepper, length = self._stepper, self._pacer.epoch_length
        epoch, end = state.epoch, state.epoch + epochs
        logs: list[CallLog] = []
        alike = min(feed.ready(0), length)
        while epoch < end:
            count = feed.go_through(epoch, end - epoch if alike == length else 1, stepper.placement)
            feed.ready(0)
            if alike == length:
                state = stepper.take_all(state, length, bool(logs), count)
            else:  # A short last batch has a call of its own.
                state = stepper.take_all(state, alike, bool(logs))
                state = stepper.take_all(state, feed.ready(alike), True, count)
            logs.append(stepper.log(count))
            epoch += count
        return state, logs
