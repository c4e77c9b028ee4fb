"""Timing one function honestly: results are waited for, and short calls are timed in batches."""

import tracemalloc
from collections.abc import Callable
from itertools import repeat
from time import get_clock_info, perf_counter

from ranvier.core import tree

Call = Callable[[], object]

# A sample lasts a hundred ticks of the clock, and a hundred times the cost of reading it.
_SHORTEST_SAMPLE = 100 * max(get_clock_info("perf_counter").resolution, 1e-7)


def wait(result: object) -> bool:
    """Block until every array in `result` is computed. Says whether any can be waited for."""
    pending = [leaf for leaf in tree.leaves(result) if hasattr(leaf, "block_until_ready")]
    for leaf in pending:
        leaf.block_until_ready()
    return bool(pending)


def settled(call: Call) -> Call:
    """Run `call` once, and give a form of it that returns only when its work is done."""
    result = call()
    # Searching a result takes time in proportion to its size, so only those that need it pay.
    if not wait(result):
        return call
    if hasattr(result, "block_until_ready"):
        return lambda: call().block_until_ready()  # type: ignore[attr-defined]
    return lambda: wait(call())


def sample(call: Call, budget: float) -> tuple[list[float], int]:
    """Seconds per call for as many samples as fit `budget`, and the calls in each sample."""
    deadline = perf_counter() + budget
    calls = 1
    samples: list[float] = []
    while not samples or perf_counter() < deadline:
        elapsed = _time(call, calls)
        # Two samples must agree that a batch is long enough, since one may have been held up.
        if elapsed < _SHORTEST_SAMPLE and len(samples) < 2:
            calls, samples = 2 * calls, []
        else:
            samples.append(elapsed / calls)
    return samples, calls


def _time(call: Call, calls: int) -> float:
    turns = repeat(None, calls)
    start = perf_counter()
    for _ in turns:
        call()
    return perf_counter() - start


def peak_allocation(call: Call) -> int:
    """The most bytes that one call holds at a time, of those that Python and NumPy allocate."""
    already_tracing = tracemalloc.is_tracing()
    if not already_tracing:
        tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        call()
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not already_tracing:
            tracemalloc.stop()
