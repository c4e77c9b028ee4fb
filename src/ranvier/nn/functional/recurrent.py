"""Recurrent networks over `(batch, steps, ...)`, with Keras's order of gates.

Each gives the output of every step, and the final state. Where a `(batch, steps)` mask is false,
the step is skipped: the state stays, and the output repeats. With `reverse` the steps are read
from last to first, and the outputs stay in the order of the input. With half types, gates and
state are float32 from step to step, and a float32 `initial_state` gives a float32 final one, from
which a later call goes on with nothing lost.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ranvier import ops, transforms
from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.core.errors import ShapeError
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.convolution import conv
from ranvier.nn.functional.linear import dense
from ranvier.nn.functional.masks import step_mask
from ranvier.nn.functional.shapes import Padding, Sizes, require_axes

State = tuple[Tensor, ...]
_Function = Callable[[Tensor], Tensor]
#: The next state, from the last one and the input's share of the gates.
_Step = Callable[[State, Tensor], State]


def lstm(
    x: Tensor,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    *,
    initial_state: Sequence[Tensor] | None = None,
    mask: Tensor | None = None,
    reverse: bool = False,
    activation: _Function = ops.tanh,
    recurrent_activation: _Function = ops.sigmoid,
) -> tuple[Tensor, State]:
    """An LSTM, whose state is `(hidden, cell)`. The gates are input, forget, candidate, output.

    The kernels are `(in, 4 * units)` and `(units, 4 * units)`.

    >>> outputs, (h, c) = nn.functional.lstm(rv.ones((2, 5, 3)), rv.ones((3, 16)), rv.ones((4, 16)))
    >>> outputs.shape, h.shape
    ((2, 5, 4), (2, 4))
    """
    require_axes(x, "batch", "steps", "features")
    step = _lstm_step(ops.matmul, recurrent_kernel, activation, recurrent_activation)
    driven = dense(_time_major(x, mask), kernel, bias)
    start = first_state(initial_state, 2, (x.shape[0], recurrent_kernel.shape[0]), driven.dtype)
    return _recur(step, start, driven, x, mask, reverse)


def gru(
    x: Tensor,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    *,
    initial_state: Sequence[Tensor] | None = None,
    mask: Tensor | None = None,
    reverse: bool = False,
    activation: _Function = ops.tanh,
    recurrent_activation: _Function = ops.sigmoid,
) -> tuple[Tensor, State]:
    """A GRU, whose state is `(hidden,)`. The gates are update, reset, candidate.

    The reset gate acts after the recurrent product, as in Keras and PyTorch.
    """
    require_axes(x, "batch", "steps", "features")
    step = _gru_step(recurrent_kernel, recurrent_bias, activation, recurrent_activation)
    driven = dense(_time_major(x, mask), kernel, bias)
    start = first_state(initial_state, 1, (x.shape[0], recurrent_kernel.shape[0]), driven.dtype)
    return _recur(step, start, driven, x, mask, reverse)


def conv_lstm(
    x: Tensor,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    initial_state: Sequence[Tensor] | None = None,
    mask: Tensor | None = None,
    reverse: bool = False,
    activation: _Function = ops.tanh,
    recurrent_activation: _Function = ops.sigmoid,
) -> tuple[Tensor, State]:
    """An LSTM over `(batch, steps, *space, channels)` whose products are convolutions.

    `strides`, `padding` and `dilation` are those of the input's; the state's keeps its size.
    """
    frame_rank(x)
    step = _lstm_step(_same_conv, recurrent_kernel, activation, recurrent_activation)
    batch, steps = x.shape[:2]
    frames = ops.reshape(_time_major(x, mask), (steps * batch, *x.shape[2:]))
    flat = conv(frames, kernel, bias, strides=strides, padding=padding, dilation=dilation)
    driven = ops.reshape(flat, (steps, batch, *flat.shape[1:]))
    shape = (batch, *flat.shape[1:-1], recurrent_kernel.shape[-2])
    return _recur(
        step, first_state(initial_state, 2, shape, driven.dtype), driven, x, mask, reverse
    )


def lstm_cell(
    x: Tensor,
    state: Sequence[Tensor] | None,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    *,
    activation: _Function = ops.tanh,
    recurrent_activation: _Function = ops.sigmoid,
) -> State:
    """One step of `lstm`: the next `(hidden, cell)`, for `x` of `(batch, features)`.

    A `state` of None is zeros. The step's output is `hidden`.

    >>> h, c = nn.functional.lstm_cell(rv.ones((2, 3)), None, rv.ones((3, 16)), rv.ones((4, 16)))
    >>> h.shape
    (2, 4)
    """
    driven = dense(x, kernel, bias)
    step = _lstm_step(ops.matmul, recurrent_kernel, activation, recurrent_activation)
    return _once(step, state, 2, driven, recurrent_kernel.shape[0])


def gru_cell(
    x: Tensor,
    state: Sequence[Tensor] | None,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    recurrent_bias: Tensor | None = None,
    *,
    activation: _Function = ops.tanh,
    recurrent_activation: _Function = ops.sigmoid,
) -> State:
    """One step of `gru`: the next `(hidden,)`, for `x` of `(batch, features)`.

    >>> (h,) = nn.functional.gru_cell(rv.ones((2, 3)), None, rv.ones((3, 12)), rv.ones((4, 12)))
    >>> h.shape
    (2, 4)
    """
    driven = dense(x, kernel, bias)
    step = _gru_step(recurrent_kernel, recurrent_bias, activation, recurrent_activation)
    return _once(step, state, 1, driven, recurrent_kernel.shape[0])


def conv_lstm_cell(
    x: Tensor,
    state: Sequence[Tensor] | None,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    activation: _Function = ops.tanh,
    recurrent_activation: _Function = ops.sigmoid,
) -> State:
    """One step of `conv_lstm`: the next `(hidden, cell)`, for `x` of `(batch, *space, channels)`.

    >>> kernels = rv.ones((3, 1, 8)), rv.ones((3, 2, 8))
    >>> nn.functional.conv_lstm_cell(rv.ones((4, 7, 1)), None, *kernels)[0].shape
    (4, 5, 2)
    """
    driven = conv(x, kernel, bias, strides=strides, padding=padding, dilation=dilation)
    step = _lstm_step(_same_conv, recurrent_kernel, activation, recurrent_activation)
    return _once(step, state, 2, driven, recurrent_kernel.shape[-2])


def frame_rank(x: Tensor) -> int:
    """The number of spatial axes of a sequence of frames, which must be at least one."""
    if x.ndim < 4:
        raise ShapeError(f"Expected shape (batch, steps, *space, channels), but got {x.shape}.")
    return x.ndim - 3


def _lstm_step(
    product: Callable[[Tensor, Tensor], Tensor], kernel: Tensor, squash: _Function, gate: _Function
) -> _Step:
    def step(state: State, driven: Tensor) -> State:
        hidden, cell = state
        gates = driven + product(_narrow(hidden, driven), kernel)
        admit, keep, candidate, emit = ops.split(to_full_precision(gates), 4, axis=-1)
        cell = gate(keep) * cell + gate(admit) * squash(candidate)
        return gate(emit) * squash(cell), cell

    return step


def _same_conv(x: Tensor, kernel: Tensor) -> Tensor:
    return conv(x, kernel, padding="same")


def _gru_step(kernel: Tensor, bias: Tensor | None, squash: _Function, gate: _Function) -> _Step:
    def step(state: State, driven: Tensor) -> State:
        (hidden,) = state
        x_update, x_reset, x_new = ops.split(driven, 3, axis=-1)
        recurrent = to_full_precision(dense(_narrow(hidden, driven), kernel, bias))
        h_update, h_reset, h_new = ops.split(recurrent, 3, axis=-1)
        update = gate(x_update + h_update)
        candidate = squash(x_new + gate(x_reset + h_reset) * h_new)
        return (update * hidden + (1 - update) * candidate,)

    return step


def _once(step: _Step, given: Any, count: int, driven: Tensor, units: int) -> State:
    """One `step` from the state `given`. As in `_recur`, a half type is widened meanwhile."""
    start = first_state(given, count, (*driven.shape[:-1], units), driven.dtype)
    new = step(tuple(map(to_full_precision, start)), driven)
    return tuple(_narrow(part, like) for part, like in zip(new, start, strict=True))


def _narrow(state: Tensor, like: Tensor) -> Tensor:
    return ops.astype(state, like.dtype) if dtypes.is_half(like.dtype) else state


def _time_major(x: Tensor, mask: Tensor | None) -> Tensor:
    # Padding may hold anything, and a NaN there would reach the kernel's gradient.
    return ops.moveaxis(x if mask is None else ops.where(step_mask(mask, x, 2), x, 0), 1, 0)


def first_state(
    given: Sequence[Tensor] | None, count: int, shape: tuple[int, ...], dtype: DType
) -> State:
    """An `initial_state` as `count` tensors of `shape`, for inputs of `dtype`."""

    def read(part: Tensor | None) -> Tensor:
        if part is None:
            return ops.zeros(shape, dtype=dtype)
        is_wide = dtypes.is_half(dtype) and getattr(part, "dtype", None) == dtypes.float32
        return ops.asarray(part, dtype=dtypes.float32 if is_wide else dtype)

    state: Any = [None] * count if given is None else given
    parts = list(map(read, state if isinstance(state, tuple | list) else [state]))
    if [part.shape for part in parts] != [shape] * count:
        raise ShapeError(
            f"The initial state must be {count} tensor(s) of shape {shape}, but the shapes are "
            f"{[part.shape for part in parts]}."
        )
    return tuple(parts)


def _recur(
    step: _Step,
    start: State,
    driven: Tensor,
    x: Tensor,
    mask: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, State]:
    """Scan `step` over `driven`, the input's share of every step's gates, found in one product."""

    def body(state: State, inputs: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
        new = step(state, inputs[0])
        if (kept := inputs[1]) is not None:
            new = tuple(ops.where(kept, a, b) for a, b in zip(new, state, strict=True))
        return new, _narrow(new[0], driven)

    kept = None if mask is None else ops.moveaxis(step_mask(mask, x, 2), 1, 0)
    wide = tuple(map(to_full_precision, start))
    final, outputs = transforms.scan(body, wide, (driven, kept), reverse=reverse)
    pairs = zip(final, start, strict=True)
    return ops.moveaxis(outputs, 0, 1), tuple(_narrow(part, like) for part, like in pairs)
