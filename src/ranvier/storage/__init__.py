"""The one file format: a tree of tensors and JSON, in safetensors."""

from ranvier.storage.atomic import remove_leftovers, write_atomically
from ranvier.storage.errors import DamagedFileError, FileError, UnknownClassError, interpreting
from ranvier.storage.files import Contents, examine, load, read, save, write

__all__ = [
    "Contents",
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
