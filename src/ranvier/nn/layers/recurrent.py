"""Recurrent layers over `(batch, steps, ...)`."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

from ranvier import ops
from ranvier.core.dtypes import DType
from ranvier.core.errors import ShapeError
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.nn import activations, checks, functional, initializers
from ranvier.nn.activations import ActivationLike
from ranvier.nn.casting import cast_floats
from ranvier.nn.functional.masks import example_mask, step_mask
from ranvier.nn.functional.recurrent import State, first_state, frame_rank
from ranvier.nn.functional.shapes import Padding, Sizes, per_axis, require_axes
from ranvier.nn.history import History, steps_kept
from ranvier.nn.initializers import InitializerLike
from ranvier.nn.layer import Layer
from ranvier.nn.layers.linear import Affine
from ranvier.nn.scope import Scope


class Gates(Affine):
    """The options and kernels that recurrent layers share with their cells."""

    _: KW_ONLY
    activation: ActivationLike = "tanh"
    recurrent_activation: ActivationLike = "sigmoid"
    recurrent_initializer: InitializerLike = "orthogonal"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.activation(self, "activation", "recurrent_activation")
        checks.initializer(self, "recurrent_initializer")

    def _activations(self) -> dict[str, Any]:
        names = "activation", "recurrent_activation"
        return {name: activations.get(getattr(self, name)) for name in names}

    def _kernels(
        self, scope: Scope, x: Tensor, units: int, gates: int, window: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        kernel = self._kernel(scope, *window, x.shape[-1], gates * units)
        shape = (*window, units, gates * units)
        return kernel, scope.param("recurrent_kernel", shape, self.recurrent_initializer)


class _Sequential(Affine):
    """A base of its own puts these before the gates' options, an order that fingerprints hold."""

    _: KW_ONLY
    return_state: bool = False
    reverse: bool = False


class _Recurrent(Gates, _Sequential):
    _state_count: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flags(self, "return_sequences", "return_state", "reverse")

    @property
    def output_count(self) -> int | None:
        return 1 + self._state_count if self.return_state else None

    def apply(
        self, scope: Scope, x: Tensor, *, mask: Tensor | None = None, initial_state: Any = None
    ) -> Any:
        def run(start: Any, mask: Tensor | None) -> tuple[Tensor, State]:
            return self._run(
                scope,
                scope.floating(x),
                mask=mask,
                initial_state=start,
                reverse=self.reverse,
                **self._activations(),
            )

        if scope.history is None or self.reverse:
            output, state = run(initial_state, mask)
        else:
            output, state = _resumed(scope, scope.history, run, x, mask, initial_state)
        # A state has no steps, though one of its axes may be as long.
        state = tuple(scope.masked(part, example_mask(scope.mask_of(x))) for part in state)
        return (output, *state) if self.return_state else output

    def _run(self, scope: Scope, x: Tensor, **options: Any) -> tuple[Tensor, State]:
        """The layer's output, and its final state."""
        raise NotImplementedError


class ForgetGate(Gates):
    """The bias of an LSTM's gates."""

    _: KW_ONLY
    forget_bias: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number(self, "forget_bias", float("-inf"), ends="()")

    def _gate_bias(self, scope: Scope, units: int) -> Tensor | None:
        def init(key: Tensor, shape: tuple[int, ...], dtype: DType) -> Tensor:
            bias = initializers.get(self.bias_initializer)(key, shape, dtype)
            return ops.where(ops.arange(4 * units) // units == 1, bias + self.forget_bias, bias)

        return scope.param("bias", (4 * units,), init) if self.use_bias else None


class LSTM(ForgetGate, _Recurrent):
    """Long short-term memory over `(batch, steps, features)`, with Keras's weights and gates.

    Gives the last output, or with `return_sequences` every step's; with `return_state`, the tuple
    `(output, hidden, cell)`. It takes `mask=`, of `(batch, steps)`, and `initial_state=`, which
    defaults to zeros. At a masked step the output repeats. With `reverse` it reads from the end,
    and unlike Keras's leaves its outputs in the input's order.

    >>> output, hidden, cell = nn.Input("x") >> nn.LSTM(4, return_state=True)
    >>> decoder = nn.LSTM(4, return_sequences=True)(nn.Input("y"), initial_state=(hidden, cell))
    >>> batch = {"x": np.zeros((2, 5, 3)), "y": np.zeros((2, 7, 3))}
    >>> decoder.predict(decoder.init(batch), batch).shape
    (2, 7, 4)
    """

    units: int
    return_sequences: bool = False

    _state_count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "units")

    def _run(self, scope: Scope, x: Tensor, **options: Any) -> tuple[Tensor, State]:
        require_axes(x, "batch", "steps", "features")
        kernels = self._kernels(scope, x, self.units, 4)
        steps, state = functional.lstm(x, *kernels, self._gate_bias(scope, self.units), **options)
        return steps if self.return_sequences else state[0], state


class GRU(_Recurrent):
    """A gated recurrent unit, with the options of `LSTM`. Its state is `hidden` alone.

    The two rows of Keras's bias are `bias` and `recurrent_bias` here.
    """

    units: int
    return_sequences: bool = False

    _state_count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "units")

    def _run(self, scope: Scope, x: Tensor, **options: Any) -> tuple[Tensor, State]:
        require_axes(x, "batch", "steps", "features")
        kernels = self._kernels(scope, x, self.units, 3)
        biases = (self._bias(scope, 3 * self.units, name) for name in ("bias", "recurrent_bias"))
        steps, state = functional.gru(x, *kernels, *biases, **options)
        return steps if self.return_sequences else state[0], state


class ConvLSTM(ForgetGate, _Recurrent):
    """An LSTM over `(batch, steps, *space, channels)` whose products are convolutions.

    It has the options of `LSTM`, and `strides`, `padding` and `dilation` for its input.
    """

    filters: int
    kernel_size: Sizes
    return_sequences: bool = False
    _: KW_ONLY
    strides: Sizes = 1
    padding: Padding = "valid"
    dilation: Sizes = 1

    _state_count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "filters")
        checks.convolution(self)

    def _run(self, scope: Scope, x: Tensor, **options: Any) -> tuple[Tensor, State]:
        window = per_axis(self.kernel_size, frame_rank(x), "kernel size")
        steps, state = functional.conv_lstm(
            x,
            *self._kernels(scope, x, self.filters, 4, window),
            self._gate_bias(scope, self.filters),
            strides=self.strides,
            padding=self.padding,
            dilation=self.dilation,
            **options,
        )
        return steps if self.return_sequences else state[0], state


def _resumed(
    scope: Scope,
    history: History,
    run: Callable[[Any, Tensor | None], tuple[Tensor, State]],
    x: Tensor,
    mask: Tensor | None,
    initial_state: Any,
) -> tuple[Tensor, State]:
    """What `run(state, mask)` gives from the state that the steps before `x` left."""

    def first() -> State:
        _, like = run(initial_state, mask)
        start = first_state(initial_state, len(like), like[0].shape, scope.dtype)
        return tuple(map(to_full_precision, start))

    def advance(before: State) -> tuple[State, Tensor | None]:
        output, after = run(before, history.kept(steps_kept(mask, x)))
        return after, None if output is after[0] else output

    wide, steps = history.carry(scope.path, first, advance)
    reads = (x, steps_kept(mask, x))
    state = cast_floats(wide, scope.dtype)
    state = history.vouched(scope.path, state, reads, initial_state, last=True)
    return state[0] if steps is None else history.vouched(scope.path, steps, reads), state


_MERGES = {
    "concat": lambda a, b: ops.concat([a, b], axis=-1),
    "sum": lambda a, b: a + b,
    "mean": lambda a, b: (a + b) * 0.5,
    "multiply": lambda a, b: a * b,
}


class Bidirectional(Layer):
    """Runs a recurrent layer both ways, with weights under `forward` and `backward`.

    `merge` is `"concat"`, `"sum"`, `"mean"` or `"multiply"`. Masked steps of a sequence are zero.
    The initial and the returned state are the forward one's tensors, then the backward one's.

    >>> model = nn.Input("x") >> nn.Bidirectional(nn.GRU(4))
    >>> x = np.zeros((2, 5, 3))
    >>> model.predict(model.init(x), x).shape
    (2, 8)
    """

    layer: LSTM | GRU | ConvLSTM
    _: KW_ONLY
    merge: str = "concat"

    def __post_init__(self) -> None:
        if not isinstance(self.layer, LSTM | GRU | ConvLSTM) or self.layer.reverse:
            raise checks.bad_option(self, "layer", "an LSTM, GRU or ConvLSTM that runs forward")
        checks.choice(self, "merge", list(_MERGES))

    @property
    def output_count(self) -> int | None:
        return 1 + 2 * self.layer._state_count if self.layer.return_state else None

    def apply(
        self, scope: Scope, x: Tensor, *, mask: Tensor | None = None, initial_state: Any = None
    ) -> Any:
        count = self.layer._state_count
        starts = (None, None)
        if initial_state is not None:
            if not isinstance(initial_state, tuple | list) or len(initial_state) != 2 * count:
                raise ShapeError(
                    f"The initial state must be {2 * count} tensors: forward, then backward."
                )
            starts = (initial_state[:count], initial_state[count:])  # type: ignore[assignment]
        (ahead, *ahead_state), (behind, *behind_state) = (
            scope.apply(
                name,
                dataclasses.replace(self.layer, reverse=name == "backward", return_state=True),
                x,
                mask=mask,
                initial_state=start,
            )
            for name, start in zip(("forward", "backward"), starts, strict=True)
        )
        output = _MERGES[self.merge](ahead, behind)  # type: ignore[no-untyped-call]
        if mask is not None and self.layer.return_sequences:
            output = ops.where(step_mask(mask, output, 2), output, 0)
        elif not self.layer.return_sequences:
            output = scope.masked(output, example_mask(scope.mask_of(x)))
        return (output, *ahead_state, *behind_state) if self.layer.return_state else output
