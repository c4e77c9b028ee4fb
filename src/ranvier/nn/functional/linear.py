"""Products with a kernel."""

from ranvier import ops
from ranvier.core import dtypes, primitives
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.tensor import Tensor


def dense(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ kernel + bias`, for `x` of `(..., in)` and a kernel of `(in, out)`.

    >>> nn.functional.dense(rv.ones((1, 2)), rv.ones((2, 3)), rv.ones(3)).tolist()
    [[3.0, 3.0, 3.0]]
    """
    return add_bias(ops.matmul(x, kernel), bias)


def bilinear(a: Tensor, b: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """`sum(a[..., i] * b[..., j] * kernel[i, j])` over `i` and `j`, plus `bias`."""
    if a.shape[:-1] != b.shape[:-1] or kernel.shape[:-1] != (*a.shape[-1:], *b.shape[-1:]):
        raise ShapeError(
            f"Inputs (..., m) and (..., n) go with a kernel (m, n, out), but the shapes are "
            f"{a.shape}, {b.shape} and {kernel.shape}."
        )
    m, n, out = kernel.shape
    rows = ops.matmul(a, ops.reshape(kernel, (m, n * out)))
    weighted = ops.reshape(rows, (*b.shape, out)) * ops.expand_dims(b, axis=-1)
    return add_bias(ops.sum(weighted, axis=-2), bias)


def embedding(ids: Tensor, kernel: Tensor) -> Tensor:
    """The rows of `kernel` at `ids`. Negative ids are out of range, and do not wrap around."""
    ids = ops.asarray(ids)
    if not dtypes.is_integer(ids.dtype):
        raise DTypeError(
            f"An embedding takes integer ids, not {ids.dtype}. Convert them with astype(int)."
        )
    checked = primitives.check_index(ids, size=kernel.shape[0], wrap=False, what="id")
    return primitives.gather(ops.asarray(kernel), checked)


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """`x + bias`, if there is a bias."""
    return x if bias is None else x + bias
