"""The cache of machine code on disk.

A file is a SHA-256 of the key and the rest, one line of JSON, and the code. Damaged code would
crash, so a file whose checksum fails is compiled again. The cache only saves time: if it cannot
be read or written, everything still works.
"""

import contextlib
import hashlib
import json
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite

from ranvier import system
from ranvier.core import installation
from ranvier.core.cache import cache_folder, trim
from ranvier.system.files import delete_unless_open

_DIGEST_BYTES = 32
# These decide the code for a graph, with LLVM, whose version that of llvmlite fixes.
_COMPILER = ("backends/native", "core")


class Entry(NamedTuple):
    """Machine code, and the facts needed to load and call it."""

    code: bytes
    facts: dict[str, Any]


def cached(name: object, build: Callable[[], Entry]) -> tuple[Entry, bool]:
    """The entry named by the `repr` of `name`, built if need be, and whether it came from disk."""
    compiler = installation.code_digest(*_COMPILER), llvmlite.__version__, system.NAME
    key = hashlib.sha256(repr((name, compiler)).encode()).digest()
    path = cache_folder("native", f"{key.hex()[:40]}.bin")
    with contextlib.suppress(OSError):
        content = _read(path)
        payload = content[_DIGEST_BYTES:]
        if content[:_DIGEST_BYTES] == hashlib.sha256(key + payload).digest():
            facts, _, code = payload.partition(b"\n")
            with contextlib.suppress(OSError):
                os.utime(path)
            return Entry(code, json.loads(facts)), True
    entry = build()
    if not installation.is_intact(*_COMPILER):  # Parts of two releases may have made this code.
        return entry, False
    payload = json.dumps(entry.facts).encode() + b"\n" + entry.code
    with contextlib.suppress(OSError):
        _write(path, hashlib.sha256(key + payload).digest() + payload)
        if key[0] < 4:  # One write in 64.
            trim("native")
    return entry, False


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _write(path: str, content: bytes) -> None:
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    partial = f"{path}.{os.getpid()}-{threading.get_ident()}.bin"
    try:
        with open(partial, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        delete_unless_open(partial)
