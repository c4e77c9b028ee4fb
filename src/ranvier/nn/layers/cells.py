"""One step of each recurrent layer, to unroll by hand or in `scope.scan`."""

from dataclasses import KW_ONLY
from typing import Any

from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional
from ranvier.nn.functional.recurrent import State
from ranvier.nn.functional.shapes import Padding, Sizes, per_axis, require_axes, spatial_rank
from ranvier.nn.layers.recurrent import ForgetGate, Gates
from ranvier.nn.scope import Scope


class _Cell(Gates):
    @property
    def output_count(self) -> int:
        return 2

    def apply(self, scope: Scope, x: Tensor, state: Any = None) -> tuple[Tensor, State]:
        state = self._step(scope, scope.floating(x), state)
        return state[0], state

    def _step(self, scope: Scope, x: Tensor, state: Any) -> State:
        raise NotImplementedError


class LSTMCell(ForgetGate, _Cell):
    """One step of `LSTM`, with its weights and its options for gates, on `(batch, features)`.

    It takes `state=`, which is `(hidden, cell)` and defaults to zeros, and gives `(output, state)`.
    Applying one cell several times shares its weights.

    >>> cell = nn.LSTMCell(4)
    >>> output, state = cell(nn.Input("x"))
    >>> output, state = cell(output >> nn.Dense(3), state=state)
    >>> x = np.zeros((2, 3))
    >>> output.predict(output.init(x), x).shape
    (2, 4)
    """

    units: int

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "units")

    def _step(self, scope: Scope, x: Tensor, state: Any) -> State:
        require_axes(x, "batch", "features")
        weights = *self._kernels(scope, x, self.units, 4), self._gate_bias(scope, self.units)
        return functional.lstm_cell(x, state, *weights, **self._activations())


class GRUCell(_Cell):
    """One step of `GRU`, used as `LSTMCell` is. Its state is `(hidden,)`.

    >>> class Echo(nn.Layer):
    ...     def apply(self, scope, x):
    ...         def step(state, row):
    ...             return scope.apply("cell", nn.GRUCell(4), row, state)[::-1]
    ...
    ...         return scope.scan(step, (rv.zeros((len(x), 4), scope.dtype),), x)[1]
    >>> model, x = nn.Input("x") >> Echo(), np.zeros((2, 5, 3))
    >>> model.predict(model.init(x), x).shape
    (2, 5, 4)
    """

    units: int

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "units")

    def _step(self, scope: Scope, x: Tensor, state: Any) -> State:
        require_axes(x, "batch", "features")
        kernels = self._kernels(scope, x, self.units, 3)
        biases = (self._bias(scope, 3 * self.units, name) for name in ("bias", "recurrent_bias"))
        return functional.gru_cell(x, state, *kernels, *biases, **self._activations())


class ConvLSTMCell(ForgetGate, _Cell):
    """One step of `ConvLSTM`, on `(batch, *space, channels)`, used as `LSTMCell` is.

    >>> output, state = nn.ConvLSTMCell(4, 3, padding="same")(nn.Input("x"))
    >>> x = np.zeros((2, 8, 8, 1))
    >>> output.predict(output.init(x), x).shape
    (2, 8, 8, 4)
    """

    filters: int
    kernel_size: Sizes
    _: KW_ONLY
    strides: Sizes = 1
    padding: Padding = "valid"
    dilation: Sizes = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "filters")
        checks.convolution(self)

    def _step(self, scope: Scope, x: Tensor, state: Any) -> State:
        window = per_axis(self.kernel_size, spatial_rank(x), "kernel size")
        return functional.conv_lstm_cell(
            x,
            state,
            *self._kernels(scope, x, self.filters, 4, window),
            self._gate_bias(scope, self.filters),
            strides=self.strides,
            padding=self.padding,
            dilation=self.dilation,
            **self._activations(),
        )
