"""Handlers that have yet to see a state which an earlier handler of the same event has kept.

A run that goes on from that state calls them first. They are found by name, because its loop may
lack some, such as the one that kept the state.
"""

from collections.abc import Sequence

from ranvier.train.handlers.base import Callback, Listener
from ranvier.train.record import StateRecord


def marking(listeners: Sequence[Listener]) -> list[Listener]:
    """One event's listeners, with users' own given states that name the handlers still to come."""
    marked = []
    for place, listener in enumerate(listeners):
        later = tuple(each.name for each in listeners[place + 1 :] if each.name)
        is_plain = listener.built_in or not later
        marked.append(listener if is_plain else listener._replace(call=_told(listener.call, later)))
    return marked


def among(listeners: Sequence[Listener], names: Sequence[str]) -> list[Listener]:
    """The listeners that have these names. Of several with one name, the last ones."""
    left, found = list(names), []
    for listener in reversed(listeners):
        if listener.name in left:
            left.remove(listener.name)
            found.append(listener)
    return found[::-1]


def _told(call: Callback, later: tuple[str, ...]) -> Callback:
    def told(state: StateRecord) -> StateRecord | None:
        result = call(state._replace(pending=later))
        return None if result is None else result._replace(pending=())

    return told
