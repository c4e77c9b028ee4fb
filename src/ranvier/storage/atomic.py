"""Writes that leave either the old file or the new one, whenever the process dies."""

import errno
import os
import stat
from contextlib import suppress

from ranvier.storage.errors import StrPath, accessing, regular_mode

Part = bytes | memoryview

_SUFFIX = ".ranvier-tmp"


def write_atomically(path: StrPath, *parts: Part) -> None:
    """Write `parts` to a file beside `path`, flush it to the disk, and rename it into place.

    A symbolic link is followed, and a file that is replaced keeps its permissions.
    """
    with accessing(path, "write"):
        target = os.path.realpath(path)
        folder = os.path.dirname(target)
        mode = _mode_to_keep(target)
        temporary = os.path.join(folder, f".{os.urandom(8).hex()}{_SUFFIX}")
        try:
            with open(temporary, "xb") as file:
                if mode is not None:
                    with suppress(OSError):  # Some mounted drives have no permissions.
                        os.chmod(temporary, mode)
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        _flush_folder(folder)


def remove_leftovers(folder: StrPath) -> None:
    """Delete what killed saves left in `folder`. Nobody else may be saving there."""
    with accessing(folder, "tidy"):
        for name in os.listdir(folder):
            if name.startswith(".") and name.endswith(_SUFFIX):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(folder, name))


def _mode_to_keep(target: str) -> int | None:
    try:
        return stat.S_IMODE(regular_mode(target))
    except FileNotFoundError:
        return None


def _flush_folder(folder: str) -> None:
    """Make the rename itself survive a power cut, where the system offers a way."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows opens no folders.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
