"""Calling compiled code."""

import ctypes
import functools
import operator
import struct
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ranvier.backends.native import abi, disk
from ranvier.backends.native.library import Library
from ranvier.backends.native.runtime import memory
from ranvier.backends.native.runtime.host import HostCalls
from ranvier.backends.native.runtime.pool import pool_for
from ranvier.backends.native.runtime.results import (
    SHARED_RESULT_BYTES,
    SHARED_STATE_BYTES,
    Outputs,
    arrangement_of,
    new_results,
)
from ranvier.backends.native.target import Target
from ranvier.backends.numpy.kernel import Array
from ranvier.core import contents, lazy, ownership
from ranvier.core.backend import Bound, BoundFirst, Tensors
from ranvier.core.errors import ShapeError
from ranvier.core.graph import Graph
from ranvier.core.profile import KernelProfile, Profile
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

_MAIN = ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # ctypes releases the GIL around the call.
_SPEC = operator.attrgetter("spec")
_PROFILE_SECONDS = 0.2


def load_or_compile(graph: Graph, target: Target) -> "NativeExecutable":
    """`graph` as machine code, from the disk cache if it is there."""

    def build() -> disk.Entry:
        with lazy.importing():
            from ranvier.backends.native.compiler import compile_graph

        return compile_graph(graph, target, overwrites=graph.roles.overwrites)

    entry, from_disk = disk.cached((graph.fingerprint, target), build)
    executable = NativeExecutable(graph, target, entry)
    executable.from_disk = from_disk
    return executable


class Stop(NamedTuple):
    """Why a run ended early, and whether it had begun to overwrite its state."""

    error: BaseException
    has_written: bool


class NativeExecutable(BoundFirst):
    """A graph's machine code, loaded into this process."""

    def __init__(self, graph: Graph, target: Target, entry: disk.Entry) -> None:
        self.roles = graph.roles
        self._graph, self._target, self._facts = graph, target, entry.facts
        self._library = Library(entry)
        self._main = _MAIN(self._library.addresses["main"])
        self._pack = struct.Struct(f"{abi.TENSORS + len(graph.inputs + graph.outputs)}Q").pack
        self._arena_size = entry.facts["arena_size"]
        self._is_parallel = entry.facts["is_parallel"]
        self._host = HostCalls(graph, entry.facts["host_keys"])
        outputs, carried = tuple(graph.output_specs), graph.roles.state
        self.input_specs = graph.input_specs
        self.state = arrangement_of(outputs[:carried], SHARED_STATE_BYTES)
        self.results = arrangement_of(outputs[carried:], SHARED_RESULT_BYTES)

    def bind(self, constants: Sequence[Tensor]) -> Bound:
        return _NativeBound(self, constants)

    def run(self, addresses: list[int], counters: int) -> Stop | None:
        """Call the code, which trusts that the memory at `addresses` has the graph's types."""
        pool = share = 0
        if self._is_parallel:
            workers = pool_for(self._target)
            pool, share = workers.address, workers.share
        arena = memory.take_arena(self._arena_size)
        host = self._host.address
        self._main(self._pack(arena.address, pool, share, host, counters, *addresses))
        if arena.status.value:
            written = ctypes.c_int64.from_address(arena.address + 8 * abi.WRITTEN)
            return Stop(self._host.error(arena.address), bool(written.value))
        memory.return_arena(arena)
        return None

    def explain(self) -> str:
        with lazy.importing():
            from ranvier.backends.native.compiler import explain

        return explain(self._graph, self._target, overwrites=self.roles.overwrites)

    def profile(self, arguments: Sequence[Tensor]) -> Profile:
        """Each kernel's least time in several calls, added up over the threads that ran it."""
        timed = self._timed
        constants, state, fresh = self.roles.split(arguments)
        samples: list[Array] = []
        deadline = time.perf_counter() + _PROFILE_SECONDS
        while len(samples) < 2 or time.perf_counter() < deadline:
            samples.append(np.zeros((len(timed._facts["counters"]), 2), np.int64))
            _NativeBound(timed, constants, samples[-1].ctypes.data)(state, fresh, None)
        rows = [KernelProfile(name, layer, 0, 0.0, 0, 0) for name, layer in timed._facts["rows"]]
        measured = np.min(samples, axis=0).tolist()
        for (place, flops, size), (elapsed, runs) in zip(
            timed._facts["counters"], measured, strict=True
        ):
            row = rows[place]
            rows[place] = row._replace(
                runs=row.runs + runs,
                seconds=row.seconds + elapsed / 1e9,
                flops=row.flops + flops * runs,
                bytes=row.bytes + size * runs,
            )
        return Profile(row for row in rows if row.runs)

    @functools.cached_property
    def _timed(self) -> "NativeExecutable":
        with lazy.importing():
            from ranvier.backends.native.compiler import compile_graph

        entry = compile_graph(
            self._graph, self._target, overwrites=self.roles.overwrites, timed=True
        )
        return NativeExecutable(self._graph, self._target, entry)


class _NativeBound(Bound):
    """The one path into machine code. The constants' addresses are found once."""

    executable: NativeExecutable

    def __init__(
        self, executable: NativeExecutable, constants: Sequence[Tensor], counters: int = 0
    ) -> None:
        super().__init__(executable, constants)
        specs, count = executable.input_specs, len(constants)
        self._fresh_specs = specs[count + executable.roles.state :]
        self._counters = counters
        self._kept: list[Any] = []
        _require_types(constants, specs[:count])
        self._addresses = contents.addresses(constants, self._kept, memory.address_of)

    def __call__(
        self, state: Tensors, fresh: Sequence[Tensor], placement: str | None, spent: bool = False
    ) -> tuple[Tensors, list[Tensor]]:
        executable = self.executable
        kept: list[Any] = []
        _require_types(fresh, self._fresh_specs)
        given = contents.addresses(fresh, kept, memory.address_of)
        results, places = new_results(executable.results, placement)
        if not executable.roles.state:
            if stop := executable.run(self._addresses + given + places, self._counters):
                raise stop.error
            return state, results
        written = self._writable(state, placement, spent)
        addresses = [*self._addresses, *written.addresses, *given, *written.addresses, *places]
        if stop := executable.run(addresses, self._counters):
            if not stop.has_written:
                written.give_back(state)
            raise stop.error
        return written, results

    def has_used_up(self, state: Tensors) -> bool:
        return state.is_lost if type(state) is Outputs else any(map(ownership.is_donated, state))

    def _writable(self, state: Tensors, placement: str | None, spent: bool) -> Outputs:
        arrangement = self.executable.state
        if type(state) is Outputs and state.arrangement is arrangement:
            return state.successor(placement, spent and state.seen is None)
        tensors = list(state)
        _require_types(tensors, arrangement.specs)
        return Outputs.holding(arrangement, tensors, placement, spent)


def _require_types(tensors: Iterable[Tensor], specs: list[Spec]) -> None:
    if (given := [*map(_SPEC, tensors)]) != specs:
        raise ShapeError(f"Code compiled for {specs} was called with {given}.")
