"""Masks that travel with values from layer to layer.

What lies under a mask is replaced before a layer sees it. A layer that asks for the mask answers
for the rest itself. Any other is traced first, to prove that it keeps positions apart.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ranvier import ops
from ranvier.core import dtypes, tracing, tree
from ranvier.core.errors import ShapeError
from ranvier.core.graph import Graph
from ranvier.core.ragged import Padded
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.nn.casting import tensors_in
from ranvier.nn.functional import mask_axes
from ranvier.nn.functional.masks import as_mask, both, cleared, with_rank, with_steps_first
from ranvier.nn.graph.description import describe, is_built_in
from ranvier.nn.graph.masking import lookalikes, padding, positionwise
from ranvier.nn.graph.plan import Plan
from ranvier.nn.graph.structure import InputLayer, Pack, Select
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope


class _Mark(NamedTuple):
    """What travels with a tensor. A mask that was given as `mask=` is known by its id."""

    mask: Tensor | None = None
    #: The given masks that `mask` came from. A block gives its mask to every member, and after a
    #: stride it is the one that travelled which is right.
    origins: frozenset[int] = frozenset()
    #: The given masks that are not for this tensor: their axes are gone, or are another input's.
    spent: frozenset[int] = frozenset()


class Masks:
    """The masks of one pass.

    `rehearsal(scope, training)` gives a scope like another, whose changes are lost.
    """

    def __init__(self, rehearsal: Callable[[Scope, bool], Scope]) -> None:
        #: The numbers of the batch's examples, if an input is a `Padded`.
        self.examples: Tensor | None = None
        self._rehearsal = rehearsal
        # Both hold their tensors, which keeps the ids their own.
        self._marks: dict[int, tuple[Tensor, _Mark]] = {}
        self._given: dict[int, Tensor] = {}
        self._unfit: dict[int, str] = {}
        self._used: set[int] = set()

    def of(self, x: Any) -> Tensor | None:
        """The mask that travels with this very tensor."""
        return self._mark_of(x).mask

    def attach(self, x: Tensor, mask: Tensor | None, inputs: Any) -> Tensor:
        """`x` with this mask, for a layer that has these `inputs`, which others may read too."""
        if mask is not None:
            shape, mask = as_mask(mask).shape, _fitted(as_mask(mask), x)
            if mask is None:
                raise ShapeError(f"A mask of shape {shape} does not lead the shape {x.shape}.")
            if any(x is each for each in tree.leaves(inputs)):
                x = cleared(x, mask)
        self._set(x, mask)
        return x

    def opened(self, batch: Padded) -> Tensor:
        """The values of a model's input, with its mask."""
        mask = batch.mask
        if batch.examples is not None:
            self.examples = batch.examples
        else:  # Ranvier numbers the batches that it pads, so this one is a user's.
            mask = with_steps_first(mask)
            if self.examples is None:
                self.examples = ops.arange(batch.shape[0], dtype=dtypes.int64)
        self._set(batch.values, mask)
        return batch.values

    def closed(self, y: Any, values: Any) -> Any:
        """The `values` of a model's output `y`: a `Padded` if it has the steps of such an input."""
        mask = self.of(y)
        if self.examples is None or mask is None or mask.ndim < 2:
            return values
        steps = ops.any(mask, axis=tuple(range(2, mask.ndim))) if mask.ndim > 2 else mask
        return Padded(values, steps, self.examples)

    def _set(self, x: Tensor, mask: Tensor | None) -> None:
        self._marks[id(x)] = x, _Mark(mask)

    def carry(self, old: Any, new: Any) -> Any:
        """`new`, a tree like `old`, with the same masks."""
        for before, after in zip(tree.leaves(old), tree.leaves(new), strict=True):
            if id(before) in self._marks:
                self._marks[id(after)] = after, self._mark_of(before)
        return new

    @staticmethod
    def early(plan: Plan) -> dict[int, str]:
        """By step, the input that is its mask because all that read the step are given that mask.

        In `GRU(4)(x >> Conv(8, 3, padding="same"), mask=mask)`, the padding is that of `x` too.
        """
        early: dict[int, str] = {}
        wanted: dict[int, set[str | None]] = {}
        for index, (layer, _, inputs, keywords) in reversed(list(enumerate(plan.steps))):
            name = None
            if (position := dict(keywords).get("mask")) is not None:
                source = plan.steps[position]
                is_plain = not layer._takes("mask") or (
                    len(inputs) == 1 and is_built_in(type(layer))
                )
                name = source.path if is_plain and isinstance(source.layer, InputLayer) else None
            elif layer.keeps_positions and len(wanted.get(index, ())) == 1:
                (name,) = wanted[index]
                early |= {} if name is None else {index: name}
            for position in inputs:
                wanted.setdefault(position, set()).add(name)
            for _, position in keywords:
                wanted.setdefault(position, set()).add(None)
        return early

    def check_used(self) -> None:
        """Raise if a mask fitted none of the layers that it was given to."""
        for given, complaint in self._unfit.items():
            if given not in self._used:
                raise ShapeError(complaint)

    def apply(
        self,
        layer: Layer,
        scope: Scope,
        raw: Any,
        inputs: Any,
        keywords: dict[str, Any],
        given: Any,
    ) -> Any:
        """A layer's output for `inputs`, which were cast from `raw`, with the mask `given`."""
        takes = layer._takes("mask")
        keywords = keywords if takes else {k: v for k, v in keywords.items() if k != "mask"}
        sources, (leaves, structure) = tree.leaves(raw), tree.flatten(self.carry(raw, inputs))
        is_masked = given is not None or any(id(x) in self._marks for x in leaves)
        if not leaves or not is_masked or isinstance(layer, Pack | Select):
            return layer.apply(scope, *inputs, **keywords)
        is_alone = len(set(map(id, sources))) == 1
        marks = [self._mark_of(x) for x in sources]
        if given is not None:
            self._given[id(given)] = given
            marks = [
                self._offer(given, layer, scope, x, mark, is_alone)
                for x, mark in zip(leaves, marks, strict=True)
            ]
        masks = [mark.mask for mark in marks]
        if takes and is_alone and (own := masks[0]) is not None:
            if given is None:
                keywords = keywords | {"mask": own}
            elif id(given) in marks[0].origins:
                keywords = keywords | {"mask": _in_the_form_of(keywords["mask"], own)}

        is_padding = given is None or mask_axes.is_of_examples(given)
        known = tensors_in([masks, keywords.get("mask")]) if is_padding else []

        def call(scope: Scope, leaves: Sequence[Any]) -> Any:
            with mask_axes.as_padding(known):
                return layer.apply(scope, *structure.unflatten(leaves), **keywords)

        is_told = keywords.get("mask") is not None or any(
            id(x) in mark.origins for x in sources for mark in marks
        )
        graph = None
        if not is_told and any(mask is not None for mask in masks):
            graph = self._unless_asked(call, scope, leaves)
        if graph is None:
            find = functools.partial(self._lookalikes, layer, scope, (inputs, keywords), masks)
            output = self._trusted(call, scope, leaves, marks, functools.cache(find))
            if self.examples is not None and layer.keeps_positions:
                self._require_steps(self.examples, scope, masks[0], output)
        else:
            is_ours = describe(layer).exact
            output = self._proven(call, scope, leaves, marks, graph, is_ours)
            if self.examples is not None and not (is_ours and layer.keeps_positions):
                trace = functools.partial(self._inference, call, scope)
                has_mask = [self.of(y) is not None for y in tensors_in(output)]
                padding.require_any_length(trace, [x.spec for x in leaves], masks, has_mask)
        return self._inherit(output, leaves, marks)

    def _mark_of(self, x: Any) -> _Mark:
        return self._marks.get(id(x), (x, _Mark()))[1]

    def _offer(
        self, given: Any, layer: Layer, scope: Scope, x: Any, mark: _Mark, is_alone: bool
    ) -> _Mark:
        """The mark of the input `x` of a layer that was given a mask."""
        name = id(given)
        if layer._takes("mask"):
            self._used.add(name)
            # Only such a layer knows which of its inputs a mask is for, or what its numbers mean.
            is_plain = getattr(given, "dtype", None) == dtypes.bool_ or is_built_in(type(layer))
            if not is_alone or not is_plain:
                return mark._replace(spent=mark.spent if is_alone else mark.spent | {name})
        elif name in mark.spent:
            return mark
        if name in mark.origins:
            return mark
        mask = _fitted(as_mask(given), x)
        if mask is None:
            self._unfit.setdefault(
                name,
                f"The mask of shape {given.shape} does not fit the input of layer {scope.path!r}, "
                f"of shape {x.shape}. A mask covers the leading axes, such as (batch, steps).",
            )
            return mark
        self._used.add(name)
        return _Mark(both(mark.mask, mask), mark.origins | {name}, mark.spent - {name})

    def _unless_asked(self, call: Any, scope: Scope, leaves: Sequence[Any]) -> Graph | None:
        """The graph of a layer's outputs and then its losses, or None if it asks about masks."""
        stand_in = self._rehearsal(scope, scope.training)
        specs = [x.spec for x in leaves]

        def results(*xs: Tensor) -> list[Tensor]:
            return tensors_in(call(stand_in, xs)) + [added.values for added in stand_in.losses]

        try:
            graph, _ = tracing.trace(results, specs)
        except Exception:
            if not stand_in.knows_masks:  # Or it may be for want of the mask, which it will get.
                raise
        return None if stand_in.knows_masks else graph

    def _inference(self, call: Any, scope: Scope, specs: Sequence[Spec]) -> tracing.Traced:
        """A layer's trace with no randomness, which may well depend on the padded length."""
        stand_in = self._rehearsal(scope, False)
        return tracing.trace(lambda *xs: tensors_in(call(stand_in, xs)), specs)

    def _require_steps(self, examples: Tensor, scope: Scope, mask: Tensor | None, y: Any) -> None:
        """Refuse a sequence that is shorter than a window, as it would be refused alone."""
        after = self.of(y)
        if mask is not None and after is not None and after.shape[:2] != mask.shape[:2]:
            self._set(y, padding.not_emptied(examples, scope.path, mask, after))

    def _lookalikes(self, layer: Layer, scope: Scope, arguments: Any, masks: Any) -> set[int]:
        if masks[0].shape[1:2] < (2,) or scope.history is not None or describe(layer).exact:
            return set()
        return lookalikes.without_steps(
            layer, self._rehearsal(scope, scope.training), arguments, masks
        )

    def _trusted(
        self, call: Any, scope: Scope, leaves: Sequence[Any], marks: Sequence[_Mark], unlike: Any
    ) -> Any:
        """Apply a layer that deals with masks. Results like its first input keep that one's.

        `unlike()` gives the places of those that only seem so.
        """
        clean = []
        for x, mark in zip(leaves, marks, strict=True):
            clean.append(x if mark.mask is None else cleared(x, mark.mask))
            if mark.mask is not None:
                self._marks[id(clean[-1])] = clean[-1], mark
        earlier = len(scope.losses)
        output, mask = call(scope, clean), marks[0].mask
        outputs = tensors_in(output)
        for place, added in enumerate(scope.losses[earlier:]):
            values, own = added.values, added.mask
            fits = own is None and mask is not None and values.shape[: mask.ndim] == mask.shape
            if fits and len(outputs) + place not in unlike():
                scope.losses[earlier + place] = added._replace(mask=mask)
        for place, y in enumerate(outputs):
            is_new = id(y) not in self._marks and not any(y is x for x in leaves)
            if mask is not None and is_new and y.shape[: mask.ndim] == mask.shape:
                keeps = (y.ndim > mask.ndim or mask.ndim == 1) and place not in unlike()
                self._set(y, mask if keeps else None)
        return output

    def _proven(
        self,
        call: Any,
        scope: Scope,
        leaves: Sequence[Any],
        marks: Sequence[_Mark],
        graph: Graph,
        is_ours: bool,
    ) -> Any:
        """Apply a layer that knows nothing of masks, if its graph keeps positions apart."""
        masks = [mark.mask for mark in marks]
        join: positionwise.Join = both
        if self.examples is not None and not any(mark.origins for mark in marks):
            join = functools.partial(padding.merged, self.examples, scope.path)
        # A decoder has no gradient for a NaN to reach, and no other step to stand in for one.
        takes_zeros = is_ours or scope.history is not None
        clean, routes = positionwise.prepared(graph, leaves, masks, takes_zeros)
        earlier = len(scope.losses)
        output = call(scope, clean)
        for place, index in enumerate(range(earlier, len(scope.losses)), len(tensors_in(output))):
            added = scope.losses[index]
            values, mask = positionwise.masked(added.values, place, routes, join)
            scope.losses[index] = added._replace(values=values, mask=both(added.mask, mask))
        if output is clean[0] and self.of(leaves[0]) is masks[0]:
            return leaves[0]  # As dropout gives in inference. Logits are known by the tensor.
        places = itertools.count()

        def marked(y: Any) -> Any:
            if isinstance(y, Tensor):
                y, mask = positionwise.masked(y, next(places), routes, join)
                if mask is not None:
                    self._set(y, mask)
            return y

        return tree.map(marked, output)

    def _inherit(self, output: Any, inputs: Sequence[Any], marks: Sequence[_Mark]) -> Any:
        """Note which given masks lie behind an output."""
        origins = frozenset().union(*(mark.origins for mark in marks))
        spent = frozenset().union(*(mark.spent for mark in marks))
        for y in tensors_in(output):
            if any(y is x for x in inputs):
                continue  # Other layers may read it too.
            mask = self.of(y)
            # With axes that are new, a sequence may begin again, as in an autoencoder.
            ended = frozenset() if all(y.ndim > x.ndim for x in inputs) else spent
            mark = (
                _Mark(None, spent=ended | origins) if mask is None else _Mark(mask, origins, ended)
            )
            self._marks[id(y)] = y, mark
        return output


def _in_the_form_of(given: Tensor, mask: Tensor) -> Tensor:
    """`mask` with the dtype and the rank that the user's code expects."""
    if mask.ndim < given.ndim:
        mask = with_rank(mask, given.ndim)
    return mask if mask.dtype == given.dtype else ops.astype(mask, given.dtype)


def _fitted(mask: Tensor, x: Tensor) -> Tensor | None:
    """`mask` over leading axes of `x`. None if it is not one of positions, like attention's own."""
    has_channels = x.ndim > 1 and dtypes.is_inexact(x.dtype)
    shapes = [mask.shape, mask.shape[:-1]] if mask.shape[-1:] == (1,) else [mask.shape]
    for shape in shapes:
        leading = x.shape[: len(shape)]
        if has_channels and len(shape) == x.ndim and (x.ndim > 2 or shape[-1] == 1):
            continue
        if 0 < len(shape) <= x.ndim and shape in (leading, (1, *leading[1:])):
            return ops.broadcast_to(ops.reshape(mask, shape), leading)
    return None
