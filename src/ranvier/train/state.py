"""The state of a run as users see it: a view of a `StateRecord`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from ranvier import optim
from ranvier.core.arguments import finite
from ranvier.core.errors import ArgumentError, DTypeError, unknown_name
from ranvier.core.tree import Tree
from ranvier.train import carry as carries
from ranvier.train.record import StateRecord, as_figures

_REPLACEABLE = ("weights", "carry", "learning_rate", "metrics", "memory")


class State:
    """Where a run stands. It is immutable, it pickles, and `save_state` writes it to a file.

    >>> loop = train.Loop(lambda total, x, key: (total + x, {"x": x}), lambda x, key: 0.0)
    >>> state = loop.run([1.0, 2.0], epochs=3, progress=False)
    >>> state.step, state.epoch, state.carry.item(), state.history[-1]
    (6, 3, 9.0, {'x': 1.5})
    """

    _record: StateRecord

    def __init__(self, carry: Tree) -> None:
        vars(self)["_record"] = StateRecord.first(carry)

    @property
    def step(self) -> int:
        """How many steps are complete, since the first start."""
        return self._record.step

    @property
    def epoch(self) -> int:
        """How many epochs are complete."""
        return self._record.epoch

    @property
    def iteration(self) -> int:
        """How many steps of the epoch in progress are complete."""
        return self._record.iteration

    @property
    def memory(self) -> dict[str, Any]:
        """A dict in which handlers keep their own data."""
        return self._record.memory

    @property
    def halted(self) -> bool:
        """Whether a handler has stopped the run."""
        return self._record.halted

    @property
    def carry(self) -> Any:
        """What the step hands to the next. A trainer's is a dict of "weights" and "optimizer"."""
        return self._record.carry

    @property
    def weights(self) -> Any:
        """The model's weights. In a custom loop: the carry if it is a `Weights`, or its "weights"
        entry, or else None."""
        return self._record.weights

    @property
    def learning_rate(self) -> float | None:
        """The rate that the next step will use, or None if the loop has no optimizer with one."""
        return carries.learning_rate(self.carry)

    @property
    def metrics(self) -> dict[str, float]:
        """The figures of this epoch so far. Between epochs, those of the one just finished.

        After `restore_best`, those of the epoch that the weights are from.
        """
        return self._record.metrics

    @property
    def history(self) -> list[dict[str, float]]:
        """The figures of each finished epoch."""
        return self._record.history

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
        record = self._record
        if not changes.keys().isdisjoint(("carry", "weights", "learning_rate")):
            carry = changes.get("carry", self.carry)
            if "weights" in changes:
                carry = carries.with_weights(carry, changes["weights"])
            if "learning_rate" in changes:
                rate = finite("learning_rate", changes["learning_rate"], least=0)
                carry = carries.with_rate(carry, optim.set_learning_rate, rate)
            record = record.with_carry(carry)
        if "metrics" in changes and record.restored_figures is None:
            record = record._replace(figures=as_figures(changes["metrics"]))
        elif "metrics" in changes:
            record = record._replace(restored_figures=as_figures(changes["metrics"]))
        if "memory" in changes:
            if not isinstance(changes["memory"], Mapping):
                raise DTypeError(f"A state's memory is a dict, not {changes['memory']!r}.")
            record = record._replace(memory=dict(changes["memory"]))
        return view_of(record)

    def halt(self) -> State:
        """This state, asking the loop to stop once the other handlers of this event have run."""
        return view_of(self._record._replace(halted=True))

    def halt_epoch(self) -> State:
        """This state, asking the loop to end the epoch in progress and go on with the next."""
        return view_of(self._record._replace(epoch_halted=True))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A State is immutable. Use state.replace({name}=...).")

    def __reduce__(self) -> tuple[Any, ...]:
        return from_tree, (self._record.to_tree(),)

    def __repr__(self) -> str:
        return (
            f"State(step={self.step}, epoch={self.epoch}, iteration={self.iteration}, "
            f"metrics={self.metrics}{', halted=True' if self.halted else ''})"
        )


def view_of(record: StateRecord) -> State:
    """What a user is given of `record`."""
    state = object.__new__(State)
    state.__dict__["_record"] = record
    return state


def record_of(state: State) -> StateRecord:
    """The record behind a state that a user has given back."""
    return state._record


def from_tree(data: Mapping[str, Any]) -> State:
    """The state in a pickle."""
    return view_of(StateRecord.from_tree(data))
