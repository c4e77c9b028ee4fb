"""Holding a resumed run to the user's handlers that have changed its state.

Nothing tells a handler that only watches from one that does not, until it acts. So a checkpoint
lists those that have been there all along, and which of them have acted. A resume must have those
that have. Any that is not on the list may watch, and is refused when it first does more.
"""

from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ranvier.core import tracing
from ranvier.core.errors import ArgumentError, printable
from ranvier.nn import Metric
from ranvier.train.checkpoints.code_text import CODE, THIS_PYTHON, CodeText
from ranvier.train.events import EPOCH_ENDS
from ranvier.train.record import StateRecord

_HANDLERS = "your handlers"
_METRICS = "metrics"
# What happens at these is in no checkpoint: each call of `run` does it anew.
_LAST_EVENTS = ("halted", "completed")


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


@dataclasses.dataclass
class _Entry:
    handler: OwnHandler
    text: CodeText
    has_acted: bool = False
    #: Whether the run has passed a point at which it was due without it.
    is_late: bool = False

    def to_tree(self) -> dict[str, Any]:
        handler = self.handler
        due = {"event": handler.event, "every": str(handler.every), "once": str(handler.once)}
        return {"name": handler.name, "has_acted": self.has_acted, "text": due | self.text.now()}


class OwnHandlers:
    """The user's handlers in one run, and the metrics that handlers go by."""

    def __init__(
        self,
        handlers: Sequence[OwnHandler] = (),
        metrics: Mapping[str, Metric] | None = None,
        monitored: frozenset[str] = frozenset(),
    ) -> None:
        """`metrics` are by the names of their figures. Built-in handlers go by `monitored`."""
        self._entries = {
            id(each): _Entry(each, CodeText(handler=each.function, when=each.when))
            for each in handlers
            if each.event not in _LAST_EVENTS
        }
        self._monitored = monitored
        own = metrics or {}
        self._metrics = {name: CodeText(metric=own[name]).now() for name in own}

    def settings(self) -> dict[str, Any]:
        """What a checkpoint keeps. It is made anew for each, since handlers have variables."""
        listed = [entry.to_tree() for entry in self._entries.values() if not entry.is_late]
        return {_HANDLERS: listed, _METRICS: self._metrics}

    def take_up(self, recorded: Mapping[str, Any], state: StateRecord) -> list[str]:
        """Go on from the settings of a checkpoint at `state`. Gives the causes not to."""
        if _HANDLERS not in recorded:
            return []
        entries = list(self._entries.values())
        left = {place: entry.to_tree() for place, entry in enumerate(entries)}
        causes, actors = [], []
        for then in sorted(recorded[_HANDLERS], key=lambda then: not then["has_acted"]):
            alike = (n for n, now in left.items() if not _difference(then["text"], now["text"]))
            if (place := next(alike, None)) is not None:
                del left[place]
                entries[place].has_acted = bool(then["has_acted"])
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

    def call(
        self,
        handler: OwnHandler,
        call: Callable[[StateRecord], StateRecord | None],
        state: StateRecord,
    ) -> StateRecord | None:
        """`call(state)`, noting whether `handler` has acted."""
        entry = self._entries.get(id(handler))
        if entry is None or entry.has_acted:
            return call(state)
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
                f"The handler {printable(handler.name)} changes the state, but the run that was "
                "resumed had no such handler, or one with other code or other values in its "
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
    return f"{start} {_difference(then['text'], namesakes[0]) if namesakes else 'is missing'}"


def _difference(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    """The first way in which two descriptions differ, in words. Empty if they do not."""
    for path in {**then, **now}:
        old, new = then.get(path, "absent"), now.get(path, "absent")
        if old == new or (_is_foreign(old) and new.startswith(CODE)):
            continue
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
