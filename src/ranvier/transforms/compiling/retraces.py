"""Telling why a jitted function was traced again: in a log, and in a warning if it goes on."""

import collections
import warnings
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from ranvier.core import lazy, tree
from ranvier.core.ragged import is_padded
from ranvier.core.spec import Shape, Spec
from ranvier.core.structure import Path, Structure
from ranvier.transforms.staging import LeafType, argument_name

_REASONS_SHOWN = 3
_TOO_MANY_SHAPES = 12


class Signature(NamedTuple):
    """All that a trace depends on, besides what its function reads."""

    #: That of `(args, kwargs)`.
    structure: Structure
    kinds: tuple[LeafType, ...]
    #: Each static argument's place and snapshot.
    settings: tuple[tuple[Any, Hashable], ...]
    #: Whether operations note the user's line, and whether they adapt to sizes.
    mode: tuple[bool, bool]
    labels: Hashable


class Churn:
    """The shapes that each argument of one function has been compiled for."""

    def __init__(self) -> None:
        self._shapes: dict[Path, list[Shape]] | None = collections.defaultdict(list)

    def note(self, name: str, signature: Signature) -> None:
        """Warn, this once, if an argument in `signature` has had too many shapes."""
        if (seen := self._shapes) is None:
            return
        structure, kinds = signature.structure, signature.kinds
        # A `Padded` has few shapes by design.
        paths, places, _ = tree.flatten_with_paths(
            structure.unflatten(range(len(kinds))), is_padded
        )
        for path, place in zip(paths, places, strict=True):
            if is_padded(place) or not isinstance(spec := kinds[place], Spec):
                continue
            if spec.shape not in (shapes := seen[path]):
                shapes.append(spec.shape)
            if len(shapes) == _TOO_MANY_SHAPES:
                self._shapes = None
                message = (
                    f"jit({name}) compiles again for each new shape, and "
                    f"{argument_name(structure, place)} has had {len(shapes)}, the last of them "
                    f"{shapes[-2]} and {shapes[-1]}. Pad it to a few sizes. data.batches and "
                    "predict do that for a list of sequences."
                )
                warnings.warn(message, RuntimeWarning, stacklevel=4)
                return


def log(name: str, before: Signature, now: Signature, changed: str | None) -> None:
    """Tell the logger "ranvier.jit" what value has `changed`, or else how the arguments have."""
    with lazy.importing():
        import logging  # Slow to import, and many programs trace each function once.

    logger = logging.getLogger("ranvier.jit")
    if logger.isEnabledFor(logging.INFO):
        reasons = [f"{changed} has changed"] if changed else list(_differences(before, now))
        reasons = reasons or ["its last trace could not be kept"]
        if (more := len(reasons) - _REASONS_SHOWN) > 0:
            reasons[_REASONS_SHOWN:] = [f"and {more} more"]
        logger.info("Tracing %s again: %s.", name, "; ".join(reasons))


def _differences(before: Signature, now: Signature) -> Iterator[str]:
    if before.structure != now.structure or before.labels != now.labels:
        yield f"(args, kwargs) was {before.structure} and is now {now.structure}"
    else:
        for index, (old, new) in enumerate(zip(before.kinds, now.kinds, strict=True)):
            if old != new:
                name = argument_name(now.structure, index)
                yield f"{name} was {_show(old)} and is now {_show(new)}"
    for place, value in now.settings:
        if (place, value) not in before.settings:
            yield f"the static argument {place!r} has a new value"
    (had_lines, adapted), (has_lines, adapts) = before.mode, now.mode
    if had_lines != has_lines:
        yield f"lines are {'now' if has_lines else 'no longer'} recorded for debugging"
    if adapted != adapts:
        yield f"it is {'no longer' if adapts else 'now'} traced for an export"


def _show(kind: LeafType) -> str:
    return f"a Python {kind.__name__}" if isinstance(kind, type) else str(kind)
