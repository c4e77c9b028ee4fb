"""Where a run's tensors live. All that a compiled step reads is placed, and compiled, here."""

import time
from collections.abc import Callable, Hashable, Iterable

from ranvier.core import devices
from ranvier.core.backend import Executable
from ranvier.core.binding import Compiled
from ranvier.core.contents import placement_of
from ranvier.core.graph import Graph
from ranvier.core.tensor import Tensor


class Placement:
    """The device of one run: that of its placed tensors, or else the default, as with `jit`."""

    def __init__(self, tensors: Iterable[Tensor], device: str | None = None) -> None:
        placed = device or devices.common_placement(tensors)
        self.device = placed or devices.default_device()
        self._backend = devices.backend_of(self.device)
        #: Whether calls work in this process's memory, and have ended when they return.
        self.on_host = self._backend.on_host
        #: Equal for placements that can share compiled calls.
        self.key: Hashable = self.device
        #: The time in seconds, which every process of the run reads alike.
        self.clock: Callable[[], float] = time.perf_counter
        #: What results are labelled with. Host data that nobody placed stays unplaced.
        self.label = placed if self.on_host else self.device

    def resident(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """`tensors` on the device, for many calls to read: state, constants and whole arrays."""
        if self.on_host:
            return self.passing(tensors)
        return [devices.place(tensor, self.device) for tensor in tensors]

    def passing(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """`tensors` as arguments of one call, which copies host data itself: a batch."""
        here = (None, self.device)
        return [t if placement_of(t) in here else devices.place(t, self.device) for t in tensors]

    def groups_steps(self, step: Graph) -> bool:
        """Whether many calls of `step` should run inside one compiled loop."""
        return self._backend.groups_steps(step)

    def agreed(self, count: int) -> int:
        """The least of the `count`s of the run's processes, which must all make the same calls."""
        return count

    def compile(self, graph: Graph, data_inputs: int, are_whole: bool) -> Executable:
        """A call for the device. The last few inputs of `graph` are a batch, or whole arrays."""
        return Compiled(graph, self.device)
