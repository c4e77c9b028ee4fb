"""What a gradient transform is, and what its state holds."""

import contextlib
import dataclasses
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ranvier import ops
from ranvier.core import dtypes, habits, tracing, tree
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.structure import Path
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.optim import remainders
from ranvier.optim.leaves import map_leaves, wide_leaves
from ranvier.optim.settings import Number, Settings, number, run_time

State: TypeAlias = dict[str, Any]

MaskLike: TypeAlias = Tree | Callable[[Tree], Tree]


class Context(NamedTuple):
    """What one update knows beside its gradients."""

    params: Tree
    weight: Tensor
    rate_factor: Tensor
    #: The row count of each table, if they are known. An update may get only some of the rows.
    tables: Mapping[Path, int] | None = None
    #: Inside `lazy`, which rows of each table are to move.
    used_rows: Mapping[Path, Tensor] | None = None

    def on_used_rows(self, updates: Tree) -> Tree:
        """`updates`, with nothing for the rows that are not to move. Adding -0 changes no bit."""
        if not (used := self.used_rows):
            return updates
        paths, leaves, structure = tree.flatten_with_paths(updates)
        return structure.unflatten(
            ops.where(used[path], leaf, -0.0) if path in used else leaf
            for path, leaf in zip(paths, leaves, strict=True)
        )

    def require_params(self, purpose: str) -> Tree:
        """The parameters, which `purpose` cannot do without."""
        if self.params is None:
            raise ArgumentError(
                f"{purpose} needs the parameters: call update(grads, state, params)."
            )
        return self.params


@habits.with_attribute_advice
class Transform(Settings, ABC):
    """A rule that turns gradients into updates. Every optimizer is one.

    It is a frozen value: equal settings compare and hash equal. Its state is a plain tree of
    tensors. Half-precision parameters get float32 moments. If it has a learning rate, their updates
    are in their own dtype, and the state keeps what that rounds away for the next. To write your
    own, use `GradientTransformation`.

    >>> optimizer = optim.sgd(0.5)
    >>> params = {"w": rv.asarray([1.0, 2.0])}
    >>> updates, state = optimizer.update({"w": rv.ones(2)}, optimizer.init(params), params)
    >>> optim.apply_updates(params, updates)["w"].tolist()
    [0.5, 1.5]
    """

    # Whether a row's update owes nothing to the other rows that have a zero gradient, and whether
    # such a row gets a zero update and keeps its memory.
    _keeps_rows_apart = False
    _rests_at_zero = False

    def init(self, params: Tree) -> State:
        """The state before the first update of `params`."""
        settings = self._numbers()
        bound = self._bound(settings)
        memory = bound._init(wide_leaves(params))
        state = {"memory": memory, "rate_factor": run_time(1.0)}
        state |= {"settings": settings, "scheduled_rate": bound._rate(memory)}
        # Without a rate, the results may be gradients on their way to another transform.
        return state if state["scheduled_rate"] is None else state | remainders.tracked(params)

    def update(
        self, grads: Tree, state: State, params: Tree = None, *, weight: Number = 1.0
    ) -> tuple[Tree, State]:
        """`(updates, new_state)` for `grads`. Only `MultiSteps` reads `weight`."""
        updates, state = self.advance(grads, self.retune(state), params, weight)
        if remainders.ENTRY not in state:
            return updates, state
        updates, halves = remainders.rounded_updates(updates, state[remainders.ENTRY], params)
        return updates, state | {remainders.ENTRY: halves}

    def advance(
        self,
        grads: Tree,
        state: State,
        params: Tree = None,
        weight: Number = 1.0,
        tables: Mapping[Path, int] | None = None,
    ) -> tuple[Tree, State]:
        """As `update`, but with the rates and limits in `state`, whatever this object's are.

        So one trace of it serves every optimizer with an equal `structure()`.

        :meta private:
        """
        bound = self._bound(_checked(state)["settings"])
        context = Context(wide_leaves(params), run_time(weight), state["rate_factor"], tables)
        updates, memory = bound._update(wide_leaves(grads), state["memory"], context)
        return updates, state | {"memory": memory, "scheduled_rate": bound._rate(memory)}

    def retune(self, state: State) -> State:
        """`state`, with this optimizer's rates and limits. Moments and counts are kept.

        :meta private:
        """
        settings = self._numbers()
        rate = self._bound(settings)._rate(_checked(state)["memory"])
        return state | {"settings": settings, "scheduled_rate": rate}

    def can_skip_rows(self, table: Path, params: Tree, is_lazy: bool = False) -> bool:
        """Whether the rows of `table` that have a zero gradient may be left out of an update.

        :meta private:
        """
        return self._keeps_rows_apart and (self._rests_at_zero or is_lazy)

    # A subclass defines the methods below. They run on a copy whose tunable numbers are tensors.

    def _init(self, params: Tree) -> Tree:
        """What this transform remembers between updates."""
        return ()

    @abstractmethod
    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        """The updates and the new memory."""

    def _rate(self, memory: Tree) -> Tensor | None:
        """The next update's learning rate before `rate_factor`, if this transform has one."""
        return None

    def _expect(self, memory: Tree, *names: str) -> None:
        """Raise unless `memory` has these entries, as it does if this transform made it."""
        if not (isinstance(memory, dict) and memory.keys() >= set(names)):
            raise self._foreign_state()

    def _foreign_state(self) -> ShapeError:
        return ShapeError(f"This state is from another optimizer than {self!r}. Call its init.")


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class GradientTransformation(Transform):
    """Your own transform, from `init(params)` and `update(grads, state, params)` functions.

    >>> signs = optim.GradientTransformation(
    ...     lambda params: (), lambda grads, state, params: (rv.tree.map(rv.sign, grads), state)
    ... )
    >>> optimizer = optim.chain(signs, optim.sgd(0.5))
    >>> grads = rv.asarray([-3.0, 8.0])
    >>> optimizer.update(grads, optimizer.init(grads))[0].tolist()
    [0.5, -0.5]
    """

    init_fn: Callable[[Tree], Tree]
    update_fn: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]

    def __init__(
        self, init: Callable[[Tree], Tree], update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]
    ) -> None:
        if not (callable(init) and callable(update)):
            raise DTypeError("GradientTransformation takes two functions: init and update.")
        vars(self).update(init_fn=init, update_fn=update)
        self._made_by(GradientTransformation, init, update)

    def _init(self, params: Tree) -> Tree:
        with _explaining_optax(self.init_fn):
            return self.init_fn(params)

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        with _explaining_optax(self.update_fn):
            return self.update_fn(grads, memory, context.params)


@contextlib.contextmanager
def _explaining_optax(function: object) -> Generator[None, None, None]:
    """Those of Optax's transforms that only use operators work here. The rest fail obscurely."""
    try:
        yield
    except Exception as error:
        if not (getattr(function, "__module__", None) or "").startswith("optax."):
            raise
        raise DTypeError(
            "This optimizer is Optax's, and JAX cannot compute with Ranvier's tensors. "
            "Use ranvier.optim, which has the same names and arguments: optim.adam(1e-3) for "
            "optax.adam(1e-3)."
        ) from error


def as_transform(optimizer: Any) -> Transform:
    """`optimizer` as a `Transform`, if it is any object with `init` and `update`."""
    if isinstance(optimizer, Transform):
        return optimizer
    if hasattr(optimizer, "init") and hasattr(optimizer, "update"):
        return GradientTransformation(optimizer.init, optimizer.update)
    hint = " Call it, with its settings." if callable(optimizer) else ""
    raise DTypeError(
        f"Expected an optimizer or transform such as optim.adam(1e-3), but got {optimizer!r}.{hint}"
    )


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`, leaf by leaf, in each parameter's own dtype.

    An optimizer's updates of half-precision parameters lose nothing here. Finer ones would, and get
    a warning.

    >>> optim.apply_updates({"w": rv.ones(2)}, {"w": rv.ones(2)})["w"].tolist()
    [2.0, 2.0]
    """
    return map_leaves(_applied, tree.map(ops.asarray, params), tree.map(ops.asarray, updates))


def _applied(param: Tensor, update: Tensor) -> Tensor:
    moved = param + update
    if dtypes.is_half(param.dtype) and moved.dtype != param.dtype:
        message = (
            f"{param.dtype} parameters round away the small ones of these {update.dtype} updates, "
            "and may stop learning. An optimizer keeps those for later if its state is from "
            f"init(params) with the {param.dtype} parameters and it has a learning rate, as a "
            "chain that ends in optim.scale_by_learning_rate(rate) does. Or keep float32 "
            "parameters, with model.mixed_precision."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=tracing.user_level())
    return ops.astype(moved, param.dtype)


def learning_rate(state: State) -> Tensor | None:
    """The float64 rate of the next update, or None if the optimizer has no learning rate.

    >>> optim.learning_rate(optim.adam(1e-3).init(rv.zeros(2))).item()
    0.001
    """
    rate: Tensor | None = _checked(state)["scheduled_rate"]
    return None if rate is None else rate * state["rate_factor"]


def scale_learning_rate(state: State, factor: Number) -> State:
    """`state` with every later learning rate times `factor`. Nothing compiles again.

    >>> state = optim.scale_learning_rate(optim.sgd(1.0).init(rv.zeros(2)), 0.25)
    >>> optim.learning_rate(state).item()
    0.25
    """
    _scheduled_rate(state)
    return state | {"rate_factor": state["rate_factor"] * run_time(number("factor", factor, 0))}


def set_learning_rate(state: State, rate: Number) -> State:
    """`state` with the next learning rate at `rate`. A schedule goes on in proportion from there.

    >>> state = optim.set_learning_rate(optim.sgd(1.0).init(rv.zeros(2)), 0.5)
    >>> optim.learning_rate(state).item()
    0.5
    """
    scheduled = _scheduled_rate(state)
    if scheduled == 0:
        raise ArgumentError(
            "The scheduled rate is 0 here, and no factor can change that. Go on with an optimizer "
            "that has the rate you want."
        )
    return state | {"rate_factor": run_time(number("rate", rate, 0)) / scheduled}


def new_count() -> Tensor:
    """A count of updates, at 0."""
    return ops.zeros((), dtype=dtypes.int64)


def _checked(state: Any) -> State:
    if not (isinstance(state, dict) and {"memory", "rate_factor"} <= state.keys()):
        raise DTypeError(
            "This is not an optimizer's state. Pass what init or update returned; the order is "
            "update(grads, state, params)."
        )
    return state


def _scheduled_rate(state: State) -> Tensor:
    rate: Tensor | None = _checked(state)["scheduled_rate"]
    if rate is None:
        raise ArgumentError(
            "This optimizer has no learning rate to change. End its chain with "
            "optim.scale_by_learning_rate(rate)."
        )
    return rate
