"""Transforms that limit or reshape gradients by their size."""

from dataclasses import field

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.arguments import finite
from ranvier.core.structure import Path
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.ops.reductions import length
from ranvier.ops.transcendental import guarded_sqrt
from ranvier.optim.leaves import SharedScalar, map_leaves, scaled
from ranvier.optim.settings import TUNABLE, Number, factory, number, run_time
from ranvier.optim.transform import Context, Transform


class Clip(Transform):
    max_delta: Number = field(metadata=TUNABLE)

    _keeps_rows_apart = _rests_at_zero = True

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        limit = run_time(self.max_delta)
        low, high = SharedScalar(-limit), SharedScalar(limit)
        return tree.map(lambda grad: ops.clip(grad, low(grad), high(grad)), grads), memory


class ClipByGlobalNorm(Transform):
    max_norm: Number = field(metadata=TUNABLE)

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        norm = _norm(grads)
        within = norm <= self.max_norm
        factor = ops.where(within, 1, self.max_norm / ops.where(within, 1, norm))
        return scaled(grads, factor), memory

    def can_skip_rows(self, table: Path, params: Tree, is_lazy: bool = False) -> bool:
        # Fewer zeros reorder the norm's float64 sum. A float32 factor is too coarse to show that,
        # but for once in some hundred million steps.
        return is_lazy or all(leaf.dtype != dtypes.float64 for leaf in tree.leaves(params))


class ScaleByTrustRatio(Transform):
    min_norm: float
    trust_coefficient: float
    eps: float

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        def rescale(update: Tensor, param: Tensor) -> Tree:
            wanted, size = (ops.maximum(_norm(x), self.min_norm) for x in (param, update))
            unknown = (wanted == 0) | (size == 0)
            ratio = self.trust_coefficient * wanted / ops.where(unknown, 1, size + self.eps)
            return scaled(update, ops.where(unknown, 1, ratio))

        return map_leaves(rescale, grads, context.require_params("The trust ratio")), memory


class Centralize(Transform):
    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        def center(grad: Tensor) -> Tensor:
            inputs = tuple(range(grad.ndim - 1))
            return grad - ops.mean(grad, axis=inputs, keepdims=True) if inputs else grad

        return tree.map(center, grads), memory


def global_norm(values: Tree) -> Tensor:
    """The Euclidean norm of all leaves together, in float32 or wider. Its gradient at zero is 0.

    >>> optim.global_norm({"a": rv.asarray([3.0]), "b": rv.asarray(4.0)}).item()
    5.0
    """
    leaves = [ops.asarray(leaf) for leaf in tree.leaves(values)]
    is_double = any(leaf.dtype == dtypes.float64 for leaf in leaves)
    return ops.astype(_norm(leaves), dtypes.float64 if is_double else dtypes.float32)


def _norm(values: Tree) -> Tensor:
    leaves = [ops.asarray(leaf) for leaf in tree.leaves(values)]
    if any(leaf.dtype == dtypes.float64 for leaf in leaves):
        return length(ops.stack([length(x.flatten(), (0,)) for x in leaves]), (0,))
    # In float64 the square of a float32 neither overflows, just when clipping is needed, nor turns
    # subnormal.
    total = ops.zeros((), dtype=dtypes.float64)
    for leaf in leaves:
        wide = ops.astype(leaf, dtypes.float64)
        total = total + ops.sum(wide * wide)
    return guarded_sqrt(total)


@factory
def clip(max_delta: Number) -> Transform:
    """Hold each element between `-max_delta` and `max_delta`.

    >>> limit = optim.clip(1.0)
    >>> grads = rv.asarray([0.5, -4.0])
    >>> limit.update(grads, limit.init(grads))[0].tolist()
    [0.5, -1.0]
    """
    return Clip(number("max_delta", max_delta, least=0))


@factory
def clip_by_global_norm(max_norm: Number) -> Transform:
    """Scale all gradients down together wherever their `global_norm` is above `max_norm`.

    >>> limit = optim.clip_by_global_norm(2.5)
    >>> grads = rv.asarray([3.0, 4.0])
    >>> limit.update(grads, limit.init(grads))[0].tolist()
    [1.5, 2.0]
    """
    return ClipByGlobalNorm(number("max_norm", max_norm, least=0))


@factory
def scale_by_trust_ratio(
    min_norm: float = 0.0, trust_coefficient: float = 1.0, eps: float = 0.0
) -> Transform:
    """Scale each leaf by `trust_coefficient * |parameter| / (|update| + eps)`.

    Both norms are at least `min_norm`. Where either is 0, the update is left as it is.

    >>> transform, grads = optim.scale_by_trust_ratio(), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads), params=rv.ones(2))
    >>> [round(x, 3) for x in updates.tolist()]
    [0.849, -1.131]
    """
    return ScaleByTrustRatio(
        finite("min_norm", min_norm, least=0),
        finite("trust_coefficient", trust_coefficient),
        finite("eps", eps, least=0),
    )


@factory
def centralize() -> Transform:
    """Subtract from each kernel's gradient its mean over every axis but the last, the output's.

    Vectors are left alone. Optax keeps the first axis instead.

    >>> center = optim.centralize()
    >>> grads = rv.asarray([[1.0, 10.0], [3.0, 30.0]])
    >>> center.update(grads, center.init(grads))[0].tolist()
    [[-1.0, -10.0], [1.0, 10.0]]
    """
    return Centralize()
