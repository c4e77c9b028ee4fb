"""The runner: the order of events in one run, and how many steps go into each compiled call."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Generator, Sequence, Sized
from typing import TYPE_CHECKING, cast

from ranvier import data
from ranvier.core import devices
from ranvier.core.errors import ArgumentError, DTypeError
from ranvier.train import carry as carries
from ranvier.train.events import (
    EPOCH_ENDS,
    EVENTS,
    NEVER,
    OPENED,
    Handler,
    Listener,
    Rank,
    occurrence,
)
from ranvier.train.feeds.base import Feed, Source
from ranvier.train.handlers.progress import Progress
from ranvier.train.handlers.validation import Validation
from ranvier.train.placement import Placement
from ranvier.train.recipe import TRAINING, Options, Recipe
from ranvier.train.run import pending
from ranvier.train.run.guard import Guard
from ranvier.train.run.starting import find_origin, find_start
from ranvier.train.state import State, copied
from ranvier.train.step.stepper import Stepper
from ranvier.train.step.tally import NOTHING_YET
from ranvier.train.step.traced import StepDefinition

if TYPE_CHECKING:
    from ranvier.data.matching import Matcher
    from ranvier.train.checkpoints.folder import Checkpointing

_BETWEEN_EPOCHS = ("", "started", *EPOCH_ENDS)


class Run:
    """One run of a loop. Making it finds the state to start from and takes no step."""

    #: The latest state that is fit to go on from: every handler of its last event has run.
    state: State

    def __init__(self, recipe: Recipe, options: Options, resources: contextlib.ExitStack) -> None:
        self.definition = recipe.definition
        self.resources = resources
        self.strategy = recipe.strategy
        self.interrupts = self.strategy.interrupts()
        self._epochs = NEVER if options.epochs is None else options.epochs
        self._iterations = NEVER if options.iterations is None else options.iterations
        self._has_ended = False
        # Whether the state's carry came from the last call, and nothing else has been shown it.
        self._is_unseen = False

        writes = self.strategy.is_writer
        saving = next((h for h in recipe.handlers if h.rank is Rank.CHECKPOINT), None)
        self.folder = (
            None
            if saving is None
            else cast("Checkpointing", saving).claim(resources, writes, options.overwrite)
        )
        origin = find_origin(recipe, options, self.folder)
        self.options = options = options._replace(batches=origin.matcher.source(options.batches))
        self._feed = self.feed(TRAINING, options.batches, origin.matcher)
        start = find_start(recipe, options, self._feed, self.folder, origin)
        self.state, self.placement, recipe = start
        self.is_resumed = options.resume and bool(self.state._event)
        # A monitor is read after the call, and then needs the state from before it.
        self._may_spend = self.placement.reuses_memory and not recipe.monitors
        self._can_abandon = devices.backend_of(self.placement.device).on_host
        self._first_position = self.state.step, self.state.epoch
        guarded = self.definition.task.learns and not recipe.keeps_going
        self.stepper = Stepper(self.definition, self._feed, self.placement, guarded)
        can_replay = isinstance(options.batches, data.Batches | list | tuple)
        replay = functools.partial(_replay, recipe, options, origin.matcher, self.placement)
        self.guard = Guard(
            self.stepper, self.state, recipe.monitors, replay if can_replay else None
        )

        self._epoch_length = min(self._iterations, _length(options.batches))
        steps = None if self._epoch_length == NEVER else self._epoch_length
        self._progress = Progress(options.epochs, steps) if options.progress and writes else None
        handlers = [*recipe.handlers, *([self._progress] if self._progress else [])]
        handlers = [handler for handler in handlers if writes or handler.rank != Rank.REPORT]
        self.modes = _modes(self.definition, handlers)
        self._owned = [key for handler in handlers if (key := handler.memory_key)]
        self._listeners: dict[str, list[Listener]] = {event: [] for event in (OPENED, *EVENTS)}
        # Listeners refer back to the run. Letting go of them frees its data with no collector.
        resources.callback(self._listeners.clear)
        for handler in sorted(handlers, key=lambda handler: handler.rank):
            for listener in handler.attach(self):
                self._listeners[listener.event].append(listener)
        for event in set(EVENTS) - {"halted", "completed"}:  # Those two end every run anyway.
            self._listeners[event] = pending.marking(self._listeners[event])

    def feed(self, name: str, source: Source, matcher: Matcher | None) -> Feed:
        """The feed of one of the run's sources. With checkpoints, what it gives is recorded."""
        feed = self.strategy.feed(source)
        feed.matcher = matcher
        feed.check_with(self.definition.task.check)
        self.resources.callback(feed.close)
        if self.folder is not None:
            self.folder.sources.add(name, feed)
        return feed

    def to_the_end(self) -> State:
        """Run all that is left."""
        with self._in_control():
            self._begin()
            while not self.is_over():
                self._run_epoch()
            return self._finish()

    def by_epochs(self) -> Generator[State, None, None]:
        """Run an epoch at a time. The last state is the one that `to_the_end` would give."""
        with self._in_control():
            self._begin()
            if over := self.is_over():
                self._finish()
        while not over:
            with self._in_control():
                self._run_epoch()
                if over := self.is_over():
                    self._finish()
            if over:
                self.resources.close()  # The caller may never ask for more.
            # Later handlers may append to a list in the memory, and this state must not change.
            yield self.state._evolve(memory=copied(self.state.memory))

    @contextlib.contextmanager
    def _in_control(self) -> Generator[None, None, None]:
        """The time in which the loop has the process, and answers for signals and errors."""
        try:
            with self.interrupts:
                yield
        except BaseException as error:
            self._rescue(error)
            raise
        finally:
            if self._progress is not None:
                self._progress.hide()

    def _rescue(self, error: BaseException) -> None:
        """Put the last whole and sound state on `error`, and in a checkpoint."""
        has_gone_wrong = self.guard.sound is not None
        if self._is_unseen:
            self.state, self._is_unseen = self.guard.salvage(self.state), False
        state = self.state
        if isinstance(vars(error).get("state", state), State):  # It may mean something else by it.
            vars(error)["state"] = state
            error.add_note(f"This exception's .state is the run's after step {state.step}.")
        # With no work to keep, a checkpoint would only stand in the way of the mended program.
        if self.folder is None or (state.step, state.epoch) == self._first_position:
            return
        try:
            if not has_gone_wrong:
                self._save()
            elif path := self.folder.save_aside(state):
                error.add_note(f"It is in {path}, apart from the checkpoints: it may be near ruin.")
        except Exception as failure:
            if not isinstance(error, Exception):
                raise
            error.add_note(f"The run's state could not be saved: {failure}")

    def _begin(self) -> None:
        if names := self.state._pending:
            event = self.state._event
            left = pending.among(self._listeners[event], names)
            self._fire(event, self.state._evolve(_pending=()), left)
        self._fire(OPENED, self.state)
        state = self.state
        if self.is_over() and state._event:
            why = "it has halted" if state.halted else f"epochs={self._epochs} is the total"
            print(
                f"No epochs left to run: the run is at epoch {state.epoch}, step {state.step}, "
                f"and {why}.",
                file=sys.stderr,
            )
        elif not state._event:
            self._fire("started", state._evolve(_event="started"))

    def is_over(self) -> bool:
        """Whether no step is left to take."""
        return self.state.halted or self.state.epoch >= self._epochs

    def _finish(self) -> State:
        self.interrupts.check()
        if self.state.halted:
            self._save()
        self._has_ended = True
        self._fire("halted" if self.state.halted else "completed", self.state)
        self.strategy.meet()  # After this, any process can read what the writer has written.
        return self.state

    def _save(self) -> None:
        """Checkpoint a stop. What the last event's handlers do is not saved: a resume redoes it."""
        if self.folder is not None and not self._has_ended:
            self.folder.save(self.state, self.guard.is_sound(self.state))

    def _run_epoch(self) -> None:
        self.interrupts.check()
        state = self.state
        if state._event in _BETWEEN_EPOCHS:
            if state._event in EPOCH_ENDS:
                state._rows.append(state.metrics)
            event = "epoch_started"
            fresh = state._evolve(
                _event=event, _running=NOTHING_YET, _metrics={}, _epoch_halted=False
            )
            self._fire(event, fresh)
        position = state.step - state._source_start
        self._feed.go_to(state.epoch, state.iteration, position, self.placement)
        self._run_steps()
        state = self.state
        if state.halted:
            return
        self._show(state)
        self._feed.close()
        event = "epoch_halted" if state._epoch_halted else "epoch_completed"
        if not state.iteration and not state._epoch_halted:
            raise ArgumentError(
                f"Epoch {state.epoch} is empty: the source is a one-shot iterator, and the "
                f"{position} batches that it has were all used before the run stopped."
            )
        is_cut_short = state._epoch_halted or state.iteration >= self._iterations
        if not is_cut_short:
            self.guard.after_epoch(state)
        start = state._source_start if self._feed.one_shot and is_cut_short else state.step
        ended = state._evolve(
            epoch=state.epoch + 1,
            iteration=0,
            _event=event,
            _metrics=state.metrics,
            _source_start=start,
        )
        self._fire(event, ended)

    def _run_steps(self) -> None:
        feed, progress = self._feed, self._progress
        before = self._listeners["iteration_started"]
        after = self._listeners["iteration_completed"]
        while True:
            self.interrupts.check()
            state = self.state
            if state.halted or state._epoch_halted or state.iteration >= self._iterations:
                return
            limit = min(feed.ready(state.iteration), self._iterations - state.iteration)
            if not limit:
                return
            if before and state._event != "iteration_started":
                self._fire("iteration_started", state._evolve(_event="iteration_started"))
                continue
            if not self._is_unseen:
                self.guard.keep(state)
                self.stepper.inspect_at = self._next_showing(state)
            elif self._may_spend and self.guard.wants_a_state():
                self.stepper.inspect_at = state.step + 1
            if limit > 1:
                limit = min(limit, self.stepper.inspect_at - state.step)
            # A stop during a handler goes back to the state from before the call.
            meets_handler = bool(after) and state.step + limit == self.stepper.inspect_at
            self._advance(limit, self._may_spend and self._is_unseen and not meets_handler)
            if progress is not None:
                progress.show(self.state)

    def _next_showing(self, state: State) -> int:
        """The next step after which the state is shown, as far as that is known."""
        left = self._epoch_length - state.iteration
        step = state.step + left if left > 0 else NEVER
        for listener in self._listeners["iteration_started"]:
            step = min(step, listener.next_due(state.step + 1) - 1)
        for listener in self._listeners["iteration_completed"]:
            step = min(step, listener.next_due(state.step))
        return step

    def _show(self, state: State, before: State | None = None) -> None:
        """Let `state` leave the run's hands, unless it has gone wrong."""
        if self._is_unseen:
            self.guard.before_showing(state, before)
            self._is_unseen = False

    def _advance(self, limit: int, spent: bool) -> None:
        """Take steps. If the run's state is `spent`, they are written over it."""
        before = self.state
        advanced = self.call(self.stepper, before, limit, spent)
        self._is_unseen = True
        self.guard.after_call(before, advanced)
        if advanced.step == self.stepper.inspect_at:
            self._show(advanced, before)
        self._feed.consume()
        self._fire("iteration_completed", advanced)

    def call(self, stepper: Stepper, state: State, limit: int, spent: bool = False) -> State:
        """One compiled call of `stepper`, which a signal abandons if it takes too long."""
        self.interrupts.is_in_call = self._can_abandon
        advanced = stepper.advance(state, limit, spent)
        self.interrupts.is_in_call = False
        return advanced

    def _fire(self, event: str, state: State, only: list[Listener] | None = None) -> None:
        """Call the listeners that are due, and make the result the run's state."""
        listeners = self._listeners[event] if only is None else only
        if not listeners:
            self.state = state
            return
        number = occurrence(event, state)
        # A handler that assigns to the memory must not change the states that came before.
        state = state._evolve(memory=state.memory.copy())
        for listener in listeners:
            if listener.next_due(number - 1) != number:
                continue
            try:
                is_wanted = listener.when is None or listener.when(state)
                result = listener.call(state) if is_wanted else None
            except (KeyboardInterrupt, SystemExit) as interrupt:
                if listener.built_in:
                    raise
                self.interrupts.defer(interrupt)  # The event's other handlers still run.
                continue
            if result is not None and result is not state:
                state = self._accepted(result, state)
        self.state = state

    def _accepted(self, new: State, old: State) -> State:
        """What a handler returned, checked and made ready for the next step."""
        if not isinstance(new, State):
            raise DTypeError(
                "A handler must return None, state.replace(...), state.halt_epoch() or "
                f"state.halt(), but one returned {new!r}."
            )
        if (new.step, new.epoch, new._event) != (old.step, old.epoch, old._event):
            raise ArgumentError(
                f"A handler returned a state from another point of a run: {new}. To go back to "
                "earlier values, return state.replace(carry=earlier.carry)."
            )
        if new._leaves is not old._leaves:
            complaint = (
                "A handler cannot change the shapes or dtypes in the carry, nor what is frozen. "
                "End this run, and start another on the new weights."
            )
            carries.check_fit(
                (new._leaves, new._structure), (old._leaves, old._structure), complaint
            )
            self.guard.after_handler(new, old)
            # The old structure has the names of the columns, which the new weights may lack.
            leaves = self.placement.resident(new._leaves)
            new = new._evolve(_leaves=leaves, _structure=old._structure)
        for key in self._owned:
            if key in old.memory and key not in new.memory:
                new = new._evolve(memory={**new.memory, key: old.memory[key]})
        return new


def _length(source: Source) -> int:
    """How many batches `source` says that an epoch has, or `NEVER`."""
    if isinstance(source, Sized):
        with contextlib.suppress(TypeError):  # A PyTorch loader has __len__ even for a stream.
            return len(source)
    return NEVER


def _replay(
    recipe: Recipe,
    options: Options,
    matcher: Matcher,
    placement: Placement,
    state: State,
    step: int,
) -> State:
    """The state after `step`, from an earlier one of the same epoch. No handler runs."""
    with contextlib.closing(recipe.strategy.feed(options.batches)) as feed:
        feed.matcher = matcher
        feed.check_with(recipe.definition.task.check)
        feed.go_to(state.epoch, state.iteration, state.step - state._source_start, placement)
        stepper = Stepper(recipe.definition, feed, placement, guarded=False)
        while state.step < step:
            state = stepper.advance(state, min(feed.ready(state.iteration), step - state.step))
            feed.consume()
    return state


def _modes(definition: StepDefinition, handlers: Sequence[Handler]) -> dict[str, str | None]:
    """The figures known before any step is taken, and whether less or more is better."""
    modes = definition.task.modes() | {
        watch.name: watch.metric.mode for watch in definition.watches
    }
    passes = [handler.name for handler in handlers if isinstance(handler, Validation)]
    return modes | {f"{prefix}_{name}": modes[name] for prefix in passes for name in modes}
