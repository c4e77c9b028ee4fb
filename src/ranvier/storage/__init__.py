"""The one file format: a tree of tensors and JSON, in safetensors."""

import importlib
from typing import TYPE_CHECKING, Any

from ranvier.storage.atomic import remove_leftovers, write_atomically
from ranvier.storage.errors import DamagedFileError, FileError, UnknownClassError, interpreting

if TYPE_CHECKING:
    from ranvier.storage.files import examine, load, read, save, write

__all__ = [
    "DamagedFileError",
    "FileError",
    "UnknownClassError",
    "examine",
    "interpreting",
    "load",
    "read",
    "remove_leftovers",
    "save",
    "write",
    "write_atomically",
]


def __getattr__(name: str) -> Any:
    """Import the format on first use. Many programs need only this package's errors."""
    if name not in __all__:
        raise AttributeError(f"module 'ranvier.storage' has no attribute {name!r}")
    return getattr(importlib.import_module("ranvier.storage.files"), name)
