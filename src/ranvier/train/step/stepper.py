"""Taking steps: the hot path between a run and the compiled code."""

import functools
import itertools
import struct
import time
from typing import NamedTuple

import numpy as np

from ranvier import ops
from ranvier.core import devices
from ranvier.core.backend import Bound
from ranvier.core.cache import BoundedCache
from ranvier.core.contents import buffer_of, host_values
from ranvier.core.profile import Profile
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.train.carry import SplitCarry
from ranvier.train.events import NEVER
from ranvier.train.feeds.base import BatchTypes, Feed
from ranvier.train.interrupts import Interrupts
from ranvier.train.placement import Placement
from ranvier.train.record import NOTHING_YET, StateRecord
from ranvier.train.step.tally import CallSums
from ranvier.train.step.task import Stall
from ranvier.train.step.traced import (
    CHECK_CARRY_TOO,
    CHECK_NOTHING,
    CHECK_STEPS,
    CURSOR,
    CompiledStep,
    StepDefinition,
    TracedStep,
)

#: How long a call may take before Python looks up, for progress and Ctrl-C.
SECONDS_PER_CALL = 0.1

_write_cursor = struct.Struct(f"{CURSOR.size}q").pack_into


@functools.lru_cache(64)
def _key_of(seed: int) -> Tensor:
    with devices.use_backend("numpy"):  # On a device, each of its operations would be a call.
        return ops.random.key(seed)


def steps_in_time(steps: int, started: float) -> int:
    """How many steps fit in a call's time, if `steps` have taken since `started`."""
    return int(steps * SECONDS_PER_CALL / max(time.perf_counter() - started, 1e-7))


class CallLog(NamedTuple):
    """The log of a call, as `traced` describes it."""

    #: Those of its last epoch. If the log lacks the metrics' results, that is its only one.
    sums: CallSums
    rows: Tensor
    epochs: int

    def figures(self) -> list[dict[str, float]]:
        """Those of each epoch before the first with a verdict. This waits for the device."""
        rows = host_values(self.rows)[: self.epochs].tolist()
        sound = itertools.takewhile(lambda row: not row.pop(), rows)
        readout = self.sums.readout
        return [
            readout.figures_from(x) if readout.is_logged else self.sums.figures() for x in sound
        ]


class Stepper:
    """Advances states by the batches of one feed."""

    # For the types of the batches at hand.
    _step: TracedStep
    _call: CompiledStep
    _bound: Bound

    def __init__(
        self,
        definition: StepDefinition,
        feed: Feed,
        placement: Placement,
        interrupts: Interrupts,
        guarded: bool,
        validating: bool = False,
    ) -> None:
        self.definition = definition
        self.feed = feed
        self.placement = placement
        self.interrupts = interrupts
        #: Whether steps can fail. The states that follow a failure are not fit for use.
        self.guarded = guarded
        #: The call that reaches this step also checks the carry, since that will be shown.
        self.inspect_at = NEVER
        #: What a step can fail by, once one has been traced.
        self.losses: list[str] = []
        self.stall: Stall | None = None
        #: Whether every call so far can loop, and can be made again with nobody the wiser.
        self.can_speculate = True
        self._validating = validating
        (self._key,) = placement.resident([_key_of(definition.task.seed)])
        self._cursor_bytes = bytearray(CURSOR.nbytes)
        self._cursor_values = np.frombuffer(self._cursor_bytes, CURSOR.dtype)
        self._cursor = Tensor(CURSOR, self._cursor_values)
        self._results: list[Tensor] = []
        self._known: BoundedCache[BatchTypes, tuple[TracedStep, CompiledStep]] = BoundedCache(64)
        self._types: BatchTypes | None = None
        self._steps_in_time = 1
        self._specs: tuple[Spec, ...] = ()
        # The leaves that `_bound` has among its constants.
        self._fixed: list[Tensor] | None = None

    def advance(self, state: StateRecord, limit: int, spent: bool = False) -> StateRecord:
        """The state after at least one and at most `limit` of the batches that are ready.

        How many it takes depends on the clock. No bit of the result does. A state that is `spent`
        came from the last call and has no other reader, so its memory may be used again.
        """
        self.interrupts.is_in_call = self.placement.on_host
        if self.feed.types is not self._types or self._step.reads.changed():
            self.select(state)
        count = min(limit, self._steps_in_time) if self._call.groups else 1
        # Timing a call means waiting for it, and one that is far too short tells nothing new.
        if limit == 1 or not self._call.groups or 8 * count < self._steps_in_time:
            return self._take(state, count, spent)
        started = time.perf_counter()
        state = self._take(state, count, spent)
        devices.wait(self._results[:1])
        self._steps_in_time = self.placement.agreed(max(steps_in_time(count, started), 1))
        return state

    def take_all(self, state: StateRecord, count: int, spent: bool, epochs: int = 0) -> StateRecord:
        """The state after `count` of the batches that are ready. This waits for no device.

        With `epochs`, those steps end an epoch, and are taken of each of that many. If they begin
        one, the call empties the sums but keeps the verdict, so no step follows one that failed.
        """
        self.interrupts.is_in_call = self.placement.on_host
        if self.feed.types is not self._types:
            self.select(state)
        return self._take(state, count, spent, epochs, not self.feed.first_row)

    def logs_figures(self) -> bool:
        """Whether a call logs all of an epoch's figures, and so may go on to the next epoch."""
        return self._call.readout.is_logged

    def log(self, epochs: int) -> CallLog:
        """What the last call noted of the `epochs` that it ended."""
        *sums, rows = self._results
        return CallLog(CallSums(self._call.readout, sums), rows, epochs)

    def has_used_up(self, state: StateRecord) -> bool:
        """Whether a call has begun to write over the carry of `state`, which came from another."""
        leaves = state.leaves
        return type(leaves) is SplitCarry and self._bound.has_used_up(leaves.moved)

    def undone(self, before: StateRecord, after: StateRecord) -> StateRecord | None:
        """`before` whole again, if the call that used it up failed and so wrote nothing new."""
        is_unchanged = not self._call.groups and self.verdict() == after.step
        return before._replace(leaves=after.leaves) if is_unchanged else None

    def verdict(self) -> int:
        """The verdict of the last call, as `traced` describes it. This waits for the device."""
        if not self._results:
            return 0
        report = self._results[0]
        return int((buffer_of(report) if self.placement.on_host else host_values(report)).item(-1))

    def explain(self, state: StateRecord) -> str:
        """How the next step would be run."""
        self.select(state)
        return self._call.executable.explain()

    def profile(self, state: StateRecord) -> Profile:
        """The cost of each kernel of the next step."""
        self.select(state)
        leaves, call = SplitCarry.of(state.leaves, self._step.moves), self._call
        return call.executable.profile(
            [*call.constants, *leaves.fixed, *leaves.moved, *self._after_carry(state, 1)]
        )

    def select(self, state: StateRecord) -> None:
        """Trace and compile the step for the batch that is ready, unless that has been done."""
        types = self.feed.types
        assert types is not None
        found = self._known.get(types)
        if found is None or found[0].reads.changed():
            # They never change, and a carry that has been looked at must be copied.
            specs = self._specs = self._specs or tuple([leaf.spec for leaf in state.leaves])
            step = self.definition.traced(self._validating, state.structure, specs, types)
            found = self._known.put(types, (step, step.call(types.whole, self.placement)))
        self._step, self._call = found
        self.losses, self.stall = self._step.losses, self._step.stall
        self.can_speculate &= self._call.groups and self._call.is_pure
        self._types, self._fixed = types, None

    def _take(
        self, state: StateRecord, count: int, spent: bool, epochs: int = 0, restarts: bool = False
    ) -> StateRecord:
        call, step = self._call, self._step
        leaves = SplitCarry.of(state.leaves, step.moves)
        if leaves.fixed is not self._fixed:
            self._bound = call.executable.bind(call.constants + leaves.fixed)
            self._fixed = leaves.fixed
        moved, results = self._bound(
            leaves.moved,
            self._after_carry(state, count, epochs, restarts),
            self.placement.label,
            spent and leaves is state.leaves,
        )
        self.interrupts.is_in_call = False
        self._results = results
        if step.calls_back:
            step.reads.settle()
        carry = SplitCarry(step.moves, leaves.fixed, moved)
        sums = CallSums(call.readout, results[:-1] if call.groups else results)
        return state.after_steps(count * (epochs or 1), carry, sums)

    def _after_carry(
        self, state: StateRecord, count: int, epochs: int = 0, restarts: bool = False
    ) -> list[Tensor]:
        """The arguments of a call that follow the carry."""
        sums, step, call = state.sums, state.step, self._call
        if type(sums) is CallSums and sums.readout.types == call.readout.types:
            tensors = sums.tensors
        elif sums is NOTHING_YET:
            tensors = call.zeros
        else:
            tensors = self.placement.resident(self._step.tally.arguments(sums, self.verdict()))
        check = CHECK_NOTHING
        if self.guarded:
            check = CHECK_CARRY_TOO if epochs or step + count == self.inspect_at else CHECK_STEPS
        feed = self.feed
        _write_cursor(
            self._cursor_bytes, 0, step, feed.first_row, count, check, epochs, feed.stride, restarts
        )
        # A call on the host is done with its cursor when it returns. One on a device may not be.
        on_host = self.placement.on_host
        cursor = self._cursor if on_host else Tensor(CURSOR, self._cursor_values.copy())
        return [*tensors, self._key, cursor, *feed.arguments]
