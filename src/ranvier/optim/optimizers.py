"""The optimizers. Each is a short chain, and takes a number or a schedule as its learning rate."""

from typing import Any

from ranvier.core.errors import ArgumentError
from ranvier.core.tensor import Tensor
from ranvier.optim.chaining import chain
from ranvier.optim.momentum import trace
from ranvier.optim.norms import scale_by_trust_ratio
from ranvier.optim.regularizers import add_decayed_weights, add_noise
from ranvier.optim.rms import scale_by_rms, scale_by_rss, scale_by_stddev
from ranvier.optim.scaling import identity, scale_by_learning_rate
from ranvier.optim.schedules import ScheduleLike
from ranvier.optim.settings import factory
from ranvier.optim.transform import MaskLike, Transform
from ranvier.optim.two_moments import scale_by_adam, scale_by_belief, scale_by_radam, scale_by_yogi


@factory
def sgd(
    learning_rate: ScheduleLike,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
) -> Transform:
    """Gradient descent, with or without momentum.

    >>> optimizer, grad = optim.sgd(0.5, momentum=0.9), rv.asarray(4.0)
    >>> optimizer.update(grad, optimizer.init(grad))[0].item()
    -2.0
    """
    return chain(
        _momentum(momentum, nesterov, accumulator_dtype), scale_by_learning_rate(learning_rate)
    )


@factory
def noisy_sgd(
    learning_rate: ScheduleLike, eta: float = 0.01, gamma: float = 0.55, key: int | Tensor = 0
) -> Transform:
    """Gradient descent with noise of variance `eta / t ** gamma` (Neelakantan et al., 2015).

    `key` is a seed or an `rv.random` key.

    >>> optimizer, grads = optim.noisy_sgd(0.5, key=0), rv.asarray([3.0, -4.0])
    >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [-1.51, 2.039]
    """
    return chain(add_noise(eta, gamma, key), scale_by_learning_rate(learning_rate))


@factory
def adagrad(
    learning_rate: ScheduleLike, initial_accumulator_value: float = 0.1, eps: float = 1e-7
) -> Transform:
    """AdaGrad (Duchi et al., 2011): steps shrink with the sum of all squared gradients so far.

    >>> optimizer, grads = optim.adagrad(0.5), rv.asarray([3.0, -4.0])
    >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [-0.497, 0.498]
    """
    return chain(
        scale_by_rss(initial_accumulator_value, eps), scale_by_learning_rate(learning_rate)
    )


@factory
def rmsprop(
    learning_rate: ScheduleLike,
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: float | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Transform:
    """RMSprop (Tieleman and Hinton, 2012): gradients over their running root mean square.

    `centered` divides by their running deviation instead. `eps_in_sqrt=False` is PyTorch's form.

    >>> optimizer, grads = optim.rmsprop(0.5, decay=0.75), rv.asarray([3.0, -4.0])
    >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [-1.0, 1.0]
    """
    normalize = scale_by_stddev if centered else scale_by_rms
    return chain(
        normalize(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scale_by_learning_rate(learning_rate),
        _momentum(momentum, nesterov),
    )


@factory
def adam(
    learning_rate: ScheduleLike,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Transform:
    """Adam (Kingma and Ba, 2015). With `nesterov` it is NAdam.

    >>> optimizer, grad = optim.adam(0.5), rv.asarray(123.0)
    >>> round(optimizer.update(grad, optimizer.init(grad))[0].item(), 5)
    -0.5
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


@factory
def adamw(
    learning_rate: ScheduleLike,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScheduleLike = 1e-4,
    mask: MaskLike = None,
    *,
    nesterov: bool = False,
) -> Transform:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), where `mask` is True.

    Each step takes `learning_rate * weight_decay` of a parameter. PyTorch's default decay is 0.01.

    >>> optimizer, grads = optim.adamw(0.5, weight_decay=0.1), rv.asarray([3.0, -4.0])
    >>> updates, _ = optimizer.update(grads, optimizer.init(grads), params=rv.ones(2))
    >>> [round(x, 3) for x in updates.tolist()]
    [-0.55, 0.45]
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@factory
def adabelief(
    learning_rate: ScheduleLike,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-16,
    eps_root: float = 1e-16,
    weight_decay: ScheduleLike | None = None,
    weight_decay_mask: MaskLike = None,
    *,
    nesterov: bool = False,
) -> Transform:
    """AdaBelief (Zhuang et al., 2020): Adam, with long steps where gradients are as expected.

    >>> optimizer, grads = optim.adabelief(0.5), rv.asarray([3.0, -4.0])
    >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [-0.556, 0.556]
    """
    return chain(
        scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov),
        identity()
        if weight_decay is None
        else add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )


@factory
def lamb(
    learning_rate: ScheduleLike,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    eps_root: float = 0.0,
    weight_decay: ScheduleLike = 0.0,
    mask: MaskLike = None,
) -> Transform:
    """LAMB (You et al., 2020): AdamW, with each leaf's step in proportion to its norm.

    >>> optimizer, grads = optim.lamb(0.5), rv.asarray([3.0, -4.0])
    >>> updates, _ = optimizer.update(grads, optimizer.init(grads), params=rv.ones(2))
    >>> [round(x, 3) for x in updates.tolist()]
    [-0.5, 0.5]
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )


@factory
def radam(
    learning_rate: ScheduleLike,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    threshold: float = 5.0,
    *,
    nesterov: bool = False,
) -> Transform:
    """Rectified Adam (Liu et al., 2020): Adam that warms itself up.

    >>> optimizer, grads = optim.radam(0.5), rv.asarray([3.0, -4.0])
    >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [-1.5, 2.0]
    """
    return chain(
        scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


@factory
def yogi(
    learning_rate: ScheduleLike, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-3
) -> Transform:
    """Yogi (Zaheer et al., 2018): Adam, with a step size that grows back more slowly.

    >>> optimizer, grads = optim.yogi(0.5), rv.asarray([3.0, -4.0])
    >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [-0.5, 0.5]
    """
    return chain(scale_by_yogi(b1, b2, eps), scale_by_learning_rate(learning_rate))


def _momentum(momentum: float | None, nesterov: bool, dtype: Any = None) -> Transform:
    if momentum is not None:
        return trace(momentum, nesterov, dtype)
    if nesterov:
        raise ArgumentError("nesterov=True needs momentum. Pass momentum=0.9, for example.")
    return identity()
