"""Tables, of which a batch uses only a few rows, and the optimizer that leaves the rest alone."""

from collections.abc import Callable, Container
from dataclasses import field

from ranvier import ops
from ranvier.core import tree
from ranvier.core.structure import Path
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.optim.accumulation import MultiSteps
from ranvier.optim.chaining import Chain
from ranvier.optim.masking import Masked
from ranvier.optim.settings import TUNABLE, factory
from ranvier.optim.transform import Context, Transform, as_transform


class Lazy(Transform):
    inner: Transform = field(metadata=TUNABLE)

    def _init(self, params: Tree) -> Tree:
        return self.inner._init(params)

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        used = {
            path: ops.any(grad != 0, axis=tuple(range(1, grad.ndim)), keepdims=True)
            for path, grad in zip(*tree.flatten_with_paths(grads)[:2], strict=True)
            if (grad.ndim > 1 if context.tables is None else path in context.tables)
        }
        context = context._replace(used_rows=used)
        updates, new = self.inner._update(grads, memory, context)
        kept = map_tables(lambda path, a, b: ops.where(used[path], a, b), used, grads, new, memory)
        return context.on_used_rows(updates), kept

    def _rate(self, memory: Tree) -> Tensor | None:
        return self.inner._rate(memory)

    def can_skip_rows(self, table: Path, params: Tree, is_lazy: bool = False) -> bool:
        return self.inner.can_skip_rows(table, params, is_lazy=True)


@factory
def lazy(optimizer: Transform) -> Transform:
    """`optimizer`, but the rows of a table that a batch did not use stay, and so do their moments.

    A trainer's step then costs the same for a table of any size. `lazy(adam(...))` is PyTorch's
    `SparseAdam` for tables and plain Adam for the rest. A row is used if its gradient is not all
    zero, so padding uses none. In a trainer, a table is a parameter that is only looked up by rows.
    A direct call to `update` sees only gradients, and takes any with several axes for a table's.

    >>> optimizer, table = optim.lazy(optim.sgd(1.0, momentum=0.5)), rv.zeros((2, 1))
    >>> _, state = optimizer.update(rv.asarray([[1.0], [1.0]]), optimizer.init(table))
    >>> updates, _ = optimizer.update(rv.asarray([[1.0], [0.0]]), state)
    >>> optim.apply_updates(table, updates).tolist()
    [[-1.5], [0.0]]
    """
    return _lazy(as_transform(optimizer))


def _lazy(transform: Transform) -> Transform:
    """An accumulated update uses the rows of all its batches, so laziness goes inside that."""
    if isinstance(transform, MultiSteps):
        return MultiSteps(_lazy(transform.opt), transform.every_k_schedule, transform.use_grad_mean)
    if isinstance(transform, Masked):
        return Masked(_lazy(transform.inner), transform.mask)
    if isinstance(transform, Chain) and _accumulates(transform):
        return Chain(tuple(map(_lazy, transform.parts)))
    return Lazy(transform)


def _accumulates(transform: Transform) -> bool:
    if isinstance(transform, Chain):
        return any(map(_accumulates, transform.parts))
    if isinstance(transform, Masked):
        return _accumulates(transform.inner)
    return isinstance(transform, MultiSteps)


def map_tables(
    fn: Callable[..., Tensor], tables: Container[Path], params: Tree, values: Tree, *rest: Tree
) -> Tree:
    """`values`, with `fn(table, leaf, *leaves of rest)` for each leaf that goes with a table.

    A moment goes with the parameter that has its shape, and whose path is the end of its own.
    """
    pairs = zip(*tree.flatten_with_paths(params)[:2], strict=True)
    shapes = {path: param.shape for path, param in pairs}

    def visit(path: Path, leaf: Tensor, *others: Tensor) -> Tensor:
        ends = (path[start:] for start in range(len(path) + 1))
        owner = next((end for end in ends if end in shapes), None)
        if owner is None or owner not in tables or getattr(leaf, "shape", ()) != shapes[owner]:
            return leaf
        return fn(owner, leaf, *others)

    paths, leaves, structure = tree.flatten_with_paths(values)
    return structure.unflatten(map(visit, paths, leaves, *map(tree.leaves, rest)))
