"""Naming, flushing, replacing and deleting files.

Windows will not rename or delete a file that any program has open, and its virus scanners and
indexers open each new one for a moment.
"""

import contextlib
import ctypes
import errno
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator

if sys.platform == "win32":
    from ranvier.system import windows
elif sys.platform == "darwin":
    import fcntl

_StrPath = str | os.PathLike[str]

#: How long to wait for another program to close a file.
PATIENCE_SECONDS = 10.0

_IN_USE = (5, 32)  # ERROR_ACCESS_DENIED, for the target of a rename, and ERROR_SHARING_VIOLATION.
_ACCESS_LIST = 4  # DACL_SECURITY_INFORMATION

# Windows takes these for devices, and what follows a colon for a hidden part of another file.
_RESERVED = r'(?i)^(con|prn|aux|nul|com[1-9]|lpt[1-9]) *(\.|$)|[<>:"|?*\x00-\x1f]'

# The variable that names the folder for a user's caches, and its default, where they are not XDG's.
_USER_CACHES = {
    "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    "win32": ("LOCALAPPDATA", "~/AppData/Local"),
}


def user_caches() -> str:
    """The folder in which this user's programs keep their caches."""
    variable, default = _USER_CACHES.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    chosen = os.environ.get(variable, "")
    return chosen if os.path.isabs(chosen) else os.path.expanduser(default)


def check_name(path: _StrPath) -> None:
    """Raise unless the last part of `path` can be the name of an ordinary file."""
    if sys.platform == "win32" and (found := re.search(_RESERVED, os.path.basename(path))):
        raise OSError(errno.EINVAL, f"Windows allows no {found[0]!r} in a name; choose another")


def copy_permissions(source: str, target: str) -> None:
    """Let the same people use `target` as may use `source`."""
    if sys.platform == "win32":
        security, size = ctypes.create_string_buffer(1 << 17), ctypes.byref(ctypes.c_uint32())
        request = source, _ACCESS_LIST, security, len(security), size
        windows.call("GetFileSecurityW", *request, of="advapi32")
        windows.call("SetFileSecurityW", target, _ACCESS_LIST, security, of="advapi32")
    else:
        os.chmod(target, stat.S_IMODE(os.stat(source).st_mode))


def flush(descriptor: int) -> None:
    """Make what was written to a file survive a power cut."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There it has got only as far as the drive's own cache.
        with _if_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def flush_name(path: str) -> None:
    """Make the rename that gave a file this path survive a power cut, where there is a way."""
    # Windows opens no folders, but flushes a file's name with the file.
    holder = (path, os.O_RDWR) if sys.platform == "win32" else (os.path.dirname(path), os.O_RDONLY)
    try:
        descriptor = os.open(*holder)
    except PermissionError:
        return
    try:
        with _if_supported():
            flush(descriptor)
    finally:
        os.close(descriptor)


def replace(source: _StrPath, target: _StrPath) -> None:
    """`os.replace`, once no other program has either file open."""
    _patiently(lambda: os.replace(source, target))


def delete(path: _StrPath) -> None:
    """Delete a file if it is there, once no other program has it open."""
    with contextlib.suppress(FileNotFoundError):
        _patiently(lambda: os.unlink(path))


def delete_unless_open(path: _StrPath) -> None:
    """Delete a file if it is there, and if that can be done now."""
    try:
        os.unlink(path)
    except OSError as error:
        if not (isinstance(error, FileNotFoundError) or _is_in_use(error)):
            raise


def _patiently(action: Callable[[], None]) -> None:
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.001
    while True:
        try:
            return action()
        except OSError as error:
            if not _is_in_use(error):
                raise
            if time.monotonic() > deadline:
                cause = "it is read-only, or a program has it open and must close it"
                raise PermissionError(errno.EACCES, cause) from error
        time.sleep(pause := min(2 * pause, 0.1))


def _is_in_use(error: OSError) -> bool:
    return getattr(error, "winerror", None) in _IN_USE


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):
            raise
