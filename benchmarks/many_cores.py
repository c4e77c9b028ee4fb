"""What the scheduler's cost model expects of 16 and 64 threads. Nothing here is a measurement.

A job is traced and scheduled, for one thread and for many, and no machine code is made for it. Each
figure is the modelled time on one thread over that on many. It counts what runs on one thread, the
wait for the last chunk, what each chunk packs and fetches for itself, and each region's hand-over.
"""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

import ranvier as rv
from benchmarks.decoding import llama
from benchmarks.jobs import SIZES
from benchmarks.models import build_trainer
from benchmarks.worker import Figures
from ranvier.backends.native import NativeBackend
from ranvier.backends.native.compiler.schedule import schedule
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.partition import cost
from ranvier.backends.native.compiler.schedule.program import (
    Block,
    Branch,
    Fence,
    Instruction,
    Loop,
    Region,
    can_fail,
    walk,
)
from ranvier.backends.native.compiler.schedule.views import Buffer
from ranvier.core.graph import Graph

_JOBS = ("resnet", "gpt", "big-mlp", "lstm", "wide-mlp", "decode")
_THREADS = (16, 64)


def speedups(budget: float) -> Figures:
    """For a step of each job, with equal cores and with one of them at half speed."""
    figures = {}
    for job in _JOBS:
        graph = graph_of(job)
        alone = Machine(1).cycles(step_of(graph, 1))
        for threads in _THREADS:
            step, name = step_of(graph, threads), f"{job}_modelled_on_{threads}"
            figures[name] = alone / Machine(threads).cycles(step)
            figures[f"{name}_with_one_slow"] = alone / Machine(threads, 2).cycles(step)
    return figures


class Machine:
    """`threads` cores, of which one takes `slowness` times as long over a chunk."""

    def __init__(self, threads: int, slowness: float = 1) -> None:
        self.threads, self.slowness = threads, slowness

    def cycles(self, block: Block, cached: frozenset[Buffer] = frozenset()) -> float:
        """The time of `block`. A branch takes its slower side, but checks pass."""
        kernels = [each for each in walk(block) if isinstance(each, Kernel | Region)]
        touched = {buffer for each in kernels for buffer in each.reads | each.writes}
        cached |= {buffer for buffer in touched if buffer.is_private}
        if self.threads == 1 or not any(isinstance(each, Region) for each in kernels):
            # With no other core to take them away, small tensors stay in the cache.
            cached |= {buffer for buffer in touched if buffer.size <= cost.CORE_BYTES // 2}
        return sum(self._instruction(each, cached) for each in block)

    def _instruction(self, instruction: Instruction, cached: frozenset[Buffer]) -> float:
        match instruction:
            case Kernel():
                return _Chunk.of([instruction], cached).cold
            case Region():
                return self._region(instruction, cached)
            case Loop(length=int(length)):
                cached |= cost.kept_by_every_core(instruction)
                if region := instruction.lone_region:
                    return self._region(region, cached, length)
                return length * self.cycles(instruction.body, cached)
            case Branch():
                passing = [b for b in instruction.blocks if not any(map(can_fail, b))]
                return max(self.cycles(block, cached) for block in passing)
            case Fence():
                return 0
        raise ValueError(f"The model has no cost for {instruction}.")

    def _region(self, region: Region, cached: frozenset[Buffer], repeats: int = 1) -> float:
        """Each core runs its own range of the chunks, and then helps whichever has most left."""
        chunks, busy = region.chunks, min(region.chunks, self.threads)
        whole, short = (_Chunk.of(stages, cached) for stages in (region.stages, region.last))
        ranges = [deque(range(chunks * t // busy, chunks * (t + 1) // busy)) for t in range(busy)]
        # When each is free, and its last chunk. The slow one, which is 0, wins a tie for a chunk.
        cores = [(0.0, core, -chunks) for core in range(busy)]
        for _ in range(chunks):
            time, core, previous = cores[0]
            number = (ranges[core] or max(ranges, key=len)).popleft()
            chunk = whole if number < region.whole_chunks else short
            follows = previous >= 0 and previous // region.grid[-1] == number // region.grid[-1]
            cycles = repeats * (chunk.warm if follows else chunk.cold) + cost.CLAIM_CYCLES
            heapq.heapreplace(cores, (time + cycles * (1 if core else self.slowness), core, number))
        return max(cores)[0] + cost.hand_over(chunks, self.threads)


class _Chunk(NamedTuple):
    """Its cycles by itself, and after another along the grid's last axis on the same core."""

    cold: float
    warm: float

    @classmethod
    def of(cls, stages: list[Kernel], cached: frozenset[Buffer]) -> "_Chunk":
        def totals(cached: frozenset[Buffer]) -> tuple[float, float]:
            costs = [*zip(cost.stage_costs(stages, cached), (s.shape for s in stages), strict=True)]
            return sum(c.cycles(shape) for c, shape in costs), sum(c.bytes(s) for c, s in costs)

        accesses = [access for stage in stages for access in stage.accesses()]
        moving = {b for step, b, view, _ in accesses if step.is_indirect or any(view.drift[-1:])}
        cold, fetched = totals(cached)
        warm, _ = totals(cached | {buffer for _, buffer, _, _ in accesses} - moving)
        return cls(cold, warm if fetched <= cost.CORE_BYTES else cold)


def step_of(graph: Graph, threads: int) -> Block:
    """The program for `graph`, or if that loops over epochs and their steps, one step."""
    body = schedule(graph, threads, overwrites=graph.roles.overwrites).body
    loops = [each for each in walk(body) if isinstance(each, Loop) and each.length is None]
    return loops[1].test + loops[1].body if loops else body


def graph_of(job: str) -> Graph:
    """The graph that `native` would compile for a training job, or for one token of SmolLM2."""
    if job == "decode":
        model, ids = llama(49152, 576, 1536, 30, 9, 3), np.zeros((1, 1), int)
        return _first_with_products(lambda: rv.nn.Decoder(model, model.init(ids)).prefill(ids))
    description = replace(SIZES["standard"][job], steps=2)
    batches = rv.data.batches(description.data(), description.batch)
    return _first_with_products(lambda: build_trainer(description).explain(batches))


class _Found(BaseException):
    """Carries a graph out of the call that was about to compile it."""


def _first_with_products(run: Callable[[], object]) -> Graph:
    compile_graph = NativeBackend.compile

    def intercept(backend: NativeBackend, graph: Graph, device: str) -> rv.Executable:
        if any(equation.primitive.name.endswith("dot") for equation in graph.walk()):
            raise _Found(graph)
        return compile_graph(backend, graph, device)

    with rv.use_backend("native"), mock.patch.object(NativeBackend, "compile", intercept):
        try:
            run()
        except _Found as found:
            return found.args[0]
    raise ValueError("The job compiled no product.")
