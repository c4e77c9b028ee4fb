"""Pooling layers for `(batch, *space, channels)`. One class serves every number of spatial axes."""

from dataclasses import KW_ONLY

from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional
from ranvier.nn.functional.shapes import Padding, Sizes
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope


class _Pool(Layer):
    size: Sizes
    _: KW_ONLY
    strides: Sizes | None = None
    padding: Padding = "valid"

    def __post_init__(self) -> None:
        checks.sizes(self, "size", *([] if self.strides is None else ["strides"]))
        checks.padding(self)
        checks.same_rank(self, "size", "strides", "padding")
        checks.below(self, "padding", "size")  # Or some windows would hold only padding.


class MaxPool(_Pool):
    """The maximum of each window. `strides` defaults to `size`; `padding` is as for `Conv`.

    >>> model = nn.Input("x") >> nn.MaxPool(2)
    >>> x = np.zeros((1, 28, 28, 3))
    >>> model.predict(model.init(x), x).shape
    (1, 14, 14, 3)
    """

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        x = scope.floating(x)
        return functional.max_pool(x, self.size, strides=self.strides, padding=self.padding)


class AvgPool(_Pool):
    """The mean of each window. As in Keras, padding is left out, unless `count_padding`."""

    _: KW_ONLY
    count_padding: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flags(self, "count_padding")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        return functional.avg_pool(
            scope.floating(x),
            self.size,
            strides=self.strides,
            padding=self.padding,
            count_padding=self.count_padding,
        )


class LpPool(_Pool):
    """The `p`-norm of each window. Unlike PyTorch's, it takes absolute values."""

    _: KW_ONLY
    p: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number(self, "p", 1)

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        x = scope.floating(x)
        return functional.lp_pool(x, self.size, self.p, strides=self.strides, padding=self.padding)


class _AdaptivePool(Layer):
    output_size: Sizes

    def __post_init__(self) -> None:
        checks.sizes(self, "output_size")


class AdaptiveMaxPool(_AdaptivePool):
    """Max pooling to `output_size`, whatever the size of the input."""

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        return functional.adaptive_max_pool(scope.floating(x), self.output_size)


class AdaptiveAvgPool(_AdaptivePool):
    """Average pooling to `output_size`, whatever the size of the input."""

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        return functional.adaptive_avg_pool(scope.floating(x), self.output_size)


class AdaptiveLpPool(_AdaptivePool):
    """`p`-norm pooling to `output_size`, whatever the size of the input."""

    _: KW_ONLY
    p: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number(self, "p", 1)

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        return functional.adaptive_lp_pool(scope.floating(x), self.output_size, self.p)


class GlobalMaxPool(Layer):
    """The maximum over space: gives `(batch, channels)`. Takes a `(batch, *space)` mask."""

    def apply(self, scope: Scope, x: Tensor, *, mask: Tensor | None = None) -> Tensor:
        return functional.global_max_pool(scope.floating(x), mask=mask)


class GlobalAvgPool(Layer):
    """The mean over space: gives `(batch, channels)`. Takes a `(batch, *space)` mask."""

    def apply(self, scope: Scope, x: Tensor, *, mask: Tensor | None = None) -> Tensor:
        return functional.global_avg_pool(scope.floating(x), mask=mask)


class GlobalLpPool(Layer):
    """The `p`-norm over space: gives `(batch, channels)`. Takes a `(batch, *space)` mask."""

    _: KW_ONLY
    p: float = 2.0

    def __post_init__(self) -> None:
        checks.number(self, "p", 1)

    def apply(self, scope: Scope, x: Tensor, *, mask: Tensor | None = None) -> Tensor:
        return functional.global_lp_pool(scope.floating(x), self.p, mask=mask)


class BlurPool(Layer):
    """Downsamples by `strides` after a binomial blur of width `size`, which limits aliasing."""

    size: int = 3
    _: KW_ONLY
    strides: Sizes = 2

    def __post_init__(self) -> None:
        checks.counts(self, "size")
        checks.sizes(self, "strides")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        return functional.blur_pool(scope.floating(x), self.size, strides=self.strides)
