"""Ranvier against itself: speed must not depend on the heap, the length of a run or its history.

A figure named `slowdown` is a ratio of times per step, and should be near 1.
"""

from dataclasses import replace
from functools import partial

import numpy as np

import ranvier as rv
from benchmarks.jobs import JOBS
from benchmarks.models import build_model, build_trainer
from benchmarks.worker import Figures, best_seconds, peak_memory
from ranvier import data


def rerun(budget: float) -> Figures:
    """Run `small-mlp` twice, then again beside 10,000 and 1,000,000 dicts, reused and rebuilt."""
    job = JOBS["small-mlp"]
    batches = data.batches(job.data(), job.batch)

    def run(loop):
        loop.run(batches, epochs=job.epochs, progress=False)

    loop = build_trainer(job)
    run(loop)
    compiles = rv.compile_stats().compiles
    second = best_seconds(partial(run, loop), budget / 2)
    figures = {"second_run_s": second}
    for count in (10_000, 1_000_000):
        heap = [{"index": index, "items": [index]} for index in range(count)]
        same = best_seconds(partial(run, loop), budget / 2)
        anew = best_seconds(lambda: run(build_trainer(job)), budget / 2)
        figures[f"same_loop_{len(heap)}_slowdown"] = same / second
        figures[f"new_loop_{len(heap)}_slowdown"] = anew / second
    return figures | {"later_compiles": rv.compile_stats().compiles - compiles}


def scaling(budget: float) -> Figures:
    """Shuffled `small-mlp` for 10 epochs, for 1,000, and for 10 on ten times the rows."""
    job = JOBS["small-mlp"]
    loop = build_trainer(job).metric("accuracy")
    figures = {}
    for name, steps, epochs in (
        ("10_epochs", job.steps, 10),
        ("1000_epochs", job.steps, 1000),
        ("10x_rows", 10 * job.steps, 10),
    ):
        batches = data.batches(replace(job, steps=steps).data(), job.batch, shuffle=True)
        loop.run(batches, progress=False)
        run = partial(loop.run, batches, epochs=epochs, progress=False)
        figures[f"{name}_epoch_s"] = best_seconds(run, budget) / epochs
        figures[f"{name}_peak_bytes"] = peak_memory()
    return figures


def short_epochs(budget: float) -> Figures:
    """`small-mlp`'s 100 epochs of 40 steps against one epoch of 4,000, in order and shuffled."""
    short = JOBS["small-mlp"]
    long = replace(short, steps=short.epochs * short.steps, epochs=1)
    loop = build_trainer(short)
    weights = build_model(short).init(short.example_batch())

    def run_of(job, shuffle):
        batches = data.batches(job.data(), job.batch, shuffle=shuffle)
        run = partial(loop.run, batches, weights, epochs=job.epochs, progress=False)
        run()
        return run

    figures = {}
    for name, shuffle in (("slowdown", False), ("shuffled_slowdown", True)):
        runs = run_of(short, shuffle), run_of(long, shuffle)
        # They take turns, so that a change in the machine's speed falls on both.
        turns = [[best_seconds(run, budget / 20) for run in runs] for _ in range(10)]
        many, one = map(min, zip(*turns, strict=True))
        figures[name] = many / one
    return figures


def dead_relu(budget: float) -> Figures:
    """Adam around step 100 and step 100,000, with half of the hidden units dead.

    The units die after one epoch, so their moments decay towards the subnormal numbers, on which
    many CPUs are slow.
    """
    job = replace(JOBS["wide-mlp"], example=(64,), batch=32)
    batches = data.batches(job.data(), job.batch)
    loop = build_trainer(job)
    state = loop.run(batches, progress=False)
    bias = np.array(state.weights.params["dense_0"]["bias"])
    bias[::2] = -1e6
    early = state.replace(weights=state.weights.merge(params={"dense_0": {"bias": bias}}))
    late = loop.from_state(early).run(batches, epochs=100_000 // job.steps, progress=False)

    def step_seconds(state):
        run = partial(loop.from_state(state).run, batches, epochs=state.epoch + 3, progress=False)
        return best_seconds(run, budget) / (3 * job.steps)

    first, last = step_seconds(early), step_seconds(late)
    return {"step_100_s": first, "step_100000_s": last, "slowdown": last / first}
