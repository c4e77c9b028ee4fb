"""The dtypes in which linear algebra and Fourier transforms work."""

from ranvier.core import dtypes
from ranvier.core.conversion import TensorLike
from ranvier.core.primitives import cast
from ranvier.core.promotion import promote
from ranvier.core.tensor import Tensor


def in_full_precision(*values: TensorLike) -> list[Tensor]:
    """`values` as tensors of their common dtype, or of float32 if that is wider."""
    return [cast(x, dtypes.promote(x.dtype, dtypes.float32)) for x in promote(*values)]
