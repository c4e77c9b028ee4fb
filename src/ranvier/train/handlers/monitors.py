"""Handlers that watch a figure: early stopping, and lowering the rate on a plateau."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ranvier import optim
from ranvier.core import tree
from ranvier.core.arguments import finite
from ranvier.core.errors import ArgumentError, DTypeError, unknown_name
from ranvier.core.tree import Tree
from ranvier.train import carry as carries
from ranvier.train.events import EPOCH_ENDS, OPENED
from ranvier.train.handlers.base import Handler, Listener, RunContext, at_epoch_end
from ranvier.train.record import StateRecord


@dataclasses.dataclass(eq=False, repr=False)
class Monitor:
    """A figure to watch, which way is better, and how much it must move to count."""

    name: str
    mode: str | None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise DTypeError(f"A monitor is a name such as 'validation_loss', not {self.name!r}.")
        if self.mode not in (None, "min", "max"):
            raise unknown_name("mode", self.mode, ("min", "max"))
        finite("min_delta", self.min_delta, least=0)

    def judge(self, modes: Mapping[str, str | None]) -> Judge:
        """The judge of this figure in a loop whose known figures have these `modes`."""
        mode = self.mode or modes.get(self.name)
        advice = "must be watched with mode='min' or mode='max', to say which way is better."
        if mode is None and self.name in modes:
            raise ArgumentError(f"The metric {self.name!r} is not built in, so it {advice}")
        if mode is None:
            raise ArgumentError(
                f"{_unknown_figure(self.name, modes)} A figure from a step function or a handler "
                f"of your own {advice}"
            )
        return Judge(self.name, 1 if mode == "min" else -1, float(self.min_delta))

    def settings(self, modes: Mapping[str, str | None]) -> dict[str, object]:
        """What a resume compares."""
        mode = self.mode or modes.get(self.name)
        return {"monitor": self.name, "mode": mode, "min_delta": float(self.min_delta)}


class Judge(NamedTuple):
    """Says whether an epoch is better than the best before it."""

    name: str
    sign: int
    min_delta: float

    def read(self, state: StateRecord) -> float | None:
        """The figure of the epoch that has just ended, or None if it has none to judge by."""
        value = state.metrics.get(self.name)
        if value is None and state.event == "epoch_completed":
            raise ArgumentError(
                f"{_unknown_figure(self.name, state.metrics)} A handler that sets a figure must be "
                "chained before those that watch it."
            )
        return value

    def improves(self, value: float, record: Mapping[str, Any] | None) -> bool:
        """Whether `value` beats the "best" of `record`. NaN beats nothing."""
        if record is None or record["best"] is None:
            return not math.isnan(value)
        return bool(self.sign * (record["best"] - value) > self.min_delta)


def _unknown_figure(name: str, known: Iterable[str]) -> ArgumentError:
    error = unknown_name("figure to monitor", name, known)
    if name.startswith("validation_") and not any(n.startswith("validation_") for n in known):
        return ArgumentError(f"{error} Validation figures need .validate(batches).")
    return error


@dataclasses.dataclass(eq=False, repr=False)
class _Patient(Handler):
    """Counts the epochs since a figure last improved, in a record in the state's memory."""

    monitor: Monitor
    patience: int

    def _counter(
        self, run: RunContext, then: Callable[[StateRecord, bool], StateRecord]
    ) -> list[Listener]:
        """Listeners that count an epoch, and call `then` with whether it is the best."""
        judge, key = self.monitor.judge(run.modes), self.memory_key or ""

        def count(state: StateRecord) -> StateRecord | None:
            value = judge.read(state)
            if value is None:
                return None
            record = state.memory.get(key, {"best": None, "best_epoch": None, "waited": 0})
            improved = judge.improves(value, record) and run.is_sound(state)
            change = {"best": value, "best_epoch": state.epoch} if improved else {}
            waited = 0 if improved else record["waited"] + 1
            record = {**record, **change, "waited": waited, "epoch": state.epoch}
            return then(state.remembering(key, record), improved)

        def catch_up(state: StateRecord) -> StateRecord | None:
            # The loop that made this state may have lacked this handler, or not got to it.
            counted = state.memory.get(key, {}).get("epoch") == state.epoch
            is_due = state.event in EPOCH_ENDS and judge.name in state.metrics and not counted
            return count(state) if is_due else None

        return [Listener(OPENED, catch_up), *(c._replace(name=key) for c in at_epoch_end(count))]

    def _record(self, state: StateRecord) -> dict[str, Any]:
        return dict(state.memory.get(self.memory_key or "", {}))

    def _remembering(self, state: StateRecord, record: dict[str, Any]) -> StateRecord:
        return state.remembering(self.memory_key or "", record)

    def _is_out_of_patience(self, state: StateRecord) -> bool:
        return bool(self._record(state).get("waited", 0) >= max(self.patience, 1))


@dataclasses.dataclass(eq=False, repr=False)
class EarlyStop(_Patient):
    """Halts the run when a figure has not improved for `patience` epochs."""

    restore_best: bool

    @property
    def memory_key(self) -> str:
        return f"early_stop/{self.monitor.name}"

    def settings(self, modes: Mapping[str, str | None]) -> dict[str, object]:
        """What a resume compares."""
        own = {"patience": self.patience, "restore_best": bool(self.restore_best)}
        return self.monitor.settings(modes) | own

    def attach(self, run: RunContext) -> Iterable[Listener]:
        return [
            Listener(OPENED, self._undo_restore),
            *self._counter(run, self._after_epoch),
            Listener(OPENED, self._halt_if_due),
            Listener("halted", self._restore),
            Listener("completed", self._restore),
        ]

    def _after_epoch(self, state: StateRecord, improved: bool) -> StateRecord:
        if improved:
            record = self._record(state)
            record.pop("best_weights", None)
            if self.restore_best:
                record["best_weights"] = _trained(state)
            state = self._remembering(state, record)
        return self._halt_if_due(state)

    def _halt_if_due(self, state: StateRecord) -> StateRecord:
        return state._replace(halted=True) if self._is_out_of_patience(state) else state

    def _restore(self, state: StateRecord) -> StateRecord | None:
        record = self._record(state)
        if not self.restore_best or "best_weights" not in record:
            return None
        state = self._remembering(state, {**record, "last_weights": _trained(state)})
        figures = dict(state.history[record["best_epoch"] - 1])
        return _with_trained(state, record["best_weights"])._replace(restored_figures=figures)

    def _undo_restore(self, state: StateRecord) -> StateRecord | None:
        """Go on from the last weights, as an unbroken run would, unless the user has set others."""
        record = self._record(state)
        if "last_weights" not in record:
            return None
        last = record.pop("last_weights")
        if _bits(_trained(state)) == _bits(record["best_weights"]):
            state = _with_trained(state, last)
        return self._remembering(state, record)


def _trained(state: StateRecord) -> Tree:
    """Copies, which stay valid if a handler donates the state's own."""
    weights = state.weights
    return tree.map(copy.copy, state.carry if weights is None else weights)


def _with_trained(state: StateRecord, trained: Tree) -> StateRecord:
    trained = carries.with_wide_buffers(trained)  # It may have come from a checkpoint.
    trained = tree.map(copy.copy, trained)
    is_all = state.weights is None
    return state.with_carry(trained if is_all else carries.with_weights(state.carry, trained))


def _bits(value: Tree) -> list[bytes]:
    return [np.asarray(leaf).tobytes() for leaf in tree.leaves(value)]


@dataclasses.dataclass(eq=False, repr=False)
class ReduceOnPlateau(_Patient):
    """Scales the learning rate down when a figure has not improved for `patience` epochs."""

    factor: float
    min_lr: float

    @property
    def memory_key(self) -> str:
        return f"reduce_lr_on_plateau/{self.monitor.name}"

    def settings(self, modes: Mapping[str, str | None]) -> dict[str, object]:
        """What a resume compares."""
        own = {"patience": self.patience, "factor": self.factor, "min_lr": float(self.min_lr)}
        return self.monitor.settings(modes) | own

    def attach(self, run: RunContext) -> Iterable[Listener]:
        carries.require_rate(run.state.carry)

        def reduce_if_due(state: StateRecord, _improved: bool) -> StateRecord:
            if not self._is_out_of_patience(state):
                return state
            state = self._remembering(state, {**self._record(state), "waited": 0})
            rate = (carries.learning_rate(state.carry) or 0.0) if self.min_lr else math.inf
            if rate <= self.min_lr:
                return state
            factor = max(self.factor, self.min_lr / rate)
            return state.with_carry(
                carries.with_rate(state.carry, optim.scale_learning_rate, factor)
            )

        return self._counter(run, reduce_if_due)
