"""The file pads sequences otherwise than `predict` does, so no result may depend on the padding.

A layer that takes a `mask` answers for that itself, and no trace can prove it right. So the model
is run on a little data, padded in two ways.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core import devices, dtypes, tree
from ranvier.core.errors import Error
from ranvier.core.ragged import Padded, Ragged, is_padded
from ranvier.core.spec import Spec
from ranvier.export.lengths import Length
from ranvier.export.program import cannot_export
from ranvier.nn import Model, Weights
from ranvier.nn.graph.execution import ForwardPass
from ranvier.nn.graph.feeding import bind_inputs

_STEPS = 24
_ROWS = 2


def require_no_effect(
    model: Model,
    weights: Weights,
    example: Mapping[str, Any],
    batched: Collection[str],
    lengths: Sequence[Length],
) -> None:
    """Refuse a model whose output changes with the padding, and name the layer where it starts."""
    masked = [length for length in lengths if length.is_masked]
    if not masked:
        return
    rows = {name: slice(_ROWS if name in batched else None) for name in example}
    short = {name: _sample(value, rows[name]) for name, value in example.items()}
    long = dict(short)
    for place, length in enumerate(masked):
        steps = min(short[length.inputs[0]].shape[1], _STEPS)
        few = max(length.least, -(-steps // length.unit))
        many = min(2 * few + place + 1, length.most or 3 * few + place)
        few = min(few, many - 1)
        for name in length.inputs:
            short[name] = _resized(short[name], few * length.unit)
            long[name] = _resized(short[name], many * length.unit)
    try:
        results = [_results(model, weights, inputs) for inputs in (short, long)]
    except Error:  # The model has no result for this data, which is only a stand-in.
        return
    narrowest = weights.dtype if model.plan.compute_dtype is None else model.plan.compute_dtype
    is_half = dtypes.is_half(narrowest)
    agree = [_agree(a, b, 5e-2 if is_half else 1e-3) for a, b in zip(*results, strict=True)]
    if not agree[-1]:
        raise cannot_export(
            model.plan.steps[agree.index(False)].path,
            "its result depends on how far the sequences are padded. Use the mask to leave the "
            "padding out, and to find each sequence's own length.",
        )


def _sample(x: Any, rows: slice) -> Any:
    """Some rows of an input, in NumPy's arrays."""
    x = x.padded(rows) if isinstance(x, Ragged) else x
    x = tree.map(lambda a: np.ones(a.shape, a.dtype) if isinstance(a, Spec) else np.asarray(a), x)
    x = tree.map(lambda a: a[rows] if a.ndim else a, x)
    if not (is_padded(x) and dtypes.is_floating(x.values.dtype)):
        return x
    noise = np.random.default_rng(0).random(x.shape)  # An example of zeros would show little.
    return Padded((x.values + noise).astype(x.values.dtype), x.mask)


def _resized(x: Padded, steps: int) -> Padded:
    def resized(part: Any) -> Any:
        more = max(steps - part.shape[1], 0)
        return np.pad(part[:, :steps], [(0, 0), (0, more), *[(0, 0)] * (part.ndim - 2)])

    return Padded(resized(x.values), resized(x.mask))


def _results(model: Model, weights: Weights, inputs: Mapping[str, Any]) -> list[list[NDArray[Any]]]:
    """For each layer, its output's arrays. Each sequence is one, without its padding."""
    with devices.use_backend("numpy"):
        run = ForwardPass(model.plan, weights, None, False)
        outputs = map(run.outputs, run.whole(model.plan, bind_inputs(model.plan, inputs)))
        return [
            [
                array
                for y in tree.leaves(output, is_padded)
                for array in (_kept(y) if is_padded(y) else [np.asarray(y)])
            ]
            for output in outputs
        ]


def _kept(y: Padded) -> list[NDArray[Any]]:
    return [row[kept] for row, kept in zip(np.asarray(y.values), np.asarray(y.mask), strict=True)]


def _agree(ours: list[NDArray[Any]], theirs: list[NDArray[Any]], tolerance: float) -> bool:
    for a, b in zip(ours, theirs, strict=True):
        if a.shape != b.shape:
            continue  # It has the padded steps and no mask, so what reads it must know which count.
        a, b = (np.real(x).astype(float) for x in (a, b))
        scale = np.abs(a[np.isfinite(a)]).max(initial=0)
        if not np.allclose(a, b, 0, tolerance * scale, equal_nan=True):
            return False
    return True
