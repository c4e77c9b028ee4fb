"""From the named arrays of a request to a model's own inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core import dtypes
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.serving.models.checks import require_names
from ranvier.serving.models.ports import TEXT, Arrays, Port
from ranvier.serving.models.signature import Signature
from ranvier.serving.models.tables import RawTable, Table

#: After the name of a padded input or output, this names the lengths of its rows.
LENGTHS = ".lengths"


class Intake:
    """Reads requests for a model whose inputs have these `ports`."""

    def __init__(self, signature: Signature, ports: Mapping[str, Port]) -> None:
        self._signature, self._own = signature, ports
        self._tables: dict[str, Table] = {}
        #: Those of a request, which has one for each column of a table.
        self.ports: dict[str, Port] = {}
        for name, port in ports.items():
            if name in signature.features:
                self._tables[name] = RawTable(signature.features[name])
            elif name in signature.columns and len(port.shape) == 2:
                self._tables[name] = Table(signature.columns[name], port.dtype)
            self.ports |= self._tables[name].ports if name in self._tables else {name: port}

    def read(self, given: Arrays) -> tuple[Arrays, Arrays]:
        """The model's inputs, and the lengths of the rows of those that were given some."""
        layers, required = self._signature.inputs, self._signature.required
        spread = {name: own for name, own in self._tables.items() if self._is_spread(name, given)}
        needed = [name for name in required if name not in spread]
        needed += [column for table in spread.values() for column in table.ports]
        optional = [name for name in layers if name not in required and name not in self._tables]
        lengths = {name: given[name + LENGTHS] for name in layers if name + LENGTHS in given}
        require_names(given.keys() - {name + LENGTHS for name in lengths}, needed, optional)
        arrays = {name: given[name] for name in layers if name in given}
        arrays |= {name: table.gathered(given) for name, table in spread.items()}
        for name, x in arrays.items():
            layers[name].check(x.shape)
        return {name: self._cast(name, x) for name, x in arrays.items()}, lengths

    def _is_spread(self, name: str, given: Arrays) -> bool:
        """Whether a table comes as columns. One of numbers may come whole, under its own name."""
        columns = self._tables[name].ports
        if not given.keys().isdisjoint(columns):
            return True
        is_whole = name in given and name not in self._signature.features
        return name in self._signature.required and not is_whole

    def _cast(self, name: str, x: NDArray[Any]) -> NDArray[Any]:
        """`x` in the one dtype that has been compiled."""
        if name in self._signature.features:
            return x
        if x.dtype == TEXT:
            raise DTypeError(f"The input {name!r} takes numbers, and not BYTES.")
        wanted = self._own[name].dtype
        if x.dtype.kind == "f" and not dtypes.is_floating(wanted):
            raise DTypeError(f"The input {name!r} is {wanted}, but this is {x.dtype}.")
        with np.errstate(over="ignore"):
            cast = x.astype(wanted, copy=False)
        if not (np.isfinite(cast) if dtypes.is_floating(wanted) else cast == x).all():
            raise ArgumentError(f"The input {name!r} has a value that is missing or no {wanted}.")
        return cast


def unpadded(name: str, x: NDArray[Any], lengths: NDArray[Any] | None) -> list[NDArray[Any]]:
    """Each row of `x`, at its own length."""
    rows, steps = x.shape[:2]
    if lengths is None:
        return list(x)
    is_whole = lengths.dtype.kind in "iu" and lengths.shape == (rows,)
    if not is_whole or not 1 <= lengths.min() <= lengths.max() <= steps:
        raise ShapeError(f"{name + LENGTHS!r} must be {rows} integers from 1 to {steps}.")
    return [row[:length] for row, length in zip(x, lengths.tolist(), strict=True)]
