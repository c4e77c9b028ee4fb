"""A tree of tensors as one vector."""

from collections.abc import Callable

from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, common_dtype, to_tensor
from ranvier.core.errors import ShapeError
from ranvier.core.primitives.layout import offsets
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.ops.creation import zeros
from ranvier.ops.manipulation import concat, flattened
from ranvier.transforms import staging


def ravel(tree: Tree) -> tuple[Tensor, Callable[[TensorLike], Tree]]:
    """The leaves of `tree` as one vector, and the function that makes such a tree of a vector.

    It is JAX's `ravel_pytree`. The vector has the leaves' common dtype. Unlike JAX's, the function
    always gives each leaf the dtype that it had, whatever the vector's is.

    >>> vector, unravel = rv.tree.ravel({"bias": 1.0, "kernel": rv.zeros((1, 2))})
    >>> vector.tolist(), unravel(vector + 1)["kernel"].tolist()
    ([1.0, 0.0, 0.0], [[1.0, 1.0]])
    """
    leaves, structure = staging.flatten(tree, "tree")
    specs, dtype = staging.specs_of(leaves), common_dtype(leaves)
    sizes = [spec.size for spec in specs]

    def unravel(vector: TensorLike) -> Tree:
        flat = to_tensor(vector, None if hasattr(vector, "dtype") else dtype)
        if flat.shape != (sum(sizes),):
            raise ShapeError(
                f"This tree needs a vector of shape ({sum(sizes)},), not {flat.shape}."
            )
        return structure.unflatten(
            p.cast(p.reshape_to(p.slice_axis(flat, 0, start, spec.size), spec.shape), spec.dtype)
            for start, spec in zip(offsets(sizes), specs, strict=True)
        )

    parts = [p.cast(flattened(leaf), dtype) for leaf in leaves]
    return concat(parts) if parts else zeros(0), unravel
