"""The floating type in which activations, losses and metrics compute."""

from typing import Any

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.tensor import Tensor


def floating(x: Any) -> Tensor:
    """`x` as a tensor. Integers and booleans become float32."""
    tensor = ops.asarray(x)
    return tensor if dtypes.is_inexact(tensor.dtype) else ops.astype(tensor, dtypes.float32)


def widened(x: Any) -> Tensor:
    """`x` as a floating tensor of at least 32 bits."""
    tensor = floating(x)
    return ops.astype(tensor, dtypes.float32) if tensor.dtype in dtypes.HALVES else tensor
