"""The limits that keep a hostile file from taking much time or memory."""

import numpy as np

from ranvier.storage.errors import LimitError, StrPath, quoted

HEADER_BYTES = 32 << 20
JSON_VALUES = 4_000_000
TREE_DEPTH = 64
JSON_DEPTH = 200  # A level of a tree takes up to three levels of JSON.

# An .npz may expand to the larger of these two.
NPZ_BYTES = 256 << 20
NPZ_RATIO = 50

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_USE_TENSORS = "Long lists of numbers belong in tensors, which have no such limit."


def check_header_size(path: StrPath, size: int) -> None:
    """Refuse a safetensors header of `size` bytes if it is past the limit."""
    if size > HEADER_BYTES:
        raise LimitError(
            f"The header of {quoted(path)} takes {size:,} bytes, past the limit of "
            f"{HEADER_BYTES:,}. {_USE_TENSORS}"
        )


def check_json(path: StrPath, text: bytes) -> None:
    """Refuse JSON that is too deep or has too many values, before a parser builds them all."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_PUNCTUATION), np.uint8)
    is_quote = marks == ord('"')
    marks = marks[~(is_quote | np.logical_xor.accumulate(is_quote))]
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    closed = np.count_nonzero(closes)
    if max(len(marks) - closed, closed) > JSON_VALUES:
        raise LimitError(
            f"The JSON of {quoted(path)} has more values than the limit of {JSON_VALUES:,}. "
            f"{_USE_TENSORS}"
        )
    depth = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32).max(initial=0)
    if depth > JSON_DEPTH:
        raise LimitError(
            f"The JSON of {quoted(path)} is nested {depth:,} deep, past the limit of {JSON_DEPTH}."
        )
