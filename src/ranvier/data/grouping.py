"""Putting sequences of like length in one batch, so that a few padded lengths waste little."""

import numpy as np

from ranvier.core.ragged import Indices

#: One step in this many may be padding.
_WASTE = 5


def buckets_for(lengths: Indices, size: int) -> Indices:
    """For each example, the number of its bucket. The examples of one are padded to one length.

    The buckets are the fewest that waste little in batches of `size`. Each costs a compile, which
    a short epoch cannot repay, so there are at most 5, or 12 for a long one.
    """
    # The longest of each full batch, if the examples were sorted. The shortest are left over.
    longest = np.sort(lengths)[::-size][: max(len(lengths) // size, 1)][::-1]
    # Lengths that agree in their first seven bits are one choice, which bounds the search.
    fractions, exponents = np.frexp(longest)
    is_last = (np.diff(np.floor(fractions * 128)) != 0) | (np.diff(exponents) != 0)
    counts = np.flatnonzero(np.append(is_last, True)) + 1
    limits = longest[counts - 1]

    # The steps in the first `counts[j]` batches, and the limits of the best buckets for them.
    steps, chosen = limits * counts, [[limit] for limit in limits]
    added = limits[:, None] * (counts[:, None] - counts)
    wanted = np.sort(lengths)[-len(longest) * size :].sum() * _WASTE // ((_WASTE - 1) * size)
    for _ in range(1, min(max(len(longest) // 16, 5), 12)):
        if steps[-1] <= wanted:
            break
        totals = np.where(added >= 0, steps + added, np.iinfo(np.int64).max)
        steps, before = totals.min(axis=1), totals.argmin(axis=1)
        chosen = [[*chosen[i], limit] for i, limit in zip(before, limits, strict=True)]
    return np.searchsorted(np.unique(chosen[-1]), lengths).astype(np.int64)


def padded_lengths(lengths: Indices, buckets: Indices) -> Indices:
    """For each example, what its bucket pads to. A batch takes the greatest among its examples."""
    longest = np.full(buckets.max() + 1, 2)  # An axis of size 1 would broadcast.
    np.maximum.at(longest, buckets, lengths)
    return np.maximum.accumulate(longest)[buckets]


def grouped(order: Indices, buckets: Indices, size: int, drop_last: bool) -> Indices:
    """`order`, with the examples of a bucket together in batches, each where its middle one was.

    A short last batch is of the first bucket, so that it has one shape in every epoch. Examples
    that are dropped are the last of `order`, so that each has the same chance.
    """
    short = len(order) % size
    places = np.arange(len(order))
    candidates = places if drop_last else np.flatnonzero(buckets[order] == buckets.min())
    last = candidates[len(candidates) - short :]
    places = np.delete(places, last)
    batches = places[np.argsort(buckets[order[places]], kind="stable")].reshape(-1, size)
    return order[np.append(batches[np.argsort(batches[:, size // 2])], last)]
