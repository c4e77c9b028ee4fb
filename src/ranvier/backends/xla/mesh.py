"""One graph on many devices, perhaps in many processes, each with some of the rows of a batch.

The graph is the one that a single device would run on the whole batch. XLA divides the work and
adds the collectives, so every sum over the batch is global: gradients, metrics and batch norm.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray

from ranvier.backends.xla import disk_cache, indexing
from ranvier.backends.xla.group import assemble, group_on, shardings_over
from ranvier.backends.xla.lowering import RULES
from ranvier.backends.xla.program import LazyState, Prepared, XlaCode, copying_graph, from_host
from ranvier.backends.xla.rule import Array
from ranvier.core import devices
from ranvier.core.backend import Bound, BoundFirst, Tensors
from ranvier.core.contents import placement_of
from ranvier.core.errors import ArgumentError
from ranvier.core.graph import Graph
from ranvier.core.ownership import WhileAlive
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor


class Mesh:
    """The first `count` devices of a `platform` in every process, or all of them.

    Tensors that every device has a copy of appear to the rest of Ranvier as the copy on `device`,
    this process's first. Code that uses them therefore involves no other process.
    """

    def __init__(self, platform: str, count: int | None) -> None:
        self.group = group_on(platform)
        owned = [jax.local_devices(process, platform) for process in range(self.group.processes)]
        fewest = min(map(len, owned))
        if count is not None and count > fewest:
            raise ArgumentError(
                f"The loop asks for {count} devices in each process, but JAX finds {fewest}. To "
                f"try it on the CPU, set JAX_NUM_CPU_DEVICES={count} before Python starts."
            )
        self.local_devices = count or fewest
        self.size = self.local_devices * self.group.processes
        self.device = devices.resolve(f"xla:{platform}")
        chosen = [device for each in owned for device in each[: self.local_devices]]
        self.everywhere, self.by_rows = shardings_over(chosen)
        self._replicas: WhileAlive[Array] = WhileAlive()

    def padded(self, spec: Spec) -> Spec:
        """`spec` with enough more rows to divide among the devices."""
        return spec.with_shape((-(-spec.shape[0] // self.size) * self.size, *spec.shape[1:]))

    def from_share(self, share: NDArray[Any]) -> Array:
        """The array whose rows are the equal shares of all the processes, in their order."""
        shape = (len(share) * self.group.processes, *share.shape[1:])
        return assemble(self.by_rows, share, shape)

    def replicated(self, tensor: Tensor) -> Array:
        """`tensor`, which is equal in every process, on every device."""
        if (found := self._replicas.get(id(tensor))) is not None:
            return found
        return assemble(self.everywhere, np.asarray(tensor), tensor.shape)

    def local(self, spec: Spec, replicas: Array) -> Tensor:
        """This process's view of an array that is on every device. It copies nothing."""
        tensor = Tensor(spec, replicas.addressable_data(0), self.device)
        self._replicas.put(id(tensor), [tensor], replicas)
        return tensor

    def compile(self, graph: Graph, *options: Any) -> tuple[XlaCode, bool]:
        """`XlaCode` with its outputs on every device, and whether that was read from disk."""
        build = functools.partial(XlaCode, graph, self.everywhere, *options)
        if self.group.processes == 1:
            return disk_cache.through(graph, build)
        # With JAX 0.12, two processes deadlock in their collectives if one read this from disk.
        with disk_cache.switched_off():
            return build(), False


class MeshExecutable(BoundFirst):
    """A graph whose batch is divided by rows among the devices of a mesh. Its state is donated.

    For the inputs numbered `divided` it takes this process's share of the `padded` rows, and drops
    the padding itself. Every device has those numbered `whole`, and gathers its own rows of them.
    """

    def __init__(
        self, graph: Graph, mesh: Mesh, divided: Sequence[int], whole: Sequence[int]
    ) -> None:
        self.mesh = mesh
        self.roles = graph.roles
        self.divided = set(divided)
        self.output_specs = graph.output_specs
        specs = graph.input_specs
        inputs = [
            (mesh.padded(spec), mesh.by_rows) if place in divided else (spec, mesh.everywhere)
            for place, spec in enumerate(specs)
        ]

        def prepare(arguments: Sequence[Array]) -> Prepared:
            def gather(x: Array, *indices: Array) -> Any:
                rows = indexing.gather(x, *indices)
                is_batch = any(x is arguments[place] for place in whole)
                return lax.with_sharding_constraint(rows, mesh.by_rows) if is_batch else rows  # type: ignore[no-untyped-call]

            unpadded = [
                x[: specs[place].shape[0]] if place in divided else x
                for place, x in enumerate(arguments)
            ]
            return unpadded, {**RULES, "gather": gather}

        self.code, self.from_disk = mesh.compile(graph, inputs, prepare)

    def bind(self, constants: Sequence[Tensor]) -> Bound:
        return _MeshBound(self, constants)

    def explain(self) -> str:
        text = self.code.compiled.as_text()
        return f"Each of {self.mesh.size} devices runs this program on its rows:\n{text}"


class _MeshBound(Bound):
    executable: MeshExecutable

    def __init__(self, executable: MeshExecutable, constants: Sequence[Tensor]) -> None:
        super().__init__(executable, constants)
        self._constants = list(map(executable.mesh.replicated, constants))
        self._running: Sequence[Tensor] = ()

    def __call__(
        self, state: Tensors, fresh: Sequence[Tensor], placement: str | None, spent: bool = False
    ) -> tuple[Tensors, list[Tensor]]:
        executable, count = self.executable, len(state)
        mesh, specs = executable.mesh, executable.output_specs
        buffers = [*self._constants, *self._writable(state, spent)]
        for place, x in enumerate(fresh, len(buffers)):
            if place in executable.divided:
                buffers.append(mesh.from_share(np.asarray(x)))
            else:
                buffers.append(mesh.replicated(x) if placement_of(x) else from_host(x))
        # The host stays one call ahead and no more, so that it soon learns of a lost process.
        devices.wait(self._running)
        with mesh.group.shared_call():
            outputs = executable.code(buffers)
        results = list(map(mesh.local, specs[count:], outputs[count:]))
        self._running = results[:1]
        return LazyState(mesh, specs[:count], outputs[:count], mesh.local), results

    def has_used_up(self, state: Tensors) -> bool:
        return any(array.is_deleted() for array in LazyState.unseen_on(self.executable.mesh, state))

    def _writable(self, state: Tensors, spent: bool) -> list[Array]:
        """The arrays of `state` or a copy of them, which needs no other process."""
        mesh = self.executable.mesh
        unseen = LazyState.unseen_on(mesh, state)
        if not state or (spent and unseen):
            return unseen
        copy = _copier(mesh, *self.executable.output_specs[: len(state)])
        return copy(unseen or list(map(mesh.replicated, state)))


@functools.lru_cache(64)
def _copier(mesh: Mesh, *specs: Spec) -> XlaCode:
    return mesh.compile(copying_graph(*specs))[0]
