"""The cache of machine code on disk.

A file is a SHA-256 of the key and the rest, one line of JSON, and the code. Damaged code would
crash, so a file whose checksum fails is compiled again. The cache only saves time: if it cannot
be read or written, everything still works.
"""

import contextlib
import functools
import hashlib
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite

from ranvier import core
from ranvier.core.cache import cache_folder, trim

_DIGEST_BYTES = 32


class Entry(NamedTuple):
    """Machine code, and the facts needed to load and call it."""

    code: bytes
    facts: dict[str, Any]


def cached(name: object, build: Callable[[], Entry]) -> tuple[Entry, bool]:
    """The entry named by the `repr` of `name`, built if need be, and whether it came from disk."""
    key = hashlib.sha256(repr((name, _compiler_digest())).encode()).digest()
    path = cache_folder() / "native" / f"{key.hex()[:40]}.bin"
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        payload = content[_DIGEST_BYTES:]
        if content[:_DIGEST_BYTES] == hashlib.sha256(key + payload).digest():
            facts, _, code = payload.partition(b"\n")
            with contextlib.suppress(OSError):
                os.utime(path)
            return Entry(code, json.loads(facts)), True
    entry = build()
    payload = json.dumps(entry.facts).encode() + b"\n" + entry.code
    with contextlib.suppress(OSError):
        _write(path, hashlib.sha256(key + payload).digest() + payload)
        if key[0] < 4:  # One write in 64.
            trim("native")
    return entry, False


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.bin")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@functools.cache
def _compiler_digest() -> str:
    """A hash of all that decides the code for a graph: this package, the core, and LLVM."""
    digest = hashlib.sha256(llvmlite.__version__.encode())  # It fixes the version of LLVM.
    for package in (Path(__file__).parent, Path(core.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
