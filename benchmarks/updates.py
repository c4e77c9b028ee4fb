"""Updates in place: the time to write a row must not depend on how many others there are.

A figure named `slowdown` is a ratio of times per row written, and should be near 1.
"""

from functools import partial

import ranvier as rv
from benchmarks.worker import Figures, best_seconds


def cache_slot(budget: float) -> Figures:
    """Write one slot of a donated cache of 16 and of 16,384, without and with a read after it."""

    def write(cache, slot, values):
        return cache.at[:, slot].set(values), None

    def write_and_read(cache, slot, values):
        cache = cache.at[:, slot].set(values)
        return cache, cache[:, slot - 1]

    def seconds(fn, slots):
        step, cache = rv.jit(fn, donate=0), rv.zeros((4, slots, 256))
        slot, values = rv.asarray(7), rv.ones((4, 256))

        def call():
            nonlocal cache
            cache, _ = step(cache, slot, values)

        call()
        return best_seconds(call, budget / 4)

    figures = {}
    for fn in (write, write_and_read):
        small, large = seconds(fn, 16), seconds(fn, 16384)
        figures |= {f"{fn.__name__}_s": large, f"{fn.__name__}_slowdown": large / small}
    return figures


def old_rows(budget: float) -> Figures:
    """A `scan` that updates each of 2,000 and of 20,000 rows, and reads the one before."""

    @rv.jit
    def sweep(rows):
        return rv.scan(lambda c, i: (c.at[i].add(1), c[i - 1]), rows, rv.arange(len(rows)))

    def seconds_per_row(count):
        call = partial(sweep, rv.zeros((count, 16)))
        call()
        return best_seconds(call, budget / 2) / count

    small, large = seconds_per_row(2_000), seconds_per_row(20_000)
    return {"row_s": large, "slowdown": large / small}
