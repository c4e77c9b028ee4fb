"""Saving and loading trees, and telling one kind of file from another."""

import os
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

from ranvier.core.errors import ArgumentError, DTypeError, FormatError
from ranvier.storage import container, numpy_files, shards
from ranvier.storage.arrays import Array, host_tensor
from ranvier.storage.atomic import write_atomically
from ranvier.storage.decoding import decode
from ranvier.storage.encoding import encode
from ranvier.storage.errors import (
    DamagedFileError,
    StrPath,
    accessing,
    interpreting,
    quoted,
    require_regular_file,
)

_LOADERS = {"tree": "rv.load", "model": "nn.load", "state": "train.load_state"}
_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the real file with `git lfs pull`.",
    b"\x89HDF": "is an HDF5 file. Read it with h5py or Keras.",
    b"GGUF": "is a GGUF file. Use a copy of the model in safetensors.",
    b"PAR1": "is a Parquet file. Read it with pandas, Polars or pyarrow.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"<!DOCTYPE": "is a web page, perhaps from a failed download.",
    b"<!doctype": "is a web page, perhaps from a failed download.",
    **{
        bytes([0x80, protocol]): f"is a pickle. {numpy_files.PICKLE_ADVICE}"
        for protocol in range(2, 6)
    },
}


class Contents(NamedTuple):
    """What a file holds. Only Ranvier's own files have a `kind` and a `version`."""

    format: str
    tree: Any
    kind: str | None = None
    version: int | None = None


def save(path: StrPath, tree: Any) -> None:
    """Save a tree of tensors and plain Python values as one safetensors file.

    The tree may hold tensors, arrays, numbers, strings, bytes, dtypes and None, in lists, tuples,
    sets, dicts, named tuples and registered dataclasses. The write is atomic, the file has a
    checksum, and one tree always gives the same bytes. The folder must exist.

    >>> rv.save("run.safetensors", {"kernel": rv.ones((2, 3)), "best": (3, float("inf"))})
    >>> loaded = rv.load("run.safetensors")
    >>> loaded["kernel"].shape, loaded["best"]
    ((2, 3), (3, inf))
    """
    write(path, "tree", tree)


def load(
    path: StrPath,
    custom: Iterable[type] = (),
    *,
    plain: bool = False,
    max_bytes: int | None = None,
) -> Any:
    """Load what `save` wrote, or anyone's .safetensors, .npy or .npz file.

    Arrays come back as tensors: one from an .npy file, and a dict by name from the other two. A
    `model.safetensors.index.json` gives one dict of all its shards' tensors. The contents decide
    the format, not the suffix. No pickle is loaded and nothing is imported: named tuples and
    dataclasses are looked up by name and fields, first in `custom` and then among the classes
    defined so far. `plain=True` gives dicts in their place.

    An .npz may expand to `max_bytes`: by default 256 MiB or 50 times its size, whichever is more.

    >>> np.savez("arrays.npz", labels=[0, 2, 1])
    >>> rv.load("arrays.npz")["labels"].tolist()
    [0, 2, 1]
    """
    preferred = tuple(custom) if isinstance(custom, Iterable) else None
    if preferred is None or not all(isinstance(item, type) for item in preferred):
        raise DTypeError(f"custom is a list of classes, but is {custom!r}.")
    return _open(path, None, preferred, plain, max_bytes).tree


def write(path: StrPath, kind: str, tree: Any) -> None:
    """Save `tree` as a file of this `kind`, which says who may `read` it."""
    with accessing(path, "write"):
        if os.fspath(path).lower().endswith((".npy", ".npz")):
            raise ArgumentError(
                f"Ranvier saves safetensors, which NumPy could not read from {quoted(path)}. "
                "End the name in .safetensors, or use np.save or np.savez."
            )
        node, arrays, needed = encode(tree)
        # Models and states have changed layout. A plain tree stays open to older releases.
        version = needed if kind == "tree" else container.VERSION
        parts = container.serialize(path, container.Document(version, kind, node), arrays)
    write_atomically(path, *parts)


def read(path: StrPath, kind: str) -> Any:
    """The tree in a file that `write` made with this `kind`. Any other file is an error."""
    return _open(path, kind, (), False, None).tree


def examine(path: StrPath) -> Contents:
    """Verify any file that `load` reads, and give its format and its tree as plain data."""
    return _open(path, None, (), True, None)


def _open(
    path: StrPath, kind: str | None, preferred: Iterable[type], plain: bool, max_bytes: int | None
) -> Contents:
    with accessing(path, "read"):
        file_format, document, arrays = _parse(path, max_bytes)
        _check_kind(path, kind, document.kind if document else None)
        if document:
            tree = decode(path, document.tree, arrays, preferred, plain)
            return Contents(file_format, tree, document.kind, document.version)
        tensors = {name: host_tensor(array) for name, array in arrays.items()}
    return Contents(file_format, tensors[""] if file_format == "npy" else tensors)


def _parse(
    path: StrPath, max_bytes: int | None
) -> tuple[str, container.Document | None, dict[str, Array]]:
    require_regular_file(path)
    with open(path, "rb") as file, interpreting(path):
        match file_format := _format(path, file):
            case "npy":
                return file_format, None, {"": numpy_files.read_npy(path, file)}
            case "npz":
                return file_format, None, numpy_files.read_npz(path, file, max_bytes)
            case "safetensors":
                return file_format, *container.parse(path, file)
        return file_format, None, shards.read_index(path, file, _read_shard)


def _read_shard(path: StrPath) -> dict[str, Array]:
    with accessing(path, "read the shard"):
        require_regular_file(path)
        with open(path, "rb") as file, interpreting(path):
            if _format(path, file) != "safetensors":
                raise FormatError(
                    f"The shard {quoted(path)} is no safetensors file. If there is a "
                    "model.safetensors.index.json, load that."
                )
            return container.parse(path, file)[1]


def _format(path: StrPath, file: BinaryIO) -> str:
    head = file.read(32)
    file.seek(0)
    if head.startswith(numpy_files.MAGIC):
        return "npy"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "npz"
    # A safetensors file may start with a brace too, but as part of a length with zeros in it.
    if head.lstrip().startswith(b"{") and b"\0" not in head:
        return "index of safetensors shards"
    if head[8:10] in (b'{"', b"{}", b"{ ", b"{\n"):
        return "safetensors"
    for magic, verdict in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise DamagedFileError(f"{quoted(path)} {verdict}")
    if not head:
        raise DamagedFileError.of(path, "it is empty")
    raise DamagedFileError(
        f"{quoted(path)} is damaged, or is no .safetensors, .npy or .npz file: it starts with "
        f"{head[:16]!r}."
    )


def _check_kind(path: StrPath, wanted: str | None, found: str | None) -> None:
    if wanted is None or wanted == found:
        return
    holds = "was not saved by Ranvier" if found is None else f"holds a {found[:40]!r}"
    raise FormatError(
        f"Expected a saved {wanted}, but {quoted(path)} {holds}. "
        f"Open it with {_LOADERS.get(found or '', 'rv.load')}."
    )
