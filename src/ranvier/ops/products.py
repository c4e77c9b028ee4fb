"""Sums of products over named axes. Each becomes matrix multiplications."""

import collections
import itertools
import math
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.arguments import whole_number
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.promotion import promote, widened
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import as_axes, as_axis

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: Sequence[Hashable]

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def ordered(self, labels: Sequence[Hashable]) -> Tensor:
        return p.permute_to(self.tensor, [self.labels.index(label) for label in labels])


def matrix_transpose(x: TensorLike, /) -> Tensor:
    """`x` with its last two axes swapped.

    >>> rv.matrix_transpose(rv.ones((5, 2, 3))).shape
    (5, 3, 2)
    """
    return to_tensor(x).mT


def kron(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The Kronecker product: a block like `x2` for each element of `x1`, times that element.

    >>> rv.kron([[1, 10]], [[1], [2]]).tolist()
    [[1, 10], [2, 20]]
    """
    a, b = promote(x1, x2)
    rank = max(a.ndim, b.ndim)
    outer, inner = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    a = p.reshape_to(a, tuple(size for n in outer for size in (n, 1)))
    b = p.reshape_to(b, tuple(size for n in inner for size in (1, n)))
    blocks = a & b if a.dtype == dtypes.bool_ else a * b
    return p.reshape_to(blocks, tuple(m * n for m, n in zip(outer, inner, strict=True)))


def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The dot product of `conj(x1)` and `x2` along `axis` of each. The other axes broadcast.

    >>> rv.vecdot([[1, 2], [3, 4]], [1, 10]).tolist()
    [21, 43]
    """
    a, b = promote(x1, x2)
    rows, columns = (p.move_axis(x, as_axis(axis, x.ndim), x.ndim - 1) for x in (a, b))
    if rows.shape[-1] != columns.shape[-1]:
        raise ShapeError(f"The shapes {a.shape} and {b.shape} differ along axis {axis}.")
    products = widened(p.conjugate(rows)) * widened(columns)
    return p.cast(p.reduce(products, op="add", axes=(products.ndim - 1,)), a.dtype)


def tensordot(
    x1: TensorLike, x2: TensorLike, /, axes: int | Sequence[int | Sequence[int]] = 2
) -> Tensor:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`.

    `axes` may also be two lists of axes. The result has the other axes of `x1`, then of `x2`.

    >>> rv.tensordot(rv.ones((2, 3, 4)), rv.ones((3, 5)), axes=([1], [0])).shape
    (2, 4, 5)
    """
    a, b = promote(x1, x2)
    if not isinstance(axes, Sequence):
        count = whole_number("number of axes", axes, least=0)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"axes is a count, or one list of axes for each tensor, not {axes}.")
    left, right = as_axes(axes[0], a.ndim), as_axes(axes[1], b.ndim)
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ShapeError(f"The axes {left} of {a.shape} and {right} of {b.shape} differ in size.")
    labels = [left[right.index(axis)] if axis in right else a.ndim + axis for axis in range(b.ndim)]
    return _product(_Term(a, range(a.ndim)), _Term(b, labels), keep=set()).tensor


def einsum(subscripts: str, /, *operands: TensorLike) -> Tensor:
    """The sum of products that `subscripts` describes, in NumPy's notation.

    Several operands are multiplied in pairs, each time the pair with the smallest result.

    >>> rv.einsum("ij,j->i", [[1, 2], [3, 4]], [1, 10]).tolist()
    [21, 43]
    """
    tensors = promote(*operands)
    terms, output = _parse(subscripts, tensors)
    dtypes.require("einsum", tensors[0].dtype, "iufc")
    sizes = _label_sizes(subscripts, terms)
    terms = [_diagonals(_without_broadcasts(term, sizes)) for term in terms]

    def needed_without(*done: int) -> set[Hashable]:
        others = [term.labels for place, term in enumerate(terms) if place not in done]
        return set(output).union(*others)

    def result_size(pair: tuple[int, int]) -> int:
        labels = {*terms[pair[0]].labels, *terms[pair[1]].labels} & needed_without(*pair)
        return math.prod(sizes[label] for label in labels)

    terms = [_summed(term, needed_without(place)) for place, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=result_size)
        terms[first] = _product(terms[first], terms[second], needed_without(first, second))
        del terms[second]
    return terms[0].ordered(output)


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[_Term], list[Hashable]]:
    """The labelled operands and the output's labels. Axes under `...` get -1, -2 and so on."""
    if not isinstance(subscripts, str):
        raise ArgumentError("The first argument of einsum is a string such as 'ij,jk->ik'.")
    inputs, arrow, result = "".join(subscripts.split()).partition("->")
    texts = inputs.split(",")
    if len(texts) != len(tensors):
        raise ArgumentError(f"{subscripts!r} names {len(texts)} operands, but got {len(tensors)}.")
    terms = []
    for text, tensor in zip(texts, tensors, strict=True):
        labels = _labels(text, tensor.ndim - sum(map(str.isalpha, text)))
        if len(labels) != tensor.ndim:
            raise ShapeError(f"{text!r} in {subscripts!r} does not fit shape {tensor.shape}.")
        terms.append(_Term(tensor, labels))
    counts = collections.Counter(label for term in terms for label in term.labels)
    unnamed = sum(isinstance(label, int) for label in counts)
    if not arrow:
        once = [label for label, count in counts.items() if isinstance(label, str) and count == 1]
        result = "..." + "".join(sorted(once))
    output = _labels(result, unnamed)
    if len(set(output) & set(counts)) < len(output) or (unnamed and "..." not in result):
        raise ArgumentError(
            f"The output of {subscripts!r} may name each of the operands' labels once, "
            "and must have `...` if they have axes under it."
        )
    return terms, output


def _labels(text: str, unnamed: int) -> list[Hashable]:
    if (match := _TERM.fullmatch(text)) is None:
        raise ArgumentError(f"The einsum term {text!r} may hold only letters and one `...`.")
    before, dots, after = match.groups()
    return [*before, *range(-unnamed if dots else 0, 0), *after]


def _label_sizes(subscripts: str, terms: Sequence[_Term]) -> dict[Hashable, int]:
    sizes: dict[Hashable, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            known = sizes.get(label, 1)
            if len({known, size, 1}) > 2 or size != term.sizes[label]:
                name = repr(label) if isinstance(label, str) else "an axis under `...`"
                shapes = ", ".join(str(term.tensor.shape) for term in terms)
                raise ShapeError(f"In {subscripts!r} on shapes {shapes}, {name} has two sizes.")
            sizes[label] = size if known == 1 else known
    return sizes


def _without_broadcasts(term: _Term, sizes: dict[Hashable, int]) -> _Term:
    """`term` without the axes of size 1 whose labels are longer in other operands."""
    labels = [label for label in term.labels if term.sizes[label] == sizes[label]]
    return _Term(p.reshape_to(term.tensor, tuple(sizes[label] for label in labels)), labels)


def _diagonals(term: _Term) -> _Term:
    """`term` with one axis for each label: the diagonal of those that share it."""
    while repeated := [label for label in term.labels if term.labels.count(label) > 1]:
        label, size = repeated[0], term.sizes[repeated[0]]
        axes = [axis for axis, other in enumerate(term.labels) if other == label][:2]
        others = [axis for axis in range(len(term.labels)) if axis not in axes]
        moved = p.permute_to(term.tensor, others + axes)
        diagonal = p.reshape(moved, shape=(*moved.shape[:-2], size * size))[..., :: size + 1]
        term = _Term(diagonal, [*[term.labels[axis] for axis in others], label])
    return term


def _summed(term: _Term, keep: set[Hashable]) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in keep)
    total = p.reduce(term.tensor, op="add", axes=axes) if axes else term.tensor
    return _Term(total, [label for label in term.labels if label in keep])


def _product(a: _Term, b: _Term, keep: set[Hashable]) -> _Term:
    """The product of two terms, summed over the labels that they share and `keep` lacks."""
    sizes = a.sizes | b.sizes
    batch = [label for label in a.labels if label in b.labels and label in keep]
    depth = [label for label in a.labels if label in b.labels and label not in keep]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(term: _Term, *groups: list[Hashable]) -> Tensor:
        merged = [math.prod(sizes[label] for label in group) for group in groups]
        shape = (*[sizes[label] for label in batch], *merged)
        return p.reshape_to(term.ordered([*batch, *itertools.chain(*groups)]), shape)

    left, right = matrices(a, rows, depth), matrices(b, depth, columns)
    labels = batch + rows + columns
    product = p.dot(left, right) if depth else left * right
    return _Term(p.reshape_to(product, tuple(sizes[label] for label in labels)), labels)
