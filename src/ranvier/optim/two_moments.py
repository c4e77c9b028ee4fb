"""Adam and its relatives: a mean of the gradients over the root of a mean of squares."""

from typing import Any

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.arguments import finite
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.optim import moments
from ranvier.optim.leaves import SharedScalar, map_leaves, scaled
from ranvier.optim.settings import factory, fraction
from ranvier.optim.transform import Context, Transform, new_count


class _TwoMoments(Transform):
    b1: float
    b2: float
    eps: float
    eps_root: float
    nesterov: bool

    _keeps_rows_apart = True

    def _init(self, params: Tree) -> Tree:
        return {
            "mu": moments.filled_like(params),
            "nu": moments.filled_like(params),
            "mu_mass": moments.new_mass(),
            "nu_mass": moments.new_mass(),
        }

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        self._expect(memory, "mu_mass")
        grads = tree.map(moments.squarable, grads)
        mu = moments.mean_step(memory["mu"], grads, self.b1)
        memory = memory | {
            "mu": mu,
            "nu": self._next_nu(memory["nu"], grads, mu),
            "mu_mass": moments.mass_step(memory["mu_mass"], self.b1),
            "nu_mass": moments.mass_step(memory["nu_mass"], self.b2),
        }
        return self._direction(grads, memory), memory

    def _next_nu(self, nu: Tree, grads: Tree, mu: Tree) -> Tree:
        return moments.square_step(nu, grads, self.b2)

    def _direction(self, grads: Tree, memory: Tree) -> Tree:
        roots = self._roots(memory, self.eps_root)
        return map_leaves(ops.divide, self._unbiased_mean(grads, memory), roots)

    def _unbiased_mean(self, grads: Tree, memory: Tree) -> Tree:
        mass = memory["mu_mass"]
        if not self.nesterov:
            return scaled(memory["mu"], 1 / mass)
        ahead = scaled(memory["mu"], self.b1 / moments.mass_step(mass, self.b1))
        return map_leaves(ops.add, ahead, scaled(grads, (1 - self.b1) / mass))

    def _roots(self, memory: Tree, eps_root: float) -> Tree:
        def root(square: Tensor) -> Tensor:
            inside = square + eps_root if eps_root else square
            return ops.sqrt(inside) + moments.nonzero_eps(self.eps, square)

        # The bias corrections are products with scalars: one division and one root an element.
        return tree.map(root, scaled(memory["nu"], 1 / memory["nu_mass"]))


class ScaleByAdam(_TwoMoments):
    mu_dtype: dtypes.DType | None

    def _init(self, params: Tree) -> Tree:
        return self._stored(super()._init(params))

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        updates, memory = super()._update(grads, memory, context)
        return updates, self._stored(memory)

    def _stored(self, memory: Tree) -> Tree:
        return memory | {"mu": moments.stored(memory["mu"], self.mu_dtype)}


class ScaleByBelief(_TwoMoments):
    def _next_nu(self, nu: Tree, grads: Tree, mu: Tree) -> Tree:
        surprises = map_leaves(lambda grad, mean: moments.squarable(grad - mean), grads, mu)
        return tree.map(lambda x: x + self.eps_root, moments.square_step(nu, surprises, self.b2))

    def _direction(self, grads: Tree, memory: Tree) -> Tree:
        # eps_root is in the moment already.
        return map_leaves(ops.divide, self._unbiased_mean(grads, memory), self._roots(memory, 0.0))


class ScaleByYogi(_TwoMoments):
    initial_accumulator_value: float

    def _init(self, params: Tree) -> Tree:
        nu = moments.filled_like(params, self.initial_accumulator_value)
        return super()._init(params) | {"nu": nu}

    def _next_nu(self, nu: Tree, grads: Tree, mu: Tree) -> Tree:
        def step(grad: Tensor, old: Tensor) -> Tensor:
            square = grad * grad
            change = square * (1 - self.b2)
            moved = old + ops.where(square > old, change, ops.where(square < old, -change, 0))
            return moments.second_moment(moved)

        return map_leaves(step, grads, nu)


class ScaleByRadam(_TwoMoments):
    threshold: float

    def _init(self, params: Tree) -> Tree:
        return super()._init(params) | {"count": new_count()}

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        self._expect(memory, "count")
        return super()._update(grads, memory | {"count": memory["count"] + 1}, context)

    def _direction(self, grads: Tree, memory: Tree) -> Tree:
        # How many gradients the second moment effectively rests on, now and in the limit.
        mass, limit = memory["nu_mass"], 2 / (1 - self.b2) - 1
        length = limit - 2 * memory["count"] * (1 - mass) / mass
        trusted = (length >= self.threshold) & (length > 4)
        square = (length - 4) * (length - 2) * limit / (length * ((limit - 4) * (limit - 2)))
        rectifier = SharedScalar(ops.sqrt(ops.where(trusted, square, 1)))
        return map_leaves(
            lambda mean, root: ops.where(trusted, mean * rectifier(mean) / root, mean),
            self._unbiased_mean(grads, memory),
            self._roots(memory, self.eps_root),
        )


@factory
def scale_by_adam(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Transform:
    """`mean / (sqrt(square + eps_root) + eps)`, from unbiased running means of the gradients.

    `b1` and `b2` are the decays of the mean and the mean square. The mean is kept in `mu_dtype`.

    >>> transform, grads = optim.scale_by_adam(), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [1.0, -1.0]
    """
    kept = moments.storage_dtype("mu_dtype", mu_dtype, fraction("b1", b1))
    return ScaleByAdam(*_checked(b1, b2, eps, eps_root), bool(nesterov), kept)


@factory
def scale_by_belief(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-16,
    eps_root: float = 1e-16,
    *,
    nesterov: bool = False,
) -> Transform:
    """As `scale_by_adam`, but what is squared is each gradient's distance from the mean.

    >>> transform, grads = optim.scale_by_belief(), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [1.111, -1.111]
    """
    return ScaleByBelief(*_checked(b1, b2, eps, eps_root), bool(nesterov))


@factory
def scale_by_yogi(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-3,
    eps_root: float = 0.0,
    initial_accumulator_value: float = 1e-6,
) -> Transform:
    """As `scale_by_adam`, but the mean square moves by `(1 - b2) * gradient ** 2`, up or down.

    >>> transform, grads = optim.scale_by_yogi(), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [1.0, -1.0]
    """
    start = finite("initial_accumulator_value", initial_accumulator_value, least=0)
    return ScaleByYogi(*_checked(b1, b2, eps, eps_root), False, start)


@factory
def scale_by_radam(
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    threshold: float = 5.0,
    *,
    nesterov: bool = False,
) -> Transform:
    """As `scale_by_adam`, damped while the mean square rests on few gradients.

    Until it rests on `threshold` of them, the update is the mean alone.

    >>> transform, grads = optim.scale_by_radam(), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [3.0, -4.0]
    """
    least = finite("threshold", threshold)
    return ScaleByRadam(*_checked(b1, b2, eps, eps_root), bool(nesterov), least)


def _checked(
    b1: float, b2: float, eps: float, eps_root: float
) -> tuple[float, float, float, float]:
    return (
        fraction("b1", b1),
        fraction("b2", b2),
        finite("eps", eps, least=0),
        finite("eps_root", eps_root, least=0),
    )
