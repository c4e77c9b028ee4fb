"""Pooling layers for `(batch, *space, channels)`. One class serves every number of spatial axes."""

import math
from dataclasses import KW_ONLY

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional
from ranvier.nn.functional.masked_windows import align
from ranvier.nn.functional.masks import cleared, example_mask, position_mask
from ranvier.nn.functional.shapes import Padding, Sizes, per_axis, spatial_rank
from ranvier.nn.history import History, causal_padding
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope


class _Pool(Layer):
    size: Sizes
    _: KW_ONLY
    strides: Sizes | None = None
    padding: Padding = "valid"

    keeps_positions = True

    def __post_init__(self) -> None:
        checks.sizes(self, "size", *([] if self.strides is None else ["strides"]))
        checks.padding(self)
        checks.same_rank(self, "size", "strides", "padding")
        checks.below(self, "padding", "size")  # Or some windows would hold only padding.

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        kept, x = position_mask(scope.mask_of(x), x), scope.floating(x)
        window = per_axis(self.size, spatial_rank(x), "window")
        strides = per_axis(self.strides or self.size, len(window), "stride")
        if scope.history and x.ndim == 3 and causal_padding(self.padding, x, window, strides):
            return self._pool_on(scope.history, scope.path, x, kept, window[0])
        if kept is None:
            return self._pool(x, self.padding)
        values, inside, windows = align(x, kept, window, strides, self.padding)
        inside = inside[..., None]
        count = ops.window_sum(inside, (1, *window, 1), strides=(1, *strides, 1))
        windows = windows & (count[..., 0] > 0)
        return scope.masked(cleared(self._pool_kept(values, inside, count), windows), windows)

    def _pool_on(
        self, history: History, path: str, x: Tensor, kept: Tensor | None, size: int
    ) -> Tensor:
        """Pool the windows that end at each step, and reach back to the steps of `history`."""
        kept = ops.ones(x.shape[:2], dtype=dtypes.bool_) if kept is None else kept
        values, inside = (history.with_earlier(path, v, size - 1) for v in (x, kept[..., None]))
        y = self._pool_kept(values, inside, ops.window_sum(inside, (1, size, 1)))
        return history.vouched(path, y, (x, kept))

    def _pool(self, x: Tensor, padding: Padding) -> Tensor:
        raise NotImplementedError

    def _pool_kept(self, x: Tensor, inside: Tensor, count: Tensor) -> Tensor:
        """Pool an input that is padded, and zero but for `count` places `inside` each window."""
        return self._pool(x, "valid")


class MaxPool(_Pool):
    """The maximum of each window. `strides` defaults to `size`; `padding` is as for `Conv`.

    >>> model = nn.Input("x") >> nn.MaxPool(2)
    >>> x = np.zeros((1, 28, 28, 3))
    >>> model.predict(model.init(x), x).shape
    (1, 14, 14, 3)
    """

    def _pool(self, x: Tensor, padding: Padding) -> Tensor:
        return functional.max_pool(x, self.size, strides=self.strides, padding=padding)

    def _pool_kept(self, x: Tensor, inside: Tensor, count: Tensor) -> Tensor:
        return self._pool(ops.where(inside, x, -math.inf), "valid")


class AvgPool(_Pool):
    """The mean of each window. As in Keras, padding is left out, unless `count_padding`."""

    _: KW_ONLY
    count_padding: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flags(self, "count_padding")

    def _pool(self, x: Tensor, padding: Padding) -> Tensor:
        return functional.avg_pool(
            x, self.size, strides=self.strides, padding=padding, count_padding=self.count_padding
        )

    def _pool_kept(self, x: Tensor, inside: Tensor, count: Tensor) -> Tensor:
        if self.count_padding:
            return self._pool(x, "valid")
        window, strides = (
            (1, *per_axis(sizes, x.ndim - 2, "window"), 1)
            for sizes in (self.size, self.strides or self.size)
        )
        total = ops.window_sum(to_full_precision(x), window, strides=strides)
        return ops.astype(total / ops.maximum(count, 1), x.dtype)


class LpPool(_Pool):
    """The `p`-norm of each window. Unlike PyTorch's, it takes absolute values."""

    _: KW_ONLY
    p: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number(self, "p", 1)

    def _pool(self, x: Tensor, padding: Padding) -> Tensor:
        return functional.lp_pool(x, self.size, self.p, strides=self.strides, padding=padding)


class _AdaptivePool(Layer):
    output_size: Sizes

    def __post_init__(self) -> None:
        checks.sizes(self, "output_size")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        kept = scope.mask_of(x)
        return scope.masked(
            self._pool(scope.floating(x), position_mask(kept, x)), example_mask(kept)
        )

    def _pool(self, x: Tensor, mask: Tensor | None) -> Tensor:
        raise NotImplementedError


class AdaptiveMaxPool(_AdaptivePool):
    """Max pooling to `output_size`, whatever the size of the input."""

    def _pool(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return functional.adaptive_max_pool(x, self.output_size, mask=mask)


class AdaptiveAvgPool(_AdaptivePool):
    """Average pooling to `output_size`, whatever the size of the input."""

    def _pool(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return functional.adaptive_avg_pool(x, self.output_size, mask=mask)


class AdaptiveLpPool(_AdaptivePool):
    """`p`-norm pooling to `output_size`, whatever the size of the input."""

    _: KW_ONLY
    p: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number(self, "p", 1)

    def _pool(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return functional.adaptive_lp_pool(x, self.output_size, self.p, mask=mask)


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
