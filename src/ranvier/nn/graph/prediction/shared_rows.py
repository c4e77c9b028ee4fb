"""Running a transformer on rows that each hold several sequences, end to end.

The *body* of a plan is its layers up to the last that gives steps. It runs on the shared rows, with
each sequence's own positions, and attention that sees only that sequence. The *head*, such as a
pool, then gets each sequence in a padded row of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from ranvier import ops
from ranvier.core import dtypes, tracing, tree
from ranvier.core.contents import host_values
from ranvier.core.dtypes import DType
from ranvier.core.errors import Error, UnsupportedError
from ranvier.core.ragged import Padded, Ragged
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Traced
from ranvier.nn.functional.attention import attention_to_finite, heads_first
from ranvier.nn.graph.analysis import growth, mixing
from ranvier.nn.graph.execution import ForwardPass, check_weights, no_weights, survey
from ranvier.nn.graph.feeding import bind_inputs
from ranvier.nn.graph.plan import Plan, PlanStep
from ranvier.nn.graph.prediction.seating import SEATS, Seating
from ranvier.nn.graph.structure import InputLayer
from ranvier.nn.history import History
from ranvier.nn.weights import Weights
from ranvier.transforms.compiling.jitted import Jitted

_STEPS_OF_THE_BODY = "#steps"
_TRIALS = (2, 5), (3, 7)


class _SeatMap(NamedTuple):
    """Where the sequences of a call lie."""

    #: For each step of each row: which sequence it is of, and its position in that.
    owners: Any
    positions: Any
    #: For each seat: the number of its first step among all the rows', and its length.
    starts: Any
    lengths: Any


class SharedRows:
    """Compiled inference of a plan of Ranvier's own layers, for one type of inputs and weights."""

    def __init__(self, plan: Plan, body: Plan, head: Plan | None, dtype: DType) -> None:
        self._plan, self._body, self._head, self._dtype = plan, body, head, dtype
        self._jitted = Jitted(self._infer, constants=2, is_quiet=True)

    @classmethod
    def of(cls, plan: Plan, steps: Mapping[str, Spec], dtype: DType) -> SharedRows | None:
        """None unless the body has attention, and mixes steps in no other way.

        The specs are those of one step of each input.
        """
        try:
            body, head = _split(plan, steps, dtype)
            small, large = (_trial(body, steps, dtype, leading) for leading in _TRIALS)
            graph, found = growth.follow_rows(small, large, 2)
        except (Error, mixing.MixingError):  # If it is the model that is wrong, running it says so.
            return None
        is_apart = all(
            y.spec.shape[:2] == _TRIALS[1] and axes == mixing.leading_axes(y.spec.shape, 2)
            for y, axes in zip(graph.outputs, found, strict=True)
        )
        return cls(plan, body, head, dtype) if is_apart and len(found) > 1 else None

    def run(self, weights: Weights, inputs: Mapping[str, Ragged], seating: Seating) -> Any:
        """The outputs of the seated examples in order, or None if they must run in rows apart.

        That is so if one is refused, or is not finite and so would spoil its neighbours.
        """
        first = next(iter(inputs.values()))
        seat_map, sources = _seat_map(first, seating)
        x = {name: each.values[sources] for name, each in inputs.items()}
        try:
            output, is_finite = self._jitted(weights.params, weights.buffers, x, seat_map)
        except Error:
            return None
        if not is_finite.item():
            return None
        count = sum(map(len, seating.rows))
        if self._head is not None:
            return tree.map(lambda y: host_values(y)[:count], output)
        # As a `Padded`, since that is what the same sequences give in rows apart.
        places, mask = _seats(np, seat_map, seating.steps)
        steps = host_values(output).reshape(-1, *output.shape[2:])
        return Padded(steps[places[:count]], mask[:count])

    def _infer(self, params: Any, buffers: Any, x: Any, seat_map: _SeatMap) -> tuple[Any, Tensor]:
        weights, inputs = Weights(params, buffers, (), self._dtype), bind_inputs(self._plan, x)
        one_step = {name: v.spec.with_shape((1, 1, *v.shape[2:])) for name, v in x.items()}
        check_weights(self._plan, weights, one_step)
        run = ForwardPass(self._plan, weights)
        run.history = _Neighbours(seat_map.positions, seat_map.owners)
        y = run.whole(self._body, inputs)[-1]
        is_finite, run.history = ops.all(ops.isfinite(y)), None
        if self._head is not None:
            places, mask = _seats(ops, seat_map, y.shape[1])
            apart = Padded(ops.reshape(y, (-1, *y.shape[2:]))[places], mask)
            y = run.whole(self._head, {_STEPS_OF_THE_BODY: apart})[-1]
        return run.outputs(y), is_finite


class _Neighbours(History):
    """Keeps apart the sequences of a row, whose steps have these `owners`."""

    def __init__(self, positions: Tensor, owners: Tensor) -> None:
        super().__init__(positions)
        self._together = owners[:, :, None] == owners[:, None, :]

    def count(self, path: str, flags: Tensor) -> Tensor:
        steps = ops.arange(flags.shape[1])
        is_earlier = self._together & (steps <= steps[:, None])
        # A run of padding may be longer than any sequence, and its positions are all 0.
        return ops.minimum(ops.sum(is_earlier & flags[:, None], axis=2), self.positions + 1)

    def attend(
        self,
        path: str,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        *,
        causal: bool = True,
        window: int | None = None,
        scale: float | None = None,
    ) -> Tensor:
        start = ops.zeros(queries.shape[:1], dtype=dtypes.int32) if causal else None
        keys, values = heads_first(keys), heads_first(values)
        return attention_to_finite(queries, keys, values, self._together, start, window, scale)


class _Rehearsal(History):
    """Notes what attention reads, and gives a stand-in for it that mixes no steps."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__(positions)
        self.read: list[Tensor] = []

    def attend(
        self, path: str, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **_: Any
    ) -> Tensor:
        if mask is not None:
            self.carry()
        self.read += [queries, keys, values]
        return ops.broadcast_to(queries[..., :1], (*queries.shape[:3], values.shape[3]))

    def count(self, path: str, flags: Tensor) -> Tensor:
        return ops.astype(flags, dtypes.int64)

    def carry(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("A state or a mask would pass from one sequence to the next.")


def _split(plan: Plan, steps: Mapping[str, Spec], dtype: DType) -> tuple[Plan, Plan | None]:
    """The body and any head, which may read nothing of the body but its result."""
    outputs = survey(plan, _specs(steps, _TRIALS[1]), dtype, False).outputs
    shapes = [[y.shape[:2] for y in tree.leaves(each)] for each in outputs]
    end = max(index for index, each in enumerate(shapes) if _TRIALS[1] in each)
    later = plan.steps[end + 1 :]
    is_chain = all(s.inputs and min(s.inputs) >= end and not s.keywords for s in later)
    if not is_chain or not isinstance(outputs[end], Spec):
        raise UnsupportedError("The head reads more than one tensor of the body.")
    source = PlanStep(InputLayer(name=_STEPS_OF_THE_BODY), _STEPS_OF_THE_BODY, (), ())
    moved = [step._replace(inputs=tuple(i - end for i in step.inputs)) for step in later]
    head = plan._replace(steps=(source, *moved)) if later else None
    return plan._replace(steps=plan.steps[: end + 1]), head


def _trial(body: Plan, steps: Mapping[str, Spec], dtype: DType, leading: tuple[int, int]) -> Traced:
    """The body's result and all that its attention reads, with zeros for weights."""

    def infer(positions: Tensor, *inputs: Tensor) -> list[Tensor]:
        run = ForwardPass(body, no_weights(dtype))
        run.history = history = _Rehearsal(positions)
        y = run.whole(body, dict(zip(steps, inputs, strict=True)))[-1]
        return [y, *history.read]

    with tracing.suspended():
        return tracing.trace(infer, [Spec(leading, dtypes.int64), *_specs(steps, leading).values()])


def _specs(steps: Mapping[str, Spec], leading: tuple[int, int]) -> dict[str, Spec]:
    return {name: x.with_shape((*leading, *x.shape)) for name, x in steps.items()}


def _seat_map(sequences: Ragged, seating: Seating) -> tuple[_SeatMap, NDArray[np.int64]]:
    """A call's seat map, and for each of its steps the index among the sequences' values."""
    shape, seats = (len(seating.rows), seating.steps), len(seating.rows) * SEATS
    # Padding is copies of a first step, which are sure to be valid. So are the empty seats.
    owners, positions = np.full(shape, -1, np.int32), np.zeros(shape, np.int64)
    sources = np.full(shape, sequences.starts[seating.rows[0][0]])
    starts, lengths = (
        np.zeros(seats, np.int64),
        np.full(seats, sequences.lengths[seating.rows[0][0]]),
    )
    seat = 0
    for row, examples in enumerate(seating.rows):
        used = 0
        for example in examples:
            length = int(sequences.lengths[example])
            own = row, slice(used, used + length)
            owners[own], positions[own] = seat, np.arange(length)
            sources[own] = sequences.starts[example] + positions[own]
            starts[seat], lengths[seat] = row * seating.steps + used, length
            seat, used = seat + 1, used + length
    return _SeatMap(owners, positions, starts, lengths), sources


def _seats(library: Any, seat_map: _SeatMap, steps: int) -> tuple[Any, Any]:
    """For each step of each seat, its place among all the rows' steps, and whether it is real."""
    each = library.arange(steps)
    mask = each < seat_map.lengths[:, None]
    return seat_map.starts[:, None] + each * mask, mask
