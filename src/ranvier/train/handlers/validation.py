"""Validation: a pass over other batches at each epoch's end, whose figures join the metrics."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Generator, Iterable

from ranvier import data
from ranvier.core.errors import DTypeError, Error
from ranvier.data.matching import Matcher
from ranvier.data.streams import open_epoch
from ranvier.train.errors import WAY_ON, NonFiniteError
from ranvier.train.events import OPENED
from ranvier.train.feeds.base import Source
from ranvier.train.handlers.base import Handler, Listener, Rank, RunContext, at_epoch_end
from ranvier.train.record import NOTHING_YET, StateRecord
from ranvier.train.step.stepper import Stepper


class Validation(Handler):
    """Measures the loop's figures on `batches`, and calls them `{name}_{figure}`."""

    rank = Rank.VALIDATION

    def __init__(self, batches: Source, name: str) -> None:
        if not isinstance(name, str):
            raise DTypeError(f"The name of a validation pass is a string, not {name!r}.")
        # Opening reads nothing, and refuses what is no source now and not an epoch from now.
        if not callable(batches) and not isinstance(batches, data.Batches):
            open_epoch(batches, 0).close()
        self.batches = batches
        self.name = name
        self._matcher: Matcher | None = None

    def matched(self, matcher: Matcher) -> Validation:
        """This pass, with its columns and classes matched to those of one run's training data."""
        matched = copy.copy(self)
        matched._matcher = matcher
        with self._named_in_errors():
            matched.batches = matched._matcher.source(self.batches)
        return matched

    def attach(self, run: RunContext) -> Iterable[Listener]:
        source = self.batches
        if isinstance(source, data.Batches):
            source = source.in_any_order()
        with self._named_in_errors():
            feed = run.feed(f"{self.name} data", source, self._matcher)
        stepper = Stepper(
            run.definition, feed, run.placement, run.interrupts, run.is_guarded, validating=True
        )

        def try_first_batch(state: StateRecord) -> None:
            # A function of the epoch may need what the epoch makes, so it is not asked early.
            if run.is_resumed or run.is_over() or callable(self.batches):
                return
            with self._named_in_errors():
                feed.go_to(state.epoch, 0, 0, run.placement)
                if feed.ready(0):
                    stepper.select(state)

        def validate(state: StateRecord) -> StateRecord:
            measured = state._replace(step=0, iteration=0, sums=NOTHING_YET)
            with self._named_in_errors():
                feed.go_to(state.epoch - 1, 0, 0, run.placement)
                while ready := feed.ready(measured.iteration):
                    run.interrupts.check()
                    measured = stepper.advance(measured, ready)
                    feed.consume()
            if batch := stepper.verdict():
                raise NonFiniteError(
                    f"The loss on batch {batch} of the {self.name} data is not finite, after epoch "
                    f"{state.epoch}, though the weights are. Look for NaN, infinity or huge values "
                    f"in that batch. {WAY_ON}"
                )
            figures = {f"{self.name}_{name}": value for name, value in measured.metrics.items()}
            return state._replace(figures={**state.metrics, **figures})

        return [Listener(OPENED, try_first_batch), *at_epoch_end(validate)]

    @contextlib.contextmanager
    def _named_in_errors(self) -> Generator[None, None, None]:
        try:
            yield
        except Error as error:
            error.add_note(f"This is about the {self.name} data.")
            raise
