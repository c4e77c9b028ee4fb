"""Validation: a pass over other batches at each epoch's end, whose figures join the metrics."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ranvier import data
from ranvier.core.errors import DTypeError
from ranvier.train.events import Handler, Listener, Rank, at_epoch_end
from ranvier.train.feeds import Source
from ranvier.train.state import State
from ranvier.train.stepper import Stepper
from ranvier.train.tally import NOTHING_YET

if TYPE_CHECKING:
    from ranvier.train.runner import Run


class Validation(Handler):
    """Measures the loop's figures on `batches`, and calls them `{name}_{figure}`."""

    rank = Rank.VALIDATION

    def __init__(self, batches: Source, name: str) -> None:
        if not isinstance(name, str):
            raise DTypeError(f"The name of a validation pass is a string, not {name!r}.")
        # Opening reads nothing, and refuses what is no source now and not an epoch from now.
        if not callable(batches) and not isinstance(batches, data.Batches):
            data.open_epoch(batches, 0).close()
        self.batches = batches
        self.name = name

    def attach(self, run: Run) -> Iterable[Listener]:
        feed = run.strategy.feed(self.batches)
        feed.check_with(run.program.task.check)
        run.resources.callback(feed.close)
        stepper = Stepper(run.program, feed, run.placement, validating=True)

        def validate(state: State) -> State:
            measured = state._evolve(step=0, iteration=0, _running=NOTHING_YET)
            feed.go_to(state.epoch - 1, 0, 0, run.placement)
            while ready := feed.ready(measured.iteration):
                run.interrupts.check()
                measured = stepper.advance(measured, ready)
                feed.consume()
            figures = {f"{self.name}_{name}": value for name, value in measured.metrics.items()}
            return state._evolve(_metrics={**state.metrics, **figures})

        return at_epoch_end(validate)
