"""The guard, which stops a run that has gone wrong before anyone is shown its state.

Compiled calls do the looking. Each step checks its losses, and a call whose carry is about to be
shown ends with a pass over it. Only when a call objects does Python find out what happened.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from ranvier.core import dtypes
from ranvier.core.errors import ArgumentError, Error, unknown_name
from ranvier.core.structure import Path, path_text
from ranvier.core.tensor import Tensor
from ranvier.train.carry import bytes_of
from ranvier.train.errors import WAY_ON, NonFiniteError
from ranvier.train.feeds.base import Feed
from ranvier.train.record import StateRecord
from ranvier.train.step.stepper import Stepper
from ranvier.train.step.traced import SUSPECT

# Reading a verdict waits for the device, so a device's is read only this often.
_STEPS_BETWEEN_READINGS = 100

# A call that is stopped halfway may spoil the state that it writes over, so an earlier one is kept.
# It is renewed this often, or less often if the copies would take over a hundredth of the time.
_SECONDS_BETWEEN_COPIES = 1.0
_COPIED_BYTES_A_SECOND = 20e6


class _Trouble(NamedTuple):
    kind: type[Error]
    what: str
    advice: str


class Guard:
    """Watches the calls of one run."""

    def __init__(
        self,
        stepper: Stepper,
        start: StateRecord,
        monitors: Sequence[str],
        new_feed: Callable[[], Feed] | None,
    ) -> None:
        """`new_feed` is given if the batches can be read again."""
        self._stepper = stepper
        self.monitors = monitors
        self._new_feed = new_feed
        self._reads_each_call = bool(monitors) or stepper.placement.on_host
        self._next_reading = start.step + _STEPS_BETWEEN_READINGS
        #: The last state that was shown. No call has used up its memory.
        self.shown = start
        size = bytes_of(start.leaves)
        self._keeps_for = max(_SECONDS_BETWEEN_COPIES, size / _COPIED_BYTES_A_SECOND)
        self._kept_until = math.inf
        self._clock = stepper.placement.clock
        #: Once the guard has stopped the run, the last state that it found sound.
        self.sound: StateRecord | None = None
        # Such as a running minimum, or a buffer that is filled with NaN until it is written.
        self._unbounded = {
            path for path, leaf in _floats(start) if not _is_trained(path) and not _is_finite(leaf)
        }

    def keep(self, shown: StateRecord) -> None:
        """Note a sound state to fall back on, which no call may write over."""
        self.shown, self._kept_until = shown, self._clock() + self._keeps_for

    def wants_a_state(self) -> bool:
        """Whether falling back would lose so much that it is time to be shown a newer state."""
        return self._clock() > self._kept_until

    def after_call(self, before: StateRecord, after: StateRecord, is_shown: bool) -> None:
        """Raise if a step is known to have failed, or if `after` is to be shown and is unsound."""
        if not (self._reads_each_call or is_shown or after.step >= self._next_reading):
            return
        self._next_reading = after.step + _STEPS_BETWEEN_READINGS
        verdict = self._stepper.verdict() if self._stepper.guarded else 0
        if (
            verdict > 0
            or (self.monitors and self._in_monitors(after))
            or (verdict == SUSPECT and self._in_carry(after))
        ):
            self._stop(before, after)

    def before_showing(self, state: StateRecord) -> None:
        """Raise unless `state` is sound. The last call made it, not knowing it would be shown."""
        if self._stepper.guarded and (self._stepper.verdict() > 0 or self._in_carry(state)):
            self._stop(None, state)

    def salvage(self, state: StateRecord) -> StateRecord:
        """The last sound state at hand of a run that ends at `state`. This takes no step."""
        if self.sound is not None:
            return self.sound
        if self._stepper.has_used_up(state):
            return self.shown
        try:
            is_sound = not 0 < self._stepper.verdict() <= state.step and not self._trouble(state)
        except Error:  # The device has failed, or another process has stopped.
            is_sound = False
        return state if is_sound else self.shown

    def after_handler(self, new: StateRecord, old: StateRecord) -> None:
        """Raise if a handler has spoilt the weights."""
        if not self._stepper.guarded:
            return
        for (path, leaf), (_, was) in zip(_floats(new), _floats(old), strict=True):
            if leaf is not was and _is_trained(path) and not _is_finite(leaf) and _is_finite(was):
                raise NonFiniteError(
                    f"A handler put NaN or infinity in {path_text(path)} after step {old.step}. "
                    f"{WAY_ON}"
                )

    def after_epoch(self, state: StateRecord) -> None:
        """Raise if no example of a whole epoch counted."""
        if not self._stepper.guarded or abs(state.metrics.get("loss", 1)) > 0:
            return
        weights = state.sums.by_name().get("loss", [])[1::2]
        if weights and not any(weights):
            raise ArgumentError(
                f"Every example of epoch {state.epoch + 1} had the weight 0, so there was nothing "
                f"to learn from. Look at the sample weights and class weights. {WAY_ON}"
            )

    def passes(self, figures: dict[str, float]) -> bool:
        """Whether an epoch that had no verdict and has these figures needs no closer look."""
        if self.monitors and _in_figures(figures, self.monitors, ""):
            return False
        return not self._stepper.guarded or abs(figures.get("loss", 1)) > 0

    def is_sound(self, state: StateRecord) -> bool:
        """Whether a state that is being shown has finite weights, in a run with no guard too."""
        return self._stepper.guarded or all(
            _is_finite(leaf)
            for path, leaf in _floats(state)
            if path not in self._unbounded and _is_held_finite(state, path)
        )

    def _stop(self, before: StateRecord | None, after: StateRecord) -> NoReturn:
        """Find the first bad step and the last sound state, as nearly as can be, and raise."""
        verdict = self._stepper.verdict()
        trouble, step = self._trouble(after), after.step
        if verdict > 0:
            trouble, step = self._in_losses(after) or self._in_stall(), verdict
        assert trouble is not None
        sound = self.shown
        if before is not None and self._stepper.has_used_up(before):
            before = self._stepper.undone(before, after)
        if before is not None and before.step < step and not self._trouble(before):
            sound = before
        # The same steps give the same bits. In all, this repeats each of them at most once.
        while self._new_feed is not None and step > sound.step + 1:
            middle = self._retake(self._new_feed(), sound, (sound.step + step) // 2)
            if found := self._trouble(middle):
                trouble, step = found, middle.step
            else:
                sound = middle
        place = f"at step {step}, which is step {step - sound.step + sound.iteration}"
        if verdict <= 0 and step > sound.step + 1:
            place = f"in steps {sound.step + 1} to {step}, which are"
        self.sound = sound
        raise trouble.kind(f"{trouble.what} {place} of epoch {sound.epoch + 1}. {trouble.advice}")

    def _retake(self, feed: Feed, state: StateRecord, step: int) -> StateRecord:
        """The state after `step`, from an earlier one of the same epoch. No handler runs."""
        own = self._stepper
        stepper = Stepper(own.definition, feed, own.placement, own.interrupts, guarded=False)
        with contextlib.closing(feed):
            feed.go_to(state.epoch, state.iteration, state.source_position, own.placement)
            while state.step < step:
                state = stepper.advance(state, min(feed.ready(state.iteration), step - state.step))
                feed.consume()
        return state

    def _trouble(self, state: StateRecord) -> _Trouble | None:
        if not self._stepper.guarded:
            return self._in_monitors(state)
        return self._in_losses(state) or self._in_monitors(state) or self._in_carry(state)

    def _in_losses(self, state: StateRecord) -> _Trouble | None:
        return _in_figures(state.metrics, self._stepper.losses, WAY_ON)

    def _in_monitors(self, state: StateRecord) -> _Trouble | None:
        for name in self.monitors:
            if name not in state.metrics and state.step > self.shown.step:
                raise unknown_name("figure to guard", name, state.metrics)
        return _in_figures(state.metrics, self.monitors, "")

    def _in_stall(self) -> _Trouble:
        stall = self._stepper.stall
        assert stall is not None
        return _Trouble(stall.kind, "The run could not learn", f"{stall.why} {WAY_ON}")

    def _in_carry(self, state: StateRecord) -> _Trouble | None:
        for (path, leaf), (_, was) in zip(_floats(state), _floats(self.shown), strict=True):
            if leaf is was or path in self._unbounded:
                continue
            for fault, test in (("NaN", np.isnan), ("infinite", np.isinf)):
                if test is np.isinf and not _is_held_finite(state, path):
                    continue
                if test(np.asarray(leaf)).any() and not test(np.asarray(was)).any():
                    name = f"carry's {path_text(path)}" if path else "carry"
                    return _Trouble(NonFiniteError, f"The {name} became {fault}", _advice(WAY_ON))
        return None


def _in_figures(figures: dict[str, float], names: Sequence[str], way_on: str) -> _Trouble | None:
    for name in names:
        if not math.isfinite(value := figures.get(name, 0.0)):
            return _Trouble(NonFiniteError, f"The {name} became {value}", _advice(way_on))
    return None


def _advice(way_on: str) -> str:
    return (
        "Look for NaN in the batch and in the first weights, and for negative one-hot labels. Or "
        f"lower the learning rate, or clip the gradients. {way_on}"
    ).rstrip()


def _floats(state: StateRecord) -> Iterator[tuple[Path, Tensor]]:
    leaves = zip(state.structure.paths(), state.leaves, strict=True)
    return ((path, leaf) for path, leaf in leaves if dtypes.is_inexact(leaf.dtype))


def _is_finite(leaf: Tensor) -> bool:
    return bool(np.isfinite(np.asarray(leaf)).all())


def _is_trained(path: Path) -> bool:
    """Whether a leaf of a carry is a weight, a parameter or in the optimizer's state."""
    return bool(path) and path[0] in ("weights", "optimizer", "params")


def _is_held_finite(state: StateRecord, path: Path) -> bool:
    """Whether an infinity is a fault here. With a loss and no weights, the carry is the weights."""
    return _is_trained(path) or ("loss" in state.metrics and state.weights is None)
