"""The file pads sequences otherwise than `predict` does, so no result may depend on the padding.

A layer that takes a `mask` answers for that itself, and no trace can prove it right. So the model
is run on a little data, padded in two ways.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core import devices, dtypes, tree
from ranvier.core.ragged import Padded, Ragged, is_padded
from ranvier.core.spec import Spec
from ranvier.export.tracing.lengths import Length
from ranvier.export.tracing.program import MODEL_FAILURES, cannot_export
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
    suspected: Mapping[str, Collection[int]],
) -> None:
    """Refuse a model whose output changes with the padding, and name the layer where it starts.

    Of the `suspected` sizes of each length, it tries those that the file never pads to.
    """
    masked = [length for length in lengths if length.is_masked]
    short: dict[str, int] = {}
    long: dict[str, int] = {}
    for place, length in enumerate(masked):
        steps = min(example[length.inputs[0]].shape[1], _STEPS)
        few = max(length.least, -(-steps // length.unit))
        many = min(2 * few + place + 1, length.most or 3 * few + place)
        short |= length.steps(min(few, many - 1))
        long |= length.steps(many)
    trials = [short] * bool(masked) + [
        short | dict.fromkeys(length.inputs, steps)
        for length in masked
        for steps in sorted(suspected[length.name])
        if steps < length.least * length.unit
    ]
    for trial in trials:
        given = {
            name: _sample(x, slice(_ROWS if name in batched else None))
            for name, x in example.items()
        }
        given |= {name: _resized(given[name], steps) for name, steps in trial.items()}
        longer = given | {name: _resized(given[name], steps) for name, steps in long.items()}
        _compare(model, weights, given, longer)


def _compare(model: Model, weights: Weights, *inputs: Mapping[str, Any]) -> None:
    try:
        results = [_results(model, weights, each) for each in inputs]
    except MODEL_FAILURES:
        return  # The model has no result for this data, which is only a stand-in.
    narrowest = weights.dtype if model.plan.half_dtype is None else model.plan.half_dtype
    tolerance = 5e-2 if dtypes.is_half(narrowest) else 1e-3
    agree = [_agree(a, b, tolerance) for a, b in zip(*results, strict=True)]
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
    noise = np.random.default_rng(0).normal(size=x.shape)  # An example of zeros would show little.
    return Padded((x.values + noise).astype(x.values.dtype), x.mask)


def _resized(x: Padded, steps: int) -> Padded:
    def resized(part: Any) -> Any:
        more = max(steps - part.shape[1], 0)
        return np.pad(part[:, :steps], [(0, 0), (0, more), *[(0, 0)] * (part.ndim - 2)])

    return Padded(resized(x.values), resized(x.mask))


def _results(model: Model, weights: Weights, inputs: Mapping[str, Any]) -> list[list[NDArray[Any]]]:
    """For each layer, its output's arrays. Each sequence is one, without its padding."""
    with devices.use_backend("numpy"):
        run = ForwardPass(model.plan, weights)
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
    for a, b in zip(ours, theirs, strict=False):
        if a.shape != b.shape:
            continue  # It has the padded steps and no mask, so what reads it must know which count.
        a, b = (np.real(x).astype(float) for x in (a, b))
        scale = np.abs(a[np.isfinite(a)]).max(initial=0)
        if not np.allclose(a, b, 0, tolerance * scale, equal_nan=True):
            return False
    return True
