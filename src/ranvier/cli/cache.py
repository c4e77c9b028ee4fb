"""`ranvier cache`: the compiled code on disk."""

import contextlib
import os

from ranvier.bench.units import format_bytes
from ranvier.core.cache import FILE_PATTERNS, cache_folder, cached_files
from ranvier.core.errors import BackendError
from ranvier.system import files


def clear() -> None:
    """Delete the compiled code on disk. It is compiled again when it is next needed."""
    held = contents()
    for backend in FILE_PATTERNS:
        try:
            for path in cached_files(backend):
                files.delete(path)
        except OSError as error:
            raise BackendError(f"Cannot clear {cache_folder(backend)}: {error}") from error
        with contextlib.suppress(OSError):  # It stays if anything else is in it.
            os.rmdir(cache_folder(backend))
    print(f"Removed {held} from {cache_folder()}")


def contents() -> str:
    """The number and size of the files in the cache."""
    sizes = [file.st_size for backend in FILE_PATTERNS for file in cached_files(backend).values()]
    return f"{len(sizes)} file{'s' * (len(sizes) != 1)}, {format_bytes(sum(sizes))}"
