"""Transforms that smooth gradients over time."""

from typing import Any

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.arguments import finite
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.optim import moments
from ranvier.optim.leaves import map_leaves, scaled
from ranvier.optim.settings import factory, fraction
from ranvier.optim.transform import Context, Transform


class Trace(Transform):
    decay: float
    nesterov: bool
    accumulator_dtype: dtypes.DType | None

    _keeps_rows_apart = True

    def _init(self, params: Tree) -> Tree:
        return {"trace": moments.filled_like(params, dtype=self.accumulator_dtype)}

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        def push(grad: Tensor, old: Tensor) -> Tensor:
            return moments.first_moment(grad + ops.astype(old, grad.dtype) * self.decay)

        self._expect(memory, "trace")
        traces = map_leaves(push, grads, memory["trace"])
        updates = map_leaves(push, grads, traces) if self.nesterov else traces
        return updates, {"trace": moments.stored(traces, self.accumulator_dtype)}


class Ema(Transform):
    decay: float
    debias: bool
    accumulator_dtype: dtypes.DType | None

    _keeps_rows_apart = True

    def _init(self, params: Tree) -> Tree:
        means = moments.filled_like(params, dtype=self.accumulator_dtype)
        return {"ema": means, "mass": moments.new_mass()}

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        self._expect(memory, "ema")
        means = moments.mean_step(memory["ema"], tree.map(moments.first_moment, grads), self.decay)
        mass = moments.mass_step(memory["mass"], self.decay)
        updates = scaled(means, 1 / mass) if self.debias else means
        return updates, {"ema": moments.stored(means, self.accumulator_dtype), "mass": mass}


@factory
def trace(decay: float, nesterov: bool = False, accumulator_dtype: Any = None) -> Transform:
    """Momentum: `trace = gradient + decay * trace`. With `nesterov`, look one step ahead.

    >>> transform, grads = optim.trace(0.5, nesterov=True), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [4.5, -6.0]
    """
    decay = finite("decay", decay, least=0)
    kept = moments.storage_dtype("accumulator_dtype", accumulator_dtype, decay)
    return Trace(decay, bool(nesterov), kept)


@factory
def ema(decay: float, debias: bool = True, accumulator_dtype: Any = None) -> Transform:
    """The running mean `decay * mean + (1 - decay) * gradient`; `debias` undoes its start at 0.

    >>> smooth = optim.ema(0.5, debias=False)
    >>> smooth.update(rv.asarray(8.0), smooth.init(rv.asarray(0.0)))[0].item()
    4.0
    """
    decay = fraction("decay", decay)
    kept = moments.storage_dtype("accumulator_dtype", accumulator_dtype, decay)
    return Ema(decay, bool(debias), kept)
