"""The `Metric` protocol, and the mean of a function's values."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.frozen import Frozen
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn import losses
from ranvier.nn.layer import snake_case
from ranvier.nn.targets import spread_weights
from ranvier.transforms import eval_shape

Mode: TypeAlias = Literal["min", "max"] | None


class Metric(ABC):
    """A figure that is gathered over batches: subclass it with `init`, `update` and `result`.

    The state is a tree of tensors. A scalar from `init` may grow to any shape or wider dtype in the
    first `update`. `update` is compiled, and gets `sample_weight=` only if the batch has weights.

    >>> class WorstError(nn.Metric):
    ...     mode = "min"
    ...
    ...     def init(self):
    ...         return 0.0
    ...
    ...     def update(self, state, y_true, y_pred):
    ...         return rv.maximum(state, rv.max(abs(y_true - y_pred)))
    ...
    ...     def result(self, state):
    ...         return state
    >>> WorstError().name, WorstError()(rv.zeros(2), rv.asarray([1.0, -3.0])).item()
    ('worst_error', 3.0)
    """

    name: str
    """Its key in a loop's history. By default, the class's name in snake case."""
    mode: Mode = None
    """Whether "min" or "max" is best, for early stopping and the like."""
    wants_probabilities: bool = False
    """Whether a loop whose loss takes logits should apply sigmoid or softmax first."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not hasattr(cls, "name") and "name" not in cls.__annotations__:
            cls.name = snake_case(cls.__name__)

    @abstractmethod
    def init(self) -> Tree:
        """The state before any batch."""

    @abstractmethod
    def update(self, state: Tree, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tree:
        """The state after one more batch."""

    @abstractmethod
    def result(self, state: Tree) -> Tensor:
        """The scalar figure of all batches so far."""

    def init_for(self, y_true: Any, y_pred: Any) -> Tree:
        """`init()`, in the shapes and dtypes that it has after updates with batches like this.

        :meta private:
        """

        def grown(start: Any, spec: Spec) -> Tensor:
            return ops.broadcast_to(ops.asarray(start, dtype=spec.dtype), spec.shape)

        specs = eval_shape(lambda *batch: self.update(self.init(), *batch), y_true, y_pred)
        return tree.map(grown, self.init(), specs)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        """The figure of one batch."""
        weighting = {} if sample_weight is None else {"sample_weight": sample_weight}
        return self.result(self.update(self.init(), y_true, y_pred, **weighting))


class WeightedMean(Metric):
    """The mean of a value for each example."""

    name: str

    def init(self) -> Tree:
        return zero_sums("total", "weight")

    def update(self, state: Tree, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tree:
        total, weight = self._sums(y_true, y_pred, sample_weight)
        return {"total": state["total"] + total, "weight": state["weight"] + weight}

    def result(self, state: Tree) -> Tensor:
        return mean_or_nan(state["total"], state["weight"])

    @abstractmethod
    def _sums(self, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor]:
        """A batch's float64 sum of weighted values, and its sum of weights."""


class FunctionMean(WeightedMean, Frozen):
    function: Callable[..., Any]
    name: str
    mode: Mode
    wants_probabilities: bool

    def _sums(self, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor]:
        mean, weight = losses.mean_and_weight(self.function, y_true, y_pred, sample_weight)
        return ops.astype(mean, dtypes.float64) * weight, weight


def zero_sums(*names: str) -> dict[str, Tensor]:
    """Running sums. In float64, counts stay exact up to 9e15."""
    return {name: ops.zeros((), dtype=dtypes.float64) for name in names}


def weighted_sums(values: Tensor, sample_weight: Any) -> tuple[Tensor, Tensor]:
    """The sums for `WeightedMean`, from a value for each example."""
    wide = ops.astype(values, dtypes.float64)
    if sample_weight is None:
        return ops.sum(wide), ops.full((), values.size, dtype=dtypes.float64)
    weights = spread_weights(sample_weight, values.shape, dtypes.float64)
    return ops.sum(wide * weights), ops.sum(weights)


def by_column(values: Tensor, sample_weight: Any) -> tuple[Tensor, Tensor]:
    """`(..., columns)` values and the weight of each, both as `(examples, columns)`."""
    weights = spread_weights(sample_weight, values.shape, dtypes.float64)
    return as_rows(values), as_rows(weights)


def as_rows(values: Tensor) -> Tensor:
    """`(..., columns)` as `(examples, columns)`."""
    return ops.reshape(values, (-1, values.shape[-1]))


def mean_or_nan(total: Tensor, weight: Tensor) -> Tensor:
    """`total / weight`. The mean of nothing is NaN, so that it is never taken for a good score."""
    return total / ops.where(weight == 0, float("nan"), weight)
