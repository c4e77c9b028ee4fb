"""The process's cache of compiled graphs, and its counts of work done."""

import os
import threading
from typing import Literal, NamedTuple

from ranvier.core import devices
from ranvier.core.backend import Executable
from ranvier.core.cache import BoundedCache
from ranvier.core.graph import Graph


class CompileStats(NamedTuple):
    """How often this process has traced a jitted function, compiled, or read code from disk."""

    traces: int
    compiles: int
    disk_hits: int


_counts = dict.fromkeys(CompileStats._fields, 0)
_executables: BoundedCache[tuple[str, str, range | None], Executable] = BoundedCache(128)

#: Held while an executable or a pool of workers is made, so that a fork waits for it.
lock = threading.RLock()


def compile_stats() -> CompileStats:
    """The process's counts so far. Compare two of them to find hidden recompiles.

    >>> double = rv.jit(lambda x: x * 2)
    >>> _ = double(rv.ones(3))
    >>> before = rv.compile_stats()
    >>> _ = double(rv.zeros(3))
    >>> rv.compile_stats() == before
    True
    """
    return CompileStats(**_counts)


def count(event: Literal["traces", "compiles", "disk_hits"]) -> None:
    """Add one to a count."""
    with lock:
        _counts[event] += 1


def executable_for(graph: Graph, device: str, carried: range | None = None) -> Executable:
    """`graph` compiled for `device`. Graphs of equal structure share one executable.

    A training step names the inputs that it carries from call to call.
    """
    key = (graph.fingerprint, device, carried)
    with lock:
        executable = _executables.get(key)
        if executable is None:
            backend = devices.backend_of(device)
            if carried is None:
                executable = backend.compile(graph, device)
            else:
                executable = backend.compile_step(graph, device, carried)
            _executables.put(key, executable)
            count("disk_hits" if executable.from_disk else "compiles")
        return executable


# A child must not inherit a compiler that another thread is halfway through.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
