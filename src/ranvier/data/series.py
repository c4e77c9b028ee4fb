"""Examples cut from one long series."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core import intake
from ranvier.core.arguments import whole_number
from ranvier.core.errors import ShapeError


def windows(
    series: Any, length: int, horizon: int = 1, stride: int = 1
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The source `(past, future)`: `length` steps of `series`, and the `horizon` that follow them.

    An example starts at every `stride`-th step. For a series of shape `(steps, ...)`, the two are
    `(examples, length, ...)` and `(examples, horizon, ...)`. They are read-only views of it.

    >>> past, future = data.windows(np.arange(6), 3, stride=2)
    >>> past.tolist(), future.tolist()
    ([[0, 1, 2], [2, 3, 4]], [[3], [5]])
    """
    length, horizon = whole_number("length", length, 1), whole_number("horizon", horizon, 1)
    stride = whole_number("stride", stride, 1)
    values = intake.read(series, "the series", finite=True)
    if not values.ndim or len(values) < length + horizon:
        raise ShapeError(
            f"A window of {length} steps and its horizon of {horizon} need a series of at least "
            f"{length + horizon} along its first axis, but this one has the shape {values.shape}."
        )
    spans = np.lib.stride_tricks.sliding_window_view(values, length + horizon, axis=0)
    spans = np.moveaxis(spans[::stride], -1, 1)
    return spans[:, :length], spans[:, length:]
