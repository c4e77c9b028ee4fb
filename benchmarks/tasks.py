"""The list of what can be measured, and running one entry of it in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.jobs import JOBS, SIZES
from benchmarks.worker import Figures

# Left out unless named, because each compiles for most of a minute.
OPTIONAL_CONTENDERS = {"torch-compile"}


@dataclass(frozen=True)
class Task:
    """One contender on one benchmark at one size."""

    benchmark: str
    size: str
    contender: str
    function: str  # As "module:name", within this package.
    arguments: dict[str, str] = field(default_factory=dict)
    rival: str | None = None  # The one peer to compare with, in place of the best.
    restart: bool = False  # Whether to start a second time, with the first start's cache.


class TaskError(Exception):
    """A contender's process failed."""


def all_tasks() -> Iterator[Task]:
    """Every task, with those that are compared with each other side by side."""
    for size in SIZES:
        for job in JOBS:
            yield from _training_tasks(job, size)
    for name, peers in (("stack", ("jax", "numpy")), ("predict", ("jax",))):
        for contender in ("ranvier-native", "ranvier-xla", *peers):
            arguments = {"contender": contender}
            yield Task(name, "standard", contender, f"calls:{name}", arguments, rival="jax")
    for size in SIZES:
        for contender in ("ranvier-native", "numpy"):
            yield Task(
                "matmul", size, contender, "calls:matmul", {"contender": contender, "size": size}
            )
    for name in ("rerun", "scaling", "dead-relu"):
        yield Task(name, "standard", "ranvier-native", f"steadiness:{name.replace('-', '_')}")
    for contender in ("ranvier-native", "ranvier-xla", "torch-eager", "torch-compile"):
        yield Task("resnet", "standard", contender, "resnet:measure", {"contender": contender})


def _training_tasks(job: str, size: str) -> Iterator[Task]:
    def task(contender: str, rival: str | None = None, cached: bool = False) -> Task:
        arguments = {"job": job, "size": size, "contender": contender}
        restart = cached and size == "standard"
        return Task(job, size, contender, "training:measure", arguments, rival, restart)

    yield task("ranvier-native", cached=True)
    if (job, size) == ("small-mlp", "standard"):
        yield task("ranvier-list", rival="jax-step")
        yield task("ranvier-handler", rival="jax-step")
        yield task("ranvier-xla", rival="jax-scan", cached=True)
    yield task("jax-step", cached=True)
    yield task("jax-scan", cached=True)
    yield task("torch-eager")
    yield task("torch-compile", cached=True)
    if JOBS[job].kind == "mlp" and size == "standard":
        yield task("keras-fit")


def run_task(task: Task, budget: float) -> Figures:
    """The task's figures, from a process that starts with empty compile caches."""
    arguments = task.arguments | {"budget": budget}
    with tempfile.TemporaryDirectory() as cache:
        figures = _launch(task.function, arguments, cache)
        if task.restart:
            figures |= _launch(task.function, arguments | {"warm": True}, cache)
    return figures


def _launch(function: str, arguments: dict[str, object], cache: str) -> Figures:
    environment = os.environ | {
        "RANVIER_BACKEND": "native",
        "RANVIER_CACHE_DIR": f"{cache}/ranvier",
        "JAX_COMPILATION_CACHE_DIR": f"{cache}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "TORCHINDUCTOR_CACHE_DIR": f"{cache}/torch",
        "KERAS_BACKEND": "jax",
    }
    command = [sys.executable, "-m", "benchmarks.worker", function, json.dumps(arguments)]
    finished = subprocess.run(
        [*command, repr(time.time())],
        cwd=Path(__file__).parent.parent,
        env=environment,
        capture_output=True,
        text=True,
    )
    if finished.returncode:
        raise TaskError(f"{finished.stderr}The process ended with status {finished.returncode}.")
    return json.loads(finished.stdout.splitlines()[-1])
