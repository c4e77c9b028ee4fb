"""Dense, bilinear and bias layers."""

from collections.abc import Callable
from dataclasses import KW_ONLY

from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional, initializers
from ranvier.nn.activations import ActivationLike
from ranvier.nn.functional.linear import add_bias
from ranvier.nn.functional.quantized import Quantized
from ranvier.nn.functional.shapes import channels
from ranvier.nn.initializers import InitializerLike
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope


class Affine(Layer):
    """The options of layers that have a kernel and a bias."""

    _: KW_ONLY
    use_bias: bool = True
    kernel_initializer: InitializerLike = "glorot_uniform"
    bias_initializer: InitializerLike = "zeros"

    def __post_init__(self) -> None:
        checks.flags(self, "use_bias")
        checks.initializer(self, "kernel_initializer", "bias_initializer")

    def _kernel(self, scope: Scope, *shape: int, name: str = "kernel") -> Tensor:
        return scope.param(name, shape, self.kernel_initializer)

    def _bias(self, scope: Scope, width: int, name: str = "bias") -> Tensor | None:
        return scope.param(name, (width,), self.bias_initializer) if self.use_bias else None


class Dense(Affine):
    """`activation(x @ kernel + bias)` on the last axis. The kernel is `(in, units)`.

    Keyword options: `use_bias`, `kernel_initializer`, `bias_initializer`.

    >>> model = nn.Input("x") >> nn.Dense(4, activation="relu")
    >>> model.init(np.zeros((1, 3))).params["dense_0"]["kernel"].shape
    (3, 4)
    """

    units: int
    activation: ActivationLike = None

    keeps_positions = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "units")
        checks.activation(self)

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        x = scope.floating(x)
        kernel = scope.stored("kernel", (channels(x), self.units), self.kernel_initializer)
        y = kernel.dense(x) if isinstance(kernel, Quantized) else functional.dense(x, kernel)
        y = add_bias(y, self._bias(scope, self.units))
        if (adapter := scope.adapter) is not None:
            tensors = adapter_tensors(channels(x), self.units, adapter.rank)
            down, up = (scope.param(*each) for each in tensors)
            # Apart from the kernel, which so stays a constant and needs no gradient.
            y = y + functional.dense(functional.dense(x, down) * adapter.scale, up)
        return scope.activate(self.activation, y)


def adapter_tensors(
    width: int, units: int, rank: int
) -> list[tuple[str, tuple[int, int], Callable[..., Tensor]]]:
    """The name, shape and initializer of each factor of an adapter. They start as PEFT's do."""
    return [
        ("lora_a", (width, rank), initializers.variance_scaling(1 / 3, "fan_in", "uniform")),
        ("lora_b", (rank, units), initializers.zeros()),
    ]


class Bilinear(Affine):
    """A quadratic form of two inputs for each unit. The kernel is `(in_a, in_b, units)`.

    >>> model = nn.Bilinear(4)(nn.Input("a"), nn.Input("b"))
    >>> weights = model.init({"a": np.zeros((1, 2)), "b": np.zeros((1, 3))})
    >>> weights.params["bilinear_0"]["kernel"].shape
    (2, 3, 4)
    """

    units: int
    activation: ActivationLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.counts(self, "units")
        checks.activation(self)

    def apply(self, scope: Scope, a: Tensor, b: Tensor) -> Tensor:
        a, b = scope.floating(a), scope.floating(b)
        kernel = self._kernel(scope, channels(a), channels(b), self.units)
        y = functional.bilinear(a, b, kernel, self._bias(scope, self.units))
        return scope.activate(self.activation, y)


class Bias(Layer):
    """Adds a trained `bias` along the last axis."""

    _: KW_ONLY
    bias_initializer: InitializerLike = "zeros"

    keeps_positions = True

    def __post_init__(self) -> None:
        checks.initializer(self, "bias_initializer")

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        x = scope.floating(x)
        return x + scope.param("bias", (channels(x),), self.bias_initializer)
