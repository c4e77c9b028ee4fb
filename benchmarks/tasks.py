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

_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu"}


@dataclass(frozen=True)
class Task:
    """One contender on one benchmark at one size."""

    benchmark: str
    size: str
    contender: str
    function: str  # As "module:name", within this package.
    arguments: dict[str, object] = field(default_factory=dict)
    rival: str | None = None  # The one peer to compare with, in place of the best.
    restart: bool = False  # Whether to start a second time, with the first start's cache.
    optional: bool = False  # Whether it is left out unless its contender is named in full.
    device: str = "cpu"


class TaskError(Exception):
    """A contender's process failed."""


def all_tasks(device: str) -> Iterator[Task]:
    """Every task for the "cpu" or "gpu", with those that are compared side by side."""
    for size, jobs in SIZES.items():
        for job in jobs:
            yield from _training_tasks(job, size, device)
    if device == "cpu":
        yield from _other_tasks()
        yield from _inference_tasks()


def _other_tasks() -> Iterator[Task]:
    for name, peers in (("stack", ("jax", "numpy")), ("predict", ("jax",))):
        for contender in ("ranvier-native", "ranvier-xla", *peers):
            arguments = {"contender": contender}
            yield Task(name, "standard", contender, f"calls:{name}", arguments, rival="jax")
    for size in SIZES:
        for contender in ("ranvier-native", "numpy"):
            yield Task(
                "matmul", size, contender, "calls:matmul", {"contender": contender, "size": size}
            )
    for contender in ("ranvier-native", "torch-eager"):
        yield Task("top-k", "standard", contender, "calls:top_k", {"contender": contender})
    for contender in ("ranvier-native", "torch-eager"):
        yield Task(
            "many-lengths", "standard", contender, "lengths:measure", {"contender": contender}
        )
    for name, lora in (("fine-tune", False), ("fine-tune-lora", True)):
        for contender in ("ranvier-native", "torch-eager"):
            arguments = {"contender": contender, "lora": lora}
            yield Task(name, "standard", contender, "finetuning:measure", arguments)
    for name in ("digits", "wine", "breast-cancer", "diabetes"):
        for contender in ("ranvier-native", "sklearn"):
            arguments = {"contender": contender, "table": name.replace("-", "_")}
            yield Task(name, "standard", contender, "tables:measure", arguments)
    for dtype in ("float32", "float64"):
        for contender in ("ranvier-native", "lapack"):
            arguments = {"contender": contender, "dtype": dtype}
            yield Task(f"systems-{dtype}", "standard", contender, "systems:by_size", arguments)
    for contender in ("ranvier-native", "jax"):
        yield Task("kalman", "standard", contender, "systems:kalman", {"contender": contender})
    for name in ("rerun", "scaling", "short-epochs", "dead-relu"):
        yield Task(name, "standard", "ranvier-native", f"steadiness:{name.replace('-', '_')}")
    for name in ("cache-slot", "old-rows", "table-size"):
        yield Task(name, "standard", "ranvier-native", f"updates:{name.replace('-', '_')}")
    yield Task("attention-by-length", "standard", "ranvier-native", "attention:by_length")
    yield Task("many-cores", "standard", "ranvier-native", "many_cores:speedups")
    yield Task("decoding", "standard", "ranvier-native", "decoding:tokens")
    for contender in ("ranvier-native", "ranvier-xla", "torch-eager", "torch-compile"):
        arguments, optional = {"contender": contender}, contender == "torch-compile"
        yield Task(
            "resnet-18", "standard", contender, "resnet18:measure", arguments, optional=optional
        )


def _inference_tasks() -> Iterator[Task]:
    for name, function, peer, options in (
        ("minilm", "embedding:shapes", "onnxruntime", {}),
        ("corpus", "embedding:whole_corpus", "onnxruntime", {"precision": "float32"}),
        ("corpus-int8", "embedding:whole_corpus", "onnxruntime", {"precision": "int8"}),
        ("corpus-singly", "embedding:one_by_one", "onnxruntime", {}),
        ("smollm-bfloat16", "generation:tokens", "llama.cpp", {"precision": "bfloat16"}),
        ("smollm-int8", "generation:tokens", "llama.cpp", {"precision": "int8"}),
        ("smollm-prompt", "generation:prompt", "llama.cpp", {}),
        ("distilgpt2", "generation:batch", "onnxruntime", {}),
    ):
        for contender in ("ranvier-native", peer):
            arguments = {"contender": contender, **options}
            yield Task(name, "standard", contender, f"inference.{function}", arguments)
    yield Task("smollm-quality", "standard", "ranvier-native", "inference.generation:quality")


def _training_tasks(job: str, size: str, device: str) -> Iterator[Task]:
    def task(
        contender: str, rival: str | None = None, cached: bool = False, optional: bool = False
    ) -> Task:
        arguments = {"job": job, "size": size, "contender": contender, "device": device}
        restart = cached and job in JOBS and (size, device) == ("standard", "cpu")
        function = "training:measure"
        return Task(job, size, contender, function, arguments, rival, restart, optional, device)

    is_first = (job, size) == ("small-mlp", "standard")
    if device == "gpu":
        yield task("ranvier-xla")
    else:
        yield task("ranvier-native", cached=True)
        if is_first:
            yield task("ranvier-list", rival="jax-step")
            yield task("ranvier-handler", rival="jax-step")
        yield task("ranvier-xla", rival="jax-scan", cached=True, optional=not is_first)
    if not SIZES[size][job].mixed:  # JAX has no mixed precision of its own.
        yield task("jax-step", cached=True)
        yield task("jax-scan", cached=True)
    yield task("torch-eager")
    yield task("torch-compile", cached=True, optional=True)
    if job in JOBS and JOBS[job].kind == "mlp" and (size, device) == ("standard", "cpu"):
        yield task("keras-fit")
    if device == "cpu":
        yield Task(job, size, "limit", "limit:measure", {"job": job, "size": size})


def run_task(task: Task, budget: float) -> Figures:
    """The task's figures, from a process that starts with empty compile caches."""
    arguments = task.arguments | {"budget": budget}
    with tempfile.TemporaryDirectory() as cache:
        figures = _launch(task, arguments, cache)
        if task.restart:
            figures |= _launch(task, arguments | {"warm": True}, cache)
    return figures


def _launch(task: Task, arguments: dict[str, object], cache: str) -> Figures:
    environment = os.environ | {
        "RANVIER_BACKEND": "native",
        "RANVIER_CACHE_DIR": f"{cache}/ranvier",
        "JAX_COMPILATION_CACHE_DIR": f"{cache}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PLATFORMS": _JAX_PLATFORMS[task.device],
        "TORCHINDUCTOR_CACHE_DIR": f"{cache}/torch",
        "KERAS_BACKEND": "jax",
    }
    command = [sys.executable, "-m", "benchmarks.worker", task.function, json.dumps(arguments)]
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
