"""The `/`-joined paths that name layers and their tensors, and the patterns that choose them."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ranvier.core.errors import ArgumentError, DTypeError, printable

_MOST_LISTED = 12


def by_path(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts, by their `/`-joined paths."""
    flat = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat.update(by_path(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The nested dicts that `by_path` flattened."""
    nested: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, last = path.split("/")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                break
        if not isinstance(level, dict) or last in level:
            raise ArgumentError(f"In {path!r}, one name stands for both a tensor and a layer.")
        level[last] = value
    return nested


def ancestors(path: str) -> Iterable[str]:
    """The paths that hold this one: `a` and `a/b` for `a/b/c`."""
    return (path[:end] for end, character in enumerate(path) if character == "/")


def is_within(path: str, outer: str) -> bool:
    """Whether `path` is `outer`, or is held by it."""
    return f"{path}/".startswith(f"{outer}/")


def matching(paths: list[str], pattern: str) -> list[str]:
    """The paths that a pattern matches from their start, or else further in."""
    return _match(paths, pattern) or _match(paths, f"*/{pattern}")


def _match(paths: list[str], pattern: str) -> list[str]:
    literal = [path for path in paths if is_within(path, pattern)]
    return literal or [path for path in paths if fnmatch.fnmatchcase(f"{path}/", f"{pattern}/*")]


def as_patterns(argument: str, given: str | Sequence[str]) -> Sequence[str]:
    """The patterns in an argument that takes one or several."""
    patterns = [given] if isinstance(given, str) else given
    if not isinstance(patterns, Sequence) or not all(isinstance(each, str) for each in patterns):
        raise DTypeError(f"{argument} is a pattern or a list of them, as strings, not {given!r}.")
    return patterns


def chosen_layers(paths: list[str], layers: str | Sequence[str], kind: str) -> list[str]:
    """Those of `paths`, which are of one `kind` of layer, that the patterns `layers` choose."""
    if not (patterns := as_patterns("layers", layers)):
        raise ArgumentError(f"layers is empty. Give a pattern, such as '*' for every {kind}.")
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := matching(paths, pattern)):
            raise ArgumentError(
                f"{pattern!r} matches no {kind}. Choose layers= among those that the model "
                f"has: {abridge(paths)}."
            )
        chosen.update(found)
    return sorted(chosen)


def abridge(names: Iterable[str]) -> str:
    """The first of `names`, for a message."""
    listed = list(names)
    rest = f" and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
    return printable(", ".join(listed[:_MOST_LISTED])) + rest if listed else "none"
