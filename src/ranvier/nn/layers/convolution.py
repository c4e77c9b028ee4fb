"""Convolution layers. One class serves every number of spatial axes."""

from collections.abc import Callable
from dataclasses import KW_ONLY, field
from functools import partial
from typing import Any

from ranvier import ops
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional
from ranvier.nn.activations import ActivationLike
from ranvier.nn.functional.linear import add_bias
from ranvier.nn.functional.masked_windows import align, enlarged
from ranvier.nn.functional.masks import position_mask
from ranvier.nn.functional.quantized import Quantized
from ranvier.nn.functional.shapes import Padding, Sizes, per_axis, spatial_rank
from ranvier.nn.history import causal_padding
from ranvier.nn.layers.linear import Affine
from ranvier.nn.scope import Scope
from ranvier.ops.padding import reach_of


class _Sliding(Affine):
    _: KW_ONLY
    strides: Sizes = 1
    padding: Padding = "valid"
    dilation: Sizes = 1
    activation: ActivationLike = None

    keeps_positions = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.convolution(self)
        checks.activation(self)

    def _slide(
        self, scope: Scope, x: Tensor, size: Sizes, convolve: Callable[..., Tensor]
    ) -> Tensor:
        """The layer's output, from `convolve(x, strides=, padding=, dilation=)`."""
        kept, x = position_mask(scope.mask_of(x), x), scope.floating(x)
        padding = self.padding
        reach = reach_of(_window(size, x), per_axis(self.dilation, x.ndim - 2, "dilation"))
        strides = per_axis(self.strides, x.ndim - 2, "stride")
        history = scope.history if kept is None or x.ndim == 3 else None
        if history and (rest := causal_padding(padding, x, reach, strides)):
            joined = history.with_earlier(scope.path, x, reach[0] - 1)
            slide = partial(convolve, strides=strides, padding=rest, dilation=self.dilation)
            if _window(size, x) == (3, 3):
                y = _in_step(slide, joined, history.positions[:, :1], reach[0] - 1)
            else:
                y = slide(joined)
            y = history.vouched(scope.path, y, x)
        else:
            if kept is not None:
                (x, _, kept), padding = align(x, kept, reach, strides, padding), "valid"
            y = convolve(x, strides=strides, padding=padding, dilation=self.dilation)
        y = scope.activate(self.activation, y)
        return y if kept is None else scope.masked(y, kept)


class _Grouped(_Sliding):
    filters: int
    kernel_size: Sizes
    groups: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "filters", "groups")
        if self.filters % self.groups:
            raise ArgumentError(f"{self.filters} filters make no {self.groups} equal groups.")

    def _kernel_shape(self, x: Tensor) -> tuple[int, ...]:
        window = _window(self.kernel_size, x)
        if x.shape[-1] % self.groups:
            raise ShapeError(f"{x.shape[-1]} input channels make no {self.groups} equal groups.")
        return (*window, x.shape[-1] // self.groups, self.filters)


class Conv(_Grouped):
    """Convolution of `(batch, *space, channels)`. The kernel is `(*window, in / groups, filters)`.

    `padding` is `"valid"`, `"same"`, `"causal"`, an integer, or an integer or `(before, after)`
    pair for each axis. Other keyword options: `strides`, `dilation`, `groups`, `activation`,
    `use_bias`, `kernel_initializer`, `bias_initializer`.

    >>> model = nn.Input("x") >> nn.Conv(8, 3, strides=2, padding="same")
    >>> x = np.zeros((1, 28, 28, 3))
    >>> model.predict(model.init(x), x).shape
    (1, 14, 14, 8)
    """

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        def convolve(x: Tensor, **sliding: Any) -> Tensor:
            kernel = scope.stored("kernel", self._kernel_shape(x), self.kernel_initializer)
            return _conv(x, kernel, self._bias(scope, self.filters), groups=self.groups, **sliding)

        return self._slide(scope, x, self.kernel_size, convolve)


class ConvTranspose(_Grouped):
    """The transpose of `Conv`, with its options, which upsamples by `strides`.

    The kernel is `(*window, in / groups, filters)`; Keras's has the last two axes swapped.
    `"same"` gives `size * strides`. Integer padding is cut from the output, and `output_padding`
    is added to it, as in PyTorch.
    """

    output_padding: Sizes | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_padding is not None:
            checks.sizes(self, "output_padding", least=0)
            checks.same_rank(self, "kernel_size", "strides", "output_padding")
            checks.below(self, "output_padding", "strides")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        kept, x = position_mask(scope.mask_of(x), x), scope.floating(x)
        y = functional.conv_transpose(
            x,
            self._kernel(scope, *self._kernel_shape(x)),
            self._bias(scope, self.filters),
            strides=self.strides,
            padding=self.padding,
            output_padding=self.output_padding,
            dilation=self.dilation,
            groups=self.groups,
        )
        y = scope.activate(self.activation, y)
        if kept is None:
            return y
        strides = per_axis(self.strides, x.ndim - 2, "stride")
        return scope.masked(y, enlarged(kept, y.shape[:-1], strides))


class DepthwiseConv(_Sliding):
    """Convolves each channel by itself. The kernel is `(*window, in, multiplier)`."""

    kernel_size: Sizes
    multiplier: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "multiplier")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        def convolve(x: Tensor, **sliding: Any) -> Tensor:
            window = _window(self.kernel_size, x)
            kernel = self._kernel(scope, *window, x.shape[-1], self.multiplier)
            bias = self._bias(scope, x.shape[-1] * self.multiplier)
            return functional.depthwise_conv(x, kernel, bias, **sliding)

        return self._slide(scope, x, self.kernel_size, convolve)


class SeparableConv(_Sliding):
    """A depthwise convolution, then a pointwise one.

    `depthwise_kernel` is `(*window, in, multiplier)`, and `pointwise_kernel` is
    `(*ones, in * multiplier, filters)`.
    """

    filters: int
    kernel_size: Sizes
    multiplier: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "filters", "multiplier")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        def convolve(x: Tensor, **sliding: Any) -> Tensor:
            window = _window(self.kernel_size, x)
            shape = (*window, x.shape[-1], self.multiplier)
            depthwise = self._kernel(scope, *shape, name="depthwise_kernel")
            spread = functional.depthwise_conv(x, depthwise, **sliding)
            shape = (*[1] * len(window), spread.shape[-1], self.filters)
            pointwise = scope.stored("pointwise_kernel", shape, self.kernel_initializer)
            return _conv(spread, pointwise, self._bias(scope, self.filters))

        return self._slide(scope, x, self.kernel_size, convolve)


def _conv(x: Tensor, kernel: Tensor | Quantized, bias: Tensor | None, **options: Any) -> Tensor:
    if isinstance(kernel, Quantized):
        return add_bias(kernel.conv(x, **options), bias)
    return functional.conv(x, kernel, bias, **options)


def _in_step(slide: Callable[[Tensor], Tensor], x: Tensor, first: Tensor, period: int) -> Tensor:
    """`slide(x)`, with each row at its place in a `period`, given the position of its `first` step.

    A backend may compute neighbouring outputs together, and round each by its place in that tile.
    """
    rows, late, length = ops.arange(x.shape[0])[:, None], first % period, x.shape[1]
    y = slide(x[rows, ops.clip(ops.arange(length + period - 1) - late, 0, length - 1)])
    return y[rows, late + ops.arange(y.shape[1] - (period - 1))]


def _window(kernel_size: Sizes, x: Tensor) -> tuple[int, ...]:
    return per_axis(kernel_size, spatial_rank(x), "kernel size")
