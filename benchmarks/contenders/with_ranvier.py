"""Ranvier, through its public training loop."""

from collections.abc import Callable

import ranvier as rv
from benchmarks.jobs import Job
from benchmarks.models import build_model, build_trainer
from ranvier import data


def prepare(job: Job, variant: str, device: str) -> Callable[[], float]:
    """Variants: `native` and `xla`; on `native`, a plain `list`, and a `handler` on every step."""
    rv.set_backend(f"xla:{device}" if variant == "xla" else "native")
    x, y = job.data()
    weights = build_model(job).init(x[: job.batch])
    loop = build_trainer(job)
    if variant == "handler":
        loop = loop.on("iteration_completed", lambda state: None)
    if variant == "list":
        batches = list(zip(*job.stacked_batches(), strict=True))
    elif device == "gpu":  # The peers' data is on the device already, too.
        batches = data.batches((rv.asarray(x), rv.asarray(y)), job.batch)
    else:
        batches = data.batches((x, y), job.batch)

    def run() -> float:
        return loop.run(batches, weights, epochs=job.epochs, progress=False).history[-1]["loss"]

    return run
