"""How a run uses the machine: by default one device, in a process that has the run to itself."""

import contextlib
from collections.abc import Callable, Iterable, Mapping

from ranvier import data
from ranvier.core.tensor import Tensor
from ranvier.data.draws import Draws
from ranvier.train.feeds.arrays import ArrayFeed
from ranvier.train.feeds.base import Feed, Source
from ranvier.train.feeds.iterables import IterableFeed
from ranvier.train.feeds.windows import WindowFeed
from ranvier.train.interrupts import Interrupts
from ranvier.train.placement import Placement


class Strategy:
    """The choices that `Loop.data_parallel` makes differently."""

    @property
    def is_writer(self) -> bool:
        """Whether this process writes the checkpoints, the logs and the progress."""
        return True

    @property
    def is_alone(self) -> bool:
        """Whether the run has no other process."""
        return True

    def feed(self, source: Source) -> Feed:
        """The fastest feed that `source` allows."""
        if isinstance(source, Draws):
            return WindowFeed(source)
        if isinstance(source, data.Batches) and (whole := source.tensors()) is not None:
            return ArrayFeed(source, whole)
        return IterableFeed(source)

    def placement(self, tensors: Iterable[Tensor]) -> Placement:
        """Where a run happens that starts with `tensors`."""
        return Placement(tensors)

    def interrupts(self) -> Interrupts:
        """What holds back signals until the run can stop."""
        return Interrupts()

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A block around a whole run. An error that leaves it stops the other processes too."""
        return contextlib.nullcontext()

    def meet(self, facts: Callable[[], Mapping[str, object]] = dict) -> None:
        """Wait for the run's other processes, and raise unless they all have the same `facts`."""
