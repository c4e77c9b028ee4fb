"""Tensors that are spread over several files, and the JSON index that lists them."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ranvier.core.errors import FormatError
from ranvier.storage import limits
from ranvier.storage.arrays import Array
from ranvier.storage.errors import StrPath, beside, quoted
from ranvier.storage.safetensors_files import with_tied


def read_index(
    path: StrPath, file: BinaryIO, read_shard: Callable[[Path], dict[str, Array]]
) -> dict[str, Array]:
    """The arrays of every shard that the index in `file` names."""
    limits.check_header_size(path, os.fstat(file.fileno()).st_size)
    text = file.read()
    limits.check_json(path, text)
    index = json.loads(text)
    if "weight_map" not in index:
        raise FormatError(
            f"{quoted(path)} is JSON, but no index of shards: it has no 'weight_map'. Load the "
            ".safetensors or .safetensors.index.json file, or read this one with json.load."
        )
    shard_of = {name: beside(path, shard) for name, shard in index["weight_map"].items()}
    arrays: dict[str, Array] = {}
    for shard in dict.fromkeys(shard_of.values()):
        for name, array in read_shard(shard).items():
            if shard_of.get(name, shard) != shard:
                continue
            if name in arrays:
                raise _mismatch(path, f"does not say which shard's {name[:200]!r} is meant")
            arrays[name] = array
    arrays = with_tied(arrays, index.get("metadata") or {})
    if missing := next((name for name in shard_of if name not in arrays), None):
        raise _mismatch(
            path, f"puts {missing[:200]!r} in {quoted(shard_of[missing])}, which lacks it"
        )
    return arrays


def _mismatch(path: StrPath, fault: str) -> FormatError:
    return FormatError(
        f"The index {quoted(path)} {fault}. Copy or download the index and its shards together."
    )
