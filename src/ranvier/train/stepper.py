"""Taking steps: the hot path between the runner and the compiled code."""

import time

import numpy as np

from ranvier import ops
from ranvier.core import devices
from ranvier.core.cache import BoundedCache
from ranvier.core.profile import Profile
from ranvier.core.tensor import Tensor
from ranvier.train.feeds import Feed, Layout
from ranvier.train.placement import Placement
from ranvier.train.program import CURSOR, Call, Program, TracedStep
from ranvier.train.state import State
from ranvier.train.tally import NOTHING_YET, Running

#: How long a call may take before Python looks up, for progress and Ctrl-C.
SECONDS_PER_CALL = 0.1


class Stepper:
    """Advances states by the batches of one feed."""

    def __init__(
        self, program: Program, feed: Feed, placement: Placement, validating: bool = False
    ) -> None:
        self._program = program
        self._feed = feed
        self._placement = placement
        self._validating = validating
        self._key = placement.resident([ops.random.key(program.task.seed)])[0]
        self._known: BoundedCache[Layout, tuple[TracedStep, Call, list[Tensor]]] = BoundedCache(64)
        self._layout: Layout | None = None
        self._steps_in_time = 1

    def advance(self, state: State, limit: int) -> State:
        """The state after at least one and at most `limit` of the batches that are ready.

        How many it takes depends on the clock. No bit of the result does.
        """
        if self._feed.layout is not self._layout:
            self._select(state)
        call, step = self._call, self._step
        if limit > 1 and call.groups:
            count = min(limit, self._steps_in_time)
            started = time.perf_counter()
            results = call.executable(self._arguments(state, count), self._placement.label)
            devices.wait(results[-1:])
            seconds = max(time.perf_counter() - started, 1e-7)
            self._steps_in_time = max(int(count * SECONDS_PER_CALL / seconds), 1)
        else:
            count = 1
            results = call.executable(self._arguments(state, count), self._placement.label)
        return state._evolve(
            step=state.step + count,
            iteration=state.iteration + count,
            _leaves=step.merged(state._leaves, results),
            _running=Running(step.tally.layout, results[len(step.moving) : -1], results[-1]),
            _metrics=None,
            _event="iteration_completed",
        )

    def explain(self, state: State) -> str:
        """How the next step would be run."""
        self._select(state)
        return self._call.executable.explain()

    def profile(self, state: State) -> Profile:
        """The cost of each kernel of the next step."""
        self._select(state)
        return self._call.executable.profile(self._arguments(state, 1))

    def _select(self, state: State) -> None:
        layout = self._feed.layout
        assert layout is not None
        found = self._known.get(layout)
        if found is None:
            specs = tuple([leaf.spec for leaf in state._leaves])
            step = self._program.traced(self._validating, state._structure, specs, layout)
            call = step.call(layout.whole, self._placement)
            zeros = self._placement.resident(step.tally.zeros)
            found = self._known.put(layout, (step, call, zeros))
        self._step, self._call, self._zeros = found
        self._layout = layout

    def _arguments(self, state: State, count: int) -> list[Tensor]:
        running, tally, feed = state._running, self._step.tally, self._feed
        if running is NOTHING_YET:
            sums = self._zeros
        elif running.layout == tally.layout:
            sums = running.tensors
        else:
            sums = self._placement.resident(tally.continuing(running))
        cursor = Tensor(CURSOR, np.array((state.step, feed.first_row, count), CURSOR.dtype))
        return [*self._call.constants, *state._leaves, *sums, self._key, cursor, *feed.arguments]
