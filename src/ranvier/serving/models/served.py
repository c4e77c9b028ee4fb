"""What the models that answer rows share: a queue through which requests take turns."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ranvier.serving import limits
from ranvier.serving.errors import BusyError
from ranvier.serving.models.ports import Arrays, Port
from ranvier.serving.models.turns import Piece, Turns


class Served(abc.ABC):
    """A model that answers rows. It has compiled its shapes by the time it is made."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def __init__(self) -> None:
        self.worker = Turns(self._run_pieces)
        self._accepted = 0

    @abc.abstractmethod
    async def infer(self, inputs: Arrays) -> Arrays:
        """The outputs for one request."""

    @abc.abstractmethod
    def _run(self, kind: Any, rows: dict[str, Any]) -> dict[str, Any]:
        """The outputs for some rows of one kind, each with an entry for each row."""

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        """One of the places of accepted requests. With it, no piece of a request is refused."""
        if self._accepted >= limits.REQUESTS:
            raise BusyError(f"The queue of {limits.REQUESTS} is full. Try again later.")
        self._accepted += 1
        try:
            yield
        finally:
            self._accepted -= 1

    async def _answer(self, whole: Piece, most: int) -> dict[str, Any]:
        """A request has `most` rows in the queue at a time, so a large one holds up nobody."""
        answers = []
        for start in range(0, whole.size, most):
            rows = _cut(whole.rows, start, start + most)
            answers.append(await self.worker.call(Piece(whole.kind, rows)))
        return _joined(answers)

    def _run_pieces(self, pieces: list[Piece]) -> list[dict[str, Any]]:
        places: dict[Hashable, list[int]] = {}
        for place, piece in enumerate(pieces):
            places.setdefault(piece.kind, []).append(place)
        answers = {}
        for kind, alike in places.items():
            outputs, start = self._run(kind, _joined([pieces[place].rows for place in alike])), 0
            for place in alike:
                stop = start + pieces[place].size
                answers[place], start = _cut(outputs, start, stop), stop
        return [answers[place] for place in range(len(pieces))]


def _joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The rows of all the `parts`, for each of their names."""
    if len(parts) == 1:
        return dict(parts[0])
    return {
        name: [row for part in parts for row in part[name]]
        if isinstance(first, list)
        else np.concatenate([part[name] for part in parts])
        for name, first in parts[0].items()
    }


def _call_sizes(rows: int, sizes: Sequence[int]) -> Iterator[int]:
    """The `sizes` of the calls that take so many rows. The last is at least half full."""
    while rows > 0:
        fitting = [size for size in sizes if size <= 2 * rows]
        size = next((size for size in fitting if size >= rows), fitting[-1])
        yield size
        rows -= size


def in_calls(
    call: Callable[[Arrays], Arrays], rows: Arrays, sizes: Sequence[int]
) -> dict[str, Any]:
    """What `call` gives for these rows, from calls that have only the given numbers of them."""
    count, start, outputs = len(next(iter(rows.values()))), 0, []
    for size in _call_sizes(count, sizes):
        chosen = np.arange(start, start + size).clip(max=count - 1)
        outputs.append(call({name: x[chosen] for name, x in rows.items()}))
        start += size
    return _cut(_joined(outputs), 0, count)


def _cut(rows: Mapping[str, Any], start: int, stop: int) -> dict[str, Any]:
    return {name: x[start:stop] for name, x in rows.items()}
