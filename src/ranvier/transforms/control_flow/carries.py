"""Tracing the body of a loop, whose carry must come back with the type that it went in with."""

from collections.abc import Callable, Sequence

from ranvier.core import dtypes, tree
from ranvier.core.conversion import scalar_type, to_tensor
from ranvier.core.spec import Spec
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import staging
from ranvier.transforms.staging import Staged, specs_of


def stage_body(
    body: Callable[[Tree, Tree], tuple[Tree, Tree]],
    carry: Tree,
    row: Structure,
    row_specs: Sequence[Spec],
) -> tuple[Staged, list[Tensor]]:
    """Trace `body(carry, x) -> (carry, y)`, and give the leaves of the first carry with it.

    A Python scalar in `carry` takes the dtype that the body returns for it.
    """
    first, structure = staging.flatten(carry, "carry")
    given = tree.leaves(carry)
    arguments = tree.flatten((carry, row.unflatten(row_specs)))[1]

    def checked(carry: Tree, x: Tree) -> tuple[Tree, Tree]:
        carry, y = body(carry, x)
        staging.require_structure("The body's carry", tree.flatten(carry)[1], "carry", structure)
        specs = iter(specs_of(first))
        leaves, _ = staging.flatten(carry, "carry", lambda x: staging.adapt(x, next(specs)))
        return structure.unflatten(leaves), y

    while True:
        staged = staging.stage(checked, arguments, [*specs_of(first), *row_specs])
        returned = staged.graph.output_specs[: len(first)]
        changing = [
            index
            for index, (leaf, spec) in enumerate(zip(given, returned, strict=True))
            if (kind := scalar_type(leaf))
            and spec.dtype != first[index].dtype
            and dtypes.promote_scalar(spec.dtype, kind) == spec.dtype
        ]
        if not changing:
            staging.require_specs("The body's carry", returned, "carry", specs_of(first), structure)
            return staged, first
        for index in changing:
            given[index] = first[index] = to_tensor(given[index], returned[index].dtype)
