"""Putting sequences of like length together where their lengths are known only once they are read.

A batch whose examples have one shape stays as it is, so a dataset of such examples is never read
ahead. The others trade examples within a fixed stretch of the epoch, so the result does not depend
on where the reading began.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ranvier.core import tree
from ranvier.core.columns import Table
from ranvier.core.ragged import Indices, Ragged, is_padded, round_length
from ranvier.data.columns import as_tensor
from ranvier.data.grouping import grouped

#: The batches in a stretch. They are in memory together.
_STRETCH = 16


def regrouped(
    read: Callable[[Indices], Any], indices_of: Callable[[int], Indices], start: int, stop: int
) -> Iterator[Any]:
    """The batches from number `start` on, of the `stop` full ones that an epoch has."""
    ready: dict[int, Any] = {}
    for number in range(start, stop):
        if number not in ready:
            ready = {number: read(indices_of(number))}
            if has_padding(ready[number]):
                first = number - number % _STRETCH
                others = [*range(first, start), *range(number + 1, min(first + _STRETCH, stop))]
                ready |= {other: read(indices_of(other)) for other in others}
                trading = [each for each in sorted(ready) if has_padding(ready[each])]
                examples = np.concatenate([indices_of(each) for each in trading])
                traded = _traded([ready[each] for each in trading], examples)
                ready.update(zip(trading, traded, strict=True))
        yield ready.pop(number)


def has_padding(batch: Any) -> bool:
    """Whether any part of `batch` is a `Padded`."""
    return any(map(is_padded, tree.leaves(batch, is_padded)))


def _traded(batches: Sequence[Any], examples: Indices) -> list[Any]:
    """As many batches of the same `examples`, with those of like length together."""

    def joined(*parts: Any) -> Any:
        if not any(map(is_padded, parts)) and len({part.shape for part in parts}) == 1:
            return np.concatenate(parts)
        each = [part.unpadded() if is_padded(part) else np.asarray(part) for part in parts]
        return Ragged([row for rows in each for row in rows], examples.tolist(), "the source")

    def taken(rows: Indices, whole: Any, like: Any) -> Any:
        if isinstance(whole, Ragged):
            return whole.padded(rows, round_length(int(whole.lengths[rows].max())))
        part = as_tensor(whole[rows])
        return Table(part, like.columns) if isinstance(like, Table) else part

    wholes, structure = tree.flatten(tree.map(joined, *batches, is_leaf=is_padded))
    likes = tree.leaves(batches[0], is_padded)
    longest = np.max([whole.lengths for whole in wholes if isinstance(whole, Ragged)], axis=0)
    buckets = np.array([round_length(length) for length in longest.tolist()])
    order = grouped(np.arange(len(examples)), buckets, len(examples) // len(batches), False)
    return [
        structure.unflatten([taken(rows, *pair) for pair in zip(wholes, likes, strict=True)])
        for rows in np.split(order, len(batches))
    ]
