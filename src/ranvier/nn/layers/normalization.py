"""Normalization layers. Channels are the last axis; scales start at one and biases at zero."""

import math
from dataclasses import KW_ONLY

from ranvier import ops
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.primitives import provided
from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional
from ranvier.nn.functional.masks import position_mask, step_mask
from ranvier.nn.functional.shapes import channels, spatial_rank
from ranvier.nn.initializers import InitializerLike
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope

_ONE_VALUE = (
    "The BatchNorm {!r} got one value for each channel, which has no variance, and it has no "
    "statistics from earlier batches. Train on batches of several rows, or use LayerNorm."
)


class _Scaled(Layer):
    _: KW_ONLY
    use_scale: bool = True
    scale_initializer: InitializerLike = "ones"

    full_precision = True
    keeps_positions = True

    def __post_init__(self) -> None:
        _refuse_width(self, "epsilon")
        checks.number(self, "epsilon", 0, ends="()")
        checks.flags(self, "use_scale")
        checks.initializer(self, "scale_initializer")

    def _scale(self, scope: Scope, x: Tensor) -> Tensor | None:
        shape = (channels(x),)
        return scope.param("scale", shape, self.scale_initializer) if self.use_scale else None


class _Shifted(_Scaled):
    _: KW_ONLY
    use_bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flags(self, "use_bias")

    def _affine(self, scope: Scope, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        scale = self._scale(scope, x)
        return scale, scope.param("bias", (channels(x),), "zeros") if self.use_bias else None


class BatchNorm(_Shifted):
    """Standardizes each channel: by the batch in training, else by the buffers `mean`, `variance`.

    `momentum` weighs the buffers' old values, and the variance is biased, both as in Keras. Once
    frozen, the layer uses its buffers in training too, and keeps them. So it does for a batch with
    one value a channel, which has no variance; before any larger batch, that is an error.

    >>> init, apply = (nn.Input("x") >> nn.BatchNorm()).build("train")
    >>> x = np.array([[2.0], [6.0]])
    >>> _, weights = apply(init(x), x, rv.random.key(0))
    >>> round(weights.buffers["batch_norm_0"]["variance"].item(), 4)
    1.3
    """

    momentum: float = 0.9
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        _refuse_width(self, "momentum")
        checks.number(self, "momentum", 0, 1, ends="[]")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        kept, x = scope.counted(x), scope.floating(x)
        if x.ndim < 2:
            raise ShapeError(f"Expected shape (batch, ..., channels), but got {x.shape}.")
        mean = scope.buffer("mean", x.shape[-1:], "zeros")
        variance = scope.buffer("variance", x.shape[-1:], "ones")
        # An empty batch has no statistics, and must not turn the buffers into NaN.
        if scope.training and x.size and not scope.is_frozen("mean"):
            mean, variance = self._learn(scope, x, kept, mean, variance)
        affine = self._affine(scope, x)
        return functional.batch_norm(x, mean, variance, *affine, epsilon=self.epsilon)

    def _learn(
        self, scope: Scope, x: Tensor, kept: Tensor | None, old_mean: Tensor, old_variance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update the buffers, and give the statistics that this batch is standardized by."""
        mean, variance = functional.batch_statistics(x, mask=kept)
        count = None  # Where it is known to be enough.
        if kept is not None or math.prod(x.shape[:-1]) == 1:
            count = ops.count_nonzero(1 if kept is None else step_mask(kept, x, x.ndim - 1))
        if count is not None and self.momentum < 1:
            has_learnt = ops.any((old_mean != 0) | (old_variance != 1))
            count = provided(has_learnt | (count != 1), count, _ONE_VALUE.format(scope.path))

        def learn(name: str, old: Tensor, found: Tensor) -> Tensor:
            new = self.momentum * old + (1 - self.momentum) * found
            scope.update(name, new if count is None else ops.where(count > 1, new, old))
            return found if count is None else ops.where(count > 1, found, old)

        return learn("mean", old_mean, mean), learn("variance", old_variance, variance)


class LayerNorm(_Shifted):
    """Standardizes along the last axis, then applies `scale` and `bias`."""

    epsilon: float = 1e-5

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        x = scope.floating(x)
        return functional.layer_norm(x, *self._affine(scope, x), epsilon=self.epsilon)


class GroupNorm(_Shifted):
    """Standardizes each example over space and each of `groups` runs of channels."""

    groups: int
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "groups")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        kept, x = position_mask(scope.mask_of(x), x), scope.floating(x)
        affine = self._affine(scope, x)
        return functional.group_norm(x, self.groups, *affine, epsilon=self.epsilon, mask=kept)


class InstanceNorm(_Shifted):
    """Standardizes each channel of each example over space. It keeps no running statistics."""

    epsilon: float = 1e-5

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        kept, x = position_mask(scope.mask_of(x), x), scope.floating(x)
        spatial_rank(x)
        affine = self._affine(scope, x)
        return functional.group_norm(x, x.shape[-1], *affine, epsilon=self.epsilon, mask=kept)


class RMSNorm(_Scaled):
    """Divides by the root mean square along the last axis, then applies `scale`."""

    epsilon: float = 1e-5

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        x = scope.floating(x)
        return functional.rms_norm(x, self._scale(scope, x), epsilon=self.epsilon)


def _refuse_width(layer: Layer, option: str) -> None:
    """PyTorch's norms take the number of features where ours take a fraction."""
    value = getattr(layer, option)
    sizes = value if isinstance(value, tuple | list) else [value]
    if all(checks.is_integer(size) and size > 0 for size in sizes):
        raise ArgumentError(
            f"{type(layer).__name__}'s {option} must be a float, but is {value!r}. If that is the "
            "number of features, as in PyTorch, leave it out: the layer takes it from its input."
        )
