"""Whole matrices of derivatives, from a batch of products with the rows of an identity matrix."""

from collections.abc import Sequence
from typing import Any, Literal

from ranvier.core import dtypes, tree
from ranvier.core import primitives as p
from ranvier.core.errors import DTypeError, unknown_name
from ranvier.core.primitives.layout import offsets
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import staging
from ranvier.transforms.derivatives import Argnums, focus, jvp, require_inexact, vjp
from ranvier.transforms.staging import Function
from ranvier.transforms.vectorize import vmap


def jacobian(
    fn: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    mode: Literal["reverse", "forward"] = "reverse",
) -> Function:
    """The function that gives every derivative of `fn`'s result by argument `argnums`.

    Each leaf of the result becomes a tree like the argument, of shapes `(*result, *argument)`.
    Reverse mode costs a sweep for each element of the result. Forward mode costs one for each
    element of the argument, and goes through `while_loop`.

    >>> rv.jacobian(lambda x: x * x)(rv.asarray([1.0, 2.0])).tolist()
    [[2.0, 0.0], [0.0, 4.0]]
    """
    if mode not in _MODES:
        raise unknown_name("mode", mode, _MODES)

    @staging.wraps("jacobian", fn)
    def matrix(*args: Any, **kwargs: Any) -> Tree:
        partial, chosen = focus(fn, argnums, args, kwargs)
        primals, structure = staging.flatten(chosen, "argument")
        require_inexact(primals, structure)
        with_aux = partial if has_aux else lambda x: (partial(x), None)
        slopes, aux = _MODES[mode](with_aux, structure.unflatten(primals))
        return (slopes, aux) if has_aux else slopes

    return matrix


def hessian(fn: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The function that gives every second derivative of `fn`: forward mode over reverse mode.

    >>> rv.hessian(lambda x: x @ x)(rv.asarray([1.0, 2.0])).tolist()
    [[2.0, 0.0], [0.0, 2.0]]
    """
    return jacobian(jacobian(fn, argnums, has_aux), argnums, has_aux, mode="forward")


def _by_rows(fn: Function, argument: Tree) -> tuple[Tree, Tree]:
    result, pullback, aux = vjp(fn, argument, has_aux=True)
    outputs, returned = tree.flatten(result)
    basis, size = _basis(outputs, "result", "reverse")
    (stacked,) = vmap(pullback, axis_size=size)(returned.unflatten(basis))
    leaves, structure = tree.flatten(stacked)
    blocks = [
        structure.unflatten([_block(leaf, start, output) for leaf in leaves])
        for start, output in zip(_starts(outputs), outputs, strict=True)
    ]
    return returned.unflatten(blocks), aux


def _by_columns(fn: Function, argument: Tree) -> tuple[Tree, Tree]:
    inputs, structure = tree.flatten(argument)
    basis, size = _basis(inputs, "argument", "forward")

    def column(tangent: Tree) -> Tree:
        return jvp(fn, (argument,), (tangent,), has_aux=True)[1:]

    def blocks(leaf: Tensor) -> Tree:
        pieces = []
        for start, x in zip(_starts(inputs), inputs, strict=True):
            piece = _block(leaf, start, x)
            pieces.append(p.permute_to(piece, [*range(x.ndim, piece.ndim), *range(x.ndim)]))
        return structure.unflatten(pieces)

    stacked, aux = vmap(column, out_axes=(0, None), axis_size=size)(structure.unflatten(basis))
    return tree.map(blocks, stacked), aux


def _starts(leaves: Sequence[Tensor]) -> list[int]:
    return offsets([leaf.size for leaf in leaves])


def _basis(leaves: Sequence[Tensor], name: str, mode: str) -> tuple[list[Tensor], int]:
    """An identity matrix over all the elements of `leaves`, cut into a batch for each leaf."""
    size = sum([leaf.size for leaf in leaves])
    basis = []
    for start, leaf in zip(_starts(leaves), leaves, strict=True):
        if not dtypes.is_floating(leaf.dtype):
            raise DTypeError(
                f"A Jacobian in {mode} mode needs a real floating {name}, not {leaf.spec}. For "
                "complex numbers use the other mode, or take real and imaginary parts apart."
            )
        grid = Spec((size, leaf.size), dtypes.int64)
        ones = p.iota(spec=grid, axis=0) == p.iota(spec=grid, axis=1) + start
        basis.append(p.reshape_to(p.cast(ones, leaf.dtype), (size, *leaf.shape)))
    return basis, size


def _block(stacked: Tensor, start: int, leaf: Tensor) -> Tensor:
    """The rows of `stacked` that belong to `leaf`, with its shape in place of their axis."""
    rows = p.slice_axis(stacked, 0, start, leaf.size)
    return p.reshape_to(rows, leaf.shape + stacked.shape[1:])


_MODES = {"reverse": _by_rows, "forward": _by_columns}
