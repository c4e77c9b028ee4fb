"""Transforms that add something to the gradients."""

import numbers
from dataclasses import field

from ranvier import ops
from ranvier.core import dtypes, tree
from ranvier.core.errors import DTypeError
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.ops.random.keys import KEY
from ranvier.optim import moments
from ranvier.optim.leaves import map_leaves, scaled
from ranvier.optim.masking import masked
from ranvier.optim.schedules import Schedule, ScheduleLike, as_schedule
from ranvier.optim.settings import TUNABLE, Number, factory, number, run_time
from ranvier.optim.transform import Context, MaskLike, Transform, new_count


class AddDecayedWeights(Transform):
    weight_decay: Schedule = field(metadata=TUNABLE)

    _keeps_rows_apart = True

    def _init(self, params: Tree) -> Tree:
        return {"count": new_count()}

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        self._expect(memory, "count")
        count = memory["count"]
        # Decay stops at the floor, or it would take a dead unit's weights into the subnormals.
        params = tree.map(moments.first_moment, context.require_params("Weight decay"))
        pull = scaled(params, self.weight_decay._at(count))
        return map_leaves(ops.add, grads, pull), {"count": count + 1}


class AddNoise(Transform):
    eta: Number = field(metadata=TUNABLE)
    gamma: Number = field(metadata=TUNABLE)
    key: tuple[Number, ...] = field(metadata=TUNABLE)

    def _init(self, params: Tree) -> Tree:
        key = ops.astype(ops.stack([run_time(word) for word in self.key]), dtypes.uint32)
        return {"count": new_count(), "key": key}

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        self._expect(memory, "key")
        count = memory["count"] + 1
        deviation = ops.sqrt(self.eta / ops.astype(count, dtypes.float64) ** self.gamma)
        pair = ops.random.split(memory["key"])
        leaves, structure = tree.flatten(grads)
        keys = ops.random.split(pair[1], len(leaves))
        noise = [ops.random.normal(keys[i], x.shape, dtype=x.dtype) for i, x in enumerate(leaves)]
        updates = map_leaves(ops.add, grads, scaled(tree.unflatten(structure, noise), deviation))
        return updates, {"count": count, "key": pair[0]}


@factory
def add_decayed_weights(weight_decay: ScheduleLike = 0.0, mask: MaskLike = None) -> Transform:
    """Add `weight_decay * parameter`, for the parameters that `mask` selects (see `masked`).

    >>> decay = optim.add_decayed_weights(0.5)
    >>> params = rv.asarray([2.0, 4.0])
    >>> decay.update(rv.zeros(2), decay.init(params), params)[0].tolist()
    [1.0, 2.0]
    """
    decay = AddDecayedWeights(as_schedule("weight_decay", weight_decay))
    return decay if mask is None else masked(decay, mask)


@factory
def add_noise(eta: Number, gamma: Number, key: int | Tensor = 0) -> Transform:
    """Add normal noise of variance `eta / t ** gamma` at update `t`, counting from 1.

    `key` is a seed or an `rv.random` key.

    >>> transform, grads = optim.add_noise(0.01, 0.55, key=0), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [3.02, -4.077]
    """
    words = ops.random.key(int(key)) if isinstance(key, numbers.Integral) else key
    if not (isinstance(words, Tensor) and words.spec is KEY):
        raise DTypeError(f"key must be an integer seed or an rv.random key, but got {key!r}.")
    return AddNoise(
        number("eta", eta, least=0),
        number("gamma", gamma),
        (number("key", words[0]), number("key", words[1])),
    )
