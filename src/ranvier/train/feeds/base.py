"""What every feed does, and the types of what it passes to a compiled call."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ranvier.core.spec import Spec
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.data.matching import Matcher
from ranvier.train.placement import Placement

Source: TypeAlias = Any

#: The most epochs that one compiled call takes.
EPOCHS_A_CALL = 16


class BatchTypes(NamedTuple):
    """The types of one batch, and of the data arguments from which a call makes its batches."""

    structure: Structure
    batch: tuple[Spec, ...]
    #: The whole arrays and then the orders of their rows, or None if the batch itself is passed.
    whole: tuple[Spec, ...] | None = None


class Feed(abc.ABC):
    """The batches of one source, for one run. `ready` sets the attributes for the next call."""

    types: BatchTypes | None = None
    arguments: list[Tensor]
    #: The place in the order of rows at which the next batch starts.
    first_row = 0
    #: How far after each epoch's order the next one's lies: 0 if all the epochs have the same.
    stride = 0
    #: Whether an epoch that is cut short leaves the rest of its batches to the next.
    one_shot = False
    #: What the run's states must keep alive for a later run to find its place in the source.
    bookmark: object = None
    #: What matches the columns of batches that could not be matched ahead of time.
    matcher: Matcher | None = None
    #: Whether a list in a batch is a model's input. To a custom step, it is a tree.
    feeds_model = False
    _epoch: int | None = None

    def tensors(self) -> list[Tensor]:
        """The data that is on some device already, and so has a say in where the run happens."""
        return []

    @abc.abstractmethod
    def check_with(self, check: Callable[[Tree], None]) -> None:
        """Have `check` see the data before any step does: whole, or a batch at a time."""

    def go_to(self, epoch: int, iteration: int, position: int, placement: Placement) -> None:
        """Go to batch `iteration` of `epoch`, or `position` of a stream, unless it is open."""
        if epoch != self._epoch:
            self._open(epoch, iteration, position, placement)
            self._epoch = epoch

    @abc.abstractmethod
    def _open(self, epoch: int, iteration: int, position: int, placement: Placement) -> None: ...

    @abc.abstractmethod
    def ready(self, iteration: int) -> int:
        """How many batches of one type are at hand from `iteration` on: 0 at the epoch's end."""

    @abc.abstractmethod
    def example(self) -> Tree:
        """The batch that `ready` came to."""

    def consume(self) -> None:  # noqa: B027 - Feeds that go by index have no position.
        """Note that what `ready` offered has been used."""

    def close(self) -> None:  # noqa: B027
        """Leave the current epoch."""
