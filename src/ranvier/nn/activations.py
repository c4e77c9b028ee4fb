"""Activation functions. A layer takes one by name, as a function, or as a `functools.partial`.

Kinks are written with `where`, not `maximum` or `abs`: the gradient is then one select, its value
at the kink is stated here, and a NaN passes through. Half types are computed in float32, and
rounded once.
"""

import math
from collections.abc import Callable

from ranvier import ops
from ranvier.core.conversion import TensorLike
from ranvier.core.errors import DTypeError, unknown_name
from ranvier.core.promotion import to_inexact, widened
from ranvier.core.tensor import Tensor
from ranvier.transforms import stop_gradient

__all__ = [
    "celu",
    "elu",
    "exp",
    "gelu",
    "get",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "tanh",
]

Function = Callable[[Tensor], Tensor]
#: What a layer takes as its activation.
ActivationLike = str | Function | None

# The fixed point of Klambauer et al., "Self-Normalizing Neural Networks" (2017).
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def linear(x: TensorLike) -> Tensor:
    """`x`, unchanged.

    >>> nn.activations.linear([-1.0, 2.0]).tolist()
    [-1.0, 2.0]
    """
    return ops.asarray(x)


def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`. The gradient at 0 is 0.

    >>> nn.activations.relu([-1.0, 2.0]).tolist()
    [0.0, 2.0]
    """
    x = ops.asarray(x)
    return ops.where(x <= 0, 0, x)


def relu6(x: TensorLike) -> Tensor:
    """`x` held between 0 and 6. The gradient at both ends is 0.

    >>> nn.activations.relu6([-1.0, 2.0, 7.0]).tolist()
    [0.0, 2.0, 6.0]
    """
    return _clamp(ops.asarray(x), 0, 6)


def leaky_relu(x: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, else `negative_slope * x`. Keras's default slope is 0.2.

    >>> nn.activations.leaky_relu([-1.0, 2.0], negative_slope=0.5).tolist()
    [-0.5, 2.0]
    """
    x, rounded = _wide(x)
    return rounded(ops.where(x > 0, x, x * negative_slope))


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`.

    >>> nn.activations.elu([-100.0, 2.0]).tolist()
    [-1.0, 2.0]
    """
    x, rounded = _wide(x)
    positive = x > 0
    # The branch not taken must stay finite, or its gradient is 0 * inf.
    return rounded(ops.where(positive, x, ops.expm1(ops.where(positive, 0, x)) * alpha))


def celu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`: ELU with a continuous slope.

    >>> nn.activations.celu([-100.0, 2.0], alpha=0.5).tolist()
    [-0.5, 2.0]
    """
    x, rounded = _wide(x)
    positive = x > 0
    return rounded(ops.where(positive, x, ops.expm1(ops.where(positive, 0, x) / alpha) * alpha))


def selu(x: TensorLike) -> Tensor:
    """ELU, scaled so that it keeps a mean of 0 and a variance of 1.

    >>> round(nn.activations.selu(1.0).item(), 4)
    1.0507
    """
    x, rounded = _wide(x)
    return rounded(elu(x, _SELU_ALPHA) * _SELU_SCALE)


def exp(x: TensorLike) -> Tensor:
    """`e ** x`.

    >>> nn.activations.exp(0.0).item()
    1.0
    """
    return ops.exp(to_inexact(x))


def tanh(x: TensorLike) -> Tensor:
    """The hyperbolic tangent.

    >>> nn.activations.tanh([0.0, 50.0]).tolist()
    [0.0, 1.0]
    """
    return ops.tanh(to_inexact(x))


def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`.

    >>> nn.activations.sigmoid(0.0).item()
    0.5
    """
    return ops.sigmoid(to_inexact(x))


def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`, also known as swish.

    >>> nn.activations.silu([0.0, 50.0]).tolist()
    [0.0, 50.0]
    """
    x, rounded = _wide(x)
    return rounded(x * ops.sigmoid(x))


def gelu(x: TensorLike, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`; `approximate` gives the tanh form.

    >>> round(nn.activations.gelu(1.0).item(), 4)
    0.8413
    """
    x, rounded = _wide(x)
    if not approximate:
        # erfc keeps the left tail, which 1 + erf would cancel away.
        return rounded(x * (ops.erfc(x * -math.sqrt(0.5)) * 0.5))
    # (1 + tanh(u)) / 2 is sigmoid(2u). It has saturated long before the cube could overflow.
    held = _clamp(x, -30, 30)
    return rounded(x * ops.sigmoid(held * (1 + held * held * 0.044715) * math.sqrt(8 / math.pi)))


def softplus(x: TensorLike) -> Tensor:
    """`log(1 + exp(x))`, without overflow.

    >>> nn.activations.softplus(1000.0).item()
    1000.0
    """
    x, rounded = _wide(x)
    positive = x > 0
    return rounded(ops.where(positive, x, 0) + ops.log1p(ops.exp(ops.where(positive, -x, x))))


def log_sigmoid(x: TensorLike) -> Tensor:
    """`log(sigmoid(x))`, without underflow.

    >>> nn.activations.log_sigmoid(-1000.0).item()
    -1000.0
    """
    return -softplus(-to_inexact(x))


def mish(x: TensorLike) -> Tensor:
    """`x * tanh(softplus(x))`.

    >>> round(nn.activations.mish(1.0).item(), 4)
    0.8651
    """
    x, rounded = _wide(x)
    return rounded(x * ops.tanh(softplus(x)))


def softsign(x: TensorLike) -> Tensor:
    """`x / (1 + |x|)`.

    >>> nn.activations.softsign([-1.0, 3.0]).tolist()
    [-0.5, 0.75]
    """
    x, rounded = _wide(x)
    return rounded(x / (1 + ops.abs(x)))


def hard_tanh(x: TensorLike) -> Tensor:
    """`x` held between -1 and 1. The gradient at both ends is 0.

    >>> nn.activations.hard_tanh([-3.0, 0.5]).tolist()
    [-1.0, 0.5]
    """
    return _clamp(ops.asarray(x), -1, 1)


def hard_sigmoid(x: TensorLike) -> Tensor:
    """`x / 6 + 1 / 2`, held between 0 and 1.

    >>> nn.activations.hard_sigmoid([-4.0, 0.0, 3.0]).tolist()
    [0.0, 0.5, 1.0]
    """
    x, rounded = _wide(x)
    return rounded(relu6(x + 3) / 6)


def hard_silu(x: TensorLike) -> Tensor:
    """`x * hard_sigmoid(x)`, also known as hard swish.

    >>> nn.activations.hard_silu([1.5, 4.0]).tolist()
    [1.125, 4.0]
    """
    x, rounded = _wide(x)
    return rounded(x * hard_sigmoid(x))


def softmax(x: TensorLike, axis: int | tuple[int, ...] = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`.

    >>> nn.activations.softmax([1000.0, 1000.0]).tolist()
    [0.5, 0.5]
    """
    x, rounded = _wide(x)
    powers = ops.exp(_below_zero(x, axis))
    # One division a row: neither this nor its gradient divides per element.
    return rounded(powers * (1 / ops.sum(powers, axis=axis, keepdims=True)))


def log_softmax(x: TensorLike, axis: int | tuple[int, ...] = -1) -> Tensor:
    """`log(softmax(x))`, without underflow.

    >>> nn.activations.log_softmax([0.0, 1000.0]).tolist()
    [-1000.0, 0.0]
    """
    x, rounded = _wide(x)
    shifted = _below_zero(x, axis)
    return rounded(shifted - ops.log(ops.sum(ops.exp(shifted), axis=axis, keepdims=True)))


def _wide(x: TensorLike) -> tuple[Tensor, Function]:
    """`x` in at least 32 bits, and the function that rounds a result to the type that it had."""
    given = to_inexact(x)
    return widened(given), lambda result: ops.astype(result, given.dtype, copy=False)


def _below_zero(x: Tensor, axis: int | tuple[int, ...]) -> Tensor:
    # The shift cancels in the result, so a gradient through it would be work that sums to zero.
    return x - ops.max(stop_gradient(x), axis=axis, keepdims=True)


def _clamp(x: Tensor, low: int, high: int) -> Tensor:
    return ops.where(x <= low, low, ops.where(x >= high, high, x))


BY_NAME: dict[str, Function] = {name: globals()[name] for name in __all__ if name != "get"}


def get(activation: ActivationLike) -> Function:
    """The activation with this name. A function is returned as it is, and None gives `linear`.

    >>> nn.activations.get("relu") is nn.activations.relu
    True
    """
    if activation is None:
        return linear
    if isinstance(activation, str):
        if activation not in BY_NAME:
            raise unknown_name("activation", activation, BY_NAME)
        return BY_NAME[activation]
    if not callable(activation):
        raise DTypeError(
            f"An activation is a name such as 'relu', or a function, but got {activation!r}."
        )
    return activation
