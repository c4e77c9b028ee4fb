"""Writes that leave either the old file or the new one, whenever the process dies."""

import os
from contextlib import suppress

from ranvier.storage.errors import StrPath, accessing, require_regular_file
from ranvier.system import files

Part = bytes | memoryview

_SUFFIX = ".ranvier-tmp"


def write_atomically(path: StrPath, *parts: Part) -> None:
    """Write `parts` to a file beside `path`, flush it to the disk, and rename it into place.

    A symbolic link is followed, and a file that is replaced keeps its permissions.
    """
    with accessing(path, "write"):
        files.check_name(path)
        target = os.path.realpath(path)
        is_there = _is_there(target)
        temporary = os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}{_SUFFIX}")
        try:
            with open(temporary, "xb") as file:
                if is_there:
                    with suppress(OSError):  # Some mounted drives have no permissions.
                        files.copy_permissions(target, temporary)
                file.writelines(parts)
                file.flush()
                files.flush(file.fileno())
            files.replace(temporary, target)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        files.flush_name(target)


def remove_leftovers(folder: StrPath) -> None:
    """Delete what killed saves left in `folder`. Nobody else may be saving there."""
    with accessing(folder, "tidy"):
        for name in os.listdir(folder):
            if name.startswith(".") and name.endswith(_SUFFIX):
                files.delete_unless_open(os.path.join(folder, name))


def _is_there(target: str) -> bool:
    try:
        require_regular_file(target)
    except FileNotFoundError:
        return False
    return True
