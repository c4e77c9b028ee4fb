"""Reading a safetensors file.

The library writes these files, but its reader is no use on one that may be hostile: it aborts the
process when memory runs short, and maps the file, so that truncating it meanwhile is fatal too.
"""

import json
import math
import os
from typing import Any, BinaryIO

import numpy as np

from ranvier.core import dtypes
from ranvier.core.errors import FormatError
from ranvier.storage import limits
from ranvier.storage.arrays import Array
from ranvier.storage.errors import DamagedFileError, StrPath, quoted

_DTYPES: dict[str, dtypes.DType] = {
    "BOOL": dtypes.bool_,
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BF16": dtypes.bfloat16,
    "C64": np.dtype("<c8"),
}
_SMALL_FLOATS = ("F4", "F6_", "F8_")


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
        if file.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:  # type: ignore[attr-defined]
            raise DamagedFileError.of(path, "it shrank while it was being read")
    return {name: arrays[name] for name in sorted(arrays)}


def _byte_count(path: StrPath, name: str, entry: dict[str, Any]) -> int:
    code, shape = entry["dtype"], entry["shape"]
    if code.startswith(_SMALL_FLOATS):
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
