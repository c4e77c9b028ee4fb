"""Validation: a pass over other batches at each epoch's end, whose figures join the metrics."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ranvier import data
from ranvier.train.events import Handler, Listener, Rank, at_epoch_end
from ranvier.train.feeds import Source, feed_for
from ranvier.train.state import State
from ranvier.train.stepper import Stepper
from ranvier.train.tally import NOTHING_YET

if TYPE_CHECKING:
    from ranvier.train.runner import Run


@dataclasses.dataclass(eq=False, repr=False)
class Validation(Handler):
    """Measures the loop's figures on `batches`, and calls them `{name}_{figure}`."""

    batches: Source
    name: str

    rank = Rank.VALIDATION

    def __post_init__(self) -> None:
        # Opening reads nothing, and refuses what is no source now and not an epoch from now.
        if not callable(self.batches) and not isinstance(self.batches, data.Batches):
            data.open_epoch(self.batches, 0).close()

    def attach(self, run: Run) -> Iterable[Listener]:
        feed = feed_for(self.batches)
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
