"""The processes that share a run, and how they learn that one of them has stopped.

A process that waits in a collective for another cannot be called back. So every shared call is
preceded by a *roll call*, a small collective of one fixed size. Whatever a process is doing when it
fails, the next thing that the others wait for is a roll call, which it answers with its error.
"""

import atexit
import contextlib
import functools
import os
import struct
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from ranvier.backends.xla import disk_cache
from ranvier.backends.xla.failures import WAY_BACK, translated
from ranvier.backends.xla.rule import Array
from ranvier.core.errors import BackendError, printable

_AXIS = "rows"
_PACKING = struct.Struct("<?Bd246p")


class _Answer(NamedTuple):
    has_stopped: bool
    signal: int
    clock: float
    #: What was to be exchanged, or why the process has stopped.
    data: bytes


class Group:
    """The processes that JAX has connected, which talk through their first devices."""

    def __init__(self, platform: str) -> None:
        self.process, self.processes = jax.process_index(platform), jax.process_count(platform)
        #: The number of a signal that this process has had, or 0. Every roll call passes it on.
        self.own_signal = 0
        #: From the last roll call, so equal in all: any process's signal, and the first's time.
        self.signal, self.clock = 0, 0.0
        # Whether the next collective of every other process is known to be a roll call.
        self._is_in_step = False
        self._is_cut_off = False
        if self.processes > 1:
            firsts = [jax.local_devices(each, platform)[0] for each in range(self.processes)]
            everywhere, self._by_rows = shardings_over(firsts)
            self._shape = self.processes, _PACKING.size
            answers = jax.ShapeDtypeStruct(self._shape, np.uint8, sharding=self._by_rows)  # type: ignore[no-untyped-call]
            with disk_cache.switched_off():
                self._gather = jax.jit(_same, out_shardings=everywhere).lower(answers).compile()
            self._is_in_step, self._pid = True, os.getpid()
            atexit.register(self._exit)  # This runs before JAX's, which waits for the others.

    def exchange(self, data: bytes = b"") -> list[bytes]:
        """What each process gives as `data`, a few bytes. Raises if one of them has stopped."""
        return self._call_roll(False, data) if self.processes > 1 else [data]

    @contextlib.contextmanager
    def shared_call(self) -> Iterator[None]:
        """A block that starts a program with collectives, once all have said that they will."""
        self.exchange()
        self._is_in_step = False
        try:
            yield
        except BackendError:
            self._is_cut_off = self.processes > 1
            raise
        self._is_in_step = self.processes > 1

    def stop(self, reason: str) -> None:
        """Have the other processes raise at their next roll call, unless they know already."""
        if self._is_in_step:
            with contextlib.suppress(BackendError):
                self._call_roll(True, reason.encode(errors="replace"))

    def _call_roll(self, has_stopped: bool, data: bytes) -> list[bytes]:
        own = _PACKING.pack(has_stopped, self.own_signal, time.monotonic(), data)
        self._is_in_step = False
        try:
            row = np.frombuffer(own, np.uint8)[None]
            rows = np.asarray(self._gather(assemble(self._by_rows, row, self._shape)))
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX has both for a lost peer.
            self._is_cut_off = True
            raise translated(error) from error
        self._is_cut_off = False
        answers = list(map(_Answer._make, _PACKING.iter_unpack(rows.tobytes())))
        for process, answer in enumerate(answers):
            if answer.has_stopped:
                why = printable(answer.data.decode(errors="ignore"))
                raise BackendError(f"Process {process} has stopped ({why}). {WAY_BACK}")
        self._is_in_step = True
        self.signal, self.clock = max(each.signal for each in answers), answers[0].clock
        return [answer.data for answer in answers]

    def _exit(self) -> None:
        if os.getpid() != self._pid or not jax.distributed.is_initialized():
            return
        self.stop("its program has ended")
        if self._is_cut_off:
            # JAX would wait for the lost process until its heartbeats are missed, and then abort.
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(1)


group_on = functools.cache(Group)


def shardings_over(devices: list[Any]) -> tuple[NamedSharding, NamedSharding]:
    """For an array that each of `devices` has whole, and for one whose rows they divide."""
    mesh = jax.sharding.Mesh(devices, (_AXIS,), axis_types=(jax.sharding.AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(_AXIS))  # type: ignore[no-untyped-call]


def assemble(sharding: NamedSharding, local: NDArray[Any], shape: tuple[int, ...]) -> Array:
    """The array of `shape` of which this process has the part `local`."""
    with jax.enable_x64(True):
        # On the CPU, JAX takes over the memory of an aligned array instead of copying it.
        return jax.make_array_from_process_local_data(sharding, local.copy(), shape)  # type: ignore[no-any-return, no-untyped-call]


def _same(x: Array) -> Array:
    return x
