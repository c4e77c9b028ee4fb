"""One graph on many devices, perhaps in many processes, each with some of the rows of a batch.

The graph is the one that a single device would run on the whole batch. XLA divides the work and
adds the collectives, so every sum over the batch is global: gradients, metrics and batch norm.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from ranvier.backends.xla import disk_cache
from ranvier.backends.xla.failures import translated
from ranvier.backends.xla.program import XlaCode
from ranvier.backends.xla.rule import Array
from ranvier.core import devices
from ranvier.core.backend import Executable
from ranvier.core.errors import ArgumentError
from ranvier.core.graph import Graph
from ranvier.core.ownership import WhileAlive
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

_AXIS = "rows"


class Mesh:
    """The first `count` devices of a `platform` in every process, or all of them.

    Tensors that every device has a copy of appear to the rest of Ranvier as the copy on `device`,
    this process's first. Code that uses them therefore involves no other process.
    """

    def __init__(self, platform: str, count: int | None) -> None:
        self.process, self.processes = jax.process_index(platform), jax.process_count(platform)
        owned = [jax.local_devices(process, platform) for process in range(self.processes)]
        fewest = min(map(len, owned))
        if count is not None and count > fewest:
            raise ArgumentError(
                f"The loop asks for {count} devices in each process, but JAX finds {fewest}. To "
                f"try it on the CPU, set JAX_NUM_CPU_DEVICES={count} before Python starts."
            )
        self.local_devices = count or fewest
        self.size = self.local_devices * self.processes
        self.device = devices.resolve(f"xla:{platform}")
        chosen = [device for each in owned for device in each[: self.local_devices]]
        mesh = jax.sharding.Mesh(chosen, (_AXIS,), axis_types=(jax.sharding.AxisType.Auto,))
        self.everywhere = NamedSharding(mesh, PartitionSpec())  # type: ignore[no-untyped-call]
        self.by_rows = NamedSharding(mesh, PartitionSpec(_AXIS))  # type: ignore[no-untyped-call]
        self._replicas: WhileAlive[Array] = WhileAlive()

    def padded(self, spec: Spec) -> Spec:
        """`spec` with enough more rows to divide among the devices."""
        return spec.with_shape((-(-spec.shape[0] // self.size) * self.size, *spec.shape[1:]))

    def from_share(self, share: NDArray[Any]) -> Array:
        """The array whose rows are the equal shares of all the processes, in their order."""
        shape = (len(share) * self.processes, *share.shape[1:])
        return _assemble(self.by_rows, share, shape)

    def replicated(self, tensor: Tensor) -> Array:
        """`tensor`, which is equal in every process, on every device."""
        if (found := self._replicas.get(id(tensor))) is not None:
            return found
        replicas = _assemble(self.everywhere, np.asarray(tensor), tensor.shape)
        return self._replicas.put(id(tensor), [tensor], replicas)

    def local(self, spec: Spec, replicas: Array) -> Tensor:
        """This process's view of an array that is on every device. It copies nothing."""
        tensor = Tensor(spec, replicas.addressable_data(0), self.device)
        self._replicas.put(id(tensor), [tensor], replicas)
        return tensor

    def exchange(self, data: bytes) -> list[bytes]:
        """What each process gives as `data`, which has the same length in all."""
        share = np.tile(np.frombuffer(data, np.uint8), (self.local_devices, 1))
        try:
            rows = np.asarray(
                jax.jit(_unchanged, out_shardings=self.everywhere)(self.from_share(share))
            )
        except jax.errors.JaxRuntimeError as error:
            raise translated(error) from error
        return [row.tobytes() for row in rows[:: self.local_devices]]


class MeshExecutable(Executable):
    """A graph whose inputs numbered `divided` are divided by rows among the devices of a mesh.

    For those it takes this process's share of the `padded` rows, and drops the padding itself.
    """

    def __init__(self, graph: Graph, mesh: Mesh, divided: Sequence[int]) -> None:
        self._mesh = mesh
        self._divided = set(divided)
        self._specs = graph.output_specs
        self._running: Sequence[Tensor] = ()
        specs = graph.input_specs
        inputs = [
            (mesh.padded(spec), mesh.by_rows) if place in divided else (spec, mesh.everywhere)
            for place, spec in enumerate(specs)
        ]

        def without_padding(arguments: Sequence[Array]) -> list[Array]:
            return [
                x[: specs[place].shape[0]] if place in divided else x
                for place, x in enumerate(arguments)
            ]

        # With JAX 0.12, two processes deadlock in their collectives if one read this from disk.
        with disk_cache.switched_off():
            self._program = XlaCode(graph, mesh.everywhere, inputs, without_padding)

    def __call__(self, arguments: Sequence[Tensor], placement: str | None) -> list[Tensor]:
        mesh = self._mesh
        buffers = [
            mesh.from_share(np.asarray(x)) if place in self._divided else mesh.replicated(x)
            for place, x in enumerate(arguments)
        ]
        # The host stays one call ahead and no more, so that it soon learns of a lost process.
        devices.wait(self._running)
        results = list(map(mesh.local, self._specs, self._program(buffers)))
        self._running = results[-1:]
        return results

    def explain(self) -> str:
        text = self._program.compiled.as_text()
        return f"Each of {self._mesh.size} devices runs this program on its rows:\n{text}"


def _assemble(sharding: NamedSharding, local: NDArray[Any], shape: tuple[int, ...]) -> Array:
    with jax.enable_x64(True):
        # On the CPU, JAX takes over the memory of an aligned array instead of copying it.
        return jax.make_array_from_process_local_data(sharding, local.copy(), shape)  # type: ignore[no-any-return, no-untyped-call]


def _unchanged(x: Array) -> Array:
    return x
