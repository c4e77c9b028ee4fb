"""Telling whether the first axis of attention's mask or bias is really the batch.

A mask of `(queries, keys)`, or a bias of `(heads, queries, keys)`, is an error, but its shape gives
it away only while the batch has another size. In a batch of that very size, where the mask came
from must tell instead, and failing that, its values.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ranvier import ops
from ranvier.core import passes, primitives, tracing
from ranvier.core.graph import Var
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Tracer


class Origins(NamedTuple):
    """What a model's pass knows about the tensors that a mask may be made from."""

    #: Their first axis is the batch.
    examples: tuple[Tensor, ...] = ()
    #: The other inputs, whose first axis may be anything.
    others: tuple[Tensor, ...] = ()
    #: The same for every example, as are constants. None unless the whole pass is traced.
    weights: tuple[Tensor, ...] | None = None


class _ThreadState(threading.local):
    origins = Origins()


_state = _ThreadState()


@contextlib.contextmanager
def knowing(origins: Origins) -> Iterator[None]:
    """The time of a pass with these tensors."""
    outer, _state.origins = _state.origins, origins
    try:
        yield
    finally:
        _state.origins = outer


def as_padding(masks: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    """The time of a layer to which these masks have travelled."""
    return knowing(_state.origins._replace(examples=(*_state.origins.examples, *masks)))


def is_of_examples(x: Tensor) -> bool:
    """Whether `x` is itself known to have the batch for its first axis."""
    return any(x is each for each in _state.origins.examples)


def by_example(mask: Tensor, full: Shape, what: str) -> Tensor:
    """A "mask" or "bias" for scores of shape `full`, or an error if it is one for all examples."""
    batch, _, _, keys = full
    is_ambiguous = mask.ndim in (2, 3) and mask.shape[0] == batch == full[-mask.ndim] > 1
    # An export's traces must be alike at every size.
    if not is_ambiguous or mask.shape[-1] != keys or not tracing.state.adapts_to_sizes:
        return mask
    sources = _sources(mask)
    if any(_name(x) in sources for x in _state.origins.examples):
        return mask
    if _are_constants(sources):
        is_clear = _has_equal_rows(mask)
    elif mask.ndim == 3:
        return mask
    elif what == "bias":
        # One that only hides padding has two values.
        is_kept = mask == ops.max(mask)
        hides = ops.all(is_kept | (mask == ops.min(mask))) & ~_follows_positions(is_kept)
        is_clear = hides | _has_equal_rows(mask)
    else:
        is_clear = ~_follows_positions(mask != 0)
    axes = ", ".join(("heads", "queries", "keys")[-mask.ndim :])
    own = (batch, *[1] * (4 - mask.ndim), *mask.shape[1:])
    message = (
        f"This {what} of shape {mask.shape} looks like one of ({axes}), but its first axis would "
        f"be read as the batch. To hide later steps, use causal=True. To give every example this "
        f"{what}, reshape it to {(1, *mask.shape)}. If it does have a row for each example, "
        f"declare that, as nn.Input('mask', shape=(None, None)) does, or reshape it to {own}."
    )
    return primitives.provided(is_clear, mask, message)


def _has_equal_rows(mask: Tensor) -> Tensor:
    return ops.all((mask == mask[:1]) | (mask != mask))


def _follows_positions(kept: Tensor) -> Tensor:
    """Whether a mask of two axes is a triangle, a band or blocks on the diagonal."""
    rows, columns = kept.shape
    ahead = ops.arange(columns) - ops.arange(rows)[:, None]
    triangles = [ahead <= 0, ahead < 0, ahead >= 0, ahead > 0]
    if rows < columns:  # Causal queries that are the last steps.
        triangles.append(ahead <= columns - rows)
    found = ops.any(ops.stack([ops.all(kept == triangle) for triangle in triangles]))
    if rows != columns:
        return found
    # Padding, at either end, never hides both of these corners from rows that keep something.
    is_local = ops.all(kept | (ahead != 0)) & ~kept[0, -1] & ~kept[-1, 0]
    return found | (is_local & (ops.all(kept == kept.T) | ops.all(~kept | (ahead <= 0))))


def _name(x: Tensor) -> Var | int:
    return x.variable if isinstance(x, Tracer) else id(x)


def _sources(x: Tensor) -> dict[Var | int, bool]:
    """All that `x` is made from, as far as traces show, and whether each is a trace's argument."""
    if not isinstance(x, Tracer):
        return {id(x): False}
    steps = passes.needed_equations(x.trace.equations, [x.variable], effects=False)
    found: dict[Var | int, bool] = {x.variable: True}
    found |= {var: True for step in steps for var in step.inputs}
    found |= {var: False for step in steps for var in step.outputs}
    for outer, var in x.trace.captured.values():
        if var in found:
            found |= {var: False} | _sources(outer)
    return found


def _are_constants(sources: dict[Var | int, bool]) -> bool:
    """Whether what is made from `sources` must be the same for every batch."""
    _, others, weights = _state.origins
    if weights is None or any(_name(x) in sources for x in others):
        return False
    arguments = {name for name, is_argument in sources.items() if is_argument}
    return arguments <= {name for x in weights for name in _sources(x)}
