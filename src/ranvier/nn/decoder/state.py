"""What a decoder keeps between its calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranvier import ops
from ranvier.core import ownership, tree
from ranvier.core.errors import ArgumentError, DonatedError, DTypeError, ShapeError
from ranvier.core.tensor import Tensor
from ranvier.nn.decoder.passes import Context
from ranvier.nn.history import Memory


class Kind(NamedTuple):
    """What the rows of one state have in common."""

    decoder: bytes
    #: The shape of one step of each input.
    shapes: dict[str, tuple[int, ...]]
    #: For each output, whether it has steps.
    has_steps: list[bool]


class DecoderState:
    """Where each row of a `Decoder`'s batch has got to. A step or a prefill uses it up."""

    def __init__(self, memory: Memory, context: Context, kind: Kind) -> None:
        self._held, self._context, self._kind = memory, context, kind

    @property
    def positions(self) -> NDArray[np.int64]:
        """How many steps each row has had."""
        return np.array(self._memory.positions)

    @property
    def capacity(self) -> int:
        """The steps that the cache of keys and values has room for, or 0 if there is none."""
        return self._memory.capacity

    def take(self, rows: Sequence[int]) -> DecoderState:
        """A copy of these rows, in this order. A row may be taken twice."""
        chosen = np.asarray(rows)
        if chosen.ndim != 1 or not chosen.size or chosen.dtype.kind not in "iu":
            raise ArgumentError(f"take needs a list of one or more row numbers, not {rows!r}.")
        return self._combined([self], self.capacity, lambda x: x[chosen])

    def join(self, *others: DecoderState) -> DecoderState:
        """A copy of the rows of this state, and then of `others` from the same decoder."""
        states = [self, *map(checked_state, others)]
        shapes = [tree.map(lambda x: str(x.shape[1:]), s._context.inputs) for s in states]
        if any(s._kind != self._kind for s in others) or any(s != shapes[0] for s in shapes):
            raise ArgumentError(
                "Only states of one decoder can be joined, and only if their inputs have equal "
                "shapes. Pad contexts to one length, and give them a mask."
            )
        capacity = max(state.capacity for state in states)
        return self._combined(states, capacity, lambda *parts: ops.concat(parts))

    def __len__(self) -> int:
        return self._held.positions.shape[0]

    def __repr__(self) -> str:
        if ownership.is_donated(self._held.positions):
            return "DecoderState(used up)"
        return f"DecoderState(positions={self.positions.tolist()}, capacity={self.capacity})"

    @property
    def _memory(self) -> Memory:
        if ownership.is_donated(self._held.positions):
            raise DonatedError(
                "This state was used up by a step or a prefill, which wrote over it. Go on from "
                "the state that came back. To keep one, copy it first with state.take(rows)."
            )
        return self._held

    def _combined(
        self, states: Sequence[DecoderState], capacity: int, combine: Callable[..., Tensor]
    ) -> DecoderState:
        for state in states:
            for x in tree.leaves(state._context):
                if x.shape[:1] != (len(state),):
                    raise ShapeError(
                        f"The model makes a value of shape {x.shape} of its context, which has "
                        f"no row for each of the {len(state)} examples to take or join."
                    )
        parts = [(state._memory.with_capacity(capacity), state._context) for state in states]
        memory, context = tree.map(combine, *parts)
        return DecoderState(memory, context, self._kind)


def checked_state(state: object) -> DecoderState:
    """The state that a decoder was given."""
    if not isinstance(state, DecoderState):
        raise DTypeError(
            f"Expected the state that a decoder's prefill or step gave, but got a "
            f"{type(state).__name__}. They take the input first, and then the state."
        )
    return state


def regrouped(rows: Sequence[tuple[DecoderState, int]], capacity: int) -> DecoderState:
    """These rows of one decoder's states, in one copy where a join and a take would make two."""

    def part(state: DecoderState, row: int) -> tuple[Memory, Context]:
        memory, context = state._memory, state._context
        if len(state) > 1:
            memory, context = tree.map(lambda x: x[row : row + 1], (memory, context))
        return memory.with_capacity(capacity), context

    memory, context = tree.map(lambda *xs: ops.concat(xs), *(part(*each) for each in rows))
    return DecoderState(memory, context, rows[0][0]._kind)


def following(state: DecoderState, memory: Memory) -> DecoderState:
    """The state after `state`, which is used up even if its memory had to be copied."""
    ownership.give_up(state._held.positions)
    state._held = Memory(state._held.positions, {}, {})
    return DecoderState(memory, state._context, state._kind)
