"""The contract that a backend fulfils: hold data, run one primitive, compile a graph."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from ranvier.core import passes, tracing
from ranvier.core.errors import UnsupportedError
from ranvier.core.graph import Equation, Graph, Roles
from ranvier.core.tensor import Tensor

if TYPE_CHECKING:
    from ranvier.core.primitive import Primitive
    from ranvier.core.profile import Profile


class Backend(abc.ABC):
    """A place where tensors live and operations run.

    A backend is made once, on first use, with no arguments. Its data are *buffers* of any type it
    likes, which nobody changes once they are made. Shapes and dtypes are checked before it is
    called. Only `run` must be written: by default buffers are NumPy arrays, and a compiled graph
    runs one primitive at a time.
    """

    #: The name under which it is registered. The registry sets it.
    name: str

    #: Whether buffers are NumPy arrays in this process's memory, which all such backends share.
    on_host = True

    #: The heavy primitives that it has kernels for. The others reach it as plainer primitives.
    replaces: frozenset[str] = frozenset()

    def devices(self) -> list[str]:
        """The full names of its devices, the default first. Each starts with the backend's name."""
        return [self.name]

    def resolve(self, device: str) -> str | None:
        """The full name of `device`, or None if there is no such device."""
        devices = self.devices()
        return devices[0] if device == self.name else device if device in devices else None

    def put(self, array: NDArray[Any], device: str) -> Any:
        """A buffer on `device` with the values of `array`, whose owner may change it later."""
        return array.copy()

    def get(self, buffer: Any) -> NDArray[Any]:
        """The values of `buffer` as a NumPy array, which the caller will not change."""
        return buffer  # type: ignore[no-any-return]

    def wait(self, buffer: Any) -> None:  # noqa: B027 - Synchronous backends have nothing to do.
        """Block until `buffer` has been computed."""

    def buffer_on(self, tensor: Tensor, device: str) -> Any:
        """The data of `tensor` as a buffer on `device`, which the caller must not change."""
        if isinstance(tensor, tracing.Tracer):
            raise tracing.leaked(tensor)
        if tensor._placement == device:
            return tensor._buffer
        array = tensor._host_array()
        return array if self.on_host else self.put(array, device)

    @abc.abstractmethod
    def run(
        self, primitive: Primitive, buffers: Sequence[Any], params: Mapping[str, Any], device: str
    ) -> Sequence[Any]:
        """The results of one primitive. Raises `NotImplementedError` for one that it lacks."""

    def compile(self, graph: Graph, device: str) -> Executable:
        """An executable for `graph`. Equal graphs are compiled once, and share it."""
        return Interpreter(self, graph, device)

    def with_packing(self, equation: Equation, is_constant: Sequence[bool]) -> Graph | None:
        """A graph to run in place of `equation`, which first rearranges a constant operand.

        That part then runs once for each set of constants. None leaves the equation as it is.
        A dot's second operand comes in the dtype that it is stored in, which may be the narrower.

        :meta private:
        """
        return None

    def groups_steps(self, step: Graph) -> bool:
        """Whether a training loop should run many calls of `step` inside one compiled loop."""
        return True

    def describe(self) -> dict[str, str]:
        """Facts about the backend's set-up, by name, for `ranvier info`."""
        return {}


class Tensors(Protocol):
    """A list of tensors, or something that puts off making them until it is iterated."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Tensor]: ...


class Executable(abc.ABC):
    """A compiled graph. Several threads may call it at once."""

    #: Whether it was read from a cache on disk, and not compiled.
    from_disk = False
    #: Whether a result may share the memory of an argument.
    returns_views = True

    @abc.abstractmethod
    def __call__(self, arguments: Sequence[Tensor], placement: str | None) -> list[Tensor]:
        """The graph's outputs, as `Tensor(spec, buffer, placement)`.

        `arguments` have the graph's input types, and each is on the host or on this device.
        """

    def bind(self, constants: Sequence[Tensor]) -> Bound:
        """This with its first arguments fixed. A backend that makes use of roles has its own.

        :meta private:
        """
        return Bound(self, constants)

    @abc.abstractmethod
    def explain(self) -> str:
        """How the graph is run, for people to read."""

    def profile(self, arguments: Sequence[Tensor]) -> Profile:
        """Run the graph and measure each of its kernels."""
        raise UnsupportedError("This backend has no per-kernel profile. Use backend='native'.")


class Bound:
    """An executable with its constants: how `jit`, `predict` and loops all call compiled code."""

    def __init__(self, executable: Executable, constants: Sequence[Tensor]) -> None:
        self.executable = executable
        self.constants = constants

    def __call__(
        self, state: Tensors, fresh: Sequence[Tensor], placement: str | None, spent: bool = False
    ) -> tuple[Tensors, list[Tensor]]:
        """The next state, and the graph's other outputs.

        If `state` is `spent`, nobody will read those tensors again, and the call may write over the
        memory that only they can see. All other state is copied first.
        """
        results = self.executable([*self.constants, *state, *fresh], placement)
        return results[: len(state)], results[len(state) :]

    def has_used_up(self, state: Tensors) -> bool:
        """Whether a call has begun to write over `state`. One that fails may not have."""
        return False

    def profile(self, state: Tensors, fresh: Sequence[Tensor]) -> Profile:
        """The cost of each kernel of a call."""
        return self.executable.profile([*self.constants, *state, *fresh])


class BoundFirst(Executable):
    """An executable that writes `bind`, and is called through it."""

    roles: Roles
    returns_views = False

    @abc.abstractmethod
    def bind(self, constants: Sequence[Tensor]) -> Bound: ...

    def __call__(self, arguments: Sequence[Tensor], placement: str | None) -> list[Tensor]:
        constants, state, fresh = self.roles.split(arguments)
        next_state, results = self.bind(constants)(state, fresh, placement)
        return [*next_state, *results]


class Interpreter(Executable):
    """Runs a graph one primitive at a time."""

    def __init__(self, backend: Backend, graph: Graph, device: str) -> None:
        self._backend = backend
        self._graph = graph
        self._device = device
        self._steps = list(zip(graph.equations, passes.last_uses(graph), strict=True))

    def __call__(self, arguments: Sequence[Tensor], placement: str | None) -> list[Tensor]:
        results = self.run([self._backend.buffer_on(x, self._device) for x in arguments])
        specs = self._graph.output_specs
        return [Tensor(spec, data, placement) for spec, data in zip(specs, results, strict=True)]

    def run(self, buffers: Sequence[Any]) -> list[Any]:
        """The buffers of the graph's outputs, from those of its inputs."""
        values = dict(zip(self._graph.inputs, buffers, strict=True))
        for (primitive, inputs, outputs, params, _), dying in self._steps:
            results = self._backend.run(
                primitive, [values[v] for v in inputs], params, self._device
            )
            values.update(zip(outputs, results, strict=True))
            for var in dying:
                del values[var]
        return [values[var] for var in self._graph.outputs]

    def explain(self) -> str:
        return f"{self._device} runs these primitives one at a time:\n{self._graph}"
