"""Layers that drop values at random in training. In inference they add nothing to the graph."""

from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope


class _Dropout(Layer):
    rate: float

    keeps_positions = True

    def __post_init__(self) -> None:
        checks.number(self, "rate", 0, 1)

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        if not scope.training or self.rate == 0:
            return x
        return self._drop(scope.key(), scope.floating(x))

    def _drop(self, key: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError


class Dropout(_Dropout):
    """Zeroes each element with probability `rate`, and scales the rest to keep the mean.

    >>> model = nn.Input("x") >> nn.Dropout(0.5)
    >>> x = np.ones((1, 3))
    >>> model.predict(model.init(x), x).tolist()
    [[1.0, 1.0, 1.0]]
    """

    def _drop(self, key: Tensor, x: Tensor) -> Tensor:
        return functional.dropout(key, x, self.rate)


class SpatialDropout(_Dropout):
    """Dropout of whole channels of each example, for `(batch, *space, channels)`."""

    def _drop(self, key: Tensor, x: Tensor) -> Tensor:
        return functional.dropout(key, x, self.rate, whole_channels=True)


class AlphaDropout(_Dropout):
    """Dropout for SELU networks, which keeps a mean of zero and a variance of one."""

    def _drop(self, key: Tensor, x: Tensor) -> Tensor:
        return functional.alpha_dropout(key, x, self.rate)


class FeatureAlphaDropout(_Dropout):
    """Alpha dropout of whole channels of each example, for `(batch, *space, channels)`."""

    def _drop(self, key: Tensor, x: Tensor) -> Tensor:
        return functional.alpha_dropout(key, x, self.rate, whole_channels=True)
