"""What a pass over padded sequences asks beyond masks: that each example get its result alone.

A user who gives a mask has chosen the padded length, and may rely on it. Here Ranvier chose it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence

from ranvier.core import primitives
from ranvier.core.errors import UnsupportedError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Traced
from ranvier.nn.functional.masks import any_in_row, both, each_provided
from ranvier.nn.graph.analysis import branches, growth
from ranvier.nn.graph.analysis.mixing import MixingError


def require_any_length(
    trace: Callable[[Sequence[Spec]], Traced],
    specs: Sequence[Spec],
    masks: Sequence[Tensor | None],
    has_mask: Sequence[bool],
) -> None:
    """Refuse a layer that reads the padded length. Each output `has_mask`, or has none."""
    leading = [mask.shape[:2] if mask is not None and _has_steps(mask) else None for mask in masks]
    if not any(leading):
        return
    try:
        small, large, gained = _at_two_lengths(trace, specs, leading)
        growth.compare_steps(small, large, gained)
        # Those two are on one side of a threshold, as in `min(steps, 10)`. An example may not be.
        if short := _at_few_steps(trace, specs, leading):
            growth.compare_arithmetic(short, large)
        _compare_branches(trace, specs, leading)
        for own, other, is_masked in zip(
            small.graph.outputs, large.graph.outputs, has_mask, strict=True
        ):
            if growth.grown_axes(own, other) not in ([], [1] if is_masked else []):
                raise MixingError("the shape of its output")
    except MixingError as error:
        raise UnsupportedError(
            f"Its input is sequences of unequal length, but it depends on the length that they are "
            f"padded to, in {error}. A layer or function of your own can take a `mask` argument, "
            "and find each sequence's own length there."
        ) from None


def merged(examples: Tensor, path: str, a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """The mask of two sequences that meet step by step, which must be equally long."""
    if a is None or b is None or a is b or a.shape != b.shape or not _has_steps(a):
        return both(a, b)
    message = f"The sequences that meet in layer {path!r} differ in length in example {{}}."
    return each_provided(~any_in_row(a != b), examples, a, message)


def not_emptied(examples: Tensor, path: str, before: Tensor, after: Tensor) -> Tensor:
    """The mask `after` a layer, which must leave a step of each sequence."""
    message = (
        f"Example {{}} is too short for the window of layer {path!r}, which leaves nothing of it. "
        'Drop it, or give the layer padding="same".'
    )
    return each_provided(any_in_row(after) | ~any_in_row(before), examples, after, message)


def _has_steps(mask: Tensor) -> bool:
    return mask.ndim > 1 and mask.shape[1] > 1


def _at_two_lengths(
    trace: Callable[[Sequence[Spec]], Traced],
    specs: Sequence[Spec],
    leading: Sequence[tuple[int, ...] | None],
) -> tuple[Traced, Traced, set[int]]:
    """A trace for shorter inputs and one for longer ones, and how many steps those gained."""
    # An input with no mask may have the steps of another. And a table of positions has an end.
    masked, alike = list(map(bool, leading)), [spec.shape[:2] in leading for spec in specs]
    resizes = (lambda steps: 2 * steps + 1, lambda steps: max(steps - 1, 2))
    given = trace(specs)
    for chosen, resize in itertools.product((masked, alike), resizes):
        others = [
            _with_steps(spec, resize(spec.shape[1])) if is_chosen else spec
            for spec, is_chosen in zip(specs, chosen, strict=True)
        ]
        gained = {b.shape[1] - a.shape[1] for a, b in zip(specs, others, strict=True) if a != b}
        with contextlib.suppress(Exception):  # The layer cannot take that length.
            if min(gained) > 0:
                longer = trace(others)
                if not _lacks_slices(given, longer):
                    return given, longer, gained
                # `x[:, :most]` takes no slice of fewer steps, so compare two lengths past it.
                pairs = zip(specs, others, strict=True)
                return (
                    longer,
                    trace([b if a == b else _with_steps(b, b.shape[1] + 1) for a, b in pairs]),
                    {1},
                )
            shorter = trace(others)
            if _lacks_slices(given, shorter):  # `table[:steps]` is all of it, which takes no slice.
                kept = [own and x.shape[:2] for own, x in zip(leading, others, strict=True)]
                return _at_two_lengths(trace, others, kept)
            return shorter, given, {1}
    raise MixingError("the shapes that it takes")


def _at_few_steps(
    trace: Callable[[Sequence[Spec]], Traced],
    specs: Sequence[Spec],
    leading: Sequence[tuple[int, ...] | None],
) -> Traced | None:
    """A trace for about the shortest inputs that the layer takes and leaves something of."""
    for steps in (2, 4, 8):
        with contextlib.suppress(Exception):  # The layer cannot take that length.
            short = trace([_with_steps(x, steps) if x.shape[:2] in leading else x for x in specs])
            if all(0 not in y.spec.shape for each in short.graph.walk() for y in each.outputs):
                return short
    return None


def _compare_branches(
    trace: Callable[[Sequence[Spec]], Traced],
    specs: Sequence[Spec],
    leading: Sequence[tuple[int, ...] | None],
) -> None:
    """Raise if a user's code does other work at some length that an example may have."""

    def at(steps: int) -> Traced:
        return trace([_with_steps(x, steps) if x.shape[:2] in leading else x for x in specs])

    padded = max(axes[1] for axes in leading if axes)
    longest = functools.cache(functools.partial(at, padded))
    for steps in branches.turning_sizes(at, padded, range(1, padded + 1)):
        try:
            short, long = at(steps), longest()
        except Exception:  # The layer cannot take that length.
            continue
        if steps == 1 or _lacks_slices(short, long):
            growth.compare_arithmetic(short, long)
        else:
            growth.compare_steps(short, long, {padded - steps})


def _with_steps(spec: Spec, steps: int) -> Spec:
    return spec.with_shape((spec.shape[0], steps, *spec.shape[2:]))


def _lacks_slices(traced: Traced, other: Traced) -> bool:
    """Whether `other` has the same operations, and more slices between them."""
    ours, theirs = ([each.primitive for each in t.graph.equations] for t in (traced, other))
    rest = [[each for each in kinds if each is not primitives.slice_] for kinds in (ours, theirs)]
    return len(ours) < len(theirs) and rest[0] == rest[1]
