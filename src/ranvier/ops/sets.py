"""Functions whose result's shape depends on the data. They work un-jitted only.

The distinct elements come sorted, and each NaN counts as distinct.
"""

from typing import NamedTuple

import numpy as np

from ranvier.core.contents import host_values, placement_of
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.errors import ShapeError
from ranvier.core.promotion import widened
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import placed
from ranvier.ops.manipulation import flattened


class UniqueAll(NamedTuple):
    """The distinct elements, where each first occurs, which each element is, and how many."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The distinct elements, and how often each occurs."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The distinct elements, and which of them each element is."""

    values: Tensor
    inverse_indices: Tensor


def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    """The indices of the nonzero elements, in row-major order, as one vector for each axis.

    >>> [t.tolist() for t in rv.nonzero([[0, 5], [7, 0]])]
    [[0, 1], [1, 0]]
    """
    x = to_tensor(x)
    if not x.ndim:
        raise ShapeError("A tensor of shape () has no indices for nonzero to give.")
    found = np.nonzero(host_values(x, "the shape that nonzero gives"))
    return tuple(placed(to_tensor(indices), placement_of(x)) for indices in found)


def unique_all(x: TensorLike, /) -> UniqueAll:
    """The distinct elements of `x`, their first flat indices, the inverse, and their counts.

    >>> [t.tolist() for t in rv.unique_all([5, 3, 5])]
    [[3, 5], [1, 0], [1, 0, 1], [1, 2]]
    """
    x = to_tensor(x)
    _, *found = np.unique_all(host_values(widened(x), "the number of unique elements"))
    indices, inverse, counts = (placed(to_tensor(array), placement_of(x)) for array in found)
    return UniqueAll(flattened(x)[indices], indices, inverse, counts)


def unique_counts(x: TensorLike, /) -> UniqueCounts:
    """The distinct elements of `x`, and how often each occurs.

    >>> rv.unique_counts([5, 3, 5]).counts.tolist()
    [1, 2]
    """
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: TensorLike, /) -> UniqueInverse:
    """The distinct elements of `x`, and the indices into them that rebuild `x`.

    >>> rv.unique_inverse([5, 3, 5]).inverse_indices.tolist()
    [1, 0, 1]
    """
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: TensorLike, /) -> Tensor:
    """The distinct elements of `x`.

    >>> rv.unique_values([5, 3, 5]).tolist()
    [3, 5]
    """
    return unique_all(x).values
