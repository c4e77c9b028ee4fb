"""L-BFGS, which learns a function's curvature from its last few steps."""

import math
from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple, NoReturn, TypeAlias

from ranvier import ops, transforms
from ranvier.core import dtypes, tree
from ranvier.core.arguments import finite, require_function, whole_number
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.ops.raveling import ravel
from ranvier.optim import line_search
from ranvier.optim.leaves import map_leaves, wide_leaves
from ranvier.optim.line_search import Trial, choose
from ranvier.optim.schedules import Schedule, ScheduleLike, as_schedule
from ranvier.optim.settings import TUNABLE, Number, factory, run_time
from ranvier.optim.transform import Context, State, Transform, apply_updates, new_count

Objective: TypeAlias = Callable[[Tree], Tensor]

NEEDS_FULL_PRECISION = (
    "lbfgs compares nearby losses, which half precision rounds together. Use float32 or float64 "
    "weights with no mixed_precision, or an optimizer such as optim.adam."
)


class Minimum(NamedTuple):
    """Where `minimize` stopped."""

    params: Tree
    value: Tensor
    #: The size of the gradient's largest element.
    slope: Tensor
    steps: Tensor
    converged: Tensor


class Lbfgs(Transform):
    schedule: Schedule = field(metadata=TUNABLE)
    memory_size: int
    scale_init_precond: bool
    max_linesearch_steps: int

    def init(self, params: Tree) -> State:
        if any(dtypes.is_half(ops.asarray(leaf).dtype) for leaf in tree.leaves(params)):
            raise ArgumentError(NEEDS_FULL_PRECISION)
        point = ravel(wide_leaves(params))[0]
        rows = ops.zeros((self.memory_size, point.size), point.dtype)
        memory = {
            "count": new_count(),
            # The last steps, oldest first, how each changed the gradient, and 1 over their
            # product, which is 0 for a place that holds nothing.
            "pairs": (rows, rows, ops.zeros(self.memory_size, dtypes.float64)),
            "reached": (point, run_time(math.nan), ops.zeros_like(point)),
        }
        return self.retune({"memory": memory, "rate_factor": run_time(1.0)})

    def update(
        self,
        grads: Tree,
        state: State,
        params: Tree = None,
        *,
        weight: Number = 1.0,
        value: Number | None = None,
        grad: Tree = None,
        value_fn: Objective | None = None,
    ) -> tuple[Tree, State]:
        if value_fn is None or params is None:
            raise ArgumentError(
                "lbfgs searches along a line, so it needs the function: call update(grads, state, "
                "params, value=loss, value_fn=fn), or optimizer.minimize(fn, params)."
            )
        require_function("value_fn", value_fn, "params")
        value = value_fn(params) if value is None else value
        return self.searched(
            grads if grad is None else grad, self.retune(state), params, value, value_fn
        )

    def minimize(
        self, fn: Objective, params: Tree, *, steps: int = 1000, tolerance: float = 1e-5
    ) -> Minimum:
        """Update, in one compiled loop, until no element of the gradient exceeds `tolerance`.

        It also stops after `steps` updates, or when it can go no lower.
        """
        require_function("fn", fn, "params")
        evaluate = value_and_grad_from_state(fn)

        def run(params: Tree, state: State, steps: Tensor, tolerance: Tensor) -> Minimum:
            def goes_on(carry: Any) -> Tensor:
                _, state, _, grads, stalls = carry
                # After one stall it forgets its pairs, and tries straight downhill.
                is_able = (stalls < 2) & (state["memory"]["count"] < steps)
                return is_able & (_largest(grads) > tolerance)  # type: ignore[no-any-return]

            def step(carry: Any) -> Any:
                params, state, value, grads, stalls = carry
                updates, state = self.searched(grads, state, params, value, fn)
                moved = apply_updates(params, updates)
                stalls = ops.where(ops.all(ravel(moved)[0] == ravel(params)[0]), stalls + 1, 0)
                return moved, state, *evaluate(moved, state=state), stalls

            start = params, state, *transforms.value_and_grad(fn)(params), 0
            params, state, value, grads, _ = transforms.while_loop(goes_on, step, start)
            slope = _largest(grads)
            converged = (slope <= tolerance) & ops.isfinite(value)
            return Minimum(params, value, slope, state["memory"]["count"], converged)

        params = tree.map(ops.asarray, params)
        limits = whole_number("count of steps", steps, least=0), finite("tolerance", tolerance, 0)
        found: Minimum = transforms.jit(run)(params, self.init(params), *limits)
        return found

    def searched(
        self, grads: Tree, state: State, params: Tree, value: Number, value_fn: Objective
    ) -> tuple[Tree, State]:
        """As `advance`, given the function and its `value` at `params`."""
        bound, memory = self._bound(state["settings"]), state["memory"]
        params = tree.map(ops.asarray, params)
        point, unravel = ravel(wide_leaves(params))
        gradient = ravel(
            map_leaves(lambda x, g: ops.astype(g, x.dtype), wide_leaves(params), wide_leaves(grads))
        )[0]
        if memory["reached"][0].spec != point.spec:
            raise ShapeError("This state is for other parameters. Call init with these.")
        direction = -self._times_inverse_hessian(gradient, *memory["pairs"])

        def step_of(length: Tensor) -> Tensor:
            return ops.astype(length, point.dtype) * direction

        def evaluate(length: Tensor) -> tuple[Trial, Tensor]:
            moved = apply_updates(params, unravel(step_of(length)))
            value, grads = transforms.value_and_grad(value_fn)(moved)
            found = ravel(wide_leaves(grads))[0]
            return Trial(length, run_time(value), _dot(found, direction)), found

        start = Trial(run_time(0.0), run_time(value), _dot(gradient, direction))
        first = bound._rate(memory) * state["rate_factor"]
        end, after = line_search.search(evaluate, start, gradient, first, self.max_linesearch_steps)
        updates = unravel(step_of(end.length))
        reached = ravel(wide_leaves(apply_updates(params, updates)))[0]
        memory = {
            "count": memory["count"] + 1,
            # Both gradients are of one function, so a new batch at each step spoils no pair.
            "pairs": _remembered(memory["pairs"], reached - point, after - gradient),
            "reached": (reached, end.value, after),
        }
        return updates, state | {"memory": memory, "scheduled_rate": bound._rate(memory)}

    def _times_inverse_hessian(
        self, gradient: Tensor, steps: Tensor, changes: Tensor, inverses: Tensor
    ) -> Tensor:
        """Nocedal's two loops (1980)."""

        def back(q: Tensor, pair: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
            step, change, inverse = pair
            share = inverse * _dot(step, q)
            return q - ops.astype(share, q.dtype) * change, share

        def forth(r: Tensor, pair: tuple[Tensor, ...]) -> tuple[Tensor, None]:
            step, change, inverse, share = pair
            return r + ops.astype(share - inverse * _dot(change, r), r.dtype) * step, None

        q, shares = transforms.scan(back, gradient, (steps, changes, inverses), reverse=True)
        if self.scale_init_precond:
            cautious = 1 / ops.maximum(ops.sqrt(_dot(gradient, gradient)), 1)
            learnt = 1 / (inverses[-1] * _dot(changes[-1], changes[-1]))
            q = q * ops.astype(ops.where(inverses[-1] > 0, learnt, cautious), q.dtype)
        product: Tensor = transforms.scan(forth, q, (steps, changes, inverses, shares))[0]
        return product

    def _rate(self, memory: Tree) -> Tensor:
        self._expect(memory, "count", "pairs")
        return self.schedule._at(memory["count"])

    def _init(self, params: Tree) -> NoReturn:
        raise _must_be_whole()

    def _update(self, grads: Tree, memory: Tree, context: Context) -> NoReturn:
        raise _must_be_whole()


def _must_be_whole() -> ArgumentError:
    return ArgumentError(
        "lbfgs must be the whole optimizer, since its line search needs the loss's own gradient. "
        "Put penalties in the loss, and hold parameters still with weights.freeze."
    )


def _remembered(pairs: Tree, step: Tensor, change: Tensor) -> Tree:
    """`pairs` with a new one, unless that curves downward. If there was no step, they misled."""
    inverse = 1 / _dot(step, change)
    news = step, change, inverse
    added = tuple(ops.concat([old[1:], new[None]]) for old, new in zip(pairs, news, strict=True))
    steps, changes, inverses = choose((inverse > 0) & ops.isfinite(inverse), added, tuple(pairs))
    return steps, changes, ops.where(ops.any(step != 0), inverses, 0)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return ops.sum(ops.astype(a, dtypes.float64) * ops.astype(b, dtypes.float64))


def _largest(grads: Tree) -> Tensor:
    return ops.max(ops.pad(abs(ravel(grads)[0]), ((0, 1),)))


@factory
def lbfgs(
    learning_rate: ScheduleLike | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    *,
    max_linesearch_steps: int = 20,
) -> Lbfgs:
    """L-BFGS with a line search, for smooth functions that are the same at every step.

    `minimize(fn, params, steps=1000, tolerance=1e-5)` runs it to the end, and gives `params`,
    `value`, `slope`, `steps` and `converged`. To step it yourself, call `update(grads, state,
    params, value=value, value_fn=fn)`. A trainer does that for each batch, so give it one batch of
    all the data. `learning_rate` is the first length that each search tries, 1 by default.

    >>> found = optim.lbfgs().minimize(lambda x: rv.sum(rv.cosh(x - 3)), rv.zeros(2))
    >>> bool(found.converged), [round(x, 3) for x in found.params.tolist()]
    (True, [3.0, 3.0])
    """
    return Lbfgs(
        as_schedule("learning_rate", 1.0 if learning_rate is None else learning_rate, 0),
        whole_number("memory_size", memory_size, least=1),
        bool(scale_init_precond),
        whole_number("max_linesearch_steps", max_linesearch_steps, least=1),
    )


def value_and_grad_from_state(value_fn: Objective) -> Callable[..., tuple[Tensor, Tree]]:
    """As `rv.value_and_grad`, but called as `(params, state=state)` with a state of `lbfgs`.

    If the last line search ended at `params`, it gives what that found, and so saves a call.

    >>> optimizer, x = optim.lbfgs(), rv.asarray(3.0)
    >>> value, grad = optim.value_and_grad_from_state(rv.square)(x, state=optimizer.init(x))
    >>> value.item(), grad.item()
    (9.0, 6.0)
    """
    require_function("value_fn", value_fn, "params")

    def evaluate(params: Tree, *, state: State) -> tuple[Tensor, Tree]:
        memory = state.get("memory") if isinstance(state, dict) else None
        if not isinstance(memory, dict) or "reached" not in memory:
            raise ArgumentError("state= must be a state of optim.lbfgs, from its init or update.")
        reached, value, gradient = memory["reached"]
        params = tree.map(ops.asarray, params)
        point, unravel = ravel(params)
        dtype = transforms.eval_shape(value_fn, params).dtype
        pair: tuple[Tensor, Tree] = transforms.cond(
            ops.isfinite(value) & ops.all(point == reached),
            lambda: (ops.astype(value, dtype), unravel(gradient)),
            lambda: transforms.value_and_grad(value_fn)(params),
        )
        return pair

    return evaluate
