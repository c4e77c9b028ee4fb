"""Holding a resumed run to the user's handlers that have changed its state.

Nothing tells a handler that only watches from one that does not, until it acts. So a checkpoint
lists those that have been there all along, and which of them have acted. A resume must have those
that have. Any that is not on the list may watch, and is refused when it first does more.

A handler is also the same if it is as the run first had it, and its saved variables make it so.
"""

from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ranvier.core import tracing
from ranvier.core.errors import ArgumentError, printable
from ranvier.nn import Metric
from ranvier.train.checkpoints import variables
from ranvier.train.checkpoints.bytecode import ADDING
from ranvier.train.checkpoints.code_text import CLOCK, CODE, THIS_PYTHON, CodeText
from ranvier.train.events import EPOCH_ENDS
from ranvier.train.record import StateRecord

_HANDLERS = "your handlers"
_METRICS = "metrics"
# What happens at these is in no checkpoint: each call of `run` does it anew.
_LAST_EVENTS = ("halted", "completed")
# Code with none of these only watches. Its variables are the process's own, as a job's quota is.
_WAYS_TO_ACT = ("replace", "memory", "halt", "halt_epoch")


class OwnHandler(Protocol):
    """What was given to `Loop.on`."""

    event: str
    every: int
    once: int | None
    when: Any

    @property
    def function(self) -> Any:
        """The handler itself."""

    @property
    def name(self) -> str:
        """What messages call it."""


@dataclasses.dataclass(eq=False)
class _Entry:
    handler: OwnHandler
    text: CodeText
    has_acted: bool = False
    #: Whether the run has passed a point at which it was due without it.
    is_late: bool = False

    def __post_init__(self) -> None:
        #: Its text before the run first called any handler.
        self.first = self.described()

    def described(self) -> dict[str, str]:
        handler = self.handler
        due = {"event": handler.event, "every": str(handler.every), "once": str(handler.once)}
        return due | self.text.now()

    def is_repeatable(self) -> bool:
        """Whether a call of it leaves the variables alone."""
        return not _difference(self.first, self.described()) and self.text.names.isdisjoint(ADDING)

    def to_tree(self, with_variables: bool) -> dict[str, Any]:
        text = self.described()
        tree = {"name": self.handler.name, "has_acted": self.has_acted, "text": text}
        may_act = self.has_acted or not self.text.names.isdisjoint(_WAYS_TO_ACT)
        if with_variables and may_act and (changed := list(_differing(self.first, text))):
            values = variables.saved(self.text.variables, changed)
            return tree | {"first": self.first, "variables": values}
        return tree


class _Occurrence(NamedTuple):
    event: str
    number: int

    def is_after(self, state: StateRecord) -> bool:
        return self.number > _past(self.event, state)


class _Snapshot(NamedTuple):
    """The handlers as they stood before an occurrence, and the calls that they had had."""

    before: _Occurrence
    calls: list[_Occurrence]
    listed: list[dict[str, Any]]


class OwnHandlers:
    """The user's handlers in one run, and the metrics that handlers go by."""

    def __init__(
        self,
        handlers: Sequence[OwnHandler] = (),
        metrics: Mapping[str, Metric] | None = None,
        monitored: frozenset[str] = frozenset(),
        is_alone: bool = True,
    ) -> None:
        """`metrics` are by the names of their figures. Built-in handlers go by `monitored`.

        Unless the process `is_alone`, no variables are put back, since the others' are not known.
        """
        self._entries = {
            id(each): _Entry(each, CodeText(handler=each.function, when=each.when))
            for each in handlers
            if each.event not in _LAST_EVENTS
        }
        self._monitored = monitored
        self._is_alone = is_alone
        self._last_calls: dict[_Entry, _Occurrence] = {}
        self._snapshot: _Snapshot | None = None
        self._undoings: list[Callable[[], None]] = []
        own = metrics or {}
        self._metrics = {name: CodeText(metric=own[name]).now() for name in own}

    def settings(self, state: StateRecord) -> dict[str, Any]:
        """What a checkpoint of `state` keeps."""
        # After an error, `state` may be from before calls that have changed the variables.
        ahead = [entry for entry, call in self._last_calls.items() if call.is_after(state)]
        kept = self._snapshot
        if kept and kept.before.is_after(state) and not any(c.is_after(state) for c in kept.calls):
            listed = kept.listed
        else:
            listed = self._listed(all(entry.is_repeatable() for entry in ahead))
        return {_HANDLERS: listed, _METRICS: self._metrics}

    def _listed(self, with_variables: bool) -> list[dict[str, Any]]:
        return [each.to_tree(with_variables) for each in self._entries.values() if not each.is_late]

    def take_up(self, recorded: Mapping[str, Any], state: StateRecord) -> list[str]:
        """Go on from the settings of a checkpoint at `state`. Gives the causes not to."""
        if _HANDLERS not in recorded:
            return []
        entries = list(self._entries.values())
        if self._is_alone:
            self._put_back(recorded[_HANDLERS])
        left = {place: entry.to_tree(False) for place, entry in enumerate(entries)}
        causes, actors = [], []
        for then in sorted(recorded[_HANDLERS], key=lambda then: not then["has_acted"]):
            alike = (n for n, now in left.items() if not _difference(then["text"], now["text"]))
            if (place := next(alike, None)) is not None:
                del left[place]
                entries[place].has_acted = bool(then["has_acted"])
                entries[place].first = dict(then.get("first", entries[place].first))
                if then["has_acted"]:
                    actors.append((then["text"]["event"], place))
                    _warn_if_unchecked(f"handler {then['name']}", then["text"])
            elif then["has_acted"]:
                causes.append(_without(then, list(left.values())))
        if sorted(actors) != sorted(actors, key=operator.itemgetter(0)):
            causes.append("your handlers that have changed the state are in another order")
        for place in left:
            handler = entries[place].handler
            entries[place].is_late = (handler.once or handler.every) <= _past(handler.event, state)
        for name in sorted(self._deciding(None) & self._metrics.keys() & recorded[_METRICS].keys()):
            then, now = recorded[_METRICS][name], self._metrics[name]
            if difference := _difference(then, now):
                causes.append(f"the metric {name!r}, which a handler goes by, {difference}")
            _warn_if_unchecked(f"metric {name!r}", then)
        return causes

    def undo(self) -> None:
        """Leave the handlers' variables as `take_up` found them."""
        while self._undoings:
            self._undoings.pop()()

    def _put_back(self, recorded: Sequence[Mapping[str, Any]]) -> None:
        """Give each handler that is as the run first had it the variables that it has had since."""
        fresh = list(self._entries.values())
        for then in recorded:
            alike = (each for each in fresh if not _difference(then["first"], each.first))
            if "first" in then and (entry := next(alike, None)):
                fresh.remove(entry)
                self._undoings.append(variables.put_back(entry.text.variables, then["variables"]))

    def call(
        self,
        handler: OwnHandler,
        call: Callable[[StateRecord], StateRecord | None],
        state: StateRecord,
    ) -> StateRecord | None:
        """`call(state)`, noting whether `handler` has acted."""
        entry = self._entries.get(id(handler))
        if entry is None:
            return call(state)
        now = _Occurrence(handler.event, _past(handler.event, state))
        # One for each step would cost more than a small step does.
        if now.event.startswith("epoch") and not (self._snapshot and self._snapshot.before == now):
            self._snapshot = _Snapshot(now, list(self._last_calls.values()), self._listed(True))
        self._last_calls[entry] = now
        return call(state) if entry.has_acted else self._watched(entry, call, state)

    def _watched(
        self, entry: _Entry, call: Callable[[StateRecord], StateRecord | None], state: StateRecord
    ) -> StateRecord | None:
        before = list(_held(state.memory))  # It may be changed in place.
        result = call(state)
        new = state if result is None else result
        after = list(_held(new.memory))
        is_same = len(before) == len(after) and all(
            a is b and m == n for (a, m), (b, n) in zip(before, after, strict=True)
        )
        if is_same and (new is state or not self._steers(entry, state, new)):
            return result
        if entry.is_late:
            raise ArgumentError(
                f"The handler {printable(entry.handler.name)} changes the state, but the run that "
                "was resumed had no such handler, or one with other code or other values in its "
                "variables. No unbroken run would give the result. To go on regardless, use "
                "loop.from_state(train.load_state(folder)) without resume=True."
            )
        entry.has_acted = True
        return result

    def _steers(self, entry: _Entry, old: StateRecord, new: StateRecord) -> bool:
        """Whether later steps may differ. A halt changes none, and nor does a figure for a log."""
        if new.epoch_halted != old.epoch_halted:
            return True
        if new.leaves is not old.leaves and any(map(operator.is_not, new.leaves, old.leaves)):
            return True
        names = () if new.figures is old.figures else self._deciding(entry)
        return any(repr(old.metrics.get(name)) != repr(new.metrics.get(name)) for name in names)

    def _deciding(self, other_than: _Entry | None) -> frozenset[str]:
        """The figures that built-in handlers go by, and any that a handler which acts may name."""
        actors = [e for e in self._entries.values() if e.has_acted and e is not other_than]
        return self._monitored.union(*(entry.text.strings for entry in actors))


def _held(value: Any) -> Iterator[tuple[object, int]]:
    """The objects in a memory. A list goes by its length, since it may be long."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield key, 0
            yield from _held(part)
    else:
        yield value, len(value) if isinstance(value, list | set) else 0


def _past(event: str, state: StateRecord) -> int:
    """How many occurrences of `event` lie behind `state`."""
    if event == "started":
        return bool(state.event)
    if event.startswith("iteration"):
        return state.step + (event == state.event == "iteration_started")
    is_in_epoch = state.event not in ("", "started", *EPOCH_ENDS)
    return state.epoch + (event == "epoch_started" and is_in_epoch)


def _without(then: Mapping[str, Any], others: list[dict[str, Any]]) -> str:
    """The cause, if none of the `others` is the handler that a checkpoint has as `then`."""
    start = f"your handler {then['name']}, which has changed the state,"
    namesakes = [now["text"] for now in others if now["name"] == then["name"]]
    namesakes.sort(key=lambda now: now["event"] != then["text"]["event"])
    if not namesakes:
        return f"{start} is missing"
    # An edit is what differs from the start of the run as well.
    edited = set(_differing(then.get("first", then["text"]), namesakes[0]))
    edits = {path: text for path, text in then["text"].items() if path in edited}
    edit = _difference(namesakes[0] | edits, namesakes[0])
    return f"{start} {edit or _difference(then['text'], namesakes[0])}"


def _differing(then: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    """The paths at which two descriptions differ."""
    for path in {**then, **now}:
        old, new = then.get(path, "absent"), now.get(path, "absent")
        are_clocks = old.startswith(CLOCK) and new.startswith(CLOCK)
        is_unchecked = are_clocks or (_is_foreign(old) and new.startswith(CODE))
        if not is_unchecked and old.removeprefix(CLOCK) != new.removeprefix(CLOCK):
            yield path


def _difference(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    """The first way in which two descriptions differ, in words. Empty if they do not."""
    for path in _differing(then, now):
        old, new = then.get(path, "absent"), now.get(path, "absent")
        if old.startswith(CODE) and new.startswith(CODE):
            return f"has other code in {path}"
        is_hash = any(len(text) >= 32 and text.isalnum() for text in (old, new))
        values = "" if is_hash else f": it was {old}, and is now {new}"
        advice = " (what changes during a run belongs in state.memory)" if " > " in path else ""
        return f"differs at {path}{values}{advice}"
    return ""


def _is_foreign(text: str) -> bool:
    return text.startswith(CODE) and not text.startswith(THIS_PYTHON)


def _warn_if_unchecked(what: str, then: Mapping[str, str]) -> None:
    if any(map(_is_foreign, then.values())):
        message = (
            "The checkpoint is from another version of Python, so a change in the code of your "
            f"{printable(what)} would go unnoticed. Going on from it."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=tracing.user_level())
