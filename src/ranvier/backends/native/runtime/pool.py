"""The worker threads: Python threads that stay inside generated code, without the GIL."""

import ctypes
import threading

from ranvier.backends.native import abi, disk
from ranvier.backends.native.library import Library
from ranvier.backends.native.target import Target
from ranvier.core import compilation, lazy, stack
from ranvier.system import c_library, processes


class Pool:
    """`target.threads - 1` workers. They sleep on Python's own locks, which need no GIL."""

    def __init__(self, target: Target) -> None:
        self._library = Library(_pool_code(target))
        count = abi.THREADS + target.threads * abi.THREAD_WORDS
        self._memory = (ctypes.c_uint64 * (count + abi.LINE))()
        self.address = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % 128
        self.share = self._library.addresses["share"]

        python = ctypes.pythonapi
        self.words = words = (ctypes.c_uint64 * count).from_address(self.address)
        words[abi.ACQUIRE] = c_library.address_of(python.PyThread_acquire_lock)
        words[abi.RELEASE] = c_library.address_of(python.PyThread_release_lock)
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_uint64)(
            c_library.address_of(python.PyThread_allocate_lock)
        )
        two_words = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_int64)
        serve = two_words(self._library.addresses["serve"])
        # Workers never return, so their memory must outlive the interpreter's shutdown.
        python.Py_IncRef(ctypes.py_object(self))
        for thread in range(1, target.threads):
            lock = words[abi.THREADS + thread * abi.THREAD_WORDS + abi.LOCK] = new_lock()
            two_words(words[abi.ACQUIRE])(lock, 1)
            worker = threading.Thread(
                target=serve, args=(self.address, thread), name=f"ranvier-{thread}", daemon=True
            )
            try:
                stack.start(worker)
            except RuntimeError:  # No more threads can be had. Those there are do the work.
                break


_pools: dict[int, Pool] = {}


def pool_for(target: Target) -> Pool:
    """This process's pool, which starts when a program first has work to share."""
    if (pool := _pools.get(target.threads)) is not None:
        return pool
    with compilation.making(Pool):
        if target.threads not in _pools:
            _pools[target.threads] = Pool(target)
        return _pools[target.threads]


def _pool_code(target: Target) -> disk.Entry:
    def build() -> disk.Entry:
        with lazy.importing():
            from ranvier.backends.native.compiler.emit.threads import pool_module
            from ranvier.backends.native.compiler.machine import assemble

        return assemble(str(pool_module(target)), target)

    return disk.cached(("thread pool", target), build)[0]


# A forked child has none of the workers, so it starts its own.
processes.at_fork(after_in_child=_pools.clear)
