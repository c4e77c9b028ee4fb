"""A transform for each group of parameters."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from ranvier.core import tree
from ranvier.core.errors import DTypeError, unknown_name
from ranvier.core.tree import Tree
from ranvier.optim.chaining import Chain
from ranvier.optim.masking import masked
from ranvier.optim.settings import factory
from ranvier.optim.transform import MaskLike, Transform


class HasLabel(NamedTuple):
    """The mask of one group, from a function that labels parameters. It compares and pickles."""

    labels_of: Callable[[Tree], Tree]
    label: Hashable
    known: tuple[Hashable, ...]

    def __call__(self, params: Tree) -> Tree:
        return _mask(self.labels_of(params), self.label, self.known)


def _mask(labels: Tree, wanted: Hashable, known: tuple[Hashable, ...]) -> Tree:
    for label in tree.leaves(labels):
        if not isinstance(label, Hashable) or label not in known:
            raise unknown_name("label", label, map(str, known))
    return tree.map(lambda label: bool(label == wanted), labels)


@factory
def multi_transform(transforms: Mapping[Hashable, Transform], param_labels: MaskLike) -> Transform:
    """Give each parameter to the one of `transforms` that its label names.

    `param_labels` is a tree of labels, in which one may stand for a whole subtree, or a function
    from the parameters to such a tree. The rate that loops report is that of the first label in
    sorted order, and a change of rate scales every group's alike.

    >>> groups = {"slow": optim.sgd(0.25), "fast": optim.sgd(2.0)}
    >>> optimizer = optim.multi_transform(groups, {"body": "slow", "head": "fast"})
    >>> grads = {"body": rv.asarray(1.0), "head": rv.asarray(1.0)}
    >>> rv.tree.map(float, optimizer.update(grads, optimizer.init(grads))[0])
    {'body': -0.25, 'head': -2.0}
    """
    if not isinstance(transforms, Mapping) or not transforms:
        raise DTypeError(f"transforms is a dict of optimizers by label, not {transforms!r}.")
    known = tuple(sorted(transforms, key=str))

    def mask_for(label: Hashable) -> MaskLike:
        if callable(param_labels):
            return HasLabel(param_labels, label, known)
        return _mask(param_labels, label, known)

    return Chain(tuple(masked(transforms[label], mask_for(label)) for label in known))
