"""A kernel that is stored as int8, and what layers do with one."""

from __future__ import annotations

import math
from typing import NamedTuple

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.dtypes import DType
from ranvier.core.primitives.quantized import MATRICES
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.linear import embedding
from ranvier.nn.functional.shapes import Padding, Sizes
from ranvier.ops.convolution import geometry_of


class Quantized(NamedTuple):
    """The kernel `values * scale`, for a layer that computes in `dtype`.

    `values` are int8. `scale` is float32, and has as many axes, of which some are 1. A product
    is in integers if each result has one scale, and otherwise uses the `restored` kernel.
    """

    values: Tensor
    scale: Tensor
    dtype: DType

    def restored(self) -> Tensor:
        """The kernel in floating point."""
        return self._scaled(p.cast(self.values, dtypes.float32), self.scale)

    def dense(self, x: Tensor) -> Tensor:
        """`x @ kernel`."""
        if not self._is_scaled_along(-1):
            return ops.matmul(x, self.restored())
        rows = ops.reshape(p.cast(x, dtypes.float32), (math.prod(x.shape[:-1]), x.shape[-1]))
        y = p.quantized_product(rows, self.values, geometry=MATRICES)
        return self._scaled(
            ops.reshape(y, (*x.shape[:-1], y.shape[-1])), ops.reshape(self.scale, (-1,))
        )

    def conv(
        self,
        x: Tensor,
        *,
        strides: Sizes = 1,
        padding: Padding = "valid",
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """`rv.conv` of `x` and the kernel."""
        geometry = geometry_of(x, self.values, strides, padding, dilation, groups)
        if groups > 1 or not self._is_scaled_along(-1):
            return p.conv(x, self.restored(), geometry=geometry)
        y = p.quantized_product(p.cast(x, dtypes.float32), self.values, geometry=geometry)
        return self._scaled(y, self.scale)

    def rows(self, ids: Tensor) -> Tensor:
        """The rows at `ids`."""
        rows = p.cast(embedding(ids, self.values), dtypes.float32)
        return self._scaled(
            rows, embedding(ids, self.scale) if self.scale.shape[0] > 1 else self.scale[0]
        )

    def scores(self, x: Tensor) -> Tensor:
        """`x @ kernel.T`.

        `x` is not rounded. A language model's last state has outliers, and no later layer would
        average out what its other channels lose to them.
        """
        if not self._is_scaled_along(0):
            return ops.matmul(x, self.restored().T)
        y = ops.matmul(p.cast(x, dtypes.float32), p.cast(self.values, dtypes.float32).T)
        return self._scaled(y, ops.reshape(self.scale, (-1,)))

    def _is_scaled_along(self, axis: int) -> bool:
        return self.scale.size == self.scale.shape[axis]

    def _scaled(self, x: Tensor, scale: Tensor) -> Tensor:
        return p.cast(x * scale, self.dtype)
