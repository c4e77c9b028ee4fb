"""Transforms in sequence."""

from dataclasses import field

from ranvier.core.structure import Path
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.optim.settings import TUNABLE, factory
from ranvier.optim.transform import Context, Transform, as_transform


class Chain(Transform):
    parts: tuple[Transform, ...] = field(metadata=TUNABLE)

    def _init(self, params: Tree) -> Tree:
        return tuple(part._init(params) for part in self.parts)

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        memories = []
        for part, old in self._paired(memory):
            grads, new = part._update(grads, old, context)
            grads = context.on_used_rows(grads)
            memories.append(new)
        return grads, tuple(memories)

    def _rate(self, memory: Tree) -> Tensor | None:
        rates = (part._rate(own) for part, own in self._paired(memory))
        return next((rate for rate in rates if rate is not None), None)

    def can_skip_rows(self, table: Path, params: Tree, is_lazy: bool = False) -> bool:
        return all(part.can_skip_rows(table, params, is_lazy) for part in self.parts)

    def _paired(self, memory: Tree) -> list[tuple[Transform, Tree]]:
        if not (isinstance(memory, tuple | list) and len(memory) == len(self.parts)):
            raise self._foreign_state()
        return list(zip(self.parts, memory, strict=True))


@factory
def chain(*transforms: Transform) -> Transform:
    """Apply `transforms` in order, each to the updates of the one before.

    >>> optimizer = optim.chain(optim.clip(1.0), optim.sgd(0.5))
    >>> grads = rv.asarray([4.0, -0.5])
    >>> optimizer.update(grads, optimizer.init(grads))[0].tolist()
    [-0.5, 0.25]
    """
    return Chain(tuple(map(as_transform, transforms)))
