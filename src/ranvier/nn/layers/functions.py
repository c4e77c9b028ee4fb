"""Layers that apply a function and have no weights."""

import inspect
from collections.abc import Callable
from typing import Any

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.tensor import Tensor
from ranvier.nn import checks
from ranvier.nn.activations import ActivationLike
from ranvier.nn.functional.masks import with_rank
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope, head_kind


class Activation(Layer):
    """Applies an activation: a name from `nn.activations`, or a function."""

    activation: ActivationLike

    keeps_positions = True

    def __post_init__(self) -> None:
        checks.activation(self)

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        return scope.activate(self.activation, scope.floating(x))


class Lambda(Layer):
    """Applies a pure function of tensors. An absent optional input reaches it as None.

    A function with a further argument named `mask` gets that of its first input, or None.

    It is traced as a jitted function is, for each model and shape. To save the model, give a
    function made with `def`, and list it in `nn.load(path, custom=[...])`.

    >>> model = nn.Input("x") >> nn.Lambda(lambda x: x * 2)
    >>> x = np.ones((1, 2))
    >>> model.predict(model.init(x), x).tolist()
    [[2.0, 2.0]]
    """

    fn: Callable[..., Any]

    takes_absent = True

    def __post_init__(self) -> None:
        checks.function(self, "fn")

    def apply(self, scope: Scope, *inputs: Any) -> Any:
        if len(inputs) == 1 and head_kind(self.fn):
            return scope.activate(self.fn, *inputs)
        masks = {"mask": scope.mask_of(inputs[0])} if _wants_mask(self.fn, len(inputs)) else {}
        output = self.fn(*inputs, **masks)
        if output is None and all(x is not None for x in inputs):
            raise DTypeError("The function gave None. It must return the layer's output.")
        return output


class Cond(Layer):
    """`Cond(predicate)(x, a, b)` gives the output of `a` where `predicate(x)` holds, else of `b`.

    The predicate gives one boolean, or one for each example. Both models are computed, and only
    the chosen one gets a gradient.

    >>> x = nn.Input("x")
    >>> model = nn.Cond(lambda x: x[:, 0] > 0)(x, x, x >> nn.Lambda(rv.negative))
    >>> rows = np.array([[1.0], [-2.0]])
    >>> model.predict(model.init(rows), rows).tolist()
    [[1.0], [2.0]]
    """

    predicate: Callable[[Any], Tensor]

    def __post_init__(self) -> None:
        checks.function(self, "predicate")

    def apply(self, scope: Scope, x: Any, if_true: Any, if_false: Any) -> Any:
        holds = ops.asarray(self.predicate(x))
        if holds.dtype != dtypes.bool_:
            raise DTypeError(f"The predicate must give booleans, not {holds.dtype}.")

        def choose(a: Tensor, b: Tensor) -> Tensor:
            if a.shape != b.shape:
                raise ShapeError(f"The branches give unequal shapes, {a.shape} and {b.shape}.")
            leading = zip(holds.shape, a.shape, strict=False)
            if holds.ndim > a.ndim or any(size not in (1, full) for size, full in leading):
                raise ShapeError(
                    f"The predicate has shape {holds.shape}, which does not lead {a.shape}."
                )
            return ops.where(with_rank(holds, a.ndim), a, b)

        return tree.map(choose, if_true, if_false)


def _wants_mask(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` has a parameter `mask` that `count` arguments leave without a value."""
    try:
        signature = inspect.signature(function)
        bound = signature.bind_partial(*[None] * count).arguments
    except (TypeError, ValueError):  # Some extension types have no signature.
        return False
    mask = signature.parameters.get("mask")
    if mask is None or "mask" in bound:
        return False
    return mask.default is None or mask.default is mask.empty
