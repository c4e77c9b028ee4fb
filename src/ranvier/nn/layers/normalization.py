"""Normalization layers. Channels are the last axis; scales start at one and biases at zero."""

from dataclasses import KW_ONLY

from ranvier.core.errors import ShapeError
from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional
from ranvier.nn.functional.shapes import channels, spatial_rank
from ranvier.nn.layer import Layer
from ranvier.nn.layers.preprocessing import Normalize as Normalize  # Older pickles look here.
from ranvier.nn.scope import Initializer, Scope


class _Scaled(Layer):
    _: KW_ONLY
    use_scale: bool = True
    scale_initializer: Initializer = "ones"

    full_precision = True

    def __post_init__(self) -> None:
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
    frozen, the layer uses its buffers in training too, and keeps them.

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
        checks.number(self, "momentum", 0, 1, ends="[]")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        x = scope.floating(x)
        if x.ndim < 2:
            raise ShapeError(f"Expected shape (batch, ..., channels), but got {x.shape}.")
        mean = scope.buffer("mean", x.shape[-1:], "zeros")
        variance = scope.buffer("variance", x.shape[-1:], "ones")
        # An empty batch has no statistics, and must not turn the buffers into NaN.
        if scope.training and x.size and not scope.is_frozen("mean"):
            old_mean, old_variance = mean, variance
            mean, variance = functional.batch_statistics(x)
            scope.update("mean", self.momentum * old_mean + (1 - self.momentum) * mean)
            scope.update("variance", self.momentum * old_variance + (1 - self.momentum) * variance)
        affine = self._affine(scope, x)
        return functional.batch_norm(x, mean, variance, *affine, epsilon=self.epsilon)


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
        x = scope.floating(x)
        return functional.group_norm(x, self.groups, *self._affine(scope, x), epsilon=self.epsilon)


class InstanceNorm(_Shifted):
    """Standardizes each channel of each example over space. It keeps no running statistics."""

    epsilon: float = 1e-5

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        x = scope.floating(x)
        spatial_rank(x)
        return functional.group_norm(x, x.shape[-1], *self._affine(scope, x), epsilon=self.epsilon)


class RMSNorm(_Scaled):
    """Divides by the root mean square along the last axis, then applies `scale`."""

    epsilon: float = 1e-5

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        x = scope.floating(x)
        return functional.rms_norm(x, self._scale(scope, x), epsilon=self.epsilon)
