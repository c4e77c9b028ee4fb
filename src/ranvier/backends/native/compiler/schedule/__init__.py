"""From a graph to a program: which kernels there are, their order, threads and memory.

The stages run in this order, and each leaves a program that prints:

1. `simplify` rewrites the graph into the primitives that have kernels.
2. `lower` makes kernels, folding views and elementwise chains into those that use them. It
   takes the equations in the `order` that lets values be updated in place, and has `recompute`
   lower their peak of memory.
3. `strips` drops the padded copies of large arguments, and `fuse` merges kernels that walk the
   same elements.
4. `inplace` updates state and the values that loops carry where they lie.
5. `regroup` lengthens the runs of kernels around convolutions, and `partition` cuts runs into
   chunks, for the caches and the threads. `prefetch` has one chunk fetch for the next.
6. `arena` gives each temporary buffer its place.

Only `simplify` and `lower` decide the order of any arithmetic, and they never see the target. With
`RANVIER_VERIFY` set, as it is in the tests, `verify` checks the program after each stage.
"""

import os
from collections.abc import Iterator

from ranvier.backends.native.compiler.schedule.arena import plan_arena
from ranvier.backends.native.compiler.schedule.fuse import fuse
from ranvier.backends.native.compiler.schedule.inplace import copy_carries, update_in_place
from ranvier.backends.native.compiler.schedule.lower import Overwrites, lower
from ranvier.backends.native.compiler.schedule.partition import partition
from ranvier.backends.native.compiler.schedule.prefetch import add_prefetches
from ranvier.backends.native.compiler.schedule.program import Program
from ranvier.backends.native.compiler.schedule.regroup import regroup
from ranvier.backends.native.compiler.schedule.simplify import simplify
from ranvier.backends.native.compiler.schedule.strips import pad_in_strips
from ranvier.backends.native.compiler.schedule.verify import verify
from ranvier.core.graph import Graph


def schedule(
    graph: Graph,
    threads: int,
    *,
    overwrites: Overwrites = (),
    fused: bool = True,
    in_words: bool = False,
) -> Program:
    """The program that computes `graph`.

    For each pair in `overwrites`, an input and an output of one type, the caller passes the same
    address, which is that of no other argument. Checks and host calls come before the first write
    to that state wherever their inputs allow it.

    Unless `fused`, each primitive is a kernel of its own, on one thread, and nothing is written in
    place. That is the reference that tests hold the other stages to.

    `in_words` is for a CPU that multiplies pairs of bfloat16. It changes no order.
    """
    program = lower(simplify(graph, in_words), overwrites, fused=fused)
    for stage in _stages(program, threads, fused):
        if os.environ.get("RANVIER_VERIFY"):
            verify(program, stage)
    return program


def _stages(program: Program, threads: int, fused: bool) -> Iterator[str]:
    """Run the stages that follow `lower`, and give the name of each once it is done."""
    yield "lower"
    if fused:
        pad_in_strips(program)
        fuse(program)
        yield "fuse"
        update_in_place(program)
    copy_carries(program)
    yield "inplace"
    if fused:
        regroup(program)
        partition(program, threads)
        add_prefetches(program)
        yield "partition"
    plan_arena(program, threads)
    yield "arena"
