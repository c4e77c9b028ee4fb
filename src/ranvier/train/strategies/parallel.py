"""Data-parallel training: each device of each process takes some of the rows of every batch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import signal
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ranvier import data
from ranvier.core import compilation, devices, lazy
from ranvier.core.backend import Executable
from ranvier.core.errors import ArgumentError
from ranvier.core.graph import Graph
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.data.batching import share_positions
from ranvier.nn.graph.description import describe
from ranvier.train.carry import bytes_of
from ranvier.train.feeds.arrays import ArrayFeed
from ranvier.train.feeds.base import BatchTypes, Feed, Source
from ranvier.train.feeds.iterables import IterableFeed
from ranvier.train.interrupts import Interrupts, interrupt_for
from ranvier.train.placement import Placement
from ranvier.train.strategies.single import Strategy

if TYPE_CHECKING:
    from ranvier.backends.xla.group import Group
    from ranvier.backends.xla.mesh import Mesh

# Arrays up to this size are kept whole on every device, so that one call can take many steps.
_MOST_BYTES_KEPT = 256 << 20


@dataclasses.dataclass(frozen=True)
class DataParallel(Strategy):
    """A run on `devices` of each process's XLA devices, or on all of them."""

    devices: int | None

    @property
    def is_writer(self) -> bool:
        return _mesh(self.devices).group.process == 0

    @property
    def is_alone(self) -> bool:
        return bool(_mesh(self.devices).group.processes == 1)

    def feed(self, source: Source) -> Feed:
        feed = super().feed(source)
        if isinstance(feed, ArrayFeed) and bytes_of(feed.tensors()) <= _MOST_BYTES_KEPT:
            return feed
        # A map sees whole batches, so that its randomness is the same on any number of processes.
        can_read_share = isinstance(source, data.Batches) and not source.is_mapped
        return (_ShareFeed if can_read_share else _CuttingFeed)(source, _mesh(self.devices))

    def placement(self, tensors: Iterable[Tensor]) -> Placement:
        return _MeshPlacement(_mesh(self.devices))

    def interrupts(self) -> Interrupts:
        group = _mesh(self.devices).group
        return _SharedInterrupts(group) if group.processes > 1 else Interrupts()

    @contextlib.contextmanager
    def together(self) -> Generator[None, None, None]:
        group = _mesh(self.devices).group
        try:
            yield
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            group.stop(f"{type(error).__name__}: {error}".removesuffix(": "))
            raise

    def meet(self, facts: Callable[[], Mapping[str, object]] = dict) -> None:
        mesh = _mesh(self.devices)
        if mesh.group.processes > 1:
            for name, fact in (facts() or {"place in the program": None}).items():
                _require_same(mesh, name, fact)


class _SharedInterrupts(Interrupts):
    """A signal to any process stops all of them after the same step, so that it can be saved.

    It goes out with the group's next roll call, and all of them find it at the check after that.
    """

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group
        group.own_signal = group.signal = 0

    def check(self) -> None:
        if self._group.signal:
            raise self.pending or interrupt_for(self._group.signal)
        number = signal.SIGINT if isinstance(self.pending, KeyboardInterrupt) else signal.SIGTERM
        self._group.own_signal = number if self.pending else 0

    def check_last(self, has_failed: bool) -> None:
        if has_failed:
            super().check()
        else:
            self.check()
            self._group.exchange()
            self.check()


def _require_same(mesh: Mesh, name: str, fact: object) -> None:
    digests = mesh.group.exchange(hashlib.sha256(describe((name, fact)).digest.encode()).digest())
    if len(set(digests)) > 1:
        other = next(number for number, each in enumerate(digests) if each != digests[0])
        raise ArgumentError(
            f"Processes 0 and {other} differ in their {name}. Every process must run the same "
            "loop on the same whole source, with the same seeds, and must see the same checkpoint "
            "folder. Each then takes its own share of every batch."
        )


def _mesh(count: int | None) -> Mesh:
    default = devices.default_device()
    device = default if default.startswith("xla:") else devices.resolve("xla")
    return _mesh_on(device.split(":")[1], count)


@functools.cache
def _mesh_on(platform: str, count: int | None) -> Mesh:
    with lazy.importing():  # It loads JAX.
        from ranvier.backends.xla.mesh import Mesh

    return Mesh(platform, count)


class _MeshPlacement(Placement):
    """Tensors live on every device, and appear as the copy on this process's first."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__((), mesh.device)
        self._mesh = self.key = mesh
        if mesh.group.processes > 1:
            self.clock = lambda: mesh.group.clock

    def resident(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [self._mesh.local(x.spec, self._mesh.replicated(x)) for x in tensors]

    def agreed(self, count: int) -> int:
        return min(map(int, self._mesh.group.exchange(b"%d" % count)))

    def compile(self, graph: Graph, data_inputs: int, are_whole: bool) -> Executable:
        with lazy.importing():
            from ranvier.backends.xla.mesh import MeshExecutable

        places = range(len(graph.inputs))[len(graph.inputs) - data_inputs :]
        divided = [places[place] for place in _divided(graph.input_specs[places.start :])]
        parts = ((), places) if are_whole else (divided, ())
        key = (graph.fingerprint, data_inputs, are_whole, self._mesh)
        return compilation.cached(key, lambda: MeshExecutable(graph, self._mesh, *parts))


class _MeshFeed(IterableFeed):
    """Its types are those of a whole batch, and its arguments are this process's share."""

    types: BatchTypes  # It is read only once a batch is ready.

    def __init__(self, source: Source, mesh: Mesh) -> None:
        super().__init__(source)
        self._mesh = mesh
        self._share = (mesh.group.process, mesh.group.processes, mesh.local_devices)


class _CuttingFeed(_MeshFeed):
    """Any source. Every process reads each batch, and keeps its own share of the rows."""

    _whole: Sequence[Tensor] = ()

    def ready(self, iteration: int) -> int:
        if not super().ready(iteration):
            return 0
        if not self._whole and self._mesh.group.processes > 1:
            # Of a source that is already one process's share, most rows would go unused.
            _require_same(self._mesh, "first batch", self.arguments)
        self._whole = list(self.arguments)
        for place in _divided(self.types.batch):
            whole = self._whole[place]
            share = np.asarray(whole)[share_positions(whole.shape[0], *self._share)]
            self.arguments[place] = Tensor(whole.spec.with_shape(share.shape), share)
        return 1

    def example(self) -> Tree:
        return self.types.structure.unflatten(self._whole)


class _ShareFeed(_MeshFeed):
    """A source whose rows can be read by number, so that no process reads another's."""

    def __init__(self, source: data.Batches, mesh: Mesh) -> None:
        super().__init__(source, mesh)
        self.share = (mesh.group.processes, mesh.local_devices)

    def _read(self, epoch: int, start: int) -> Generator[Tree, None, None]:
        self._epoch = epoch
        batches: data.Batches = self.source
        return batches.share(epoch, start, self._share)

    def ready(self, iteration: int) -> int:
        if not super().ready(iteration):
            return 0
        self._iteration = iteration
        rows = self.source.rows(iteration)
        specs = tuple([spec.with_shape((rows, *spec.shape[1:])) for spec in self.types.batch])
        self.types = self.types._replace(batch=specs)
        return 1

    def example(self) -> Tree:
        # The first carry may depend on the values, and must be the same in every process.
        with contextlib.closing(self.source.epoch(self._epoch, self._iteration)) as batches:
            return next(batches)


def _divided(batch: Sequence[Spec]) -> list[int]:
    """Which arrays of a batch have a row for each example. Every device gets all of the others."""
    rows = next((spec.shape[0] for spec in batch if spec.ndim), 0)
    return [place for place, spec in enumerate(batch) if rows and spec.shape[:1] == (rows,)]
