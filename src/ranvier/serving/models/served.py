"""What the kinds of model share: ports, and a queue through which requests take turns."""

from __future__ import annotations

import abc
import asyncio
import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ranvier.core.columns import listed
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.serving import limits
from ranvier.serving.errors import BusyError
from ranvier.serving.models.turns import Piece, Turns

#: By name. Strings are in arrays of objects.
Arrays: TypeAlias = dict[str, NDArray[Any]]

TEXT = np.dtype(object)

_Result = TypeVar("_Result")


class Port(NamedTuple):
    """An input or an output. A size of -1 is any."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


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
        return joined(answers)

    def _run_pieces(self, pieces: list[Piece]) -> list[dict[str, Any]]:
        places: dict[Hashable, list[int]] = {}
        for place, piece in enumerate(pieces):
            places.setdefault(piece.kind, []).append(place)
        answers = {}
        for kind, alike in places.items():
            outputs, start = self._run(kind, joined([pieces[place].rows for place in alike])), 0
            for place in alike:
                answers[place] = _cut(outputs, start, start := start + pieces[place].size)
        return [answers[place] for place in range(len(pieces))]


async def prepared(is_quick: bool, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """A function's result. Unless it `is_quick`, a thread finds it, and other requests go on."""
    return function(*arguments) if is_quick else await asyncio.to_thread(function, *arguments)


def joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The rows of all the `parts`, for each of their names."""
    if len(parts) == 1:
        return dict(parts[0])
    return {
        name: [row for part in parts for row in part[name]]
        if isinstance(first, list)
        else np.concatenate([part[name] for part in parts])
        for name, first in parts[0].items()
    }


def call_sizes(rows: int, sizes: Sequence[int]) -> Iterator[int]:
    """The `sizes` of the calls that take so many rows. The last is at least half full."""
    while rows > 0:
        fitting = [size for size in sizes if size <= 2 * rows]
        yield (size := next((size for size in fitting if size >= rows), fitting[-1]))
        rows -= size


def in_calls(
    call: Callable[[Arrays], Arrays], rows: Arrays, sizes: Sequence[int]
) -> dict[str, Any]:
    """What `call` gives for these rows, from calls that have only the given numbers of them."""
    count, start, outputs = len(next(iter(rows.values()))), 0, []
    for size in call_sizes(count, sizes):
        chosen = np.arange(start, start := start + size).clip(max=count - 1)
        outputs.append(call({name: x[chosen] for name, x in rows.items()}))
    return _cut(joined(outputs), 0, count)


def require_names(
    given: Collection[str], required: Collection[str], optional: Collection[str] = ()
) -> None:
    """Refuse a request that lacks an input, or has one that the model does not."""
    missing = [name for name in required if name not in given]
    unknown = [name for name in given if name not in required and name not in optional]
    if missing or unknown:
        faults = {"Missing": missing, "Unknown": unknown}
        raise ArgumentError(
            f"The model has the inputs {listed([*required, *optional])}."
            + "".join(f" {what}: {listed(names)}." for what, names in faults.items() if names)
        )


def require_items(count: int) -> None:
    if not 1 <= count <= limits.ITEMS:
        raise ShapeError(f"A request has from 1 to {limits.ITEMS} items, but this has {count}.")


def require_values(count: int) -> None:
    if count > limits.VALUES:
        raise ShapeError(
            f"An answer has at most {limits.VALUES} values, but this would have {count}. Send "
            "fewer items at a time."
        )


def require_characters(count: int) -> None:
    if count > limits.CHARACTERS:
        raise ShapeError(
            f"A request has at most {limits.CHARACTERS} characters of text, but this has {count}."
        )


def labelled(choices: NDArray[Any], classes: Sequence[str]) -> Arrays:
    """The outputs that name a classifier's `choices`, and each of its scores."""
    names = np.array(classes, TEXT)
    return {"label": names[choices], "classes": names}


def ports_of(outputs: Arrays) -> dict[str, Port]:
    """Those of a model that gave these outputs for some rows."""
    return {
        name: Port(x.dtype, x.shape if name == "classes" else (-1, *x.shape[1:]))
        for name, x in outputs.items()
    }


def _cut(rows: Mapping[str, Any], start: int, stop: int) -> dict[str, Any]:
    return {name: x[start:stop] for name, x in rows.items()}
