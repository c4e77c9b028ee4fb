"""The `Metric` protocol, and a function as a metric."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from ranvier import ops, transforms
from ranvier.core import dtypes, tree
from ranvier.core.errors import ShapeError
from ranvier.core.frozen import Frozen
from ranvier.core.primitives import provided
from ranvier.core.ragged import is_padded
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn.layer import snake_case
from ranvier.nn.losses import masked
from ranvier.nn.losses.means import mean_and_weight
from ranvier.nn.losses.pooled import formula_of
from ranvier.nn.losses.selection import built_in_name
from ranvier.nn.sample_weights import examples_shape, one_by_one, spread_weights, zero_where_absent
from ranvier.nn.sequences import by_step
from ranvier.nn.targets import for_users, matched, takes_weights, targets_first

Mode: TypeAlias = Literal["min", "max"] | None

_NO_FORMULA = (
    "The metric {!r} is no formula of sums, means or extremes over the examples, so its figure "
    "cannot be gathered from several batches. Use a built-in metric, such as 'r2' or 'auc', return "
    "a value for each example, subclass nn.Metric, or measure all the examples in one batch."
)


class Metric(ABC):
    """A figure that is gathered over batches: subclass it with `init`, `update` and `result`.

    The state is a tree of tensors. A scalar from `init` may grow to any shape or wider dtype in the
    first `update`. `update` is compiled, and gets `sample_weight=` only if the batch has weights.
    Without that argument, it is not shown the examples of weight 0 and counts the others alike.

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

    @property
    def is_built_in(self) -> bool:
        """Whether it runs no code of a user's.

        :meta private:
        """
        return False

    def on_logits(self, head: Callable[..., Tensor]) -> "Metric | None":
        """This metric for the input of the activation `head`, if that form is more exact.

        :meta private:
        """
        return None

    def after_batch(self, state: Tree, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tree:
        """`update` as a loop calls it, with the arguments that a user's code needs.

        :meta private:
        """
        update = self._update_of(state)
        operands = for_users(update, y_true, y_pred, sample_weight)
        true, pred, weights = operands
        if weights is None or takes_weights(update):
            return operands.passed_to(update)
        return self._without_weights(_grown(state, update(true, pred)), true, pred, weights)

    def under_mask(self, y_true: Any, y_pred: Any, weights: masked.MaskedWeights) -> Any:
        """The predictions and the sample weights for an output that has a mask.

        :meta private:
        """
        if self.is_built_in:
            return masked.for_built_in(y_pred, weights)
        if takes_weights(self.update):
            return y_pred, masked.by_position(weights)
        name = f"the metric {self.name!r}"
        y_pred, counted = masked.for_pooling(self._users_code(), name, y_true, y_pred, weights)
        return y_pred, masked.rows_of(counted)

    def unpadded(self, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """The three with no `Padded` among them.

        :meta private:
        """
        if self.is_built_in or not any(map(is_padded, (y_true, y_pred))):
            return by_step(y_true, y_pred, sample_weight, self.is_built_in)
        true, pred, weights = masked.unpadded_for(self._users_code(), y_true, y_pred, sample_weight)
        if isinstance(weights, masked.MaskedWeights):
            pred, weights = self.under_mask(true, pred, weights)
        return true, pred, weights

    def init_for(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tree:
        """`init()`, in the shapes and dtypes that it has after updates with batches like this.

        :meta private:
        """
        first = transforms.eval_shape(
            lambda *batch: self.after_batch(self.init(), *batch), y_true, y_pred
        )
        return _grown(self.init(), first)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        """The figure of one batch."""
        y_true = matched(y_true, y_pred, sample_weight)
        return self.result(self.after_batch(self.init(), y_true, y_pred, sample_weight))

    def _users_code(self) -> Callable[..., Tree]:
        return self._update_of(self.init())

    def _update_of(self, state: Tree) -> Callable[..., Tree]:
        return targets_first(functools.partial(self.update, state))

    def _without_weights(self, state: Tree, true: Tree, pred: Tree, weights: Tensor) -> Tree:
        """The state after a batch. One that has absent examples is shown an example at a time."""
        present = ops.reshape(weights != 0, (-1,))
        singles = one_by_one((true, pred), examples_shape(weights))

        def one(state: Tree, example: Tree) -> tuple[Tree, None]:
            is_present, operands = example
            after = _grown(self._update_of(state)(*operands), state)
            return tree.map(functools.partial(ops.where, is_present), after, state), None

        def shapes(*batch: Tree) -> Tree:
            first = transforms.eval_shape(lambda *each: self._update_of(self.init())(*each), *batch)
            return tree.map(lambda spec: spec.shape, first)

        single = tree.map(lambda x: x.spec.with_shape(x.shape[1:]), singles)
        if shapes(*single) != shapes(true, pred):
            raise ShapeError(
                f"The state of the metric {self.name!r} has an axis that the sample weights cover, "
                "so those of weight 0 cannot be left out. Give its update a sample_weight argument."
            )
        return transforms.cond(
            ops.all(present),
            lambda state: _grown(self._update_of(state)(true, pred), state),
            lambda state: transforms.scan(one, state, (present, singles))[0],
            state,
        )


def _grown(state: Tree, like: Tree) -> Tree:
    """`state` in the shapes and dtypes of the tensors or specs in `like`."""

    def grown(start: Any, model: Any) -> Tensor:
        spec = model if isinstance(model, Spec) else ops.asarray(model).spec
        return ops.broadcast_to(ops.asarray(start, dtype=spec.dtype), spec.shape)

    return tree.map(grown, state, like)


class BuiltIn(Metric):
    """A metric whose `update` fits and checks its own arguments, through `nn.targets`."""

    name: str

    @property
    def is_built_in(self) -> bool:
        return True

    def after_batch(self, state: Tree, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tree:
        return self.update(state, y_true, y_pred, sample_weight)


class WeightedMean(BuiltIn):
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
    """A function's value on all batches together.

    One that is no mean keeps the totals that it is a formula of, and its figure so far.
    """

    function: Callable[..., Any]
    name: str
    mode: Mode
    wants_probabilities: bool

    @property
    def is_built_in(self) -> bool:
        return built_in_name(self.function) is not None

    def under_mask(self, y_true: Any, y_pred: Any, weights: masked.MaskedWeights) -> Any:
        if self.is_built_in:
            return super().under_mask(y_true, y_pred, weights)
        return masked.for_function(self._users_code(), y_true, y_pred, weights)

    def init_for(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tree:
        first = transforms.eval_shape(
            lambda *batch: self.update(self.init(), *batch), y_true, y_pred, sample_weight
        )
        return tree.map(lambda spec: ops.zeros(spec.shape, spec.dtype), first)

    def update(self, state: Tree, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tree:
        given, sample_weight = sample_weight, masked.rows_of(sample_weight)
        if self.is_built_in or self._is_mean(y_true, y_pred, sample_weight):
            return super().update(state, y_true, y_pred, given)
        function, any_yet = self._users_code(), state["weight"] != 0
        formula = formula_of(function, y_true, y_pred, sample_weight)
        # A function that is given the weights may make other totals than it does without them.
        is_weighing = ops.asarray(sample_weight is not None and takes_weights(function))
        if formula is None:
            figure, weight = mean_and_weight(function, y_true, y_pred, sample_weight)
            totals, can_go_on = ops.zeros(0, dtypes.float64), ops.asarray(False)
        else:
            figure, totals = formula.apply(state.get("totals"), any_yet)
            weight = ops.sum(formula.weights)
            can_go_on = is_weighing == state.get("is_weighing", is_weighing)
        figure = provided(~any_yet | can_go_on, figure, _NO_FORMULA.format(self.name))
        spoilt = state.get("spoilt", 0) + _nan_if_predicted(y_pred, sample_weight)
        return {
            "figure": ops.astype(figure, dtypes.float64) + spoilt,
            "is_weighing": is_weighing,
            "spoilt": spoilt,
            "totals": totals,
            "weight": state["weight"] + weight,
        }

    def result(self, state: Tree) -> Tensor:
        if "figure" not in state:
            return super().result(state)
        return ops.where(state["weight"] == 0, float("nan"), state["figure"])

    def _users_code(self) -> Callable[..., Tree]:
        return targets_first(self.function)

    def _is_mean(self, y_true: Any, y_pred: Any, sample_weight: Any) -> bool:
        """Whether the function gives a value for each row, or the mean of such values."""
        function = self._users_code()
        if (formula := formula_of(function, y_true, y_pred, None)) is not None:
            return formula.is_mean
        if sample_weight is not None and takes_weights(function):
            return False
        operands = for_users(function, y_true, y_pred, None)[:2]
        result = transforms.eval_shape(lambda *each: function(*each), *operands)
        return not isinstance(result, Spec) or bool(result.shape)  # The mean refuses non-tensors.

    def _sums(self, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Tensor, Tensor]:
        mean, weight = mean_and_weight(self.function, y_true, y_pred, sample_weight)
        total = ops.astype(mean, dtypes.float64) * weight
        return total + _nan_if_predicted(y_pred, masked.rows_of(sample_weight)), weight


def _nan_if_predicted(y_pred: Any, sample_weight: Any) -> Tensor:
    """A user's function may pick or threshold, which would make a class of a NaN."""
    return nan_if_any(
        sample_weight, *([y_pred] if isinstance(y_pred, list) else tree.leaves(y_pred))
    )


def nan_if_any(sample_weight: Any, *operands: Any) -> Tensor:
    """NaN if a present example has a NaN in these arrays, and else 0.

    It is added to sums of comparisons, which would otherwise take a NaN for some class.
    """
    found = ops.zeros((), dtype=dtypes.bool_)
    for values in map(ops.asarray, operands):
        if dtypes.is_floating(values.dtype):
            found = found | ops.any(zero_where_absent(ops.isnan(values), sample_weight))
    return ops.where(found, float("nan"), ops.zeros((), dtype=dtypes.float64))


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
