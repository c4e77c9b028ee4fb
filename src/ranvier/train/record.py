"""The record of where a run stands. Users see it through `State`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from ranvier.core.backend import Tensors
from ranvier.core.errors import DTypeError
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.train import carry as carries
from ranvier.train.events import EPOCH_ENDS, EVENTS


class Sums(Protocol):
    """What the steps of an epoch have added up so far."""

    def by_name(self) -> dict[str, list[Tensor]]:
        """The sums behind each figure."""

    def figures(self) -> dict[str, float]:
        """The figures that come of them. This waits for the device."""


class StoredSums(NamedTuple):
    """Sums that no call of this run made. A record that has them has its figures too."""

    tensors: dict[str, list[Tensor]]

    def by_name(self) -> dict[str, list[Tensor]]:
        return self.tensors

    def figures(self) -> dict[str, float]:
        return {}


NOTHING_YET = StoredSums({})


class StateRecord(NamedTuple):
    """Everything that a later run needs to go on from a point of this one."""

    step: int
    epoch: int
    iteration: int
    #: The carry stays flat from call to call. It becomes a tree only when someone asks.
    leaves: Tensors
    structure: Structure
    sums: Sums
    #: The figures, once they are no longer just those of the sums.
    figures: dict[str, float] | None
    #: The last event of the steps and epochs that has been handled, or "" before `started`.
    event: str
    memory: dict[str, Any]
    #: Shared by the states of one run, and only appended to. `history` takes this state's part.
    rows: list[dict[str, float]]
    halted: bool = False
    epoch_halted: bool = False
    #: The step at which the source was last at its beginning. A stream runs on across epochs.
    source_start: int = 0
    #: Once `restore_best` has put back an earlier epoch's weights, that epoch's figures.
    restored_figures: dict[str, float] | None = None
    #: In a state that a handler is given: the names of the event's handlers that come after it.
    pending: tuple[str, ...] = ()
    #: Keeps this process's note of how far an iterator was read. It is in no file or pickle.
    bookmark: object = None

    @classmethod
    def first(cls, carry: Tree) -> StateRecord:
        """The state before any step."""
        leaves, structure = carries.flatten(carry, "The carry")
        return cls(0, 0, 0, leaves, structure, NOTHING_YET, {}, "", {}, [])

    @property
    def carry(self) -> Any:
        return self.structure.unflatten(self.leaves)

    @property
    def weights(self) -> Any:
        return carries.weights_in(self.carry)

    @property
    def metrics(self) -> dict[str, float]:
        return self.own_metrics if self.restored_figures is None else self.restored_figures

    @property
    def own_metrics(self) -> dict[str, float]:
        """The figures of the latest steps, whichever epoch the weights are from."""
        return self.sums.figures() if self.figures is None else self.figures

    @property
    def history(self) -> list[dict[str, float]]:
        if self.event in EPOCH_ENDS:  # Handlers may still add to the last row.
            return [*self.rows[: self.epoch - 1], self.own_metrics]
        return self.rows[: self.epoch]

    @property
    def source_position(self) -> int:
        """How many batches have been used since the source was last at its beginning."""
        return self.step - self.source_start

    def after_steps(self, count: int, leaves: Tensors, sums: Sums) -> StateRecord:
        """The state `count` steps on. This runs for every call, and is faster than `_replace`."""
        counts = (self.step + count, self.epoch, self.iteration + count)
        changed = (leaves, self.structure, sums, None, "iteration_completed", self.memory.copy())
        return tuple.__new__(StateRecord, counts + changed + self[9:])

    def at(self, event: str) -> StateRecord:
        """This state at `event`, with a memory that handlers can assign to and change no other."""
        return self._replace(event=event, memory=self.memory.copy())

    def with_carry(self, carry: Tree) -> StateRecord:
        """This state with another carry, in which a Python number keeps its leaf's dtype."""
        leaves, structure = carries.flatten_like(carry, self.structure, self.leaves)
        return self._replace(leaves=leaves, structure=structure)

    def remembering(self, key: str, value: Any) -> StateRecord:
        """This state with `value` in its memory."""
        return self._replace(memory={**self.memory, key: value})

    def detached(self) -> StateRecord:
        """This state with a history and memory of its own, for a new run to add to."""
        return self._replace(
            rows=self.rows[: self.epoch - (self.event in EPOCH_ENDS)],
            sums=StoredSums(self.sums.by_name()),
            figures=dict(self.own_metrics),
            restored_figures=None,
            memory=copied(self.memory),
        )

    def to_tree(self) -> dict[str, Any]:
        """This state as files and pickles hold it."""
        return {
            "carry": self.carry,
            "step": self.step,
            "epoch": self.epoch,
            "iteration": self.iteration,
            "source_start": self.source_start,
            "event": self.event,
            "pending": list(self.pending),
            "halted": self.halted,
            "epoch_halted": self.epoch_halted,
            "running": self.sums.by_name(),
            "metrics": self.own_metrics,
            "restored_metrics": self.restored_figures,
            "history": _tables(self.history),
            "memory": self.memory,
        }

    @classmethod
    def from_tree(cls, data: Mapping[str, Any]) -> StateRecord:
        """The inverse of `to_tree`. Data that describes no state raises a built-in error."""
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
        sums = {name: list(tensors) for name, tensors in data["running"].items()}
        if not all(isinstance(each, Tensor) for tensors in sums.values() for each in tensors):
            raise ValueError("its running sums are not tensors")
        restored = data.get("restored_metrics")
        return cls.first(data["carry"])._replace(
            **counts,
            sums=StoredSums(sums),
            figures=as_figures(data["metrics"]),
            event=data["event"],
            memory=dict(data["memory"]),
            rows=[as_figures(row) for row in rows],
            halted=bool(data["halted"]),
            epoch_halted=bool(data["epoch_halted"]),
            restored_figures=None if restored is None else as_figures(restored),
            pending=tuple(map(str, data.get("pending", ()))),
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


def as_figures(metrics: Any) -> dict[str, float]:
    """`metrics`, which must be a dict from names to numbers, with floats."""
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
