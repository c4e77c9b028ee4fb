"""From a step function to compiled calls.

A step is traced once for each type of batch. The graph of a *call* is built around that trace: it
gathers a batch, takes the step and adds to the running metrics, as many times as its cursor says.
Its arguments are flat: the leaves of the carry that stay fixed and those that move, the last
report, the states of the metrics, the key, the cursor, then the data.

A call's *report* is one float64 vector, since each tensor in or out costs time. It has the totals
and counts of the means, and ends with the *verdict*. That is the number of the first step that
failed, in this call or an earlier one; or else `SUSPECT`; or else 0. A call takes no step after
one that fails.

A call that loops may take the same steps of several epochs. Its last result is its *log*, with a
row for each epoch that it has ended: the numbers behind the figures, and then the verdict.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ranvier import ops, transforms
from ranvier.core import compilation, dtypes, passes, primitives, tracing, tree
from ranvier.core.backend import Executable
from ranvier.core.cache import BoundedCache
from ranvier.core.conversion import to_tensor
from ranvier.core.graph import Graph, Roles
from ranvier.core.spec import Spec
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.nn.graph.description import describe
from ranvier.ops.random.keys import KEY
from ranvier.train import carry as carries
from ranvier.train.feeds.base import EPOCHS_A_CALL, BatchTypes
from ranvier.train.placement import Placement
from ranvier.train.record import NOTHING_YET
from ranvier.train.step.rows import kept_if
from ranvier.train.step.tally import Readout, Tally, Watch
from ranvier.train.step.task import Stall, Task, init_and_step_keys
from ranvier.transforms.reads import watching

#: The number of the first step; the place of its first row in the order; how many to take of each
#: epoch; what to check; how many epochs to end and log, or 0 to take the steps once and end none;
#: how far apart their orders lie; and whether the sums start again with each.
CURSOR = Spec((7,), dtypes.int64)
CHECK_NOTHING, CHECK_STEPS, CHECK_CARRY_TOO = range(3)

#: The verdict on good steps that left NaN or infinity in the carry, which may be by design.
SUSPECT = -1

# Traces made of Ranvier's own code alone, for any equal loop to use. Their keys settle all that is
# in them, so none is ever stale, and they hold no weights, data or functions of a user's.
_shared: BoundedCache[Hashable, TracedStep] = BoundedCache(32)


class CompiledStep(NamedTuple):
    """The compiled form of a step, for one type of data on one device."""

    executable: Executable
    #: What the step closed over. These go before the other arguments.
    constants: list[Tensor]
    #: Whether the cursor may ask for more than one step.
    groups: bool
    #: Whether running it runs no Python, so that nobody can tell if it is run again.
    is_pure: bool
    readout: Readout
    #: The report and the metrics' states before an epoch's first step.
    zeros: list[Tensor]


class _Place(NamedTuple):
    """How far a call has come, while it is traced."""

    step: Tensor
    #: The place of the next batch's first row in the order.
    row: Tensor
    moving: list[Tensor]
    sums: list[Tensor]
    verdict: Tensor


class StepDefinition:
    """A task with its metrics, and the traces that have been made of them."""

    def __init__(self, task: Task, watches: tuple[Watch, ...] = ()) -> None:
        self.task = task
        self.watches = watches
        self._own: BoundedCache[Hashable, TracedStep] = BoundedCache(64)

    def traced(
        self, validating: bool, structure: Structure, specs: tuple[Spec, ...], types: BatchTypes
    ) -> TracedStep:
        """The step of training or validation, for a carry and a batch of these types."""
        cache = self._own if self._key is None else _shared
        key = (self._key, validating, structure, specs, types.structure, types.batch)
        if (found := cache.get(key)) is not None and not found.reads.changed():
            return found
        return cache.put(key, TracedStep(self, validating, structure, specs, types))

    @functools.cached_property
    def _key(self) -> Hashable | None:
        digest, exact, holds_data = describe(self.watches)
        if self.task.cache_key is None or not exact or holds_data:
            return None
        return self.task.cache_key, digest

    def __reduce__(self) -> tuple[Any, ...]:
        return StepDefinition, (self.task, self.watches)


class TracedStep:
    """One trace of a step function, and the calls compiled from it."""

    #: Whether a step changes each leaf of the carry. Frozen weights, say, are never copied.
    moves: list[bool]
    tally: Tally
    #: A step fails if one of these figures is not finite, or for the reason that `stall` gives.
    losses: list[str]
    stall: Stall | None

    def __init__(
        self,
        definition: StepDefinition,
        validating: bool,
        structure: Structure,
        specs: tuple[Spec, ...],
        types: BatchTypes,
    ) -> None:
        task, watches = definition.task, definition.watches
        step = task.evaluate if validating else task.step

        def flat_step(key: Tensor, *leaves: Tensor) -> list[Tensor]:
            old = list(leaves[: len(specs)])
            batch = types.structure.unflatten(leaves[len(specs) :])
            carry, outputs = step(structure.unflatten(old), batch, key)
            new = carries.flatten_like(carry, structure, old)
            complaint = "A step must return a carry with the shapes and dtypes of the one it got."
            carries.check_fit(new, (old, structure), complaint)
            self.moves = list(map(operator.is_not, new[0], old))

            self._names = list(outputs)
            values = tree.map(_wide_if_float, list(outputs.values()))
            results, self._results = carries.flatten(values, "The list of a step's outputs")
            rows = next((spec.shape[0] for spec in types.batch if spec.ndim), 1)
            self.tally = Tally(self._outputs(results), watches, rows)
            self.losses = [n for n, _ in self.tally.types if n in outputs and _is_loss(n)]
            stalls = None if validating else task.stalls(*map(structure.unflatten, (old, new[0])))
            is_stalled, self.stall = stalls or (False, None)
            stalled = [to_tensor(is_stalled)] if stalls else []
            return [*itertools.compress(new[0], self.moves), *results, *stalled]

        self._specs = specs
        self._watches = watches
        self._batch = types.batch
        self._calls: BoundedCache[Hashable, CompiledStep] = BoundedCache(8)
        compilation.count("traces")
        with watching(task, watches, structure, types.structure) as self.reads:
            self._graph, self._captured = tracing.trace(flat_step, [KEY, *specs, *types.batch])
        #: Whether running it runs Python too.
        self.calls_back = self._graph.has_effects

    def digest(self) -> str:
        """A hash of what the step computes, with the arrays that it closed over."""
        return describe((self._graph.fingerprint, self._captured)).digest

    def call(self, whole: tuple[Spec, ...] | None, placement: Placement) -> CompiledStep:
        """The step compiled for batches that are passed in, or gathered from `whole` arrays."""
        key = (whole, placement.key)
        if (found := self._calls.get(key)) is not None:
            return found
        groups = whole is not None and placement.groups_steps(self._graph)
        zeros = placement.resident(self.tally.arguments(NOTHING_YET, verdict=0))
        carry = [self._specs[i] for i in sorted(range(len(self.moves)), key=self.moves.__getitem__)]
        specs = [*carry, *(tensor.spec for tensor in zeros), KEY, CURSOR, *(whole or self._batch)]
        with watching(self._watches) as of_metrics:
            readout = self.tally.readout(placement)
            body = functools.partial(self._take_steps, whole is not None, groups, readout)
            graph, constants = tracing.trace(body, specs)
        self.reads.include(of_metrics)
        self.reads.settle()  # That ran the metrics' code again.
        roles = Roles(len(constants) + self.moves.count(False), self.moves.count(True))
        # The verdict on a lone step comes before its updates, so that their kernels can apply it.
        *outputs, on_steps = graph.outputs
        graph = Graph(graph.inputs, passes.computing_first(graph, on_steps), outputs, roles=roles)
        executable = placement.compile(graph, len(whole or self._batch), whole is not None)
        constants = placement.resident(constants)
        call = CompiledStep(executable, constants, groups, not graph.has_effects, readout, zeros)
        return self._calls.put(key, call)

    def _take_steps(
        self, gathers: bool, groups: bool, readout: Readout, *arguments: Tensor
    ) -> list[Tensor]:
        """The results of a call, and then its verdict as it is before any look at the carry."""
        rest = iter(arguments)
        fixed, moving = (list(itertools.islice(rest, self.moves.count(m))) for m in (False, True))
        report, totals = next(rest), self.tally.totals
        states = itertools.islice(rest, sum(len(specs) for _, specs in self.tally.types) - totals)
        sums = [*(report[i] for i in range(totals)), *states]
        verdict = ops.maximum(ops.astype(report[totals], dtypes.int64), 0)
        seed, cursor, *data = rest
        first_step, first_row, count, check, epochs, stride, restarts = cursor
        steps_key = init_and_step_keys(seed)[1]

        def take_step(at: _Place) -> _Place:
            carry = carries.SplitCarry(self.moves, fixed, at.moving)
            batch = self._gather(data, at.row) if gathers else data
            key = ops.random.fold_in(steps_key, at.step)
            results = tracing.evaluate(self._graph, [*self._captured, key, *carry, *batch])
            stalled = [results.pop()] if self.stall else []
            sums = self.tally.add(at.sums, self._outputs(results[len(moving) :]))
            by_name, step, verdict = self.tally.by_name(sums), at.step + 1, at.verdict
            faults = [~ops.isfinite(total) for name in self.losses for total in by_name[name][::2]]
            if faults or stalled:
                fails = functools.reduce(operator.or_, faults + stalled) & (check != CHECK_NOTHING)
                verdict = ops.where(fails & (verdict == 0), step, verdict)
            row = at.row + self._batch[0].shape[0] if gathers else at.row
            return _Place(step, row, results[: len(moving)], sums, verdict)

        def take_epoch(state: tuple[Tensor, _Place, Tensor]) -> tuple[Tensor, _Place, Tensor]:
            number, at, log = state
            sums = self.tally.emptied_if(restarts != 0, at.sums)
            at = at._replace(row=first_row + number * stride, sums=sums)
            end = at.step + count
            at = transforms.while_loop(
                lambda at: (at.step < end) & (at.verdict == 0), take_step, at
            )
            at = _with_carry_checked(at, check)
            numbers = readout.numbers(at.sums, epochs > 0, ops.astype(at.verdict, dtypes.float64))
            return number + 1, at, primitives.scatter(log, numbers, number, op="set")

        at, logs = _Place(first_step, first_row, moving, sums, verdict), []
        if groups:
            rounds = ops.maximum(epochs, 1)
            start = to_tensor(0), at, ops.zeros((EPOCHS_A_CALL, readout.size + 1), dtypes.float64)
            _, at, *logs = transforms.while_loop(lambda state: state[0] < rounds, take_epoch, start)
            on_steps = at.verdict
        else:
            at = take_step(at)
            on_steps = at.verdict
            if self.losses or self.stall:
                # A batch that was passed in may not come again: a step that fails writes nothing.
                at = at._replace(moving=kept_if(on_steps == 0, at.moving, moving))
            at = _with_carry_checked(at, check)
        report = ops.stack([*at.sums[:totals], ops.astype(at.verdict, dtypes.float64)])
        return [*at.moving, report, *at.sums[totals:], *logs, on_steps]

    def _gather(self, data: list[Tensor], first_row: Tensor) -> list[Tensor]:
        *arrays, order = data
        offsets = primitives.count_to(self._batch[0].shape[0])
        rows = primitives.gather(order, first_row + offsets)
        return [primitives.gather(array, rows) for array in arrays]

    def _outputs(self, results: Sequence[Tensor]) -> dict[str, Any]:
        return dict(zip(self._names, self._results.unflatten(results), strict=True))


def _is_loss(name: str) -> bool:
    return name == "loss" or name.endswith("_loss")


def _with_carry_checked(at: _Place, check: Tensor) -> _Place:
    if not (floats := [leaf for leaf in at.moving if dtypes.is_inexact(leaf.dtype)]):
        return at
    is_due = (check == CHECK_CARRY_TOO) & (at.verdict == 0)
    verdict = transforms.cond(is_due, lambda: _verdict_on(floats), lambda: at.verdict)
    return at._replace(verdict=verdict)


def _verdict_on(leaves: list[Tensor]) -> Tensor:
    # Zero times a number is zero unless the number is not finite, and no such sum can overflow.
    total = functools.reduce(operator.add, (ops.sum(leaf * 0) for leaf in leaves))
    return ops.where(total == 0, to_tensor(0), SUSPECT)


def _wide_if_float(value: Any) -> Any:
    return to_tensor(value, dtypes.float64) if type(value) is float else value
