"""What a loop is made of."""

from collections.abc import Iterable
from typing import NamedTuple

from ranvier.data.matching import Matcher
from ranvier.train.checkpoints.identity import EARLY_STOPPING, RunInputs
from ranvier.train.checkpoints.own_handlers import OwnHandlers
from ranvier.train.feeds.base import Feed, Source
from ranvier.train.handlers.base import Handler
from ranvier.train.handlers.checkpointing import Checkpointing
from ranvier.train.handlers.monitors import EarlyStop, Monitor, ReduceOnPlateau
from ranvier.train.handlers.user import UserHandler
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
        settings = self._handler_settings(sorted(passes))
        return RunInputs(self.definition, options, self.origin, passes, settings)

    def own_handlers(self) -> OwnHandlers:
        """The user's handlers, for one run with checkpoints to follow."""
        prefixes = ["", *(f"{h.name}_" for h in self.handlers if isinstance(h, Validation))]
        metrics = {
            p + watch.name: watch.metric for p in prefixes for watch in self.definition.watches
        }
        monitors = [h.monitor for h in self.handlers if isinstance(h, EarlyStop | ReduceOnPlateau)]
        monitored = frozenset(monitor.name for monitor in [*monitors, *self._best()])
        own = [handler for handler in self.handlers if isinstance(handler, UserHandler)]
        return OwnHandlers(own, metrics, monitored, self.strategy.is_alone)

    def _best(self) -> list[Monitor]:
        return [h.best for h in self.handlers if isinstance(h, Checkpointing) and h.best]

    def _handler_settings(self, passes: list[str]) -> dict[str, str]:
        """The built-in handlers that have a say in the result. Those that are absent count too."""
        modes = self.modes()

        def spelt(handlers: Iterable[EarlyStop | ReduceOnPlateau | Monitor]) -> str:
            texts = (
                ", ".join(f"{name}={value!r}" for name, value in each.settings(modes).items())
                for each in handlers
            )
            return " and ".join(sorted(f"({text})" for text in texts)) or "none"

        return {
            EARLY_STOPPING: spelt(h for h in self.handlers if isinstance(h, EarlyStop)),
            "plateau schedule": spelt(h for h in self.handlers if isinstance(h, ReduceOnPlateau)),
            "choice of the best checkpoint": spelt(self._best()),
            "set of validation passes": ", ".join(map(repr, passes)) or "none",
        }

    def modes(self) -> dict[str, str | None]:
        """The figures known before any step is taken, and whether less or more is better."""
        task, watches = self.definition.task, self.definition.watches
        modes = task.modes() | {watch.name: watch.metric.mode for watch in watches}
        passes = [handler.name for handler in self.handlers if isinstance(handler, Validation)]
        return modes | {f"{prefix}_{name}": modes[name] for prefix in passes for name in modes}
