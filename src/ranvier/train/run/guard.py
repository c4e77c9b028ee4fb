"""The guard, which stops a run that has gone wrong before anyone is shown its state.

Compiled calls do the looking. Each step checks its losses, and a call whose carry is about to be
shown ends with a pass over it. Only when a call objects does Python find out what happened.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from ranvier.core import devices, dtypes
from ranvier.core.errors import ArgumentError, Error, unknown_name
from ranvier.core.structure import Path, path_text
from ranvier.core.tensor import Tensor
from ranvier.train.errors import WAY_ON, NonFiniteError
from ranvier.train.state import State
from ranvier.train.step.stepper import Stepper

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
        start: State,
        monitors: Sequence[str],
        replay: Callable[[State, int], State] | None,
    ) -> None:
        """`replay` takes a state to a later step of its epoch, if batches can be read again."""
        self._stepper = stepper
        self._monitors = monitors
        self._replay = replay
        self._reads_each_call = bool(monitors) or devices.backend_of(stepper.device).on_host
        self._next_reading = start.step + _STEPS_BETWEEN_READINGS
        #: The last state that was shown. No call has used up its memory.
        self.shown = start
        size = sum(leaf.spec.nbytes for leaf in start._leaves)
        self._keeps_for = max(_SECONDS_BETWEEN_COPIES, size / _COPIED_BYTES_A_SECOND)
        self._kept_until = math.inf
        #: Once the guard has stopped the run, the last state that it found sound.
        self.sound: State | None = None
        # Such as a running minimum, or a buffer that is filled with NaN until it is written.
        self._unbounded = {
            path for path, leaf in _floats(start) if not _is_trained(path) and not _is_finite(leaf)
        }

    def keep(self, shown: State) -> None:
        """Note a sound state to fall back on, which no call may write over."""
        self.shown, self._kept_until = shown, time.monotonic() + self._keeps_for

    def wants_a_state(self) -> bool:
        """Whether falling back would lose so much that it is time to be shown a newer state."""
        return time.monotonic() > self._kept_until

    def after_call(self, before: State, after: State) -> None:
        """Raise if a step is known to have failed."""
        if not self._reads_each_call and after.step < self._next_reading:
            return
        self._next_reading = after.step + _STEPS_BETWEEN_READINGS
        if self._stepper.verdict() > 0 or (self._monitors and self._in_monitors(after)):
            self._stop(before, after)

    def before_showing(self, state: State, before: State | None = None) -> None:
        """Raise unless `state`, which came from the last call, is sound."""
        if not self._stepper.guarded:
            return
        verdict = self._stepper.verdict()
        is_cleared = not verdict and self._stepper.has_inspected(state)
        if not is_cleared and (verdict > 0 or self._in_carry(state)):
            self._stop(before, state)

    def salvage(self, state: State) -> State:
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

    def after_handler(self, new: State, old: State) -> None:
        """Raise if a handler has spoilt the weights."""
        if not self._stepper.guarded:
            return
        for (path, leaf), (_, was) in zip(_floats(new), _floats(old), strict=True):
            if leaf is not was and _is_trained(path) and not _is_finite(leaf) and _is_finite(was):
                raise NonFiniteError(
                    f"A handler put NaN or infinity in {path_text(path)} after step {old.step}. "
                    f"{WAY_ON}"
                )

    def after_epoch(self, state: State) -> None:
        """Raise if no example of a whole epoch counted."""
        if not self._stepper.guarded or abs(state.metrics.get("loss", 1)) > 0:
            return
        weights = state._running.by_name().get("loss", [])[1::2]
        if weights and not any(weights):
            raise ArgumentError(
                f"Every example of epoch {state.epoch + 1} had the weight 0, so there was nothing "
                f"to learn from. Look at the sample weights and class weights. {WAY_ON}"
            )

    def is_sound(self, state: State) -> bool:
        """Whether a state that is being shown has finite weights, in a run with no guard too."""
        return self._stepper.guarded or all(
            _is_finite(leaf)
            for path, leaf in _floats(state)
            if path not in self._unbounded and _is_held_finite(state, path)
        )

    def _stop(self, before: State | None, after: State) -> NoReturn:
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
        while self._replay is not None and step > sound.step + 1:
            middle = self._replay(sound, (sound.step + step) // 2)
            if found := self._trouble(middle):
                trouble, step = found, middle.step
            else:
                sound = middle
        place = f"at step {step}, which is step {step - sound.step + sound.iteration}"
        if verdict <= 0 and step > sound.step + 1:
            place = f"in steps {sound.step + 1} to {step}, which are"
        self.sound = sound
        raise trouble.kind(f"{trouble.what} {place} of epoch {sound.epoch + 1}. {trouble.advice}")

    def _trouble(self, state: State) -> _Trouble | None:
        if not self._stepper.guarded:
            return self._in_monitors(state)
        return self._in_losses(state) or self._in_monitors(state) or self._in_carry(state)

    def _in_losses(self, state: State) -> _Trouble | None:
        return _in_figures(state, self._stepper.losses, WAY_ON)

    def _in_monitors(self, state: State) -> _Trouble | None:
        for name in self._monitors:
            if name not in state.metrics and state.step > self.shown.step:
                raise unknown_name("figure to guard", name, state.metrics)
        return _in_figures(state, self._monitors, "")

    def _in_stall(self) -> _Trouble:
        stall = self._stepper.stall
        assert stall is not None
        return _Trouble(stall.kind, "The run could not learn", f"{stall.why} {WAY_ON}")

    def _in_carry(self, state: State) -> _Trouble | None:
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


def _in_figures(state: State, names: Sequence[str], way_on: str) -> _Trouble | None:
    for name in names:
        if not math.isfinite(value := state.metrics.get(name, 0.0)):
            return _Trouble(NonFiniteError, f"The {name} became {value}", _advice(way_on))
    return None


def _advice(way_on: str) -> str:
    return (
        "Look for NaN in the batch and in the first weights, lower the learning rate, or clip the "
        f"gradients. {way_on}"
    ).rstrip()


def _floats(state: State) -> Iterator[tuple[Path, Tensor]]:
    leaves = zip(state._structure.paths(), state._leaves, strict=True)
    return ((path, leaf) for path, leaf in leaves if dtypes.KINDS[leaf.dtype] in "fc")


def _is_finite(leaf: Tensor) -> bool:
    return bool(np.isfinite(np.asarray(leaf)).all())


def _is_trained(path: Path) -> bool:
    """Whether a leaf of a carry is a weight, a parameter or in the optimizer's state."""
    return bool(path) and path[0] in ("weights", "optimizer", "params")


def _is_held_finite(state: State, path: Path) -> bool:
    """Whether an infinity is a fault here. With a loss and no weights, the carry is the weights."""
    return _is_trained(path) or ("loss" in state.metrics and state.weights is None)
