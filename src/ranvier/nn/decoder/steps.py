"""Running a causal model a step at a time."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier import ops
from ranvier.core import tree
from ranvier.core.arguments import whole_number
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError, unknown_name
from ranvier.core.ragged import Indices, Padded, Ragged, require_steps
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.nn.decoder import causality
from ranvier.nn.decoder.passes import compile_decoding
from ranvier.nn.decoder.prefill import prefill_pieces
from ranvier.nn.decoder.state import DecoderState, Kind, checked_state, following, regrouped
from ranvier.nn.graph import execution
from ranvier.nn.graph.feeding import by_name, checked_weights, encoders_of
from ranvier.nn.graph.plan import Plan
from ranvier.nn.graph.structure import InputLayer
from ranvier.nn.history import Memory
from ranvier.nn.model import Model
from ranvier.nn.weights import Weights

_Arrays = dict[str, NDArray[Any]]


class Decoder:
    """Runs a causal model on `(batch, steps, ...)` a step at a time, and repeats no earlier step.

    Each output is that of `model.predict` on the whole sequence so far: on `native`, to the last
    bit. A layer that looks ahead, or mixes steps with no stepwise form, is an error that names it.
    `context` names the inputs that are read whole, such as an encoder's, which only the first
    prefill takes. The cache has room for `capacity` steps, and doubles when it is full.

    >>> model = nn.Input("ids") >> nn.Embedding(50, 8) >> nn.MultiHeadAttention(2, causal=True)
    >>> decoder = nn.Decoder(model, model.init(np.zeros((1, 1), int)))
    >>> output, state = decoder.prefill([[4, 9, 2], [7]])
    >>> output, state = decoder.step([5, 5], state)
    >>> output.shape, state.positions.tolist()
    ((2, 8), [4, 2])
    """

    def __init__(
        self,
        model: Model,
        weights: Weights,
        *,
        context: str | Sequence[str] = (),
        capacity: int = 256,
    ) -> None:
        if not isinstance(model, Model):
            raise DTypeError(f"A Decoder takes a Model first, not a {type(model).__name__}.")
        self._plan, self._weights = model.plan, checked_weights(weights)
        self._context = (context,) if isinstance(context, str) else tuple(context)
        for name in self._context:
            if name not in self._plan.inputs:
                raise unknown_name("input", name, self._plan.inputs)
        self._capacity = whole_number("capacity", capacity, least=1)
        compiled = compile_decoding(self._plan, weights, self._capacity)
        self._begin, self._advance, self._absorb = compiled
        is_bare = len(self._plan.inputs) == 1 and not encoders_of(self._plan)
        self._sole = next(iter(self._plan.inputs)) if is_bare else None
        self._kinds: dict[Hashable, Kind] = {}
        self._identity = os.urandom(16)

    def prefill(
        self, x: Any, state: DecoderState | None = None, *, every_step: bool = False
    ) -> tuple[Any, DecoderState]:
        """Read the sequences `x`, from the start or from `state`. Gives `(output, state)`.

        `x` is as for `predict`, and may be a list of sequences of unequal length. The output is
        NumPy arrays for each row's last step. With `every_step` they have the steps too, as a list
        of rows if the lengths differ.
        """
        start, sequences, lengths = self._opened(x, state)
        if every_step and not all(start._kind.has_steps):
            raise ArgumentError(
                "This model has an output for the last step alone, so every_step= cannot be used."
            )
        memory, outputs = self._in_pieces(start, sequences, lengths, every_step, state is not None)
        if every_step:
            output = tree.map(lambda *parts: _unpadded(parts, lengths), *outputs)
        else:
            memory, output = self._one_step(memory, start, _steps(sequences, lengths, lengths, 1))
        return output, following(start, memory)

    def before_last(self, x: Any) -> DecoderState:
        """The state after all but the last step of `x`, which other rows can then take with it.

        :meta private:
        """
        start, sequences, lengths = self._opened(x, None)
        memory, _ = self._in_pieces(start, sequences, lengths, False, False)
        return DecoderState(memory, start._context, start._kind)

    def gathered(self, rows: Sequence[tuple[DecoderState, int]]) -> DecoderState:
        """One state of these rows of several, with the least cache that their next step needs.

        :meta private:
        """
        longest = max(int(state.positions[row]) for state, row in rows)
        return regrouped(rows, _doubled(self._capacity, longest + 1))

    def step(self, x: Any, state: DecoderState) -> tuple[Any, DecoderState]:
        """Read one more step of each row: `x` is `(batch, ...)`. Gives `(output, state)`."""
        inputs = self._read(x, checked_state(state))
        steps = {name: _one(name, v) for name, v in inputs.items() if name not in self._context}
        self._require_fit(steps, state)
        memory = self._with_room(state, int(state.positions.max()) + 1)
        memory, output = self._one_step(memory, state, steps)
        return output, following(state, memory)

    def _read(self, x: Any, state: DecoderState | None) -> dict[str, Any]:
        """The inputs by name, with the context of `state`."""
        if state is not None:
            if checked_state(state)._kind.decoder != self._identity:
                raise ArgumentError("This state is from another Decoder. Start with prefill(x).")
            if self._sole and type(x) is np.ndarray and x.dtype.kind == "i":
                return {self._sole: x}  # Ids, for which a walk of a long plan would slow each step.
            names = list(state._kind.shapes)
            x = x if isinstance(x, Mapping) or len(names) > 1 else {names[0]: x}
            if isinstance(x, Mapping):
                if again := [name for name in self._context if name in x]:
                    raise ArgumentError(f"The state holds the context {again}. Leave it out.")
                x = {**x, **state._context.inputs}
        return by_name(self._plan, x, self._weights.names)

    def _opened(self, x: Any, state: DecoderState | None) -> tuple[DecoderState, _Arrays, Indices]:
        """The state that a prefill starts from, its padded sequences and their lengths."""
        inputs = self._read(x, state)
        whole = {name: inputs.pop(name) for name in self._context if name in inputs}
        sequences, lengths = _padded(inputs)
        first = _steps(sequences, lengths, 0, 1)
        start = self._started(whole, first) if state is None else state
        self._require_fit(first, start)
        return start, sequences, lengths

    def _in_pieces(
        self, start: DecoderState, x: _Arrays, lengths: Indices, every_step: bool, is_held: bool
    ) -> tuple[Memory, list[Any]]:
        """Read `every_step` for its output, or else all but the last, which the caller then reads.

        That spares the others all that only the output needs.
        """
        pieces = list(prefill_pieces(lengths if every_step else lengths - 1))
        needed = [start.positions + np.minimum(done, lengths) + size for done, size, _ in pieces]
        memory = self._with_room(start, int(np.max([start.positions + lengths, *needed])))
        if is_held and len(pieces) + (not every_step) > 1:
            memory = tree.map(copy.copy, memory)  # An error in a later call must leave `start`.
        outputs = []
        for done, size, counts in pieces:
            steps = _steps(x, lengths, done, size)
            memory, output = self._run(memory, start, steps, counts, every_step)
            outputs.append(output)
        return memory, outputs

    def _started(self, whole: Mapping[str, Any], first: _Arrays) -> DecoderState:
        """The state before any step."""
        rows = len(next(iter(first.values())))
        for name, value in whole.items():
            if isinstance(value, Ragged | Padded) or value.shape[:1] != (rows,):
                raise ShapeError(
                    f"The context {name!r} must be one array with {rows} rows. If they differ in "
                    "length, pad them, and give the model a mask."
                )
        context = {name: ops.asarray(value) for name, value in whole.items()}
        kind = self._kind_of(context, {name: ops.asarray(x) for name, x in first.items()})
        memory, known = self._begin(context, first)
        return DecoderState(memory, known, kind)

    def _kind_of(self, context: Mapping[str, Tensor], first: Mapping[str, Tensor]) -> Kind:
        """Check the model and the weights, once for inputs of each type."""
        whole = {name: x.spec.with_shape(x.shape[1:]) for name, x in sorted(context.items())}
        steps = {name: x.spec.with_shape(x.shape[2:]) for name, x in sorted(first.items())}
        key = (*whole.items(), *steps.items())
        if key not in self._kinds:
            specs = {name: x.spec for name, x in {**context, **first}.items()}
            plan = _of_any_length(self._plan, {name: specs[name] for name in steps})
            for name, spec in specs.items():
                plan.inputs[name].check(spec.shape)
            has_steps = causality.outputs_with_steps(plan, steps, whole, self._weights.dtype)
            execution.check_weights(plan, self._weights, specs)
            shapes = {name: spec.shape for name, spec in steps.items()}
            self._kinds[key] = Kind(self._identity, shapes, has_steps)
        return self._kinds[key]

    def _require_fit(self, steps: _Arrays, state: DecoderState) -> None:
        given = {name: (len(x), *x.shape[2:]) for name, x in steps.items()}
        wanted = {name: (len(state), *shape) for name, shape in state._kind.shapes.items()}
        if given != wanted:
            raise ShapeError(
                f"One step of this state's inputs is {wanted}, but these are {given}. step takes "
                "(batch, ...), and prefill (batch, steps, ...)."
            )

    def _with_room(self, state: DecoderState, steps: int) -> Memory:
        return state._memory.with_capacity(_doubled(state.capacity or self._capacity, steps))

    def _run(
        self, memory: Memory, state: DecoderState, steps: _Arrays, counts: Any, gives_output: bool
    ) -> tuple[Memory, Any]:
        run = self._advance if gives_output else self._absorb
        result: tuple[Memory, Any] = run(memory, state._context, steps, counts)
        return result

    def _one_step(self, memory: Memory, state: DecoderState, steps: _Arrays) -> tuple[Memory, Any]:
        memory, output = self._run(memory, state, steps, None, True)
        leaves, structure = tree.flatten(output)
        pairs = zip(map(np.array, leaves), state._kind.has_steps, strict=True)
        return memory, structure.unflatten([y[:, 0] if has_steps else y for y, has_steps in pairs])


def _doubled(capacity: int, steps: int) -> int:
    while capacity < steps:
        capacity *= 2
    return capacity


def _of_any_length(plan: Plan, sequences: Mapping[str, Spec]) -> Plan:
    """`plan`, without the numbers of rows and steps that these inputs were declared with."""
    steps = list(plan.steps)
    for index, (layer, path, *_) in enumerate(steps):
        if isinstance(layer, InputLayer) and layer.shape and path in sequences:
            has_batch = layer.shape[0] is None or len(layer.shape) == sequences[path].ndim
            shape = (None, None, *layer.shape[1 + has_batch :])
            steps[index] = steps[index]._replace(layer=dataclasses.replace(layer, shape=shape))
    return plan._replace(steps=tuple(steps), hooks=())


def _one(name: str, value: Any) -> NDArray[Any]:
    """One step of each row, as sequences."""
    if isinstance(value, Ragged | Padded) or not value.shape:
        raise ShapeError(f"step takes (batch, ...) for input {name!r}: one step of every row.")
    return np.asarray(value)[:, None]


def _padded(inputs: Mapping[str, Any]) -> tuple[_Arrays, Indices]:
    """Each input as `(batch, steps, ...)`, and the lengths that they share."""
    arrays, lengths = {}, {}
    for name, value in inputs.items():
        if isinstance(value, Padded):
            value = Ragged.read(value.unpadded(), f"input {name!r}")
        if isinstance(value, Ragged):
            arrays[name], lengths[name] = np.asarray(value.padded().values), value.lengths.tolist()
            continue
        if len(value.shape) < 2 or not value.shape[0]:
            raise ShapeError(
                f"Input {name!r} must be (batch, steps, ...) with at least one row, or a list of "
                f"sequences, but has shape {value.shape}."
            )
        arrays[name], lengths[name] = np.asarray(value), [value.shape[1]] * value.shape[0]
        require_steps(arrays[name][:1], [0], f"input {name!r}")
    if len(set(map(tuple, lengths.values()))) != 1:
        raise ShapeError(
            f"A decoder needs inputs with steps, all of the same lengths, but has {lengths}. Name "
            "those that are read whole, and no others, in context=."
        )
    return arrays, np.array(lengths.popitem()[1], np.int64)


def _steps(sequences: _Arrays, lengths: Indices, start: Any, size: int) -> _Arrays:
    """`size` steps from `start`. A row's last step stands in for any after it, as it is valid."""
    places = np.minimum(np.reshape(start, (-1, 1)) + np.arange(size), lengths[:, None] - 1)
    return {name: x[np.arange(len(x))[:, None], places] for name, x in sequences.items()}


def _unpadded(parts: Sequence[Tensor], lengths: Indices) -> Any:
    joined = np.concatenate(parts, axis=1)
    rows = [row[:length] for row, length in zip(joined, lengths.tolist(), strict=True)]
    return rows if np.ptp(lengths) else np.stack(rows)
