"""One run: its parts, the order of its epochs' events, and how it ends."""

import contextlib
import functools
import sys
from collections.abc import Generator

from ranvier import data
from ranvier.core.errors import ArgumentError
from ranvier.data.matching import Matcher
from ranvier.train.checkpoints.folder import Folder
from ranvier.train.errors import WAY_ON
from ranvier.train.events import EPOCH_ENDS, NEVER, OPENED
from ranvier.train.feeds.base import Feed, Source
from ranvier.train.handlers.base import Rank
from ranvier.train.handlers.checkpointing import Checkpointing
from ranvier.train.handlers.progress import Progress
from ranvier.train.options import TRAINING, Options
from ranvier.train.record import NOTHING_YET, StateRecord, copied
from ranvier.train.run.guard import Guard
from ranvier.train.run.listeners import Listeners
from ranvier.train.run.pacer import Pacer
from ranvier.train.run.recipe import Recipe
from ranvier.train.run.starting import find_origin, find_start
from ranvier.train.run.stretches import Stretches
from ranvier.train.state import State, view_of
from ranvier.train.step.stepper import Stepper

_BETWEEN_EPOCHS = ("", "started", *EPOCH_ENDS)


class Run:
    """One run of a loop. Making it finds the state to start from and takes no step."""

    def __init__(self, recipe: Recipe, options: Options, resources: contextlib.ExitStack) -> None:
        resources.enter_context(recipe.strategy.together())
        self.definition = recipe.definition
        self.resources = resources
        self.interrupts = recipe.strategy.interrupts()
        self.is_guarded = self.definition.task.learns and not recipe.keeps_going
        self.modes = recipe.modes()
        self._strategy = recipe.strategy
        self._new_feed = recipe.feed
        self._epochs = NEVER if options.epochs is None else options.epochs
        self._has_ended = False

        writes = self._strategy.is_writer
        self.folder: Folder | None = None
        for handler in recipe.handlers:
            if isinstance(handler, Checkpointing):
                self.folder = handler.claim(resources, writes, options.overwrite)
        origin = find_origin(recipe, options, self.folder)
        self.options = options = options._replace(batches=origin.matcher.source(options.batches))
        self._feed = self.feed(TRAINING, options.batches, origin.matcher)
        state, self.placement, recipe = find_start(recipe, options, self._feed, self.folder, origin)
        self.is_resumed = options.resume and bool(state.event)
        self._first_position = state.step, state.epoch
        self._is_a_piece = origin.state is not None or self.folder is not None

        self.stepper = Stepper(
            self.definition, self._feed, self.placement, self.interrupts, self.is_guarded
        )
        new_feed = None
        if isinstance(options.batches, data.Batches | list | tuple):
            new_feed = functools.partial(recipe.feed, options.batches, origin.matcher)
        self._guard = Guard(self.stepper, state, recipe.monitors, new_feed)
        self._listeners = Listeners(self.placement, self.interrupts, self._guard.after_handler)
        self._pacer = Pacer(state, options, self.stepper, self._guard, self._listeners)

        handlers = [h for h in recipe.handlers if writes or h.rank != Rank.REPORT]
        self._progress = None
        if options.progress and writes:
            length = self._pacer.epoch_length
            self._progress = Progress(options.epochs, None if length == NEVER else length)
            resources.callback(self._progress.hide)
        self._listeners.attach(handlers, self)

    @property
    def state(self) -> StateRecord:
        """The latest state that is fit to go on from."""
        return self._pacer.state

    def is_over(self) -> bool:
        """Whether no step is left to take."""
        return self.state.halted or self.state.epoch >= self._epochs

    def is_sound(self, state: StateRecord) -> bool:
        """Whether a state that is being shown has finite weights."""
        return self._guard.is_sound(state)

    def feed(self, name: str, source: Source, matcher: Matcher | None) -> Feed:
        """The feed of one of the run's sources. With checkpoints, what it gives is recorded."""
        feed = self._new_feed(source, matcher)
        self.resources.callback(feed.close)
        if self.folder is not None:
            self.folder.sources.add(name, feed)
        return feed

    def to_the_end(self) -> StateRecord:
        """Run all that is left."""
        with self._in_control():
            self._begin()
            stretches = Stretches(self.stepper, self._pacer, self._guard, self._listeners)
            while not self.is_over():
                if passed := stretches.take(self._epochs):
                    self._end_stretch(passed)
                else:
                    self._run_epoch()
            return self._finish()

    def by_epochs(self) -> Generator[StateRecord, None, None]:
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
            yield self.state._replace(memory=copied(self.state.memory))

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
        has_gone_wrong = self._guard.sound is not None
        self._pacer.fall_back()
        state = self.state
        view = view_of(state)
        if isinstance(vars(error).get("state", view), State):  # It may mean something else by it.
            vars(error)["state"] = view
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
        if self.state.pending:
            self._pacer.state = self._listeners.fire_pending(self.state)
        self._fire(OPENED, self.state)
        state = self.state
        if self.is_over() and state.event:
            why = "it has halted" if state.halted else f"epochs={self._epochs} is the total"
            print(
                f"No epochs left to run: the run is at epoch {state.epoch}, step {state.step}, "
                f"and {why}.",
                file=sys.stderr,
            )
        elif not state.event:
            self._fire("started", state._replace(event="started"))

    def _run_epoch(self) -> None:
        # No state is a local here: that would keep its carry in memory through the whole epoch.
        position = self._open_epoch()
        self._pacer.take_steps(self._progress)
        if not self.state.halted:
            self._end_epoch(position)

    def _end_stretch(self, passed: list[dict[str, float]]) -> None:
        """Show the figures of a stretch's epochs but the last, which ends as any other does."""
        if self._progress is not None:
            for epoch, figures in enumerate(passed, self.state.epoch - len(passed) + 1):
                self._progress.add_epoch(epoch, self._pacer.epoch_length, figures)
        self._end_epoch(0)

    def _open_epoch(self) -> int:
        """Start an epoch or go back into one, and give the source's position."""
        self.interrupts.check()
        state = self.state
        if state.event in _BETWEEN_EPOCHS:
            if state.event in EPOCH_ENDS:
                state.rows.append(state.metrics)
            event = "epoch_started"
            fresh = state._replace(event=event, sums=NOTHING_YET, figures={}, epoch_halted=False)
            self._fire(event, fresh)
        position = state.source_position
        self._feed.go_to(state.epoch, state.iteration, position, self.placement)
        return position

    def _end_epoch(self, position: int) -> None:
        state = self.state
        self._feed.close()
        self._meet()
        if not state.iteration and not state.epoch_halted:
            raise ArgumentError(
                f"Epoch {state.epoch} is empty: the source is a one-shot iterator, and the "
                f"{position} batches that it has were all used before the run stopped."
            )
        is_cut_short = state.epoch_halted or state.iteration >= self._pacer.most_steps
        if not is_cut_short:
            self._guard.after_epoch(state)
        event = "epoch_halted" if state.epoch_halted else "epoch_completed"
        ended = state._replace(
            epoch=state.epoch + 1,
            iteration=0,
            event=event,
            figures=state.metrics,
            source_start=state.source_start if self._feed.one_shot and is_cut_short else state.step,
        )
        self._fire(event, ended)
        if self._progress is not None:
            self._progress.add_epoch(ended.epoch, state.iteration, self.state.metrics)
            self._progress.show(self.state)

    def _finish(self) -> StateRecord:
        self.interrupts.check()
        self._require_an_update()
        if self.state.halted:
            self._save()
        self._has_ended = True
        self._fire("halted" if self.state.halted else "completed", self.state)
        self._meet()  # After this, any process can read what the writer has written.
        return self.state

    def _meet(self) -> None:
        """Refuse processes whose copies of the weights a handler has set on different paths."""
        self._strategy.meet(lambda: {"handlers' changes to the state": self._listeners.changes})

    def _require_an_update(self) -> None:
        """Refuse to end with nothing learnt, unless a later run may well go on from here."""
        state = self.state
        if not self.is_guarded or state.step == self._first_position[0]:
            return
        stall = self.definition.task.without_update(state.carry, state.step)
        if stall is None:
            return
        if not (self._is_a_piece or state.halted):
            raise stall.kind(f"The run ended before its first update. {stall.why} {WAY_ON}")
        if self._progress is not None:
            print(f"The run has made no update yet. {stall.why}", file=sys.stderr)

    def _save(self) -> None:
        """Checkpoint a stop. What the last event's handlers do is not saved: a resume redoes it."""
        if self.folder is not None and not self._has_ended:
            self.folder.save(self.state, self.is_sound(self.state))

    def _fire(self, event: str, state: StateRecord) -> None:
        if self._listeners.of[event]:
            state = self._listeners.fire(event, state._replace(memory=state.memory.copy()))
        self._pacer.state = state
