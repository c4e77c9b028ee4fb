"""The estimator of quantities."""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from ranvier import nn, ops
from ranvier.core import dtypes
from ranvier.core.errors import DTypeError
from ranvier.core.tensor import Tensor
from ranvier.estimators.base import Estimator
from ranvier.estimators.inputs import as_our_errors
from ranvier.estimators.network import HEAD
from ranvier.nn.casting import cast_floats
from ranvier.nn.tabular.fields import mean_and_deviation

# Targets of these sizes leave float32 room for small kernels and for predictions far out.
_LEAST, _MOST = 1e-25, 1e25
# With a mean of this many deviations, float32 rounds a prediction by a 4,000th of one.
_FARTHEST_MEAN = 2**12


def root_mean_squared_error(y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
    """Beside the root, a penalty on the weights fades as the noise in the targets does."""
    squared = nn.losses.mean_squared_error(y_true, y_pred, sample_weight=sample_weight)
    return ops.sqrt(squared + 1e-6)  # At 0 the root has no slope.


def _quantities(y: Any) -> NDArray[np.float64]:
    with as_our_errors():
        # As floats, times would count in whatever unit they have, and NaT would be -2**63.
        if np.asarray(y).dtype.kind in "mM":
            raise DTypeError(
                "y holds dates or durations. Convert them to numbers in a unit of your choice, "
                "as with y / np.timedelta64(1, 'D')."
            )
        return np.asarray(check_array(y, dtype=np.float64, ensure_2d=False, input_name="y"))


def _fit_float32(mean: NDArray[np.float64], deviation: NDArray[np.float64]) -> bool:
    """Whether float32 has the range for such targets, and the digits to tell them apart."""
    size = np.where(deviation, deviation, np.abs(mean))
    in_range = (size == 0) | ((size >= _LEAST) & (size <= _MOST))
    return bool(np.all(in_range & (np.abs(mean) / _FARTHEST_MEAN <= size)))


class Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    """A network that predicts one quantity or several, from an array or a raw frame.

    It is `nn.Features`, a body, and a linear layer, trained with Adam on the root mean squared
    error of the scaled targets. The body is `depth` layers of `width`, or the block of layers
    `model`. After `fit`, `model_` and `weights_` are an ordinary model and its weights,
    which are float64 if float32 cannot hold the targets.

    >>> from ranvier.estimators import Regressor
    >>> x = np.linspace(0, 1, 200)[:, None]
    >>> Regressor().fit(x, 500 * x[:, 0]).score(x, 500 * x[:, 0]) > 0.99
    True
    """

    _PRIOR = 0.9

    def __init__(
        self,
        model: Any = None,
        *,
        width: int = 128,
        depth: int = 2,
        dropout: float = 0.0,
        epochs: int = 100,
        batch_size: int = 64,
        learning_rate: float = 0.01,
        weight_decay: float | str = "auto",
        early_stopping: bool | str = "auto",
        validation_fraction: float = 0.1,
        patience: int = 10,
        kinds: dict[str, str] | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.width = width
        self.depth = depth
        self.dropout = dropout
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.kinds = kinds
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train afresh on the rows of `X` and their targets `y`: `(rows,)` or `(rows, outputs)`."""
        columns, weights = self._read(X, y, sample_weight)
        given = _quantities(y)
        self._is_flat, targets = given.ndim == 1, given.reshape(len(given), -1)
        present = self._present(targets, weights)
        self._mean, self._deviation = np.transpose([*map(mean_and_deviation, targets[present].T)])
        scaled = np.zeros(targets.shape, np.float32)
        divisor = np.where(self._deviation, self._deviation, 1)  # A target may be constant.
        scaled[present] = (targets[present] - self._mean) / divisor
        head = nn.Dense(targets.shape[1], name=HEAD, kernel_initializer="zeros")
        trained = self._fit(columns, scaled, weights, head, root_mean_squared_error)
        kernel, bias = (np.asarray(trained.params[HEAD][name]) for name in ("kernel", "bias"))
        unscaled = {"kernel": kernel * self._deviation, "bias": self._unscaled(bias)}
        dtype = dtypes.float32 if _fit_float32(self._mean, self._deviation) else dtypes.float64
        last = {name: ops.asarray(value, dtype=dtype) for name, value in unscaled.items()}
        params, buffers = cast_floats(({**trained.params, HEAD: last}, trained.buffers), dtype)
        self._weights = dataclasses.replace(trained, params=params, buffers=buffers, dtype=dtype)
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """The targets of each row, with as many axes as `y` had."""
        targets = self._unscaled(self._outputs(X))
        return targets[:, 0] if self._is_flat else targets

    def _unscaled(self, outputs: NDArray[Any]) -> NDArray[np.float64]:
        targets: NDArray[np.float64] = outputs * self._deviation + self._mean
        return targets
