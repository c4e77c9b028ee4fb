"""The one file format: a tree of tensors and JSON, in safetensors."""

from typing import TYPE_CHECKING

from ranvier.core.lazy import on_first_use

if TYPE_CHECKING:
    from ranvier.storage.atomic import remove_leftovers, write_atomically
    from ranvier.storage.errors import DamagedFileError, FileError, UnknownClassError, interpreting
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

_LAZY = {
    "atomic": ("remove_leftovers", "write_atomically"),
    "errors": ("DamagedFileError", "FileError", "UnknownClassError", "interpreting"),
    "files": ("examine", "load", "read", "save", "write"),
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.
    __getattr__, __dir__ = on_first_use(globals(), _LAZY)
