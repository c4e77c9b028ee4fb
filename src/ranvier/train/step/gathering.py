"""The terms of a loss that `MultiSteps` gathers apart, so that small batches equal a large one.

Each output's loss is a mean over weights of its own, and so is each loss that a layer adds. A term
costs a backward pass and a copy of the gradients, so added losses with equal weights share one.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from ranvier import ops, optim, transforms
from ranvier.core.errors import ArgumentError
from ranvier.core.primitives import provided
from ranvier.core.ragged import is_padded
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn import Model, Weights
from ranvier.nn.graph.execution import ForwardResult
from ranvier.nn.losses import masked
from ranvier.nn.losses.selection import is_ctc, unwrap
from ranvier.nn.scope import AddedLoss
from ranvier.optim.accumulation import NOT_OUTERMOST, has_multi_steps
from ranvier.train.step.objective import Score, Term, split_batch, total, weighted_pass
from ranvier.train.step.tally import Means

#: The entry of the carry that has the `Groups`.
ENTRY = "added_losses"

#: The names of the added losses in each term. As keys, they are known while a step is traced.
Groups: TypeAlias = list[dict[str, None]]

# Beside any other weight it is nothing, and a float32 gradient times it does not vanish.
_NEGLIGIBLE = 2.0**-60


def groups_of(model: Model, weights: Weights, batch: Tree) -> Groups:
    """The losses that `model` adds for a batch, grouped by what decides their weights.

    Sizes may agree in one batch by chance. So those of a group also come from layers of one class,
    which depend on the same inputs.
    """
    origins: list[frozenset[int]] = []
    for place, step in enumerate(model.plan.steps):
        origins.append(frozenset().union(*(origins[n] for n in step.sources)) or frozenset([place]))
    groups: dict[Hashable, dict[str, None]] = {}

    def visit(weights: Weights, batch: Tree) -> None:
        x, _, sample_weight = split_batch(batch)
        losses = weighted_pass(model, weights, x, sample_weight, ops.random.key(0)).losses
        for (path, turn), place in _named(losses).items():
            values, mask, _, counted = losses[place]
            makers = tuple(
                (type(step.layer), own)
                for step, own in zip(model.plan.steps, origins, strict=True)
                if f"{path}/".startswith(f"{step.path}/")
            )
            shapes = (None if each is None else each.shape for each in (values, mask, counted))
            groups.setdefault((makers, turn, *shapes), {})[f"{path}#{turn}"] = None

    transforms.eval_shape(visit, weights, batch)
    return list(groups.values())


def prepared(carry: Tree, optimizer: optim.Transform, outputs: int, groups: Groups) -> Tree:
    """`carry`, fit for the losses of that many `outputs` and these `groups` of added ones."""
    count = outputs + len(groups)
    if count == 1 or not isinstance(optimizer, optim.MultiSteps) or not optimizer.use_grad_mean:
        return carry
    split = {**carry, "optimizer": optimizer.split_by_term(carry["optimizer"], count)}
    return split | {ENTRY: groups} if groups else split


def is_by_term(optimizer: optim.Transform, state: Tree) -> bool:
    """Whether `optimizer` takes a gradient for each term."""
    return isinstance(optimizer, optim.MultiSteps) and optimizer.gathers_by_term(state)


def terms_of(scored: Score, losses: Sequence[AddedLoss], groups: Groups) -> Means:
    """A term for each output and each group. The other added losses are in the first."""
    values, weights, added = list(scored.terms.values), list(scored.terms.weights), scored.added
    places = {f"{path}#{turn}": place for (path, turn), place in _named(losses).items()}
    grouped = {name: places.get(name) for group in groups for name in group}
    if groups and (strays := grouped.keys() ^ places.keys()):
        raise ArgumentError(
            f"The layer {min(strays).rpartition('#')[0]!r} adds a loss for some batches only, "
            "which MultiSteps cannot gather. Add zeros for the others."
        )
    if rest := [value for place, value in enumerate(added.values) if place not in grouped.values()]:
        values[0] += total(rest)
        # A penalty on weights applies even if no example does.
        weights[0] = ops.where(weights[0] == 0, _NEGLIGIBLE, weights[0])
    for group in groups:
        members = [places[name] for name in sorted(group)]
        own = ops.stack([added.weights[place] for place in members])
        message = (
            f"MultiSteps gathers the losses of {', '.join(sorted(group))} together, since the "
            "first batch had them over the same positions, but this one does not. Give those "
            "layers a class each."
        )
        values.append(total(added.values[place] for place in members))
        weights.append(provided(ops.all(own == own[0]), own[0], message))
    return Means(tuple(values), tuple(weights))


def weight_of(terms: Means, are_alike: bool, optimizer: optim.Transform, state: Tree) -> Tensor:
    """The batch's weight, as `optimizer` is to get it."""
    is_outermost = isinstance(optimizer, optim.MultiSteps)
    if not are_alike and is_outermost and has_multi_steps(state["memory"]["inner"]):
        raise ArgumentError(NOT_OUTERMOST)
    if is_by_term(optimizer, state) or not (are_alike or is_outermost):
        return ops.stack(terms.weights)  # A MultiSteps inside another transform refuses a vector.
    return total(terms.weights)


def weigh_alike(
    terms: Sequence[Term], result: ForwardResult, y_true: Tree, sample_weight: Tree
) -> bool:
    """Whether the terms' weights keep their proportions from one batch to the next."""
    if any(each.is_of_batch for each in result.losses):
        return False
    if len(terms) == 1:
        return True
    if isinstance(sample_weight, dict):
        return False
    positions = set()
    for output, loss, _ in terms:
        if unwrap(loss)[1].get("class_weight") is not None:
            return False
        mask, target, predicted = (each[output] for each in (result.masks, y_true, result.output))
        if is_ctc(loss):
            mask = None
        elif mask is None and is_padded(target):
            mask = target.mask
        elif not is_padded(predicted):
            counted = masked.with_mask(mask, loss, target, predicted, sample_weight)
            mask = mask if isinstance(counted, masked.MaskedWeights) else None
        has_steps = isinstance(predicted, Tensor) and not is_ctc(loss)
        steps = predicted.shape[1:-1] if has_steps else ()
        positions.add(steps if mask is None else id(mask))
    return len(positions) == 1


def _named(losses: Sequence[AddedLoss]) -> dict[tuple[str, int], int]:
    """The place of each loss of the batch, by its layer's path and its turn among that layer's."""
    turns: collections.Counter[str] = collections.Counter()
    places = {}
    for place, each in enumerate(losses):
        if each.is_of_batch:
            places[each.path, turns[each.path]] = place
            turns[each.path] += 1
    return places
