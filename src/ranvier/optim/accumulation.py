"""Gradient accumulation: several small batches that act as one big one."""

import functools
from dataclasses import dataclass, field

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.arguments import whole_number
from ranvier.core.errors import ArgumentError
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.optim import moments
from ranvier.optim.leaves import map_leaves, scaled
from ranvier.optim.schedules import Schedule, ScheduleLike, as_schedule
from ranvier.optim.settings import TUNABLE
from ranvier.optim.transform import Context, State, Transform, as_transform, new_count
from ranvier.transforms import cond

NOT_OUTERMOST = (
    "Outputs with sample weights, class weights, masks or steps of their own, and layers' losses "
    "for a batch, can be accumulated only if one MultiSteps is the whole optimizer. Put the rest "
    "inside it: MultiSteps(optim.chain(...), k)."
)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class MultiSteps(Transform):
    """Gather `every_k_schedule` gradients, then update once with `opt`. Updates are 0 in between.

    `opt` gets their mean, weighted by the `weight` of each call to `update`, or with
    `use_grad_mean=False` their plain sum. A trainer passes each batch's rows and sample weights, so
    batches of 3, 3 and 2 act as one of 8. Decay, clipping and schedules inside `opt` tick once.
    `every_k_schedule` is an integer, or a function of the number of updates that `opt` has made.

    >>> optimizer = optim.MultiSteps(optim.sgd(1.0), 2)
    >>> state = optimizer.init(rv.asarray(0.0))
    >>> first, state = optimizer.update(rv.asarray(1.0), state, weight=3)
    >>> second, state = optimizer.update(rv.asarray(5.0), state, weight=1)
    >>> first.item(), second.item()
    (0.0, -2.0)
    """

    opt: Transform = field(metadata=TUNABLE)
    every_k_schedule: Schedule = field(metadata=TUNABLE)
    use_grad_mean: bool

    def __init__(
        self, opt: Transform, every_k_schedule: ScheduleLike, use_grad_mean: bool = True
    ) -> None:
        if not callable(every_k_schedule):
            every_k_schedule = whole_number("every_k_schedule", every_k_schedule, least=1)
        every = as_schedule("every_k_schedule", every_k_schedule)
        vars(self).update(
            opt=as_transform(opt), every_k_schedule=every, use_grad_mean=bool(use_grad_mean)
        )
        self._made_by(MultiSteps, self.opt, every_k_schedule, use_grad_mean)

    def split_by_term(self, state: State, terms: int) -> State:
        """`state`, set to take a list of gradients and a vector of weights: one for each term.

        A loss of several outputs is a sum of means, each over weights of its own. To equal one
        large batch, each must be gathered apart.

        :meta private:
        """
        memory = state["memory"]
        self._expect(memory, "gathered")
        if not self.use_grad_mean or self.gathers_by_term(state):
            return state
        share = tree.map(lambda total: total / terms**2, memory["sum"])
        parts = {"sum": [share] * terms, "weight": ops.stack([memory["weight"] / terms] * terms)}
        return state | {"memory": memory | parts}

    def gathers_by_term(self, state: State) -> bool:
        """Whether `state` is from `split_by_term`.

        :meta private:
        """
        return bool(state["memory"]["weight"].ndim)

    def _init(self, params: Tree) -> Tree:
        return self._emptied(params, (), self.opt._init(params), new_count())

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        self._expect(memory, "gathered")
        if not self.use_grad_mean:
            context = context._replace(weight=ops.sum(context.weight))
        if context.weight.shape != memory["weight"].shape:
            raise ArgumentError(NOT_OUTERMOST)
        weighted = _scaled_by_term(grads, context.weight) if self.use_grad_mean else grads
        memory = memory | {
            "sum": map_leaves(ops.add, memory["sum"], weighted),
            "weight": memory["weight"] + context.weight,
            "gathered": memory["gathered"] + 1,
        }

        def emit(memory: Tree) -> tuple[Tree, Tree]:
            total, weight = memory["sum"], memory["weight"]
            if self.use_grad_mean:
                total = _scaled_by_term(total, 1 / ops.where(weight == 0, 1, weight))
            whole_batch = context._replace(weight=ops.sum(weight))
            updates, inner = self.opt._update(_joined(total, weight), memory["inner"], whole_batch)
            return updates, self._emptied(total, weight.shape, inner, memory["count"] + 1)

        def wait(memory: Tree) -> tuple[Tree, Tree]:
            return tree.map(ops.zeros_like, _joined(memory["sum"], memory["weight"])), memory

        due = memory["gathered"] >= self.every_k_schedule._at(memory["count"])
        result: tuple[Tree, Tree] = cond(due, emit, wait, memory)
        return result

    def _rate(self, memory: Tree) -> Tensor | None:
        self._expect(memory, "inner")
        return self.opt._rate(memory["inner"])

    @staticmethod
    def _emptied(like: Tree, terms: Shape, inner: Tree, count: Tensor) -> Tree:
        return {
            "sum": moments.filled_like(like),
            "weight": ops.zeros(terms, dtype=dtypes.float64),
            "gathered": new_count(),
            "count": count,
            "inner": inner,
        }


def gathered_without_update(state: State) -> int:
    """How many batches a `MultiSteps` in an optimizer's state has gathered, if it has yet to make
    its first update. Otherwise 0."""

    def is_waiting(node: Tree) -> bool:
        return _is_memory(node) and not node["count"]

    nodes = filter(is_waiting, tree.leaves(state, is_leaf=is_waiting))
    return max((int(node["gathered"]) for node in nodes), default=0)


def has_multi_steps(state: Tree) -> bool:
    """Whether an optimizer's state, or a part of one, has that of a `MultiSteps` in it."""
    return any(map(_is_memory, tree.leaves(state, is_leaf=_is_memory)))


def _is_memory(node: Tree) -> bool:
    return isinstance(node, dict) and node.keys() >= {"gathered", "count", "inner"}


def _scaled_by_term(values: Tree, factors: Tensor) -> Tree:
    if not factors.ndim:
        return scaled(values, factors)
    return [scaled(term, factor) for term, factor in zip(values, factors, strict=True)]


def _joined(values: Tree, weights: Tensor) -> Tree:
    return (
        functools.reduce(functools.partial(map_leaves, ops.add), values) if weights.ndim else values
    )
