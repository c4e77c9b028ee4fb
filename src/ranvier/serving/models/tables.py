"""A model's input that has named columns, as one input of a request for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier import nn
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.serving.models.checks import require_characters, require_items
from ranvier.serving.models.ports import TEXT, Arrays, Port

_DTYPES = {"number": np.dtype(np.float64), "boolean": np.dtype(bool)}


class Table:
    """Columns of numbers, which the model takes side by side."""

    def __init__(self, columns: Sequence[str], dtype: np.dtype[Any]) -> None:
        self.ports = {name: Port(dtype, (-1,)) for name in columns}

    def gathered(self, given: Arrays) -> NDArray[Any]:
        """The model's input."""
        columns = self._columns(given)
        for name, column in columns.items():
            if column.dtype == TEXT or not np.isfinite(column).all():
                raise DTypeError(f"The column {name!r} takes a number in each row.")
        return np.stack(list(columns.values()), axis=1)

    def _columns(self, given: Arrays) -> Arrays:
        columns = {name: given[name] for name in self.ports}
        rows = max(x.shape[:1] for x in columns.values())
        for name, x in columns.items():
            if not rows or x.shape not in (rows, (*rows, 1)):
                raise ShapeError(
                    "Each column has the shape [rows], with the same rows, but "
                    f"{name!r} has {list(x.shape)} where the longest has {list(rows)}."
                )
        require_items(rows[0])
        return {name: x.ravel() for name, x in columns.items()}


class RawTable(Table):
    """Columns of any kind and with gaps, which `features` turns into numbers."""

    def __init__(self, features: nn.Features) -> None:
        self._features = features
        kinds = features.kinds.items()
        self.ports = {name: Port(_DTYPES.get(kind, TEXT), (-1,)) for name, kind in kinds}

    def gathered(self, given: Arrays) -> NDArray[Any]:
        columns = self._columns(given)
        texts = (text for x in columns.values() if x.dtype == TEXT for text in x if text)
        require_characters(sum(map(len, texts)))
        return self._features.encode(columns)
