"""`ranvier cache`: the compiled code on disk."""

import shutil
from pathlib import Path

from ranvier.bench.units import format_bytes
from ranvier.core.cache import cache_folder
from ranvier.core.errors import BackendError

# RANVIER_CACHE_DIR may name a folder that holds other things too, which must be left alone.
_SUBFOLDERS = ("native", "xla")


def clear() -> None:
    """Delete the compiled code on disk. It is compiled again when it is next needed."""
    held = contents()
    for name in _SUBFOLDERS:
        try:
            shutil.rmtree(cache_folder() / name)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise BackendError(f"Cannot clear {cache_folder() / name}: {error}") from error
    print(f"Removed {held} from {cache_folder()}")


def contents() -> str:
    """The number and size of the files in the cache."""
    sizes = [_size(path) for name in _SUBFOLDERS for path in (cache_folder() / name).glob("*")]
    return f"{len(sizes)} file{'s' * (len(sizes) != 1)}, {format_bytes(sum(sizes))}"


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # Another process has just renamed or evicted it.
        return 0
