"""The process's cache of compiled graphs, and its counts of work done."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, NamedTuple

from ranvier.core import devices
from ranvier.core.backend import Executable
from ranvier.core.cache import BoundedCache
from ranvier.core.graph import Graph
from ranvier.core.primitive import spelled_out
from ranvier.system import processes


class CompileStats(NamedTuple):
    """How often this process has traced a jitted function, compiled, or read code from disk."""

    traces: int
    compiles: int
    disk_hits: int


_counts = dict.fromkeys(CompileStats._fields, 0)
_executables: BoundedCache[Hashable, Executable] = BoundedCache(128)

# The thread that is making the code for each key. The condition guards this and the counts, and
# nobody holds it while they compile.
_makers: dict[Hashable, int] = {}
_changed = threading.Condition()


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
    with _changed:
        _counts[event] += 1


def executable_for(graph: Graph, device: str) -> Executable:
    """`graph` compiled for `device`. Graphs of equal structure share one executable."""
    backend = devices.backend_of(device)
    key = graph.fingerprint, device
    return cached(key, lambda: backend.compile(spelled_out(graph, backend.replaces), device))


def cached(key: Hashable, compile: Callable[[], Executable]) -> Executable:
    """The executable for `key`. Only threads that want the same one wait while it is compiled."""
    with making(key):
        executable = _executables.get(key)
        if executable is None:
            executable = _executables.put(key, compile())
            count("disk_hits" if executable.from_disk else "compiles")
        return executable


@contextlib.contextmanager
def making(key: Hashable) -> Iterator[None]:
    """The lock for `key`, to hold while its code is made. A fork waits for every such block."""
    me = threading.get_ident()
    try:
        with _changed:
            _changed.wait_for(lambda: _makers.setdefault(key, me) == me)
        yield
    finally:
        with _changed:
            if _makers.get(key) == me:
                del _makers[key]
            _changed.notify_all()


def _before_fork() -> None:
    """A child must not inherit a compiler that another thread is halfway through."""
    _changed.acquire()
    _changed.wait_for(lambda: set(_makers.values()) <= {threading.get_ident()})


processes.at_fork(
    before=_before_fork, after_in_parent=_changed.release, after_in_child=_changed.release
)
