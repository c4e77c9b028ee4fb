"""A tensor as a heat map, in a terminal or a notebook."""

import itertools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core import dtypes, lazy
from ranvier.core.contents import host_values
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.promotion import widened

_MOST_CELLS, _MOST_MAPS = 64, 16
_SHADES = " .:-=+*#%@"
# The 24 greys of a 256-colour terminal start here, and this is its red.
_FIRST_GREY, _GREYS, _RED = 232, 24, 196


def heatmap(x: TensorLike, /) -> "Heatmap":
    """A picture of the last two axes of `x`, to `print` or to show in a notebook.

    It runs from black at the least finite value to white at the greatest, and is red where a value
    is not finite. Without colours it uses denser characters for greater values, and `?`. Blocks of
    a large matrix are averaged, and of a stack it shows the first 16.

    >>> print(rv.heatmap([[1, 4, 9], [9, rv.nan, 2]]))
    float32[2,3] from 1 to 9
    |  --@@|
    |@@??..|
    """
    x = to_tensor(x)
    dtypes.require("heatmap", x.dtype, "biuf")
    return Heatmap(host_values(widened(x), "a heat map"), str(x.spec))


class Heatmap:
    """What `heatmap` gives."""

    def __init__(self, values: NDArray[Any], title: str) -> None:
        self._values = np.atleast_2d(values)
        finite = values[np.isfinite(values)]
        self._low = float(finite.min()) if finite.size else 0.0
        self._high = float(finite.max()) if finite.size else 0.0
        self._title = title + (f" from {self._low:.4g} to {self._high:.4g}" if finite.size else "")
        if values.size and (count := math.prod(values.shape[:-2])) > _MOST_MAPS:
            self._title += f", the first {_MOST_MAPS} of {count} maps"

    def __repr__(self) -> str:
        is_terminal = sys.stdout is not None and sys.stdout.isatty()
        has_colours = is_terminal and not os.environ.get("NO_COLOR")
        cell, row = (_coloured, "{}\x1b[0m") if has_colours else (_shaded, "|{}|")
        lines = [self._title]
        with lazy.importing():  # It loads three libraries of compression, which would slow a start.
            import shutil

        for label, levels in self._maps(max(1, shutil.get_terminal_size().columns // 2 - 1)):
            lines += [label] if label else []
            lines += [row.format("".join(map(cell, each))) for each in levels]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        figures = "".join(
            f'<figure style="display:inline-block;margin:4px">{_drawn(levels)}'
            f"<figcaption>{label}</figcaption></figure>"
            for label, levels in self._maps(_MOST_CELLS)
        )
        return f"<div><code>{self._title}</code><br>{figures}</div>"

    def _maps(self, columns: int) -> Iterator[tuple[str, NDArray[Any]]]:
        """The index of each matrix as text, and its cells from 0 to 1."""
        if not self._values.size:
            return
        # In units of the largest size, no difference or sum overflows.
        unit = max(abs(self._low), abs(self._high)) or 1.0
        low, span = self._low / unit, self._high / unit - self._low / unit
        for index in itertools.islice(np.ndindex(self._values.shape[:-2]), _MOST_MAPS):
            matrix = self._values[index].astype(np.float64)
            levels = np.where(np.isfinite(matrix), (matrix / unit - low) / (span or 1), np.nan)
            for axis, most in enumerate((_MOST_CELLS, min(columns, _MOST_CELLS))):
                size = levels.shape[axis]
                starts = np.arange(0, size, math.ceil(size / most))
                counts = np.expand_dims(np.diff(starts, append=size), 1 - axis)
                levels = np.add.reduceat(levels, starts, axis) / counts
            yield str(list(index)) if index else "", levels


def _step(level: float, steps: int) -> int:
    return min(int(level * steps), steps - 1)


def _shaded(level: float) -> str:
    return 2 * ("?" if math.isnan(level) else _SHADES[_step(level, len(_SHADES))])


def _coloured(level: float) -> str:
    return f"\x1b[48;5;{_RED if math.isnan(level) else _FIRST_GREY + _step(level, _GREYS)}m  "


def _drawn(levels: NDArray[Any]) -> str:
    rows, columns = levels.shape
    side = min(24, 320 // max(rows, columns))
    cells = "".join(
        f'<path d="M{j} {i}h1v1h-1z" fill="#'
        f'{"ff0000" if math.isnan(level) else f"{_step(level, 256):02x}" * 3}"/>'
        for (i, j), level in np.ndenumerate(levels)
    )
    return (
        f'<svg width="{side * columns}" height="{side * rows}" viewBox="0 0 {columns} {rows}" '
        f'shape-rendering="crispEdges" style="outline:1px solid grey">{cells}</svg>'
    )
