"""What a run is made of, so that a resume can tell whether it is the same run."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ranvier import data, storage
from ranvier.core import tree
from ranvier.core.errors import ArgumentError
from ranvier.core.spec import Spec
from ranvier.nn.description import describe
from ranvier.storage.errors import printable, quoted
from ranvier.train.feeds import Layout, Source, flatten_batch
from ranvier.train.program import Program
from ranvier.train.state import State

# The types of the batch that the step was traced for. They are recorded, and never compared.
_BATCH = "batch"
_STEP = "traced step (a step function, layer, loss or schedule of yours, or a value that it uses)"
_LONGEST_SHOWN = 600


def of_data(source: Source, prefix: str) -> dict[str, Any]:
    """The settings of a source of batches. Of a lazy one, nothing is known without spending it."""
    if isinstance(source, data.Batches):
        facts: Mapping[str, Any] = {"kind": "data.batches", **source.identity()}
    elif isinstance(source, list | tuple):
        contents = [describe(flatten_batch(batch)[0]).digest for batch in source]
        facts = {"kind": "list", "length": len(source), "contents": describe(contents).digest}
    else:
        facts = {"kind": "iterable"}
    return {f"{prefix}'s {name}": value for name, value in facts.items()}


def of_step(program: Program, state: State, layout: Layout) -> dict[str, Any]:
    """The settings of users' code. It may read anything, so it is known by what it traces to."""
    if program.task.cache_key is not None:
        return {}
    specs = tuple(leaf.spec for leaf in state._leaves)
    types = (" ".join([spec.dtype.name, *map(str, spec.shape)]) for spec in layout.batch)
    return {
        _STEP: program.traced(False, state._structure, specs, layout).digest(),
        _BATCH: layout.structure.unflatten(types),
    }


def recorded_layout(settings: Mapping[str, Any], folder: Path) -> Layout | None:
    """The layout that `of_step` was given. The next batch may have other shapes, or not exist."""
    if _BATCH not in settings:
        return None
    types, structure = tree.flatten(settings[_BATCH])
    with storage.interpreting(folder):
        specs = [Spec(tuple(map(int, sizes)), dtype) for dtype, *sizes in map(str.split, types)]
    return Layout(structure, tuple(specs))


def check(recorded: Mapping[str, Any], current: Mapping[str, Any], folder: Path) -> None:
    """Raise if two runs differ in a setting that both have."""
    causes = [
        f"  the {name} differs{_contrast(recorded[name], value)}"
        for name, value in current.items()
        if name != _BATCH and name in recorded and describe(recorded[name]) != describe(value)
    ]
    if causes:
        raise ArgumentError(
            f"Cannot resume from {quoted(folder)}, which is the folder of a different run:\n"
            + "\n".join(causes)
            + "\nTo go on regardless, use loop.from_state(train.load_state(folder)) without "
            "resume=True. To start afresh, use another folder or overwrite=True."
        )


def _contrast(then: object, now: object) -> str:
    is_digest = isinstance(now, str) and now.isalnum() and len(now) >= 32
    if is_digest or max(len(repr(then)), len(repr(now))) > _LONGEST_SHOWN:
        return ""
    return printable(f": it was {then}, and is now {now}")
