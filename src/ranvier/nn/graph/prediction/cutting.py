"""Cutting and padding a model's inputs on the host, and joining the outputs again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ranvier.core import tracing, tree
from ranvier.core.contents import host_values, placement_of
from ranvier.core.errors import ShapeError
from ranvier.core.ragged import Indices, Padded, Ragged, is_padded, round_length
from ranvier.core.tensor import Tensor

Inputs: TypeAlias = dict[str, Any]


def can_be_cut(inputs: Inputs) -> bool:
    """Whether the inputs have the same rows, and are in this process's memory, unplaced."""
    return (
        not tracing.is_tracing()
        and len({x.shape[:1] for x in inputs.values()}) == 1
        and all(
            isinstance(x, np.ndarray) or (isinstance(x, Tensor) and placement_of(x) is None)
            for x in inputs.values()
        )
        and all(x.ndim and x.size for x in inputs.values())
    )


def on_host(inputs: Inputs) -> Any:
    """The inputs with NumPy's arrays for their tensors."""
    return tree.map(lambda x: host_values(x) if isinstance(x, Tensor) else x, inputs)


def count_rows(inputs: Inputs) -> int:
    """The number of rows of the first input."""
    return int(next(iter(inputs.values())).shape[0])


def require_rows(inputs: Inputs) -> int:
    """The number of rows, which all the inputs must have."""
    lengths = {value.shape[:1] for value in inputs.values()}
    if len(lengths) != 1 or lengths == {()}:
        shapes = {name: value.shape for name, value in inputs.items()}
        raise ShapeError(f"To be cut into batches, inputs need equal first axes, not {shapes}.")
    return count_rows(inputs)


def taken(inputs: Any, rows: Indices | slice) -> Any:
    """These `rows` of each input."""
    return tree.map(lambda x: x[rows], inputs)


def in_batches(inputs: Inputs, size: int) -> list[Inputs]:
    """The inputs, `size` rows at a time."""
    starts = range(0, max(require_rows(inputs), 1), size)
    return [taken(inputs, slice(start, start + size)) for start in starts]


def padded(inputs: Inputs, rows: Indices, rounded: bool) -> Inputs:
    """These `rows`, with sequences padded to their longest, or to a `rounded` length."""

    def part(x: Any) -> Any:
        if not isinstance(x, Ragged):
            return taken(x, rows)
        longest = int(x.lengths[rows].max())
        return x.padded(rows, round_length(longest) if rounded else longest)

    return {name: part(x) for name, x in inputs.items()}


def lengthened(x: Any) -> Padded:
    """Sequences of one length as a batch of a round length, in NumPy's arrays."""
    rows, length = x.shape[:2]
    values = np.zeros((rows, round_length(length), *x.shape[2:]), x.dtype.newbyteorder("="))
    mask = np.zeros(values.shape[:2], bool)
    values[:, :length], mask[:, :length] = x, True
    return Padded(values, mask, np.arange(rows, dtype=np.int64))  # type: ignore[arg-type]


def shortened(y: Any) -> Any:
    """An output for what `lengthened` gave, at its own length."""
    return np.stack(y.unpadded()) if is_padded(y) else y


def joined(outputs: Sequence[Any], batches: Sequence[Inputs], join: Any) -> Any:
    """The outputs of all the `batches` as one."""
    if len(outputs) == 1:
        return outputs[0]
    for output, batch in zip(outputs, batches, strict=True):
        check_rows(output, count_rows(batch))
    return tree.map(lambda *parts: join(parts), *outputs)


def check_rows(output: Any, rows: int) -> None:
    """Refuse an output that does not have the batch's `rows`."""
    for value in tree.leaves(output):
        if value.shape[:1] != (rows,):
            raise ShapeError(
                f"A batch of {rows} rows gave an output of shape {value.shape}, so the batches' "
                "outputs cannot be joined. Predict without batch_size."
            )
