"""Taking steps: the hot path between the runner and the compiled code."""

import time

import numpy as np

from ranvier import ops
from ranvier.core import devices
from ranvier.core.backend import Bound
from ranvier.core.cache import BoundedCache
from ranvier.core.contents import host_values
from ranvier.core.profile import Profile
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.train.carry import SplitCarry
from ranvier.train.events import NEVER
from ranvier.train.feeds.base import BatchTypes, Feed
from ranvier.train.placement import Placement
from ranvier.train.state import State
from ranvier.train.step.tally import NOTHING_YET, Sums
from ranvier.train.step.task import Stall
from ranvier.train.step.traced import (
    CHECK_CARRY_TOO,
    CHECK_NOTHING,
    CHECK_STEPS,
    CURSOR,
    VERDICT,
    CompiledStep,
    StepDefinition,
    TracedStep,
)

#: How long a call may take before Python looks up, for progress and Ctrl-C.
SECONDS_PER_CALL = 0.1


class Stepper:
    """Advances states by the batches of one feed."""

    # For the types of the batches at hand.
    _step: TracedStep
    _call: CompiledStep
    _zeros: list[Tensor]
    _bound: Bound

    def __init__(
        self,
        definition: StepDefinition,
        feed: Feed,
        placement: Placement,
        guarded: bool,
        validating: bool = False,
    ) -> None:
        #: Whether steps can fail. The states that follow a failure are not fit for use.
        self.guarded = guarded
        self.device = placement.device
        #: The call that reaches this step also checks the carry, since that will be shown.
        self.inspect_at = NEVER
        #: What a step can fail by, once one has been traced.
        self.losses: list[str] = []
        self.stall: Stall | None = None
        self._inspected: object = None
        self._definition = definition
        self._feed = feed
        self._placement = placement
        self._validating = validating
        self._key, self._verdict = placement.resident(
            [ops.random.key(definition.task.seed), Tensor(VERDICT, np.zeros((), VERDICT.dtype))]
        )
        self._known: BoundedCache[BatchTypes, tuple[TracedStep, CompiledStep, list[Tensor]]] = (
            BoundedCache(64)
        )
        self._types: BatchTypes | None = None
        self._steps_in_time = 1
        self._specs: tuple[Spec, ...] = ()
        # The leaves that `_bound` has among its constants.
        self._fixed: list[Tensor] | None = None

    def advance(self, state: State, limit: int, spent: bool = False) -> State:
        """The state after at least one and at most `limit` of the batches that are ready.

        How many it takes depends on the clock. No bit of the result does. A state that is `spent`
        came from the last call and has no other reader, so its memory may be used again.
        """
        if self._feed.types is not self._types or self._step.reads.changed():
            self.select(state)
        call, step = self._call, self._step
        is_timed = limit > 1 and call.groups
        count = min(limit, self._steps_in_time) if is_timed else 1
        started = time.perf_counter()
        leaves = SplitCarry.of(state._leaves, step.moves)
        if leaves.fixed is not self._fixed:
            self._bound = call.executable.bind(call.constants + leaves.fixed)
            self._fixed = leaves.fixed
        moved, (*sums, figures, self._verdict) = self._bound(
            leaves.moved,
            self._after_carry(state, count),
            self._placement.label,
            spent and leaves is state._leaves,
        )
        if step.calls_back:
            step.reads.settle()
        if is_timed:
            devices.wait([figures])
            seconds = max(time.perf_counter() - started, 1e-7)
            self._steps_in_time = max(int(count * SECONDS_PER_CALL / seconds), 1)
        self._inspected = figures if state.step + count == self.inspect_at else None
        return state._evolve(
            step=state.step + count,
            iteration=state.iteration + count,
            _leaves=SplitCarry(step.moves, leaves.fixed, moved),
            _running=Sums(step.tally.types, sums, figures),
            _metrics=None,
            _event="iteration_completed",
        )

    def has_used_up(self, state: State) -> bool:
        """Whether a call has begun to write over the carry of `state`, which came from another."""
        leaves = state._leaves
        return type(leaves) is SplitCarry and self._bound.has_used_up(leaves.moved)

    def undone(self, before: State, after: State) -> State | None:
        """`before` whole again, if the call that used it up failed and so wrote nothing new."""
        is_unchanged = not self._call.groups and self.verdict() == after.step
        return before._evolve(_leaves=after._leaves) if is_unchanged else None

    def verdict(self) -> int:
        """The verdict of the last call, as `traced` describes it. This waits for the device."""
        return host_values(self._verdict).item()  # type: ignore[no-any-return]

    def has_inspected(self, state: State) -> bool:
        """Whether the last call made `state`, and its verdict covers the carry."""
        return state._running.figures is self._inspected

    def explain(self, state: State) -> str:
        """How the next step would be run."""
        self.select(state)
        return self._call.executable.explain()

    def profile(self, state: State) -> Profile:
        """The cost of each kernel of the next step."""
        self.select(state)
        leaves, call = SplitCarry.of(state._leaves, self._step.moves), self._call
        return call.executable.profile(
            [*call.constants, *leaves.fixed, *leaves.moved, *self._after_carry(state, 1)]
        )

    def select(self, state: State) -> None:
        """Trace and compile the step for the batch that is ready, unless that has been done."""
        types = self._feed.types
        assert types is not None
        found = self._known.get(types)
        if found is None or found[0].reads.changed():
            # They never change, and a carry that has been looked at must be copied.
            specs = self._specs = self._specs or tuple([leaf.spec for leaf in state._leaves])
            step = self._definition.traced(self._validating, state._structure, specs, types)
            call = step.call(types.whole, self._placement)
            zeros = self._placement.resident(step.tally.zeros)
            found = self._known.put(types, (step, call, zeros))
        self._step, self._call, self._zeros = found
        self.losses, self.stall = self._step.losses, self._step.stall
        self._types, self._fixed = types, None

    def _after_carry(self, state: State, count: int) -> list[Tensor]:
        """The arguments of a call that follow the carry."""
        running, tally, feed = state._running, self._step.tally, self._feed
        if running is NOTHING_YET:
            sums = self._zeros
        elif running.types == tally.types:
            sums = running.tensors
        else:
            sums = self._placement.resident(tally.continuing(running))
        check = CHECK_NOTHING
        if self.guarded:
            check = CHECK_CARRY_TOO if state.step + count == self.inspect_at else CHECK_STEPS
        cursor = Tensor(CURSOR, np.array((state.step, feed.first_row, count, check), CURSOR.dtype))
        return [*sums, self._key, cursor, self._verdict, *feed.arguments]
