"""Format version 1: a safetensors file with one metadata key of canonical, checksummed JSON."""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from ranvier.core.errors import FormatError
from ranvier.storage import limits
from ranvier.storage.arrays import SAFETENSORS_DTYPES, Array, canonical
from ranvier.storage.encoding import canonical_json
from ranvier.storage.errors import DamagedFileError, StrPath, quoted

VERSION = 1
_KEY = "ranvier"
_OPENING = '{"checksum":"sha256:'


@dataclass(frozen=True)
class Document:
    """What Ranvier adds to a safetensors file."""

    version: int
    kind: str
    tree: Any


def serialize(path: StrPath, kind: str, tree: Any, arrays: dict[str, Array]) -> bytes:
    """The bytes of a file. One that the reader would refuse is refused here instead."""
    from safetensors.numpy import save

    document = {"checksum": "", "kind": kind, "tree": tree, "version": VERSION}
    unsigned = canonical_json(document)
    limits.check_header_size(path, len(unsigned))
    limits.check_json(path, unsigned.encode())
    text = unsigned.replace('""', f'"{_checksum(unsigned, arrays)}"', 1)
    content = save(arrays, {_KEY: text})
    header_size = int.from_bytes(content[:8], "little")
    limits.check_header_size(path, header_size)
    limits.check_json(path, content[8 : 8 + header_size])
    return content


def parse(path: StrPath, file: BinaryIO) -> tuple[Document | None, dict[str, Array]]:
    """The verified document of a safetensors file (None for a foreign one), and its arrays."""
    from safetensors import safe_open

    _check_header(path, file)
    with safe_open(os.fspath(path), framework="numpy") as tensors:
        metadata = tensors.metadata() or {}
        fields = _fields(path, metadata)
        names = tensors.keys()
        for name in names:
            if (dtype := tensors.get_slice(name).get_dtype()) not in SAFETENSORS_DTYPES:
                raise FormatError(
                    f"The tensor {name!r} in {quoted(path)} has the dtype {dtype}, which Ranvier "
                    "lacks. Use a copy of the file in float32, float16 or bfloat16."
                )
        arrays = {name: tensors.get_tensor(name) for name in names}
    document = None
    if fields is not None:
        if fields["checksum"] != _checksum(
            metadata[_KEY].replace(fields["checksum"], "", 1), arrays
        ):
            raise DamagedFileError.of(path, "its checksum shows that it changed after it was saved")
        document = Document(fields["version"], str(fields["kind"]), fields["tree"])
    return document, {name: canonical(array) for name, array in arrays.items()}


def _check_header(path: StrPath, file: BinaryIO) -> None:
    """Apply the limits first: the library's parser aborts the process if it runs out of memory."""
    claimed = int.from_bytes(file.read(8), "little")
    available = os.fstat(file.fileno()).st_size - 8
    if claimed > available:
        raise DamagedFileError.of(
            path, f"its header claims {claimed:,} bytes but only {available:,} follow"
        )
    limits.check_header_size(path, claimed)
    limits.check_json(path, file.read(claimed))


def _fields(path: StrPath, metadata: dict[str, str]) -> dict[str, Any] | None:
    if _KEY not in metadata:
        # Otherwise one flipped bit in the key would pass the file off as foreign, unchecked.
        if any(text.startswith(_OPENING) for text in metadata.values()):
            raise DamagedFileError.of(path, f"its metadata key is no longer {_KEY!r}")
        return None
    limits.check_json(path, metadata[_KEY].encode())
    fields: dict[str, Any] = json.loads(metadata[_KEY])
    version = fields["version"]
    if type(version) is not int or version < 1:
        raise DamagedFileError.of(path, f"its format version is {version!r}")
    if version > VERSION:
        raise FormatError(
            f"{quoted(path)} has format version {version}, which is newer than this release of "
            f"Ranvier reads (up to {VERSION}). Upgrade Ranvier."
        )
    return fields


def _checksum(unsigned: str, arrays: dict[str, Array]) -> str:
    digest = hashlib.sha256(unsigned.encode())
    for name, array in sorted(arrays.items()):
        digest.update(canonical_json([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return f"sha256:{digest.hexdigest()}"
