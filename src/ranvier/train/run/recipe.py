"""What a loop is made of."""

from typing import NamedTuple

from ranvier.data.matching import Matcher
from ranvier.train.checkpoints.identity import RunInputs
from ranvier.train.feeds.base import Feed, Source
from ranvier.train.handlers.base import Handler
from ranvier.train.handlers.validation import Validation
from ranvier.train.options import Options
from ranvier.train.record import StateRecord
from ranvier.train.step.traced import StepDefinition
from ranvier.train.strategies.single import Strategy


class Recipe(NamedTuple):
    """All that the methods of `Loop` have chained."""

    definition: StepDefinition
    handlers: tuple[Handler, ...] = ()
    #: The state given to `from_state`.
    origin: StateRecord | None = None
    #: The figures given to `stop_on_non_finite`.
    monitors: tuple[str, ...] = ()
    keeps_going: bool = False
    strategy: Strategy = Strategy()

    def feed(self, source: Source, matcher: Matcher | None) -> Feed:
        """A new feed of `source`, whose batches are matched by name and checked."""
        feed = self.strategy.feed(source)
        feed.matcher = matcher
        feed.feeds_model = self.definition.task.model is not None
        feed.check_with(self.definition.task.check)
        return feed

    def inputs(self, options: Options) -> RunInputs:
        """What tells a run of this loop from another."""
        passes = {h.name: h.batches for h in self.handlers if isinstance(h, Validation)}
        return RunInputs(self.definition, options, self.origin, passes)

    def modes(self) -> dict[str, str | None]:
        """The figures known before any step is taken, and whether less or more is better."""
        task, watches = self.definition.task, self.definition.watches
        modes = task.modes() | {watch.name: watch.metric.mode for watch in watches}
        passes = [handler.name for handler in self.handlers if isinstance(handler, Validation)]
        return modes | {f"{prefix}_{name}": modes[name] for prefix in passes for name in modes}
