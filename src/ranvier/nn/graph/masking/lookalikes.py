"""Results of a user's layer whose second axis has the size of the steps, but is not the steps.

Sixteen summaries of a sequence must not get its mask when it happens to be padded to sixteen.
"""

from collections.abc import Sequence
from typing import Any

from ranvier import ops
from ranvier.core import dtypes, tracing, tree
from ranvier.core.tensor import Tensor
from ranvier.nn.casting import tensors_in
from ranvier.nn.layer import Layer
from ranvier.nn.scope import Scope


def without_steps(
    layer: Layer, stand_in: Scope, arguments: Any, masks: Sequence[Tensor | None]
) -> set[int]:
    """The places, among its outputs and then its losses, of those that a step less leaves as long.

    `arguments` is `(inputs, keywords)`, whose first leaves have `masks`. The first mask has steps.
    """
    assert masks[0] is not None
    leading = masks[0].shape[:2]
    leaves, structure = tree.flatten(arguments)

    def shorter(x: Any) -> Any:
        if not isinstance(x, Tensor) or x.shape[:2] != leading:
            return x
        return ops.zeros((leading[0], leading[1] - 1, *x.shape[2:]), dtype=x.dtype)

    def results() -> list[Tensor]:
        given = list(map(shorter, leaves))
        for x, mask in zip(given, masks, strict=False):
            if mask is not None and mask.shape[:2] == leading:
                stand_in.masked(x, ops.ones(shorter(mask).shape, dtype=dtypes.bool_))
        inputs, keywords = structure.unflatten(given)
        output = layer.apply(stand_in, *inputs, **keywords)
        return tensors_in(output) + [added.values for added in stand_in.losses]

    try:
        specs = tracing.trace(results, []).graph.output_specs
    except Exception:  # It takes this length alone, so its results are as long as it means.
        return set()
    return {place for place, spec in enumerate(specs) if spec.shape[:2] == leading}
