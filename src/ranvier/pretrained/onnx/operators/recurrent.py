"""Recurrent layers. ONNX's differ from `nn`'s in their gates' order, biases and options."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from ranvier import ops, transforms
from ranvier.core.errors import UnsupportedError
from ranvier.core.tensor import Tensor
from ranvier.nn.activations import relu, softplus, softsign
from ranvier.pretrained.onnx.rules import NodeCall, operator

State: TypeAlias = tuple[Tensor, ...]
Activation: TypeAlias = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Activation] = {
    "relu": relu,
    "sigmoid": ops.sigmoid,
    "softplus": softplus,
    "softsign": softsign,
    "tanh": ops.tanh,
}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


class _Cell:
    """The steps of one direction. Each takes the input's share of the gates, with its bias."""

    def __init__(
        self,
        kernel: Tensor,
        bias: Tensor,
        peepholes: Tensor | None,
        activations: Sequence[Activation],
        clip: float | None,
    ) -> None:
        self._kernel, self._bias, self._peepholes = kernel.mT, bias, peepholes
        self._activations, self._clip = activations, clip

    def plain(self, state: State, x: Tensor) -> State:
        return (self._gate(0, x + state[0] @ self._kernel + self._bias),)

    def gru_reset_after(self, state: State, x: Tensor) -> State:
        given, own = ops.split(x, 3, -1), ops.split(state[0] @ self._kernel + self._bias, 3, -1)
        keep, reset = (self._gate(0, given[i] + own[i]) for i in range(2))
        return ((1 - keep) * self._gate(1, given[2] + reset * own[2]) + keep * state[0],)

    def gru_reset_before(self, state: State, x: Tensor) -> State:
        given, kernels = ops.split(x + self._bias, 3, -1), ops.split(self._kernel, 3, -1)
        keep, reset = (self._gate(0, given[i] + state[0] @ kernels[i]) for i in range(2))
        fresh = self._gate(1, given[2] + (reset * state[0]) @ kernels[2])
        return ((1 - keep) * fresh + keep * state[0],)

    def lstm(self, state: State, x: Tensor) -> State:
        hidden, cell = state
        enter, leave, keep, fresh = ops.split(x + hidden @ self._kernel + self._bias, 4, -1)
        peep = None if self._peepholes is None else ops.split(self._peepholes, 3)
        if peep is not None:
            enter, keep = enter + peep[0] * cell, keep + peep[2] * cell
        cell = self._gate(0, keep) * cell + self._gate(0, enter) * self._gate(1, fresh)
        leave = leave if peep is None else leave + peep[1] * cell
        return self._gate(0, leave) * self._activations[2](cell), cell

    def _gate(self, which: int, x: Tensor) -> Tensor:
        clipped = x if self._clip is None else ops.clip(x, -self._clip, self._clip)
        return self._activations[which](clipped)


@operator("RNN", since=7)
@operator("GRU", since=7)
@operator("LSTM", since=7)
def recur(
    call: NodeCall,
    x: Tensor,
    kernels: Tensor,
    recurrent_kernels: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    /,
    *,
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int | None = None,
    input_forget: Literal[0] = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    kind = call.node["operator"]
    gru = _Cell.gru_reset_after if linear_before_reset else _Cell.gru_reset_before
    step = {"RNN": _Cell.plain, "GRU": gru, "LSTM": _Cell.lstm}[kind]
    functions = [_activation(name) for name in activations or _DEFAULTS[kind] * 2]

    def turned(value: Tensor) -> Tensor:
        return ops.moveaxis(value, 0, 1) if layout else value

    x, (sides, gates, width) = turned(x), recurrent_kernels.shape
    zeros = ops.zeros((sides, x.shape[1], width), x.dtype)
    starts = [zeros if s is None else turned(s) for s in (hidden, cell)[: 1 + (kind == "LSTM")]]
    biases = ops.zeros((sides, 2 * gates), x.dtype) if biases is None else biases
    kept = None if lengths is None else (ops.arange(x.shape[0])[:, None] < lengths)[..., None]
    results = []
    for side in range(2 if direction == "bidirectional" else 1):
        own = functions[side * len(_DEFAULTS[kind]) :]
        peep = None if peepholes is None else peepholes[side]
        steps = _Cell(recurrent_kernels[side], biases[side, gates:], peep, own, clip)
        given = x @ kernels[side].mT + biases[side, :gates]
        start, is_reversed = tuple(s[side] for s in starts), side == 1 or direction == "reverse"
        last, outputs = _scanned(functools.partial(step, steps), start, given, kept, is_reversed)
        if lengths is not None:  # In ONNX Runtime, a row with no steps ends with zeros.
            last = [ops.where(lengths[:, None] > 0, state, 0) for state in last]
        results.append((outputs, *last))
    outputs, *states = (ops.stack(parts) for parts in zip(*results, strict=True))
    return ops.permute_dims(outputs, (2, 1, 0, 3) if layout else (1, 0, 2, 3)), *map(turned, states)


def _scanned(
    step: Callable[[State, Tensor], State],
    start: State,
    given: Tensor,
    kept: Tensor | None,
    is_reversed: bool,
) -> Any:
    """The last state and the outputs. Past a row's length its state stays, and it gives zeros."""

    def body(state: State, inputs: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
        new, is_kept = step(state, inputs[0]), inputs[1]
        if is_kept is None:
            return new, new[0]
        held = tuple(ops.where(is_kept, *pair) for pair in zip(new, state, strict=True))
        return held, ops.where(is_kept, new[0], 0)

    return transforms.scan(body, start, (given, kept), reverse=is_reversed)


def _activation(name: str) -> Activation:
    if name.lower() not in _ACTIVATIONS:
        raise UnsupportedError(f"Ranvier has the activations {list(_ACTIVATIONS)}, not {name!r}.")
    return _ACTIVATIONS[name.lower()]
