"""Initial values of parameters. Each function here makes an `init(key, shape, dtype)`.

They use only integer operations, `+ - * /`, `sqrt` and sums in a written order, so a key gives the
same bits on every CPU, jitted or not.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ranvier import ops, transforms
from ranvier.core import dtypes
from ranvier.core.arguments import finite
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError, unknown_name
from ranvier.core.frozen import Frozen
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor

__all__ = [
    "Initializer",
    "full",
    "get",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "identity",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "uniform",
    "variance_scaling",
    "zeros",
]


#: What a layer takes as an initializer.
InitializerLike = str | Callable[..., Tensor]

_MODES = ("fan_in", "fan_out", "fan_avg")
_DISTRIBUTIONS = ("truncated_normal", "normal", "uniform")
# The standard deviation that is left of a unit normal cut at -2 and 2.
_TRUNCATED_DEVIATION = 0.8796256610342398


class Initializer(ABC):
    """A built-in initializer: a comparable value, called as `init(key, shape, dtype=float32)`.

    Layers also take any plain function with that signature.

    >>> nn.initializers.he_normal() == nn.initializers.variance_scaling(2.0)
    True
    """

    name: ClassVar[str]
    """The function that makes this initializer again from its fields."""

    def __call__(self, key: Tensor, shape: Sequence[int], dtype: Any = dtypes.float32) -> Tensor:
        dtype = dtypes.as_dtype(dtype)
        dtypes.require(f"The {self.name} initializer", dtype, "f")
        # Half types are drawn in float32 and rounded once.
        working = dtypes.promote(dtype, dtypes.float32)
        return ops.astype(self._draw(key, tuple(shape), working), dtype)

    @abstractmethod
    def _draw(self, key: Tensor, shape: Shape, dtype: Any) -> Tensor: ...


class Full(Initializer, Frozen):
    name = "full"
    value: float

    def __call__(self, key: Tensor, shape: Sequence[int], dtype: Any = dtypes.float32) -> Tensor:
        # Unlike the others, this also fills integer buffers.
        return self._draw(key, tuple(shape), dtype)

    def _draw(self, key: Tensor, shape: Shape, dtype: Any) -> Tensor:
        return ops.full(shape, self.value, dtype=dtype)


class Identity(Initializer, Frozen):
    name = "identity"
    gain: float

    def _draw(self, key: Tensor, shape: Shape, dtype: Any) -> Tensor:
        if len(shape) != 2:
            raise ShapeError(f"The identity initializer makes a matrix, but the shape is {shape}.")
        return ops.eye(shape[0], shape[1], dtype=dtype) * self.gain


class Uniform(Initializer, Frozen):
    name = "uniform"
    scale: float

    def _draw(self, key: Tensor, shape: Shape, dtype: Any) -> Tensor:
        return (ops.random.uniform(key, shape, dtype=dtype) * 2 - 1) * self.scale


class Normal(Initializer, Frozen):
    name = "normal"
    scale: float
    mean: float

    def _draw(self, key: Tensor, shape: Shape, dtype: Any) -> Tensor:
        return ops.random.normal(key, shape, dtype=dtype) * self.scale + self.mean


class VarianceScaling(Initializer, Frozen):
    name = "variance_scaling"
    scale: float
    mode: str
    distribution: str

    def _draw(self, key: Tensor, shape: Shape, dtype: Any) -> Tensor:
        variance = self.scale / max(self._fan(shape), 1)
        if self.distribution == "uniform":
            return Uniform(math.sqrt(3 * variance))._draw(key, shape, dtype)
        if self.distribution == "normal":
            return ops.random.normal(key, shape, dtype=dtype) * math.sqrt(variance)
        unit = ops.random.truncated_normal(key, -2.0, 2.0, shape, dtype=dtype)
        return unit * (math.sqrt(variance) / _TRUNCATED_DEVIATION)

    def _fan(self, shape: Shape) -> float:
        if len(shape) < 2:
            return math.prod(shape)
        window = math.prod(shape[:-2])
        fan_in, fan_out = window * shape[-2], window * shape[-1]
        return {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[self.mode]


class Orthogonal(Initializer, Frozen):
    name = "orthogonal"
    gain: float

    def _draw(self, key: Tensor, shape: Shape, dtype: Any) -> Tensor:
        if len(shape) < 2:
            raise ShapeError(
                f"The orthogonal initializer needs two axes or more, but the shape is {shape}."
            )
        if 0 in shape:
            return ops.zeros(shape, dtype=dtype)
        rows, columns = math.prod(shape[:-1]), shape[-1]
        tall = _orthonormal_columns(key, max(rows, columns), min(rows, columns), dtype)
        return ops.reshape(tall if rows >= columns else tall.T, shape) * self.gain


def _orthonormal_columns(key: Tensor, rows: int, columns: int, dtype: Any) -> Tensor:
    """A uniformly random `(rows, columns)` matrix with orthonormal columns.

    The reflections that a QR decomposition finds in a normal matrix come from independent normal
    vectors (Stewart, 1980). So they are drawn directly, and only their product is computed.
    """
    diagonal = ops.eye(rows, columns, dtype=dtype)
    vectors = ops.tril(ops.random.normal(key, (rows, columns), dtype=dtype))
    signs = ops.where(_sum_rows(vectors * diagonal) < 0, -1, ops.ones((columns,), dtype=dtype))
    mirrors = vectors + diagonal * (signs * ops.sqrt(_sum_rows(vectors * vectors)))
    squares = _sum_rows(mirrors * mirrors)
    mirrors = mirrors * ops.sqrt(2 / ops.where(squares == 0, 1, squares))

    def reflect(matrix: Tensor, mirror: Tensor) -> tuple[Tensor, None]:
        column = mirror[:, None]
        return matrix - column * _sum_rows(column * matrix), None

    product: Tensor = transforms.scan(reflect, diagonal * -signs, ops.flip(mirrors.T, axis=0))[0]
    return product


def _sum_rows(x: Tensor) -> Tensor:
    """The sum over axis 0, by halving: `sum` leaves the order to NumPy when it is not jitted."""
    odd_rows = []
    while (count := x.shape[0]) > 1:
        half = count // 2
        if count % 2:
            odd_rows.append(x[count - 1])
        x = x[:half] + x[half : 2 * half]
    return sum(odd_rows, start=x[0])


def zeros() -> Initializer:
    """All zeros.

    >>> nn.initializers.zeros()(rv.random.key(0), (2,)).tolist()
    [0.0, 0.0]
    """
    return Full(0.0)


def ones() -> Initializer:
    """All ones.

    >>> nn.initializers.ones()(rv.random.key(0), (2,)).tolist()
    [1.0, 1.0]
    """
    return Full(1.0)


def full(value: float) -> Initializer:
    """`value` everywhere.

    >>> nn.initializers.full(0.5)(rv.random.key(0), (2,)).tolist()
    [0.5, 0.5]
    """
    return Full(finite("An initializer's value", value))


def identity(gain: float = 1.0) -> Initializer:
    """A matrix with `gain` on its diagonal. It need not be square.

    >>> nn.initializers.identity()(rv.random.key(0), (2, 3)).tolist()
    [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    return Identity(finite("An initializer's gain", gain))


def uniform(scale: float = 0.01) -> Initializer:
    """Uniform between `-scale` and `scale`. JAX's starts at 0.

    >>> bool(rv.all(abs(nn.initializers.uniform(0.5)(rv.random.key(0), (9,))) <= 0.5))
    True
    """
    return Uniform(finite("An initializer's scale", scale, least=0))


def normal(scale: float = 0.01, mean: float = 0.0) -> Initializer:
    """Normal, with standard deviation `scale`.

    >>> round(rv.std(nn.initializers.normal(2.0)(rv.random.key(0), (10_000,))).item(), 1)
    2.0
    """
    return Normal(
        finite("An initializer's scale", scale, least=0), finite("An initializer's mean", mean)
    )


def variance_scaling(
    scale: float = 1.0, mode: str = "fan_in", distribution: str = "truncated_normal"
) -> Initializer:
    """Mean 0 and variance `scale / fan`, for a kernel of shape `(*window, in, out)`.

    `mode` is "fan_in", "fan_out" or "fan_avg". `distribution` is "truncated_normal" (cut at two
    deviations, then widened to the stated variance), "normal" (not cut, unlike Keras's) or
    "uniform". Both fans of a vector are its length.

    >>> init = nn.initializers.variance_scaling(100.0, "fan_in", "uniform")
    >>> round(rv.var(init(rv.random.key(0), (100, 100))).item(), 1)
    1.0
    """
    if mode not in _MODES:
        raise unknown_name("mode", mode, _MODES)
    if distribution not in _DISTRIBUTIONS:
        raise unknown_name("distribution", distribution, _DISTRIBUTIONS)
    return VarianceScaling(finite("An initializer's scale", scale, least=0), mode, distribution)


def lecun_uniform() -> Initializer:
    """Uniform, with variance `1 / fan_in`.

    >>> kernel = nn.initializers.lecun_uniform()(rv.random.key(0), (10, 990))
    >>> round(rv.var(kernel).item(), 2)
    0.1
    """
    return variance_scaling(1.0, "fan_in", "uniform")


def lecun_normal() -> Initializer:
    """Truncated normal, with variance `1 / fan_in`.

    >>> kernel = nn.initializers.lecun_normal()(rv.random.key(0), (10, 990))
    >>> round(rv.var(kernel).item(), 2)
    0.1
    """
    return variance_scaling(1.0, "fan_in")


def glorot_uniform() -> Initializer:
    """Uniform, with variance `2 / (fan_in + fan_out)`. The default for kernels.

    >>> kernel = nn.initializers.glorot_uniform()(rv.random.key(0), (10, 990))
    >>> round(rv.var(kernel).item(), 3)
    0.002
    """
    return variance_scaling(1.0, "fan_avg", "uniform")


def glorot_normal() -> Initializer:
    """Truncated normal, with variance `2 / (fan_in + fan_out)`.

    >>> kernel = nn.initializers.glorot_normal()(rv.random.key(0), (10, 990))
    >>> round(rv.var(kernel).item(), 3)
    0.002
    """
    return variance_scaling(1.0, "fan_avg")


def he_uniform() -> Initializer:
    """Uniform, with variance `2 / fan_in`.

    >>> kernel = nn.initializers.he_uniform()(rv.random.key(0), (10, 990))
    >>> round(rv.var(kernel).item(), 2)
    0.2
    """
    return variance_scaling(2.0, "fan_in", "uniform")


def he_normal() -> Initializer:
    """Truncated normal, with variance `2 / fan_in`.

    >>> kernel = nn.initializers.he_normal()(rv.random.key(0), (10, 990))
    >>> round(rv.var(kernel).item(), 2)
    0.2
    """
    return variance_scaling(2.0, "fan_in")


def orthogonal(gain: float = 1.0) -> Initializer:
    """A uniformly random orthogonal matrix times `gain`. Every axis but the last counts as rows.

    The columns are orthonormal, or the rows where there are fewer of them.

    >>> q = nn.initializers.orthogonal()(rv.random.key(0), (5, 3))
    >>> bool(rv.allclose(q.T @ q, rv.eye(3), atol=1e-6))
    True
    """
    return Orthogonal(finite("An initializer's gain", gain))


BY_NAME: dict[str, Callable[..., Initializer]] = {
    name: globals()[name] for name in __all__ if name not in ("Initializer", "get")
}


def get(initializer: str | Callable[..., Any]) -> Callable[..., Tensor]:
    """The initializer with this name, at its defaults. An `init` function is returned as it is.

    >>> nn.initializers.get("zeros") == nn.initializers.zeros()
    True
    """
    if isinstance(initializer, str):
        if initializer not in BY_NAME:
            raise unknown_name("initializer", initializer, BY_NAME)
        initializer = BY_NAME[initializer]
    if initializer is full:
        raise ArgumentError("The initializer 'full' needs a value: pass initializers.full(0.1).")
    if not callable(initializer):
        raise DTypeError(
            "An initializer is a name such as 'he_normal', or a function of (key, shape, dtype), "
            f"but got {initializer!r}. For a constant, pass initializers.full(value)."
        )
    init: Callable[..., Any] = initializer
    return init() if init in BY_NAME.values() else init
