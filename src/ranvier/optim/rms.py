"""Transforms that divide each gradient by its own recent size."""

from ranvier import ops
from ranvier.core import tree
from ranvier.core.arguments import finite
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.optim import moments
from ranvier.optim.leaves import map_leaves, scaled
from ranvier.optim.settings import factory, fraction
from ranvier.optim.transform import Context, Transform


class ScaleByRms(Transform):
    decay: float
    eps: float
    initial_scale: float
    eps_in_sqrt: bool
    bias_correction: bool
    centered: bool

    _keeps_rows_apart = True

    def _init(self, params: Tree) -> Tree:
        memory = {"nu": moments.filled_like(params, self.initial_scale)}
        if self.centered:
            memory["mu"] = moments.filled_like(params)
        if self.bias_correction:
            memory["mass"] = moments.new_mass()
        return memory

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        self._expect(memory, *self._init(None))
        grads = tree.map(moments.squarable, grads)
        means = {"nu": moments.square_step(memory["nu"], grads, self.decay)}
        if self.centered:
            means["mu"] = moments.mean_step(memory["mu"], grads, self.decay)
        memory = memory | means
        if self.bias_correction:
            memory["mass"] = moments.mass_step(memory["mass"], self.decay)
            means = scaled(means, 1 / memory["mass"])
        squares = map_leaves(_variance, means["nu"], means["mu"]) if self.centered else means["nu"]
        divide = _over_root if self.eps_in_sqrt else _over_root_plus
        return map_leaves(lambda g, square: divide(g, square, self.eps), grads, squares), memory


class ScaleByRss(Transform):
    initial_accumulator_value: float
    eps: float

    _keeps_rows_apart = _rests_at_zero = True

    def _init(self, params: Tree) -> Tree:
        return {"sum_of_squares": moments.filled_like(params, self.initial_accumulator_value)}

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        self._expect(memory, "sum_of_squares")
        grads = tree.map(moments.squarable, grads)
        sums = map_leaves(lambda grad, total: total + grad * grad, grads, memory["sum_of_squares"])
        updates = map_leaves(lambda grad, total: _over_root(grad, total, self.eps), grads, sums)
        return updates, {"sum_of_squares": sums}


def _variance(square: Tensor, mean: Tensor) -> Tensor:
    mean = moments.squarable(mean)
    # A steady gradient can round the difference below 0, which this also sets to 0.
    return moments.second_moment(square - mean * mean)


def _over_root(grad: Tensor, square: Tensor, eps: float) -> Tensor:
    return grad / ops.sqrt(square + eps) if eps else _over_root_plus(grad, square, 0.0)


def _over_root_plus(grad: Tensor, square: Tensor, eps: float) -> Tensor:
    return grad / (ops.sqrt(square) + moments.nonzero_eps(eps, square))


@factory
def scale_by_rms(
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> Transform:
    """Divide by the root of a running mean of squares, which starts at `initial_scale`.

    `eps` is added under the root, or with `eps_in_sqrt=False` after it, as in PyTorch.

    >>> transform, grads = optim.scale_by_rms(0.75), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [2.0, -2.0]
    """
    return _scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=False)


@factory
def scale_by_stddev(
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> Transform:
    """As `scale_by_rms`, with the running variance in place of the mean of squares.

    >>> transform, grads = optim.scale_by_stddev(0.5), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [2.0, -2.0]
    """
    return _scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=True)


@factory
def scale_by_rss(initial_accumulator_value: float = 0.1, eps: float = 1e-7) -> Transform:
    """Divide by the root of `eps` plus the sum of all squares so far.

    >>> transform, grads = optim.scale_by_rss(16.0), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [0.6, -0.707]
    """
    start = finite("initial_accumulator_value", initial_accumulator_value, least=0)
    return ScaleByRss(start, finite("eps", eps, least=0))


def _scale_by_rms(
    decay: float, eps: float, start: float, eps_in_sqrt: bool, corrected: bool, *, centered: bool
) -> Transform:
    return ScaleByRms(
        fraction("decay", decay),
        finite("eps", eps, least=0),
        finite("initial_scale", start, least=0),
        bool(eps_in_sqrt),
        bool(corrected),
        centered,
    )
