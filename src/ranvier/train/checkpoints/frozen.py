"""The files of frozen weights, which the checkpoints of a folder share.

Such a file is named by a digest of its tensors, so a name never changes its meaning. It is on the
disk before any checkpoint names it, and goes only when none does.
"""

from __future__ import annotations

import dataclasses
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ranvier import storage
from ranvier.core.errors import FormatError, MissingFileError
from ranvier.core.tensor import Tensor
from ranvier.nn import Weights
from ranvier.nn.paths import by_path
from ranvier.storage.errors import StrPath, accessing, quoted
from ranvier.train.carry import bytes_of
from ranvier.train.step.model_text import digest_of

_KIND = "frozen"
_NAME = re.compile(r"frozen-[0-9a-f]{32}\.safetensors")
_GROUPS = ("params", "buffers")
# Less than this is not worth a checkpoint's depending on a second file.
_LEAST_BYTES = 1 << 16


class FrozenFiles:
    """The shared files of the folder that a run writes to."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The tensors behind each name of the last save, so that they are hashed once in a run.
        self._named: dict[str, dict[str, Tensor]] = {}
        # The size and time of each file when this run wrote or verified it.
        self._stamps: dict[str, tuple[int, int] | None] = {}

    def trust(self, names: Iterable[str]) -> None:
        """Note files that have just been verified."""
        self._stamps |= {name: self._stamp(name) for name in names}

    def taken_out(self, tree: Any) -> tuple[Any, list[str]]:
        """`tree` with the name of a file in place of each frozen tensor, and those names.

        The files are written, unless they are there and untouched.
        """
        named: dict[str, dict[str, Tensor]] = {}

        def take_out(weights: Weights) -> Weights:
            tensors = _frozen_in(weights)
            if bytes_of(tensors.values()) < _LEAST_BYTES:
                return weights
            name = _name_for(tensors, self._named | named)
            named[name] = tensors
            return _changed(weights, lambda path, leaf: name if path in tensors else leaf)

        tree = _map_weights(take_out, tree)
        self._named = named
        for name, tensors in named.items():
            stamp = self._stamp(name)
            if stamp is None or stamp != self._stamps.get(name):
                storage.write(self._folder / name, _KIND, {"name": name, **tensors})
                self.trust([name])
        return tree, sorted(named)

    def others(self) -> set[str]:
        """The files in the folder that the last save did not name."""
        with accessing(self._folder, "list the checkpoints in"):
            return set(filter(_NAME.fullmatch, os.listdir(self._folder))) - self._named.keys()

    def _stamp(self, name: str) -> tuple[int, int] | None:
        try:
            status = (self._folder / name).stat()
        except OSError:  # Writing it will say what is wrong, if anything is.
            return None
        return status.st_size, status.st_mtime_ns


def put_back(tree: Any, names: Iterable[str], checkpoint: StrPath) -> Any:
    """The tree that `checkpoint` holds, with the tensors of the files that it names."""
    stored = {name: _read(name, Path(checkpoint)) for name in names}

    def tensor(path: str, leaf: Any) -> Any:
        return stored[leaf][path] if isinstance(leaf, str) and leaf in stored else leaf

    return _map_weights(lambda weights: _changed(weights, tensor), tree) if stored else tree


def _read(name: str, checkpoint: Path) -> dict[str, Tensor]:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a file of frozen weights")
    path = checkpoint.with_name(name)
    if not path.exists():
        path = checkpoint.resolve().with_name(name)
    try:
        tensors: dict[str, Any] = storage.read(path, _KIND)
        if tensors.pop("name") != name:
            raise FormatError(f"{quoted(path)} holds other weights than it was written with.")
    except (MissingFileError, FormatError) as error:
        if not checkpoint.exists():  # A run that is going on has just pruned both.
            raise MissingFileError(f"The checkpoint {quoted(checkpoint)} is gone.") from error
        # Not a damaged checkpoint, which would be set aside: it is good once the file is back.
        fault = "is missing" if isinstance(error, MissingFileError) else "has been altered"
        raise FormatError(
            f"The checkpoint {quoted(checkpoint)} keeps its frozen weights in {quoted(path)}, "
            f"which {fault}. Restore that file: any run from the same weights writes it. To move "
            "a checkpoint, copy both, or write it whole with train.save_state."
        ) from error
    return tensors


def _frozen_in(weights: Weights) -> dict[str, Tensor]:
    frozen = set(weights.frozen)
    return {
        f"{group}/{path}": leaf
        for group in _GROUPS
        for path, leaf in sorted(by_path(getattr(weights, group)).items())
        if path in frozen and isinstance(leaf, Tensor)
    }


def _name_for(tensors: dict[str, Tensor], known: Mapping[str, dict[str, Tensor]]) -> str:
    for name, same in known.items():
        if same.keys() == tensors.keys() and all(
            map(operator.is_, same.values(), tensors.values())
        ):
            return name
    paths = np.frombuffer(ascii(list(tensors)).encode(), np.uint8)
    return f"frozen-{digest_of([paths, *tensors.values()])[:32]}.safetensors"


def _changed(weights: Weights, change: Callable[[str, Any], Any]) -> Weights:
    def visit(path: str, node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: visit(f"{path}/{key}", item) for key, item in node.items()}
        return change(path, node)

    params, buffers = (visit(group, getattr(weights, group)) for group in _GROUPS)
    return dataclasses.replace(weights, params=params, buffers=buffers)


def _map_weights(change: Callable[[Weights], Weights], node: Any) -> Any:
    """Unlike `tree.map`, this keeps the order of dicts, whose keys in a memory may not sort."""
    if isinstance(node, Weights):
        return change(node)
    if type(node) is dict:
        return {key: _map_weights(change, item) for key, item in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_map_weights(change, item) for item in node)
    return node
