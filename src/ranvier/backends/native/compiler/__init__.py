"""The compiler's stages, end to end. A run whose code is all on disk never imports this."""

from ranvier.backends.native.compiler.emit.driver import ProgramCode
from ranvier.backends.native.compiler.machine import assemble
from ranvier.backends.native.compiler.schedule import schedule
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.lower import Overwrites
from ranvier.backends.native.disk import Entry
from ranvier.backends.native.target import Target
from ranvier.core.graph import Graph


def compile_graph(
    graph: Graph,
    target: Target,
    *,
    overwrites: Overwrites = (),
    fused: bool = True,
    timed: bool = False,
) -> Entry:
    """Machine code for `graph`, as `schedule` plans it.

    With `timed`, it fills the counters that a profile reads.
    """
    program = schedule(
        graph, target.threads, overwrites=overwrites, fused=fused, in_words=target.sums_pairs
    )
    code = ProgramCode(program, target, timed=timed)
    rows: dict[object, int] = {}
    counters = []
    for work, row in code.timed_work:
        flops, size = (work.flops, work.bytes) if isinstance(work, Kernel) else (0, 0)
        counters.append((rows.setdefault(row, len(rows)), flops, size))
    facts = {
        "arena_size": code.arena_size,
        "is_parallel": code.is_parallel,
        "host_keys": code.host_keys,
        "rows": [(str(row), row.scope if isinstance(row, Kernel) else "") for row in rows],
        "counters": counters,
    }
    entry = assemble(str(code.module), target)
    return Entry(entry.code, entry.facts | facts)


def explain(graph: Graph, target: Target, *, overwrites: Overwrites = ()) -> str:
    """The program for `graph`, for people to read."""
    threads = f"{target.threads} thread{'s' * (target.threads > 1)}"
    program = schedule(graph, target.threads, overwrites=overwrites, in_words=target.sums_pairs)
    return f"native code for {target.cpu} on {threads}, with an {program}"
