"""What a search has found: each place once, with what it costs to look at."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

from ranvier.transforms.reads import data, places
from ranvier.transforms.reads.bytecode import Link
from ranvier.transforms.reads.objects import Authors
from ranvier.transforms.reads.places import ABSENT, ITEM_COST, PLACE_COST, Place

_UNNAMED = "a captured value"
_CHEAP_ITEMS = 4096


class Findings:
    """Each `watch` method notes a place and gives what it holds."""

    def __init__(self, authors: Authors, skips_bulk: bool) -> None:
        self.code: list[types.CodeType] = []
        self.met: dict[Hashable, object] = {}
        #: Whether anything was left out for its size.
        self.skipped = False
        #: For each container that was, a place that holds its length in place of its items.
        self.lengths: list[Place] = []
        self._authors, self._skips_bulk = authors, skips_bulk
        self._items = 0
        self._places: dict[Hashable, Place] = {}
        self._data: dict[tuple[int, str], tuple[object, tuple[Link, ...], str]] = {}

    def is_new(self, key: Hashable, held: object) -> bool:
        """Whether `key` is given for the first time."""
        is_new = key not in self.met
        self.met.setdefault(key, held)  # Or its address could be used again.
        return is_new

    def skips(self, items: int | None = None) -> bool:
        """Whether to leave out something with so many items, or with any number of them."""
        if not self._skips_bulk:
            return False
        if items is None or self._items + items > _CHEAP_ITEMS:
            self.skipped = True
            return True
        self._items += items
        return False

    def is_crowded(self) -> bool:
        """Whether there are more places than are cheap to watch."""
        return len(self._places) > _CHEAP_ITEMS

    def watch(self, holder: object, look: Callable[[Any, Any], Any], key: Any, name: str) -> Any:
        """One of the places of `holder`, or its only one if that is `key` too."""
        return self._note((id(holder), ABSENT if key is holder else key, "item"), look, key, name)

    def watch_attribute(self, owner: object, attribute: str, name: str) -> Any:
        """An attribute, which need not exist."""
        look = functools.partial(places.attribute_of, owner)
        return self._note((id(owner), attribute, "attribute"), look, attribute, name)

    def watch_length(self, value: object, name: str) -> Any:
        """Its length alone."""
        return self._note((id(value), "length"), places.length_of, value, f"len({name})")

    def watch_items(self, container: Any, name: str) -> Any:
        """All of its items."""
        where, count = (id(container), "items"), len(container)
        if self.skips(count):
            self.lengths.append(Place(places.length_of, container, count, name, where, PLACE_COST))
            return ()
        cost = PLACE_COST + count * ITEM_COST * (2 if isinstance(container, dict) else 1)
        return self._note(where, places.items_of, container, name, cost)

    def watch_all(self, containers: list[Any], name: str) -> Any:
        """All the items of many containers, as one place."""
        count = sum(map(len, containers))
        if self.skips(count):
            return ()
        dicts = [container for container in containers if isinstance(container, dict)]
        look = functools.partial(places.items_of_all, dicts)
        cost = (count + sum(map(len, dicts)) + 8 * len(containers)) * ITEM_COST
        return self._note((tuple(map(id, containers)), "all"), look, containers, name, cost)[1]

    def watch_data(self, value: object, steps: tuple[Link, ...], name: str) -> bool:
        """The part of some data that `steps` lead to, and whether it was not left out."""
        if self.skips(0 if data.is_small(value) else None):
            return False
        self._data.setdefault((id(value), repr(steps)), (value, steps, name or _UNNAMED))
        return True

    def places(self) -> dict[Hashable, Place]:
        """All that were noted, by `where`. Only now is any data copied."""
        found = dict(self._places)
        for where, (value, steps, name) in self._data.items():
            if not steps or (id(value), repr(())) not in self._data:
                snapshot = data.snapshot(value, steps)
                cost = PLACE_COST + snapshot.cost
                found[where] = Place(snapshot.matches, value, True, name, where, cost)
        return found

    def _note(
        self,
        where: Hashable,
        look: Callable[[Any, Any], Any],
        key: Any,
        name: str,
        cost: int = PLACE_COST,
    ) -> Any:
        if (known := self._places.get(where)) is not None:
            return known.seen
        seen = look(key, ABSENT)
        # Nobody rebinds the `np` of `import numpy as np`.
        if not (type(seen) is types.ModuleType and self._authors.is_library(seen)):
            self._places[where] = Place(look, key, seen, name or _UNNAMED, where, cost)
        return seen
