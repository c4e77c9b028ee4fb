"""Updates in place: the time to write a row must not depend on how many others there are.

A figure named `slowdown` is a ratio of times per row written, and should be near 1.
"""

from dataclasses import replace
from functools import partial

import ranvier as rv
from benchmarks.contenders.with_ranvier import prepare
from benchmarks.jobs import JOBS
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


def table_size(budget: float) -> Figures:
    """A `recommender` step on 200,000 rows and on 2,000,000, from arrays and from a list.

    A step is what a longer run adds. `run` is the rest, such as making and copying the moments.
    """

    def seconds(variant, rows):
        job = replace(JOBS["recommender"], table=(rows, 32))
        runs = [prepare(replace(job, steps=steps), variant, "cpu") for steps in (100, 2100)]
        for run in runs:
            run()
        short, long = (best_seconds(run, budget) for run in runs)
        step = (long - short) / 2000
        return step, short - 100 * step

    figures = {}
    for source, variant in (("arrays", "native"), ("list", "list")):
        (small, _), (large, rest) = seconds(variant, 200_000), seconds(variant, 2_000_000)
        figures |= {f"{source}_step_s": large, f"{source}_slowdown": large / small, "run_s": rest}
    return figures
