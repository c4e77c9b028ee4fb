"""Stretches: whole epochs of arrays, taken one after another with no look at the state between.

A stretch is a bet that nothing goes wrong. It lasts about as long as a call may, and leaves the
state that it starts from whole. If anything in it is amiss it is thrown away, and the pacer takes
the same steps again. Those have the same bits, so the guard stops the run just where it would have.
"""

import time
from typing import NamedTuple

from ranvier.core.errors import ArgumentError, OutOfRangeError
from ranvier.train.events import EPOCH_ENDS
from ranvier.train.feeds.arrays import ArrayFeed
from ranvier.train.record import StateRecord
from ranvier.train.run.guard import Guard
from ranvier.train.run.listeners import Listeners
from ranvier.train.run.pacer import Pacer
from ranvier.train.step.stepper import CallLog, Stepper, steps_in_time

# A stretch is sized by the pace so far. If its steps are slower, it makes no call after this long.
_MOST_SECONDS = 0.5


class _Taken(NamedTuple):
    #: Its epoch is still that of the stretch's start.
    end: StateRecord
    rows: list[dict[str, float]]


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
        """Go to the last step of a coming epoch, if that can be done, up to `last_epoch`.

        Gives the figures of the epochs that were passed on the way, which are now in the history.
        """
        feed, start = self._stepper.feed, self._pacer.state
        if not (self._is_worth_trying and isinstance(feed, ArrayFeed)):
            return []
        if (epochs := self._epochs_to_take(last_epoch)) < 2:
            return []
        length = self._pacer.epoch_length
        for iteration in (length - 1, 0):  # A short last batch has a trace of its own.
            feed.ready(iteration)
            self._stepper.select(start)  # A handler may have changed a value that the step reads.
        if not self._stepper.can_speculate:
            self._is_worth_trying = False
            return []
        self._stepper.interrupts.check()
        self._guard.keep(start)
        try:
            taken = self._run(feed, start, epochs)
        except (ArgumentError, OutOfRangeError):  # What the checks in a step raise.
            taken = None
        if taken is None:
            # If the run goes on, the cause is by design, such as an infinity in the carry.
            self._is_worth_trying = False
            return []
        end, (*passed, figures) = taken
        start.rows.extend([start.metrics, *passed])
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

    def _run(self, feed: ArrayFeed, state: StateRecord, epochs: int) -> _Taken | None:
        """Take `epochs`, or fewer if they prove slow. None if one of them needs a closer look.

        Each log is read once the next call has been made, so a device always has work.
        """
        stepper, length = self._stepper, self._pacer.epoch_length
        epoch, end = state.epoch, state.epoch + epochs
        alike = min(feed.ready(0), length)
        has_several = alike == length and stepper.logs_figures()
        deadline = stepper.placement.clock() + _MOST_SECONDS
        rows: list[dict[str, float]] = []
        log: CallLog | None = None

        def read(log: CallLog) -> bool:
            sound = list(filter(self._guard.passes, log.figures()))
            rows.extend(sound)
            return len(sound) == log.epochs

        while log is None or (epoch < end and stepper.placement.clock() < deadline):
            count = feed.go_through(epoch, end - epoch if has_several else 1, stepper.placement)
            feed.ready(0)
            if alike == length:
                state = stepper.take_all(state, length, log is not None, count)
            else:  # A short last batch has a call of its own.
                state = stepper.take_all(state, alike, log is not None)
                state = stepper.take_all(state, feed.ready(alike), True, count)
            if log is not None and not read(log):
                return None
            log, epoch = stepper.log(count), epoch + count
        return _Taken(state, rows) if read(log) else None
