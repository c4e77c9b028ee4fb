"""The state of a run: everything that a later run needs to go on from it, and no functions."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from ranvier import optim
from ranvier.core.arguments import finite
from ranvier.core.backend import Tensors
from ranvier.core.errors import ArgumentError, DTypeError, unknown_name
from ranvier.core.structure import Structure
from ranvier.core.tree import Tree
from ranvier.train import carry as carries
from ranvier.train.events import EPOCH_ENDS, EVENTS
from ranvier.train.step.tally import NOTHING_YET, Sums

_REPLACEABLE = ("weights", "carry", "learning_rate", "metrics", "memory")


class State:
    """Where a run stands. It is immutable, it pickles, and `save_state` writes it to a file.

    `step`, `epoch` and `iteration` count what is complete: steps since the first start, epochs,
    and steps of the epoch in progress. `memory` is a dict in which handlers keep their own data.
    `halted` says whether a handler has stopped the run.

    >>> loop = train.Loop(lambda total, x, key: (total + x, {"x": x}), lambda x, key: 0.0)
    >>> state = loop.run([1.0, 2.0], epochs=3, progress=False)
    >>> state.step, state.epoch, state.carry.item(), state.history[-1]
    (6, 3, 9.0, {'x': 1.5})
    """

    step: int
    epoch: int
    iteration: int
    memory: dict[str, Any]
    halted: bool

    # The carry stays flat from call to call. It becomes a tree only when someone asks.
    _leaves: Tensors
    _structure: Structure
    _running: Sums
    #: None until someone asks, since reading the figures waits for the device.
    _metrics: dict[str, float] | None
    #: Once `restore_best` has put back an earlier epoch's weights, that epoch's figures.
    _restored_metrics: dict[str, float] | None = None
    #: Shared by the states of one run, and only appended to. `history` takes this state's part.
    _rows: list[dict[str, float]]
    #: The last event of the steps and epochs that has been handled, or "" before `started`.
    _event: str
    _epoch_halted: bool
    #: In a state that a handler is given: the names of the event's handlers that come after it.
    _pending: tuple[str, ...] = ()
    #: The step at which the source was last at its beginning. A stream runs on across epochs.
    _source_start: int
    #: Keeps this process's note of how far an iterator was read. It is in no file or pickle.
    _bookmark: object = None

    def __init__(self, carry: Tree) -> None:
        leaves, structure = carries.flatten(carry, "The carry")
        vars(self).update(
            step=0,
            epoch=0,
            iteration=0,
            memory={},
            halted=False,
            _leaves=leaves,
            _structure=structure,
            _running=NOTHING_YET,
            _metrics={},
            _rows=[],
            _event="",
            _epoch_halted=False,
            _source_start=0,
        )

    @property
    def carry(self) -> Any:
        """What the step hands to the next. A trainer's is a dict of "weights" and "optimizer"."""
        return self._structure.unflatten(self._leaves)

    @property
    def weights(self) -> Any:
        """The model's weights. In a custom loop: the carry if it is a `Weights`, or its "weights"
        entry, or else None."""
        return carries.weights_in(self.carry)

    @property
    def learning_rate(self) -> float | None:
        """The rate that the next step will use, or None if the loop has no optimizer with one."""
        return carries.learning_rate(self.carry)

    @property
    def metrics(self) -> dict[str, float]:
        """The figures of this epoch so far. Between epochs, those of the one just finished.

        After `restore_best`, those of the epoch that the weights are from.
        """
        return self._own_metrics() if self._restored_metrics is None else self._restored_metrics

    def _own_metrics(self) -> dict[str, float]:
        metrics = self._metrics
        if metrics is None:
            metrics = vars(self)["_metrics"] = self._running.read()
        return metrics

    @property
    def history(self) -> list[dict[str, float]]:
        """The figures of each finished epoch."""
        if self._event in EPOCH_ENDS:  # Handlers may still add to the last row.
            return [*self._rows[: self.epoch - 1], self._own_metrics()]
        return self._rows[: self.epoch]

    def replace(self, **changes: Any) -> State:
        """This state with other `weights`, `carry`, `learning_rate`, `metrics` or `memory`.

        A new rate scales the optimizer's rate or schedule from here on, and compiles nothing.
        Metrics set at an epoch's end go into its row of the history.

        >>> state = train.Loop(lambda c, x, key: (c, {}), lambda x, key: 0).run([1], progress=False)
        >>> state.replace(memory={**state.memory, "seen": 1}).memory
        {'seen': 1}
        """
        for name in changes.keys() - _REPLACEABLE:
            if name in ("step", "epoch", "iteration", "history", "halted"):
                raise ArgumentError(
                    f"A state's {name} is the loop's own record and cannot be replaced. "
                    f"These can: {', '.join(_REPLACEABLE)}."
                )
            raise unknown_name("field of a state", name, _REPLACEABLE)
        fields: dict[str, Any] = {}
        if not changes.keys().isdisjoint(("carry", "weights", "learning_rate")):
            carry = changes.get("carry", self.carry)
            if "weights" in changes:
                carry = carries.with_weights(carry, changes["weights"])
            if "learning_rate" in changes:
                rate = finite("learning_rate", changes["learning_rate"], least=0)
                carry = carries.with_rate(carry, optim.set_learning_rate, rate)
            flat = carries.flatten_like(carry, self._structure, self._leaves)
            fields["_leaves"], fields["_structure"] = flat
        if "metrics" in changes:
            shown = "_metrics" if self._restored_metrics is None else "_restored_metrics"
            fields[shown] = _figures(changes["metrics"])
        if "memory" in changes:
            if not isinstance(changes["memory"], Mapping):
                raise DTypeError(f"A state's memory is a dict, not {changes['memory']!r}.")
            fields["memory"] = dict(changes["memory"])
        return self._evolve(**fields)

    def halt(self) -> State:
        """This state, asking the loop to stop once the other handlers of this event have run."""
        return self._evolve(halted=True)

    def halt_epoch(self) -> State:
        """This state, asking the loop to end the epoch in progress and go on with the next."""
        return self._evolve(_epoch_halted=True)

    def _evolve(self, **fields: Any) -> State:
        new = object.__new__(State)
        contents = new.__dict__
        contents.update(self.__dict__)
        contents.update(fields)
        return new

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A State is immutable. Use state.replace({name}=...).")

    def __reduce__(self) -> tuple[Any, ...]:
        return from_tree, (to_tree(self),)

    def __repr__(self) -> str:
        return (
            f"State(step={self.step}, epoch={self.epoch}, iteration={self.iteration}, "
            f"metrics={self.metrics}{', halted=True' if self.halted else ''})"
        )


def detached(state: State) -> State:
    """`state` with a history and memory of its own, for a new run to add to."""
    settled = state.epoch - (state._event in EPOCH_ENDS)
    return state._evolve(
        _rows=state._rows[:settled],
        _metrics=dict(state._own_metrics()),
        _restored_metrics=None,
        memory=copied(state.memory),
    )


def to_tree(state: State) -> dict[str, Any]:
    """`state` as plain data. This is its layout in files."""
    return {
        "carry": state.carry,
        "step": state.step,
        "epoch": state.epoch,
        "iteration": state.iteration,
        "source_start": state._source_start,
        "event": state._event,
        "pending": list(state._pending),
        "halted": state.halted,
        "epoch_halted": state._epoch_halted,
        "running": state._running.by_name(),
        "metrics": state._own_metrics(),
        "restored_metrics": state._restored_metrics,
        "history": _tables(state.history),
        "memory": state.memory,
    }


def from_tree(data: Mapping[str, Any]) -> State:
    """The state that `to_tree` described. Data that describes none raises a built-in error."""
    counts = {name: data[name] for name in ("step", "epoch", "iteration", "source_start")}
    if not all(type(count) is int and 0 <= count < 1 << 62 for count in counts.values()):
        raise ValueError("its step, epoch and iteration are not counts")
    rows = [
        dict(zip(table["names"], values, strict=True))
        for table in data["history"]
        for _epoch, *values in _float_rows(table["rows"])
    ]
    if data["event"] not in ("", *EVENTS) or len(rows) != data["epoch"]:
        raise ValueError("its event, epoch and history do not agree")
    restored = data.get("restored_metrics")
    return State(data["carry"])._evolve(
        _source_start=counts.pop("source_start"),
        **counts,
        memory=dict(data["memory"]),
        halted=bool(data["halted"]),
        _running=Sums.from_names(data["running"]),
        _metrics=_figures(data["metrics"]),
        _restored_metrics=None if restored is None else _figures(restored),
        _rows=[_figures(row) for row in rows],
        _event=data["event"],
        _pending=tuple(map(str, data.get("pending", ()))),
        _epoch_halted=bool(data["epoch_halted"]),
    )


def _tables(history: list[dict[str, float]]) -> list[dict[str, Any]]:
    """A table for each stretch of epochs with the same figures. A row starts with its epoch.

    Every checkpoint holds the whole history, and a table is far cheaper to write than its rows.
    """
    tables, first = [], 1
    for names, stretch in itertools.groupby(history, key=tuple):
        figures = list(stretch)
        rows = np.empty((len(figures), 1 + len(names)))
        rows[:, 0] = np.arange(first, first + len(figures))
        for column, name in enumerate(names, 1):
            rows[:, column] = [row[name] for row in figures]
        tables.append({"names": list(names), "rows": rows})
        first += len(figures)
    return tables


def _float_rows(table: Any) -> Any:
    if table.ndim != 2 or not table.size:
        raise ValueError("its history has an empty table")
    return table.tolist()


def _figures(metrics: Any) -> dict[str, float]:
    try:
        if all(isinstance(name, str) for name in metrics):
            return {name: float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError):
        pass
    raise DTypeError(f"Metrics are a dict from names to numbers, not {metrics!r}.")


def copied(value: Any) -> Any:
    """A copy of the lists, dicts and sets in `value`. Everything else is shared."""
    if isinstance(value, dict | list | set):
        value = copy.copy(value)
    if isinstance(value, dict):
        value.update({key: copied(item) for key, item in value.items()})
    elif isinstance(value, list):
        value[:] = map(copied, value)
    return value
