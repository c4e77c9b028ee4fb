"""`ranvier inspect`: what a file holds."""

import math
import reprlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ranvier import storage
from ranvier.core.errors import printable
from ranvier.core.tensor import Tensor

_MOST_VALUES = 40
_MOST_ITEMS = 8

_Entry = tuple[str, Any]


def inspect(file: Path) -> None:
    """Verify a .safetensors, .npy or .npz file, and show what it holds.

    Parameters
    ----------
    file
        A saved tree, model or checkpoint, or anyone's file of arrays.
    """
    contents = storage.examine(file)
    entries = list(_entries(contents.tree, ""))
    tensors = [(path, value) for path, value in entries if isinstance(value, Tensor)]
    values = [(path, value) for path, value in entries if not isinstance(value, Tensor)]
    elements = sum(math.prod(tensor.shape) for _, tensor in tensors)

    summary = [("File", str(file)), ("Size", f"{Path(file).stat().st_size:,} bytes")]
    if contents.kind is None:
        summary.append(("Format", f"{contents.format}, not saved by Ranvier"))
    else:
        summary.append(("Format", f"{contents.format}, Ranvier format version {contents.version}"))
        summary += [("Kind", contents.kind), ("Checksum", "verified")]
    _show([*summary, ("Tensors", f"{len(tensors):,}, with {elements:,} elements")])
    if tensors:
        rows = [(path or "-", tensor.dtype.name, str(tensor.shape)) for path, tensor in tensors]
        _show([("", "", ""), ("Tensor", "Dtype", "Shape"), *rows])
    if values:
        shown = [(path or "-", _brief(value)) for path, value in values[:_MOST_VALUES]]
        if len(values) > _MOST_VALUES:
            shown.append(("...", f"and {len(values) - _MOST_VALUES:,} more"))
        _show([("", ""), ("Entry", "Value"), *shown])


def _entries(value: Any, path: str) -> Iterator[_Entry]:
    """Every tensor by its path, and the plain values around them. Lists of those stay whole."""
    if isinstance(value, dict):
        children = [(key if isinstance(key, str) else _brief(key), v) for key, v in value.items()]
    elif isinstance(value, list | tuple):
        children = [(str(index), item) for index, item in enumerate(value)]
    else:
        children = []
    below = [e for key, item in children for e in _entries(item, f"{path}/{key}" if path else key)]
    is_small_dict = isinstance(value, dict) and (not path or len(below) <= _MOST_ITEMS)
    if (below and is_small_dict) or any(isinstance(item, Tensor) for _, item in below):
        yield from below
    else:
        yield path, value


def _brief(value: Any) -> str:
    try:
        text = reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        text = "(too long to show)"
    text = text if len(text) <= 80 else text[:77] + "..."
    is_long = isinstance(value, list | tuple | dict) and "..." in text
    return f"{text} ({len(value):,} items)" if is_long else text


def _show(rows: Sequence[tuple[str, ...]]) -> None:
    """Print aligned columns as plain text: names are never wrapped, cut or read as markup."""
    encoding = sys.stdout.encoding or "utf-8"
    cells = [
        [printable(cell).encode(encoding, "backslashreplace").decode(encoding) for cell in row]
        for row in rows
    ]
    widths = [min(max(map(len, column)), 72) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
