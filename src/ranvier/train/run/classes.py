"""Finding all the classes of a stream whose labels are text, before any step is taken.

A label's number is its place among the sorted classes, so a class that came later would change it.
"""

import contextlib
import itertools
import math
from collections.abc import Generator, Mapping
from typing import Any

from ranvier import data, transforms
from ranvier.core import tree
from ranvier.core.columns import listed
from ranvier.core.errors import ArgumentError
from ranvier.core.structure import Path
from ranvier.core.tree import Tree
from ranvier.data.matching import Matcher
from ranvier.data.streams import is_function, is_one_shot
from ranvier.train.feeds.iterables import IterableFeed
from ranvier.train.options import Options
from ranvier.train.placement import Placement
from ranvier.train.step.model_text import digest_of
from ranvier.train.step.task import Task


class ClassSearch:
    """Reads the source of a run whose `matcher` knows only the classes of its first `batch`."""

    def __init__(
        self, task: Task, weights: Any, batch: Tree, matcher: Matcher, options: Options
    ) -> None:
        self._task, self._matcher, self._options = task, matcher, options
        self._counts: dict[Path, float] = {}
        if batch is not None and not isinstance(options.batches, data.Batches | list | tuple):
            paths = matcher.found_classes
            self._counts = {path: _room(task, weights, batch, path) for path in sorted(paths)}

    @property
    def is_done(self) -> bool:
        """Whether each output has as many classes as it can tell apart."""
        return self._lacking() is None

    def run(self, first_epoch: int, placement: Placement) -> None:
        """Give the matcher the classes of the epochs to come. Reading stops once it has all."""
        source, last = self._options.batches, self._options.epochs
        if is_one_shot(source):
            raise self._refusal("it is an iterator, which can be read only once")
        with self._matcher.gathering():
            opening = self._opening(first_epoch, placement)
            # Reading such a source ahead would use up its batches, or change their order.
            if self._opening(first_epoch, placement) != opening:
                raise self._refusal("it gives other batches each time that it is read")
            later = (
                itertools.count(first_epoch + 1) if last is None else range(first_epoch + 1, last)
            )
            has_end = last is not None and math.inf not in self._counts.values()
            self._read(first_epoch, placement)
            openings = {opening}
            # A function may give other data in each epoch, such as one file of many.
            for epoch in later if is_function(source) and not self.is_done else ():
                known = dict(self._matcher.classes)
                if (opening := self._opening(epoch, placement)) not in openings:
                    openings.add(opening)
                    self._read(epoch, placement)
                if self.is_done or (not has_end and known == self._matcher.classes):
                    return

    def _read(self, epoch: int, placement: Placement) -> None:
        with contextlib.closing(self._batches(epoch, placement)) as batches:
            for _ in batches:
                if self.is_done:
                    return

    def _batches(self, epoch: int, placement: Placement) -> Generator[Tree, None, None]:
        feed = IterableFeed(self._options.batches)
        feed.matcher, feed.feeds_model = self._matcher, self._task.model is not None
        feed.check_with(self._task.check)
        with contextlib.closing(feed):
            feed.go_to(epoch, 0, 0, placement)
            for iteration in itertools.islice(itertools.count(), self._options.iterations):
                if not feed.ready(iteration):
                    return
                yield feed.example()
                feed.consume()

    def _opening(self, epoch: int, placement: Placement) -> str:
        """A hash of the first inputs of `epoch`. The numbers of its labels may yet change."""
        with contextlib.closing(self._batches(epoch, placement)) as batches:
            return digest_of(tree.leaves(next(batches)[0]))

    def _lacking(self) -> Path | None:
        classes = self._matcher.classes
        return next((path for path, n in self._counts.items() if len(classes[path]) < n), None)

    def _refusal(self, cause: str) -> ArgumentError:
        path = self._lacking() or next(iter(self._counts))
        count = self._counts[path]
        room = "there may be more" if count == math.inf else f"the model has room for {count}"
        return ArgumentError(
            f"The labels are text, and the first batch has {listed(self._matcher.classes[path])}, "
            f"but {room}. The source cannot be searched for the other classes: {cause}. Pass a "
            "function of the epoch that opens it anew, seeded by the epoch if it is random. Or "
            "give the labels as numbers, such as by classes.index(label)."
        )


def _room(task: Task, weights: Any, batch: Tree, path: Path) -> float:
    """How many classes the output for the targets at `path` tells apart."""
    if task.model is None:
        return math.inf
    outputs = transforms.eval_shape(task.model.build()[1], weights, batch[0])
    if isinstance(outputs, Mapping):
        outputs = outputs.get(path[-1], outputs)
    return max([2, *(spec.shape[-1] for spec in tree.leaves(outputs) if spec.ndim > 1)])
