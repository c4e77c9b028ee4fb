"""Sequences of unequal length: as they are kept, and as a padded batch."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ranvier.core import intake, tree
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.spec import Shape, Spec
from ranvier.core.tensor import Tensor

Indices = NDArray[np.int64]

_SHORTEST = 16


@tree.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """A batch of sequences of unequal length. It is a tree, and a model takes it as one input.

    `values` is `(batch, steps, ...)`. The boolean `mask` is `(batch, steps)`, and is true for each
    sequence's own steps, which come first. `examples` has the numbers that errors call them by.

    >>> batch = data.Padded.of([[7], [8, 9]])
    >>> batch.values.tolist(), batch.mask.tolist()
    ([[7, 0], [8, 9]], [[True, False], [True, True]])
    """

    values: Tensor
    mask: Tensor
    examples: Tensor | None = None

    @classmethod
    def of(cls, sequences: Sequence[Any], steps: int | None = None) -> "Padded":
        """`sequences` with zeros after each, up to `steps` or else to the longest."""
        ragged = Ragged.read(sequences, "the sequences")
        if steps is not None and steps < ragged.shape[1]:
            raise ShapeError(
                f"Example {ragged.lengths.argmax()} has {ragged.shape[1]} steps, so it cannot be "
                f"padded to {steps}."
            )
        return ragged.padded(steps=steps)

    @property
    def shape(self) -> Shape:
        """That of `values`."""
        return self.values.shape

    @property
    def ndim(self) -> int:
        """That of `values`."""
        return self.values.ndim

    def unpadded(self) -> list[NDArray[Any]]:
        """Each sequence as a NumPy array of its own length."""
        values, mask = np.asarray(self.values), np.asarray(self.mask)
        lengths = np.max(mask * np.arange(1, mask.shape[1] + 1), axis=1, initial=0)
        return [row[:length].copy() for row, length in zip(values, lengths.tolist(), strict=True)]

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise DTypeError(
            "This is a padded batch of sequences, and not one tensor. Use its .values, and leave "
            "the padding out by its .mask, which a loss or metric takes as sample_weight=."
        )


class Ragged:
    """Arrays that may differ in their first axis alone, end to end. Errors cite their `numbers`."""

    def __init__(self, arrays: Sequence[NDArray[Any]], numbers: Sequence[int], where: str) -> None:
        first = arrays[0]
        require_steps(arrays, numbers, where)
        for number, array in zip(numbers, arrays, strict=True):
            if array.ndim != first.ndim or array.shape[1:] != first.shape[1:]:
                raise ShapeError(
                    f"The examples of {where} differ in shape: example {numbers[0]} has "
                    f"{first.shape}, but example {number} has {array.shape}. They may differ only "
                    "in the size of their first axis, so pad or resize the others. (A list is a "
                    "sequence of examples: features and labels go in a tuple, (x, y).)"
                )
        if not first.ndim:
            raise ShapeError(f"Example {numbers[0]} of {where} is a number, and not a sequence.")
        self.values = intake.contiguous(np.concatenate(arrays))
        self.lengths = np.array([len(array) for array in arrays], np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self._numbers = np.array(numbers, np.int64)

    @classmethod
    def read(cls, examples: Sequence[Any], where: str) -> "Ragged":
        """The sequences in a user's list."""
        if not len(examples):
            raise ArgumentError(f"There are no examples in {where}.")
        arrays = [
            intake.read(example, f"example {number} of {where}", finite=True)
            for number, example in enumerate(examples)
        ]
        return cls(arrays, range(len(arrays)), where)

    @property
    def shape(self) -> Shape:
        """That of one batch of them all."""
        return (len(self.lengths), int(self.lengths.max()), *self.values.shape[1:])

    def padded(self, rows: Indices | slice = slice(None), steps: int | None = None) -> Padded:
        """The batch of these `rows`, with `steps` steps or else as many as the longest has."""
        lengths = self.lengths[rows]
        places = np.arange(lengths.max() if steps is None else steps)
        mask = places < lengths[:, None]
        values = np.zeros((*mask.shape, *self.values.shape[1:]), self.values.dtype)
        values[mask] = self.values[(self.starts[rows, None] + places)[mask]]
        parts = (values, mask, self._numbers[rows])
        return Padded(*[Tensor(Spec(part.shape, part.dtype), part) for part in parts])


def is_ragged(value: object) -> bool:
    """Whether `value` is a list of arrays or of lists, which differ in length."""
    if type(value) is not list or not all(type(x) is list or getattr(x, "ndim", 0) for x in value):
        return False
    return len(set(map(len, value))) > 1


def is_padded(value: object) -> bool:
    """Whether `value` is a `Padded`, for walks of trees that keep those whole."""
    return isinstance(value, Padded)


def round_length(length: int) -> int:
    """What `length` is padded to where later ones are unknown: 16, 32, 48, 64, 96, 128, 192 ...

    Over lengths that are spread evenly, about a sixth of the steps are then padding.
    """
    unit = max(1 << max((length - 1).bit_length() - 2, 0), _SHORTEST)
    return -(-length // unit) * unit


def require_steps(arrays: Iterable[NDArray[Any]], numbers: Sequence[int], where: str) -> None:
    """Refuse an example that has no steps."""
    shapes = list(zip(numbers, (array.shape for array in arrays), strict=True))
    for number, shape in shapes:
        if shape[:1] == (0,):
            others = (f", while example {n} has {s}" for n, s in shapes if s[:1] != (0,))
            raise ShapeError(
                f"There is an empty sequence in {where}: example {number} has the shape {shape}"
                f"{next(others, '')}. Drop it, or give it one step, such as an id for nothing."
            )
