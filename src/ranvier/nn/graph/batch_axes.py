"""Which of a model's inputs are known to have the batch for their first axis.

All are, in a batch that Ranvier has put together. In one that a caller has, an input of two axes
may be a mask of `(queries, keys)`, unless it is the only one or is declared with a batch axis.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ranvier.core.ragged import Padded, Ragged
from ranvier.core.tracing import Tracer, is_tracing
from ranvier.nn.casting import tensors_in
from ranvier.nn.functional.mask_axes import Origins
from ranvier.nn.graph.plan import Plan


def in_doubt(plan: Plan, inputs: Mapping[str, Any]) -> list[str]:
    """The names of those of a caller's `inputs` that might be for all the examples alike."""
    return [
        name
        for name, x in inputs.items()
        if len(inputs) > 1
        and not isinstance(x, Padded | Ragged)
        and len(x.shape) == 2
        and not _declares_batch(plan.inputs[name].shape)
    ]


def needs_a_look(plan: Plan, inputs: Mapping[str, Any], batch_size: int | None = None) -> bool:
    """Whether an input in doubt could be one that attention refuses. This is quick, and rare."""
    for x in inputs.values():
        shape = x.shape
        # As many steps as examples, in a batch that is not to be cut.
        if len(shape) > 1 and 1 < shape[0] == shape[1] <= (batch_size or shape[0]):
            alike = [name for name, each in inputs.items() if _has_even_diagonal(each)]
            return bool(alike) and not set(alike).isdisjoint(in_doubt(plan, inputs))
    return False


def origins(inputs: Mapping[str, Any], doubted: Collection[str], weights: Any, key: Any) -> Origins:
    """What attention can know of its masks, in a pass over these."""
    # What is drawn at random may be drawn for each example.
    examples = [key, *(x for name, x in inputs.items() if name not in doubted)]
    fixed = tuple(tensors_in(weights)) if is_tracing() else None
    return Origins(tuple(tensors_in(examples)), tuple(inputs[name] for name in doubted), fixed)


def _declares_batch(shape: Any) -> bool:
    return shape is not None and (len(shape) == 1 or shape[:1] == (None,))


def _has_even_diagonal(x: Any) -> bool:
    """As triangles, bands and blocks have. Equal rows mean the same whichever way they are read."""
    if len(x.shape) != 2 or isinstance(x, (Padded, Ragged)) or not x.size:
        return False
    if isinstance(x, Tracer):
        return True
    values = np.asarray(x)
    return len(set(values.diagonal().tolist())) == 1 and values[0].tobytes() != values[-1].tobytes()
