"""The runner: the order of events in one run, and how many steps go into each compiled call."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Generator, Sequence, Sized
from typing import TYPE_CHECKING, cast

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
from ranvier.train.guard import stayed_finite
from ranvier.train.interrupts import Interrupts
from ranvier.train.program import Program
from ranvier.train.progress import Progress
from ranvier.train.recipe import Options, Recipe
from ranvier.train.starting import find_start
from ranvier.train.state import State, copied
from ranvier.train.stepper import Stepper
from ranvier.train.tally import NOTHING_YET
from ranvier.train.validation import Validation

if TYPE_CHECKING:
    from ranvier.train.checkpoints import Checkpointing

_BETWEEN_EPOCHS = ("", "started", *EPOCH_ENDS)


class Run:
    """One run of a loop. Making it finds the state to start from and takes no step."""

    #: The latest state that is fit to go on from: every handler of its last event has run.
    state: State

    def __init__(self, recipe: Recipe, options: Options, resources: contextlib.ExitStack) -> None:
        self.program = recipe.program
        self.resources = resources
        self.strategy = recipe.strategy
        self.interrupts = Interrupts()
        self._guarded = recipe.guarded
        self._epochs = NEVER if options.epochs is None else options.epochs
        self._iterations = NEVER if options.iterations is None else options.iterations
        self._has_ended = False
        # Whether the state's carry came from the last call, and nothing else has been shown it.
        self._is_unseen = False
        self._feed = self.strategy.feed(options.batches)
        self._feed.check_with(self.program.task.check)
        resources.callback(self._feed.close)

        writes = self.strategy.is_writer
        saving = next((h for h in recipe.handlers if h.rank is Rank.CHECKPOINT), None)
        self.folder = (
            None if saving is None else cast("Checkpointing", saving).claim(resources, writes)
        )
        self.state, self.placement = find_start(recipe, options, self._feed, self.folder)
        self.stepper = Stepper(self.program, self._feed, self.placement)

        self._progress = _progress_for(options) if writes else None
        handlers = [*recipe.handlers, *([self._progress] if self._progress else [])]
        handlers = [handler for handler in handlers if writes or handler.rank != Rank.REPORT]
        self.modes = _modes(self.program, handlers)
        self._owned = [key for handler in handlers if (key := handler.memory_key)]
        self._listeners: dict[str, list[Listener]] = {event: [] for event in (OPENED, *EVENTS)}
        # Listeners refer back to the run. Letting go of them frees its data with no collector.
        resources.callback(self._listeners.clear)
        for handler in sorted(handlers, key=lambda handler: handler.rank):
            for listener in handler.attach(self):
                self._listeners[listener.event].append(listener)
        if self.folder is not None and options.overwrite:
            self.folder.clear()  # Only now, when nothing has been found wrong with the new run.

    def to_the_end(self) -> State:
        """Run all that is left."""
        with self._in_control():
            self._begin()
            while not self._is_over():
                self._run_epoch()
            return self._finish()

    def by_epochs(self) -> Generator[State, None, None]:
        """Run an epoch at a time. The last state is the one that `to_the_end` would give."""
        with self._in_control():
            self._begin()
            if over := self._is_over():
                self._finish()
        while not over:
            with self._in_control():
                self._run_epoch()
                if over := self._is_over():
                    self._finish()
            if over:
                self.resources.close()  # The caller may never ask for more.
            # Later handlers may append to a list in the memory, and this state must not change.
            yield self.state._evolve(memory=copied(self.state.memory))

    @contextlib.contextmanager
    def _in_control(self) -> Generator[None, None, None]:
        """The time in which the loop has the process, and answers for Ctrl-C and SIGTERM."""
        try:
            with self.interrupts:
                yield
        except (KeyboardInterrupt, SystemExit) as interrupt:
            vars(interrupt)["state"] = self.state
            interrupt.add_note(
                f"This exception's .state is the run's after step {self.state.step}."
            )
            self._save()
            raise
        finally:
            self._is_unseen = False
            if self._progress is not None:
                self._progress.hide()

    def _begin(self) -> None:
        self._fire(OPENED, self.state)
        state = self.state
        if self._is_over() and state._event:
            why = "it has halted" if state.halted else f"epochs={self._epochs} is the total"
            print(
                f"No epochs left to run: the run is at epoch {state.epoch}, step {state.step}, "
                f"and {why}.",
                file=sys.stderr,
            )
        elif not state._event:
            self._fire("started", state._evolve(_event="started"))

    def _is_over(self) -> bool:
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
            self.folder.save(self.state)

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
        self._feed.close()
        event = "epoch_halted" if state._epoch_halted else "epoch_completed"
        if not state.iteration and not state._epoch_halted:
            raise ArgumentError(
                f"Epoch {state.epoch} is empty: the source is a one-shot iterator, and the "
                f"{position} batches that it has were all used before the run stopped."
            )
        is_cut_short = state._epoch_halted or state.iteration >= self._iterations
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
        one_by_one = False
        # The guard, and a stop during a handler, go back to the state from before the call.
        may_spend = not (self._guarded or after) and self.placement.reuses_memory
        may_spend = may_spend and self.interrupts.can_hold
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
            if limit > 1:
                for listener in before:
                    limit = min(limit, listener.next_due(state.step + 1) - 1 - state.step)
                for listener in after:
                    limit = min(limit, listener.next_due(state.step) - state.step)
            if may_spend and self._is_unseen:
                self._advance_in_place(limit)
            else:
                advanced = self.stepper.advance(state, 1 if one_by_one else limit)
                if self._guarded and not stayed_finite(self._guarded, state, advanced):
                    one_by_one = True  # The same steps give the same bits, so a repeat finds it.
                    continue
                feed.consume()
                self._is_unseen = True
                self._fire("iteration_completed", advanced)
            if progress is not None:
                progress.show(self.state)

    def _advance_in_place(self, limit: int) -> None:
        """Take steps that use up the run's state. No interrupt comes until it has a new one."""
        self.interrupts.is_held = True
        try:
            self.state = self.stepper.advance(self.state, limit, spent=True)
            self._feed.consume()
        except BaseException:
            self._has_ended = True  # A step that failed may leave no state to save.
            raise
        finally:
            self.interrupts.is_held = False

    def _fire(self, event: str, state: State) -> None:
        """Call the listeners that are due, and make the result the run's state."""
        listeners = self._listeners[event]
        if not listeners:
            self.state = state
            return
        self._is_unseen = False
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
            new = new._evolve(_leaves=self.placement.resident(new._leaves))
        for key in self._owned:
            if key in old.memory and key not in new.memory:
                new = new._evolve(memory={**new.memory, key: old.memory[key]})
        return new


def _progress_for(options: Options) -> Progress | None:
    if not options.progress:
        return None
    counts = [options.iterations] if options.iterations else []
    if isinstance(options.batches, Sized):
        with contextlib.suppress(TypeError):  # A PyTorch loader has __len__ even for a stream.
            counts.append(len(options.batches))
    return Progress(options.epochs, min(counts, default=None))


def _modes(program: Program, handlers: Sequence[Handler]) -> dict[str, str | None]:
    """The figures known before any step is taken, and whether less or more is better."""
    modes = program.task.modes() | {watch.name: watch.metric.mode for watch in program.watches}
    passes = [handler.name for handler in handlers if isinstance(handler, Validation)]
    return modes | {f"{prefix}_{name}": modes[name] for prefix in passes for name in modes}
