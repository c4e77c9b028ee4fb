"""NumPy's .npy and .npz files, read without trusting a size that they claim."""

import io
import math
import os
from typing import IO, BinaryIO

import numpy as np

from ranvier.core import dtypes, lazy
from ranvier.core.errors import FormatError
from ranvier.storage import limits
from ranvier.storage.arrays import Array, canonical
from ranvier.storage.errors import DamagedFileError, StrPath, quoted

MAGIC = b"\x93NUMPY"
PICKLE_ADVICE = (
    "Loading a pickle can run any code, so Ranvier never does. If you trust the file, load it with "
    "the library that made it and save its arrays as .safetensors."
)
_HEADER_BYTES = 16_384  # NumPy itself refuses a header of more than 10,000.


def read_npy(path: StrPath, file: BinaryIO) -> Array:
    """The array in an .npy file."""
    return _read_array(path, "the array", file, os.fstat(file.fileno()).st_size)


def read_npz(path: StrPath, file: BinaryIO, max_bytes: int | None) -> dict[str, Array]:
    """The arrays in an .npz file, which may expand to `max_bytes` in all."""
    with lazy.importing():
        import zipfile

    if max_bytes is None:
        max_bytes = max(limits.NPZ_BYTES, limits.NPZ_RATIO * os.fstat(file.fileno()).st_size)
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        _check_names(path, [member.filename for member in members])
        if (total := sum(member.file_size for member in members)) > max_bytes:
            raise FormatError(
                f"{quoted(path)} expands to {total:,} bytes, past the limit of {max_bytes:,}. "
                f"If you trust it, raise the limit: rv.load(path, max_bytes={total})."
            )
        for member in members:
            name = member.filename.removesuffix(".npy")
            # zipfile expands the other methods without a bound, whatever size is declared.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise FormatError(
                    f"The array {name!r} in {quoted(path)} is compressed by a method that NumPy "
                    "never uses. Save it with np.savez or np.savez_compressed."
                )
            with archive.open(member) as stream:
                arrays[name] = _read_array(path, f"the array {name!r}", stream, member.file_size)
    return arrays


def _check_names(path: StrPath, names: list[str]) -> None:
    if any(name.endswith(".pkl") for name in names):
        raise FormatError(f"{quoted(path)} holds a pickle, as PyTorch's files do. {PICKLE_ADVICE}")
    if stray := [name for name in names if not name.endswith(".npy")]:
        raise FormatError(
            f"{quoted(path)} is a zip archive but no .npz: it holds {stray[0][:100]!r}. "
            "Unpack it, and load the files inside."
        )
    if len(set(names)) < len(names):
        raise DamagedFileError.of(path, "it holds two arrays of one name")


def _read_array(path: StrPath, what: str, stream: IO[bytes], size: int) -> Array:
    header = io.BytesIO(stream.read(_HEADER_BYTES))
    # Version 3 differs from 2 only in allowing Unicode field names, which no tensor has.
    if np.lib.format.read_magic(header) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(header)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(header)
    if dtype.hasobject:
        raise FormatError(f"In {quoted(path)}, {what} is a pickle of objects. {PICKLE_ADVICE}")
    if dtype.name not in dtypes.BY_NAME:
        raise FormatError(
            f"In {quoted(path)}, {what} has the dtype {dtype}, which no tensor has. "
            "Read it with np.load."
        )
    claimed, available = math.prod(shape) * dtype.itemsize, size - header.tell()
    if 0 <= claimed < available:
        stream.seek(header.tell() + claimed)
        if stream.read(len(MAGIC)) == MAGIC:
            raise FormatError(
                f"{quoted(path)} holds several arrays, one after another. Read them by calling "
                "np.load again and again on one open file, or save them with np.savez."
            )
    if claimed != available:
        raise DamagedFileError.of(
            path, f"the header of {what} claims {claimed:,} bytes but {available:,} follow"
        )
    stream.seek(0)
    return canonical(np.lib.format.read_array(stream, allow_pickle=False))
