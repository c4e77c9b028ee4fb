"""The format: a safetensors file with one metadata key of canonical, checksummed JSON."""

import hashlib
import json
from typing import Any, BinaryIO, NamedTuple

from ranvier.core.errors import FormatError
from ranvier.storage import limits, safetensors_files
from ranvier.storage.arrays import Array, canonical, dtype_name, memory_of
from ranvier.storage.atomic import Part
from ranvier.storage.encoding import canonical_json
from ranvier.storage.errors import DamagedFileError, StrPath, quoted

VERSION = 2
_KEY = "ranvier"
_OPENING = '{"checksum":"sha256:'


class Document(NamedTuple):
    """What Ranvier adds to a safetensors file."""

    version: int
    kind: str
    tree: Any


def serialize(path: StrPath, document: Document, arrays: dict[str, Array]) -> list[Part]:
    """The parts of a file. One that the reader would refuse is refused here instead."""
    unsigned = canonical_json({"checksum": "", **document._asdict()})
    limits.check_header_size(path, len(unsigned))
    limits.check_json(path, unsigned.encode())
    text = unsigned.replace('""', f'"{_checksum(unsigned, arrays)}"', 1)
    return safetensors_files.serialize(path, {_KEY: text}, arrays)


def parse(path: StrPath, file: BinaryIO) -> tuple[Document | None, dict[str, Array]]:
    """The verified document of a safetensors file (None for a foreign one), and its arrays."""
    metadata, entries = safetensors_files.read_header(path, file)
    fields = _fields(path, metadata)
    arrays = safetensors_files.read_arrays(path, file, entries)
    document = None
    if fields is not None:
        if fields["checksum"] != _checksum(
            metadata[_KEY].replace(fields["checksum"], "", 1), arrays
        ):
            raise DamagedFileError.of(path, "its checksum shows that it changed after it was saved")
        document = Document(fields["version"], str(fields["kind"]), fields["tree"])
    arrays = {name: canonical(array) for name, array in arrays.items()}
    return document, arrays if document else safetensors_files.with_tied(arrays, metadata)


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
        digest.update(canonical_json([name, dtype_name(array.dtype), array.shape]).encode())
        digest.update(memory_of(array))
    return f"sha256:{digest.hexdigest()}"
