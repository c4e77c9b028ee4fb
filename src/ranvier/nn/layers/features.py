"""The layer that takes a raw table."""

import functools
from collections.abc import Mapping
from dataclasses import field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.columns import require_distinct
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Tracer
from ranvier.nn import checks, functional, initializers
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope
from ranvier.nn.tabular.fields import Encoder, Field, RowFormat, fields_of
from ranvier.nn.tabular.kinds import KINDS

_SMALL = initializers.normal(0.05)


class Features(Layer):
    """Takes a raw frame and gives a row of floats for each row. Make one with `from_frame`.

    Numbers are scaled, gaps are filled and flagged, and dates become a time and its phases.
    Categories and the words of texts get trained vectors of `width`, and unseen ones get zeros.
    Apply it straight to an `Input`. What it learnt of the columns is saved with the model.

    >>> frame = {"age": [30, None, 50], "town": ["Ayr", "Bath", "Ayr"]}
    >>> model = nn.Input("x") >> nn.Features.from_frame(frame, width=2)
    >>> model.predict(model.init(frame), {"town": ["Cork"], "age": [60]}).tolist()
    [[2.0, 0.0, 0.0, 0.0]]
    """

    # A checkpoint leaves them out of its text. It checks the data that they have encoded.
    fields: tuple[tuple[Any, ...], ...] = field(compare=False)
    width: int = 8

    full_precision = True

    def __post_init__(self) -> None:
        checks.counts(self, "width")
        try:
            fields = [Field(*each) for each in self.fields]
        except TypeError:
            fields = []
        if not fields or any(each.kind not in KINDS for each in fields):
            raise checks.bad_option(self, "fields", "those that Features.from_frame(frame) finds")
        checks.store(self, "fields", tuple(map(tuple, fields)))
        require_distinct(self.input_columns, self.input_columns, "Features' frame")

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        kinds: Mapping[str, str] | None = None,
        width: int = 8,
        name: str | None = None,
    ) -> Self:
        """The layer for the columns of `frame`, which is the training data without its targets.

        It is a frame of pandas, Polars or Arrow, a dict of columns, a list of rows or a matrix.
        Whole numbers are categories if their name is an id's or a code's, such as `user_id` or
        `zip`. `kinds` overrules what columns are taken for, as in `{"ward": "category"}`.
        """
        return cls(tuple(fields_of(frame, "the frame", kinds)), width, name=name)

    @property
    def kinds(self) -> dict[str, str]:
        """By column, in order: "number", "boolean", "date", "category", "text" or "empty".

        >>> nn.Features.from_frame({"paid": ["1.5", "NA"], "on": ["2024-01-31", ""]}).kinds
        {'paid': 'number', 'on': 'date'}
        """
        return {name: kind for name, kind, *_ in self.fields}

    def encode(self, frame: Any) -> NDArray[np.float64]:
        """`frame` as the numbers that compiled code takes in its place, `(rows, 1, cells)`.

        `predict`, `init` and trainers do this themselves. A custom loop, a function under `rv.jit`
        and an exported model need it done. The middle axis tells the result from a raw matrix.
        """
        return self.encoder.encode(frame, "the frame")[:, None]

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The columns that a model gives this layer of a frame.

        :meta private:
        """
        return tuple(self.kinds)

    def encode_input(self, value: Any, where: str) -> Any:
        """What a model puts in the place of `value`, which may have been encoded already.

        :meta private:
        """
        if isinstance(value, Spec) and value.shape[1:] == (len(self.fields),):
            return Spec((value.shape[0], 1, self.encoder.row_format.cells), dtypes.float64)
        if isinstance(value, Spec | Tracer) or getattr(value, "ndim", None) == 3:
            return value
        if isinstance(value, Mapping) and any(isinstance(x, Tracer) for x in value.values()):
            raise DTypeError(
                f"The columns of {where} are inside compiled code, where Features cannot read "
                "them. Give data.batches a frame, or pass features.encode(table)."
            )
        return self.encoder.encode(value, where)[:, None]

    @functools.cached_property
    def encoder(self) -> Encoder:
        """The fields, ready for use.

        :meta private:
        """
        return Encoder([Field(*each) for each in self.fields])

    def apply(self, scope: Scope, x: Tensor) -> Tensor:
        return embedded(scope, x, self.encoder.row_format, self.width)

    def __repr__(self) -> str:
        named = "" if self.name is None else f", name={self.name!r}"
        return f"Features(<{len(self.fields)} columns>, width={self.width}{named})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "encoder"}


def embedded(scope: Scope, x: Tensor, row_format: RowFormat, width: int) -> Tensor:
    """The encoded rows `x` with a vector in place of each column's ids."""
    cells = row_format.cells
    if x.shape[1:] != (1, cells):
        raise ShapeError(
            "Features reads a table before any compiled code runs, so apply it straight to an "
            "Input. Under rv.jit, in a custom loop or from a dataset, give the model "
            f"features.encode(frame), of shape (rows, 1, {cells})."
        )
    x = ops.reshape(x, (x.shape[0], cells))
    if not row_format.slots:
        return scope.floating(x)
    kernel = scope.param("kernel", (row_format.rows, width), _SMALL)
    parts, start = [scope.floating(x[:, : row_format.numbers])], row_format.numbers
    for slots in row_format.slots:
        ids = ops.astype(x[:, start : start + slots], dtypes.int32)
        is_known = ops.expand_dims(ids > 0, axis=-1)
        total = ops.sum(ops.where(is_known, functional.embedding(ids, kernel), 0), axis=1)
        # By the root of their number, so that long texts and short ones start on one scale.
        parts.append(total / ops.sqrt(ops.maximum(ops.sum(scope.floating(is_known), axis=1), 1)))
        start += slots
    return ops.concat(parts, axis=1)
