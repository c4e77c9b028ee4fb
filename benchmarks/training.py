"""Measuring one contender on one training job."""

import importlib
import math
import time
from dataclasses import replace

from benchmarks.jobs import SIZES
from benchmarks.worker import Figures, best_seconds, peak_memory, since_launch

# A GPU ends an epoch within milliseconds, so that a shorter run would mostly time its own start.
_FEWEST_EPOCHS_ON_GPU = 20


def measure(
    job: str, size: str, contender: str, device: str, budget: float, warm: bool = False
) -> Figures:
    """Train once from a fresh process and then, unless the cache is `warm`, again for `budget`.

    `compile_s` is what the first run took beyond the best later one. For every contender it
    includes making the data and the weights, tracing, and starting the compiler.
    """
    library, variant = contender.split("-")
    prepare = importlib.import_module(f"benchmarks.contenders.with_{library}").prepare
    description = SIZES[size][job]
    if device == "gpu":
        description = replace(description, epochs=max(description.epochs, _FEWEST_EPOCHS_ON_GPU))
    start = time.perf_counter()
    run = prepare(description, variant, device)
    loss = run()
    first, trained, memory = time.perf_counter() - start, since_launch(), peak_memory()
    if not math.isfinite(loss):
        raise ArithmeticError(f"Training ended with a loss of {loss}.")
    if warm:
        return {"warm_start_s": trained}
    best = best_seconds(run, budget)
    return {
        "step_s": best / (description.epochs * description.steps),
        "compile_s": max(first - best, 0.0),
        "cold_start_s": trained,
        "peak_bytes": memory,
    }
