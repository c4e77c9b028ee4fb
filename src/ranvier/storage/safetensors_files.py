"""Reading and writing a safetensors file.

The safetensors library is not used: it aborts the process when memory runs short, its reader maps
the file, so that truncating it meanwhile is fatal, and its writer first copies every tensor twice.
"""

import json
import math
import os
from typing import Any, BinaryIO

import numpy as np

from ranvier.core import dtypes
from ranvier.core.dtypes import bfloat16
from ranvier.core.errors import FormatError
from ranvier.storage import limits
from ranvier.storage.arrays import Array, memory_of
from ranvier.storage.atomic import Part
from ranvier.storage.errors import DamagedFileError, StrPath, quoted

# In the order of a file's tensors, which is the library's: widest first, so that each is aligned.
_DTYPES: dict[str, dtypes.DType] = {
    "U64": np.dtype("<u8"),
    "I64": np.dtype("<i8"),
    "F64": np.dtype("<f8"),
    "C64": np.dtype("<c8"),
    "F32": np.dtype("<f4"),
    "U32": np.dtype("<u4"),
    "I32": np.dtype("<i4"),
    "BF16": bfloat16,
    "F16": np.dtype("<f2"),
    "U16": np.dtype("<u2"),
    "I16": np.dtype("<i2"),
    "I8": np.dtype("i1"),
    "U8": np.dtype("u1"),
    "BOOL": dtypes.bool_,
}


def serialize(path: StrPath, metadata: dict[str, str], arrays: dict[str, Array]) -> list[Part]:
    """The parts of a file: its header, and then the memory of each array, which is not copied."""
    header: dict[str, Any] = {"__metadata__": metadata}
    names: dict[dtypes.DType, list[str]] = {dtype: [] for dtype in _DTYPES.values()}
    for name in sorted(arrays):
        names[arrays[name].dtype].append(name)
    contents, end = [], 0
    for code, dtype in _DTYPES.items():
        for name in names[dtype]:
            array = arrays[name]
            start, end = end, end + array.nbytes
            header[name] = {"dtype": code, "shape": array.shape, "data_offsets": [start, end]}
            contents.append(memory_of(array))
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    limits.check_header_size(path, len(text))
    limits.check_json(path, text)
    return [len(text).to_bytes(8, "little"), text, *contents]


def read_header(path: StrPath, file: BinaryIO) -> tuple[dict[str, str], dict[str, Any]]:
    """The metadata, and an entry for each tensor."""
    claimed = int.from_bytes(file.read(8), "little")
    if claimed > (available := _remaining(file)):
        raise DamagedFileError.of(
            path, f"its header claims {claimed:,} bytes but only {available:,} follow"
        )
    limits.check_header_size(path, claimed)
    text = file.read(claimed)
    limits.check_json(path, text)
    entries = json.loads(text.decode())
    return entries.pop("__metadata__", None) or {}, entries


def read_arrays(path: StrPath, file: BinaryIO, entries: dict[str, Any]) -> dict[str, Array]:
    """The tensors that follow the header. They must fill the file, with no gap or overlap."""
    ordered = sorted(entries.items(), key=lambda item: item[1]["data_offsets"])
    end = 0
    for name, entry in ordered:
        start, end = end, end + _byte_count(path, name, entry)
        if entry["data_offsets"] != [start, end]:
            raise DamagedFileError.of(path, f"the offsets of {name!r} do not fit its shape")
    if end != (available := _remaining(file)):
        raise DamagedFileError.of(
            path, f"its header claims {end:,} bytes of tensors but {available:,} follow"
        )
    arrays = {}
    for name, entry in ordered:
        array = arrays[name] = np.empty(entry["shape"], _DTYPES[entry["dtype"]])
        if file.readinto(memory_of(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise DamagedFileError.of(path, "it shrank while it was being read")
    return {name: arrays[name] for name in sorted(arrays)}


def with_tied(arrays: dict[str, Array], metadata: dict[str, Any]) -> dict[str, Array]:
    """`arrays` by sorted name, with those that only the metadata names.

    PyTorch's savers store tied weights once, and note each `{dropped name: kept name}`.
    """
    tied = {
        name: arrays[kept]
        for name, kept in metadata.items()
        if name != "format" and isinstance(kept, str) and kept in arrays
    }
    return dict(sorted((tied | arrays).items()))


def _byte_count(path: StrPath, name: str, entry: dict[str, Any]) -> int:
    code, shape = entry["dtype"], entry["shape"]
    if code == "F4" or code.startswith(("F6_E", "F8_E")):
        raise FormatError(
            f"The tensor {name[:200]!r} in {quoted(path)} has the dtype {code[:20]!r}, which "
            "Ranvier lacks. Use a copy of the file in float32, float16 or bfloat16."
        )
    is_shape = len(shape) <= 64 and all(type(size) is int and 0 <= size < 2**63 for size in shape)
    if code not in _DTYPES or not is_shape:
        raise DamagedFileError.of(path, f"the dtype or shape of {name!r} is impossible")
    return int(math.prod(shape)) * _DTYPES[code].itemsize


def _remaining(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()
