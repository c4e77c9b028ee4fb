"""States in files, and the folder of checkpoints."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ranvier import storage
from ranvier.core.errors import ArgumentError, DTypeError, FormatError, MissingFileError
from ranvier.storage.errors import LimitError, StrPath, accessing, quoted
from ranvier.train.checkpoints import frozen
from ranvier.train.feeds.ledger import SourceRecord
from ranvier.train.options import as_path
from ranvier.train.record import StateRecord
from ranvier.train.state import State, record_of, view_of

#: A checkpoint's step and epoch. Both only grow in a run, so this orders its checkpoints.
Position: TypeAlias = tuple[int, int]

#: The key of `state.memory` that says which checkpoint is the best.
BEST = "checkpoint"

_KIND = "state"
_NAME = re.compile(r"step-([0-9]{9,})-epoch-([0-9]{5,})\.safetensors")


class Checkpoint(NamedTuple):
    """What a file holds."""

    state: StateRecord
    #: What the run was made of, for a resume to check. Empty in a file from `save_state`.
    settings: dict[str, Any]
    #: What each source has given, by name. None in a file of format version 1.
    sources: dict[str, SourceRecord] | None
    #: The files beside it from which its frozen weights were read.
    shared: tuple[str, ...] = ()


def save_state(path: StrPath, state: State) -> None:
    """Write `state` to a safetensors file, atomically. `Loop.from_state` can go on from it.

    >>> loop = train.Loop(lambda total, x, key: (total + x, {}), lambda x, key: 0)
    >>> train.save_state("state.safetensors", loop.run([1, 2], progress=False))
    >>> loaded = train.load_state("state.safetensors")
    >>> loop.from_state(loaded).run([1, 2], epochs=2, progress=False).carry.item()
    6
    """
    if not isinstance(state, State):
        raise DTypeError(f"save_state takes a path and then a State, not {type(state).__name__}.")
    write(path, Checkpoint(record_of(state), {}, {}))


def load_state(path: StrPath, *, best: bool = False) -> State:
    """The state in a file, or in the newest good checkpoint of a folder.

    With `best`, the checkpoint that `Loop.checkpoint(folder, best=...)` kept as the best. Loading
    runs and imports nothing that the file names.
    """
    path = as_path(path)
    if not os.path.isdir(path):
        if best:
            raise ArgumentError(f"best=True takes a folder of checkpoints, not {quoted(path)}.")
        return view_of(read(path).state)
    found = newest_good(path)
    if found is None:
        raise MissingFileError(f"There is no checkpoint in the folder {quoted(path)}.")
    if not best:
        return view_of(found.state)
    with storage.interpreting(path):
        position = best_position(found.state.memory.get(BEST, {}))
    if position is None:
        raise ArgumentError(
            f"No checkpoint in {quoted(path)} is marked as the best. That takes a finished epoch "
            "of a loop with .checkpoint(folder, best='validation_loss')."
        )
    return view_of(read(path / file_name(position)).state)


def write(
    path: StrPath, checkpoint: Checkpoint, shared: frozen.FrozenFiles | None = None
) -> list[str]:
    """Write a state with its settings. Gives the `shared` files that its frozen weights went to."""
    records = {name: record.to_tree() for name, record in (checkpoint.sources or {}).items()}
    data, names = checkpoint.state.to_tree(), list[str]()
    if shared is not None:
        data, names = shared.taken_out(data)
    data |= {"settings": checkpoint.settings, "sources": records}
    storage.write(path, _KIND, data | {"shared": names} if names else data)
    return names


def read(path: StrPath) -> Checkpoint:
    """Read a state with its settings."""
    data = storage.read(path, _KIND)
    with storage.interpreting(path):
        sources = data.get("sources")
        if sources is not None:
            sources = {name: SourceRecord.from_tree(record) for name, record in sources.items()}
        shared = tuple(data.get("shared", ()))
        state = StateRecord.from_tree(frozen.put_back(data, shared, path))
        return Checkpoint(state, dict(data["settings"]), sources, shared)


def shared_by(path: Path) -> list[str]:
    """The files of frozen weights that a checkpoint names. Those are not read."""
    data = storage.examine(path).tree
    with storage.interpreting(path):
        return list(data.get("shared", ()))


def file_name(position: Position) -> str:
    """The name of the checkpoint at `position`."""
    return "step-{:09}-epoch-{:05}.safetensors".format(*position)


def best_position(record: Mapping[str, Any]) -> Position | None:
    """Where the best checkpoint so far is, by the record under `BEST`, if there is one."""
    return (int(record["step"]), int(record["epoch"])) if "step" in record else None


def best_positions(record: Mapping[str, Any]) -> list[Position]:
    """The best checkpoint, and those that were best by the figures that earlier runs watched."""
    best = best_position(record)
    return [
        *((step, epoch) for step, epoch in record.get("earlier", ())),
        *([best] if best else []),
    ]


def checkpoints_in(folder: Path) -> dict[Position, Path]:
    """The checkpoints in `folder`, oldest first. Files with other names are none of them."""
    with accessing(folder, "list the checkpoints in"):
        matches = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    return dict(sorted(((int(m[1]), int(m[2])), folder / m[0]) for m in matches))


def newest_good(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is not damaged, or None if the folder has none at all."""
    faults: list[str] = []
    for path in reversed(checkpoints_in(folder).values()):
        try:
            checkpoint = read(path)
        except (storage.DamagedFileError, LimitError) as error:  # None is saved past a limit.
            faults.append(str(error))
            continue
        except MissingFileError:
            if path.is_symlink():
                raise
            return newest_good(folder)  # A run that is going on has just replaced it.
        if faults:
            message = f"Falling back to the checkpoint {quoted(path)}. {' '.join(faults)}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return checkpoint
    if faults:
        raise FormatError(
            f"Every checkpoint in {quoted(folder)} is damaged. To start afresh, run with "
            "overwrite=True in place of resume=True.\n" + "\n".join(faults)
        )
    return None
