"""Layers that prepare a model's input, with statistics that are taken from the data once."""

import functools
from dataclasses import KW_ONLY, field
from typing import Any, Self

import numpy as np

from ranvier import ops
from ranvier.core import dtypes, intake
from ranvier.core.columns import require_distinct
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.ragged import Ragged, is_ragged
from ranvier.core.tensor import Tensor
from ranvier.nn import checks, functional
from ranvier.nn.graph import narrowing
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope
from ranvier.transforms.compiling.jitted import Jitted


class Normalize(Layer):
    """`(x - mean) / std` with fixed statistics, which are saved with the model.

    They broadcast against the last axes. A `std` of zero, from a constant feature, counts as one.
    The mean comes off before the input is narrowed to the model's dtype, so Unix times stay apart.
    `columns` names the last axis, and a frame that the layer is applied to is matched to them.

    >>> rows = np.array([[1.0, 5.0], [3.0, 5.0]])
    >>> model = nn.Input("x") >> nn.Normalize.from_data(rows)
    >>> model.predict(model.init(rows), rows).tolist()
    [[-1.0, 0.0], [1.0, 0.0]]
    """

    mean: Any
    std: Any
    _: KW_ONLY
    columns: tuple[str, ...] | None = field(default=None, compare=False)

    full_precision = True
    keeps_positions = True

    def __post_init__(self) -> None:
        for option in ("mean", "std"):
            checks.tensor(self, option)
            values = np.asarray(getattr(self, option))
            if dtypes.is_complex(values.dtype) or not np.isfinite(values).all():
                raise ArgumentError(
                    f"Normalize's {option} must be finite and real. Fill in missing values first."
                )
        if (np.asarray(self.std) < 0).any():
            raise ArgumentError("Normalize's std must not be negative.")
        if self.columns is not None:
            columns = tuple(map(str, self.columns))
            require_distinct(columns, columns, "Normalize's data")
            checks.store(self, "columns", columns)

    @property
    def input_columns(self) -> tuple[str, ...] | None:
        """The columns that a model gives this layer of a frame.

        :meta private:
        """
        return self.columns

    @classmethod
    def from_data(cls, x: Any, *, name: str | None = None) -> Self:
        """The layer with the statistics of each channel of `x`, over all its other axes.

        A channel that varies only by rounding is constant, as in scikit-learn. A frame gives the
        layer its `columns`. A list of sequences of unequal length counts as all their steps.
        """
        where = "Normalize's data"
        values = (
            Ragged.read(x, where).values if is_ragged(x) else intake.read(x, where, finite=True)
        )
        data = ops.asarray(values)
        if data.ndim < 2 or not data.size:
            raise ShapeError(f"Expected rows of shape (count, ..., channels), not {data.shape}.")
        return cls(*_statistics(data), columns=intake.columns_of(x), name=name)

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        x = narrowing.undone(scope.floating(x))
        mean, std = (ops.astype(statistic, x.dtype) for statistic in (self.mean, self.std))
        for shape in (mean.shape, std.shape):
            pairs = zip(reversed(shape), reversed(x.shape), strict=False)
            if len(shape) > x.ndim or any(size not in (1, full) for size, full in pairs):
                raise ShapeError(f"Statistics of shape {shape} do not fit the input's last axes.")
        return scope.floating((x - mean) / ops.where(std == 0, 1, std))


# Compiled, so that the sums are added in the same order on every CPU.
@functools.partial(Jitted, is_quiet=True)
def _statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = ops.astype(x, dtypes.float64)
    # Measured from the first row, a constant feature has a variance of exactly zero.
    first = wide[(0,) * (x.ndim - 1)]
    mean, variance = functional.batch_statistics(wide - first)
    mean, std = first + mean, ops.sqrt(variance)
    # What rounding alone can give: scikit-learn's bound, or one step of float32 data.
    noise = x.size // x.shape[-1] * 2.0**-52
    if x.dtype == dtypes.float32:
        noise = max(noise, 2.0**-24)
    return mean, ops.where(std <= noise * abs(mean), 0, std)
