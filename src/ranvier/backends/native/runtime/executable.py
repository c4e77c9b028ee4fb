"""Calling compiled code."""

import ctypes
import functools
import struct
import time
from collections.abc import Sequence

import numpy as np

from ranvier.backends.native import abi
from ranvier.backends.native.runtime import disk, memory
from ranvier.backends.native.runtime.bundle import Bundle, BundleLayout
from ranvier.backends.native.runtime.host import HostCalls
from ranvier.backends.native.runtime.pool import pool_for
from ranvier.backends.native.system.library import Library
from ranvier.backends.native.target import Target
from ranvier.backends.numpy.kernel import Array
from ranvier.core.backend import Executable, Tensors
from ranvier.core.errors import ShapeError
from ranvier.core.graph import Graph
from ranvier.core.profile import KernelProfile, Profile
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

_MAIN = ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # ctypes releases the GIL around the call.
_PROFILE_SECONDS = 0.2


def load_or_compile(graph: Graph, target: Target) -> "NativeExecutable":
    """`graph` as machine code, from the disk cache if it is there."""

    def build() -> disk.Entry:
        from ranvier.backends.native.compiler import compile_graph

        return compile_graph(graph, target)

    entry, from_disk = disk.cached((graph.fingerprint, target), build)
    executable = NativeExecutable(graph, target, entry)
    executable.from_disk = from_disk
    return executable


class NativeExecutable(Executable):
    """A graph's machine code, loaded into this process."""

    def __init__(self, graph: Graph, target: Target, entry: disk.Entry) -> None:
        self._graph, self._target, self._facts = graph, target, entry.facts
        self._library = Library(entry)
        self._main = _MAIN(self._library.addresses["main"])
        self._input_specs = graph.input_specs
        self._results = memory.ResultLayout(graph.output_specs)
        self._pack = struct.Struct(f"{abi.TENSORS + len(graph.inputs + graph.outputs)}Q").pack
        self._arena_size = entry.facts["arena_size"]
        self._is_parallel = entry.facts["is_parallel"]
        self._host = HostCalls(graph, entry.facts["host_keys"])
        self._bundles: dict[int, BundleLayout] = {}

    def __call__(
        self, arguments: Sequence[Tensor], placement: str | None, counters: int = 0
    ) -> list[Tensor]:
        if (given := [x.spec for x in arguments]) != self._input_specs:
            raise self._mismatch(given)
        copies: list[Array] = []
        addresses = [x._address or memory.address_of(x, copies) for x in arguments]
        results = self._results.allocate(placement, addresses)
        self._run(addresses, counters)
        return results

    def carry(
        self,
        carried: Tensors,
        before: list[Tensor],
        after: list[Tensor],
        placement: str | None,
        spent: bool,
    ) -> tuple[Tensors, list[Tensor]]:
        copies: list[Array] = []
        given: list[Spec] = []
        addresses: list[int] = []
        for group in (before, carried, after):
            if type(group) is Bundle:
                specs = group.layout.carried
                given += specs
                addresses += group.addresses[: len(specs)]
                continue
            for x in group:
                given.append(x.spec)
                addresses.append(x._address or memory.address_of(x, copies))
        if given != self._input_specs:
            raise self._mismatch(given)
        count = len(carried)
        if (places := self._bundles.get(count)) is None:
            places = self._bundles[count] = BundleLayout(self._graph.output_specs, count)
        bundle = Bundle(places, placement)
        self._run(addresses + bundle.addresses, 0)
        return bundle, bundle.tensors(places.rest)

    def _mismatch(self, given: list[Spec]) -> ShapeError:
        return ShapeError(f"Code compiled for {self._input_specs} was called with {given}.")

    def _run(self, addresses: list[int], counters: int) -> None:
        """Call the code, which trusts that the memory at `addresses` has the graph's types."""
        pool = share = 0
        if self._is_parallel:
            workers = pool_for(self._target)
            pool, share = workers.address, workers.share
        arena = memory.take_arena(self._arena_size)
        host = self._host.address
        self._main(self._pack(arena.address, pool, share, host, counters, *addresses))
        if arena.status.value:
            raise self._host.error(arena.address)
        memory.return_arena(arena)

    def explain(self) -> str:
        from ranvier.backends.native.compiler import explain

        return explain(self._graph, self._target)

    def profile(self, arguments: Sequence[Tensor]) -> Profile:
        """Each kernel's least time in several calls, added up over the threads that ran it."""
        timed = self._timed
        samples: list[Array] = []
        deadline = time.perf_counter() + _PROFILE_SECONDS
        while len(samples) < 2 or time.perf_counter() < deadline:
            samples.append(np.zeros((len(timed._facts["counters"]), 2), np.int64))
            timed(arguments, None, samples[-1].ctypes.data)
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
        from ranvier.backends.native.compiler import compile_graph

        entry = compile_graph(self._graph, self._target, timed=True)
        return NativeExecutable(self._graph, self._target, entry)
