"""The floating dtypes that a pass computes in, and the casts of a layer's tensors to them."""

from typing import Any

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.dtypes import DType
from ranvier.core.errors import DTypeError
from ranvier.core.tensor import Tensor


def float_dtype(dtype: object) -> DType:
    """The real floating dtype that `dtype` names."""
    resolved = dtypes.as_dtype(dtype)
    if not dtypes.is_floating(resolved):
        raise DTypeError(f"A model computes in a floating dtype such as float32, not {resolved}.")
    return resolved


def one_tensor(x: Any) -> Tensor:
    """`x`, which must not be a tuple or dict of tensors."""
    if not isinstance(x, Tensor):
        raise DTypeError(
            f"Expected one tensor, but got a {type(x).__name__}. If the layer before has several "
            "outputs, pick one with model[index]."
        )
    return x


def tensors_in(values: Any) -> list[Tensor]:
    """The leaves of a tree that are tensors. A user's layer may take and give others."""
    return [x for x in tree.leaves(values) if isinstance(x, Tensor)]


def to_floating(x: Tensor, dtype: DType) -> Tensor:
    """The real tensor `x` in `dtype`."""
    if dtypes.is_complex(one_tensor(x).dtype):
        raise DTypeError(f"Expected real numbers, but got {x.dtype}. Take the parts you need.")
    return x if x.dtype == dtype else ops.astype(x, dtype)


def cast_floats(values: Any, dtype: DType) -> Any:
    """A tree with its floating tensors in `dtype`."""

    def cast(x: Any) -> Any:
        differs = isinstance(x, Tensor) and x.dtype != dtype and dtypes.is_floating(x.dtype)
        return ops.astype(x, dtype) if differs else x

    return cast(values) if isinstance(values, Tensor) else tree.map(cast, values)
