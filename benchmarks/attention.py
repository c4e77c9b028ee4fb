"""Attention by length: neither its memory for each step nor its compile time may grow.

A `growth` is the figure for 16,384 steps over that for 4,096. Memory's should be about 4, and the
compile time's near 1. The arena's is exact, where the process's peak has some slack to start with.
"""

import re
import time
from functools import partial

import numpy as np

import ranvier as rv
from benchmarks.worker import Figures, best_seconds, peak_memory

HEADS, WIDTH = 2, 64


def by_length(budget: float) -> Figures:
    """The gradient of causal attention. Memory is the rise in the process's peak, with operands."""

    def loss(queries, keys, values):
        return rv.sum(rv.nn.functional.attention(queries, keys, values, causal=True))

    gradient = rv.jit(rv.grad(loss, (0, 1, 2)))

    def measure(length: int) -> Figures:
        shape = (3, 1, length, HEADS, WIDTH)
        operands = np.random.default_rng(0).standard_normal(shape, np.float32)
        start = time.perf_counter()
        arena = re.search(r"arena of ([\d,]+) bytes", gradient.explain(*operands))[1]
        figures = {"compile_s": time.perf_counter() - start, "arena": int(arena.replace(",", ""))}
        best = best_seconds(partial(gradient, *operands), budget / 3)
        return figures | {"gradient_s": best, "peak_bytes": peak_memory()}

    start = measure(256)["peak_bytes"]  # By now the compiler is loaded.
    short, long = measure(4096), measure(16384)
    return {
        "gradient_s": long["gradient_s"],
        "added_bytes": long["peak_bytes"] - start,
        "memory_growth": (long["peak_bytes"] - start) / (short["peak_bytes"] - start),
        "arena_growth": long["arena"] / short["arena"],
        "compile_growth": long["compile_s"] / short["compile_s"],
    }
