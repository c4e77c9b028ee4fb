"""What can go wrong with a file, and the translation of other libraries' errors into that."""

import difflib
import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from ranvier.core.errors import (
    AllocationError,
    DTypeError,
    Error,
    FormatError,
    MissingFileError,
    printable,
)

StrPath = str | os.PathLike[str]


class DamagedFileError(FormatError):
    """A file is truncated or altered, or is no file of tensors at all."""

    @classmethod
    def of(cls, path: StrPath, cause: object) -> "DamagedFileError":
        """The error for `path`, with the `cause` cut short, since it may quote the file."""
        text = str(cause).rstrip(".")
        text = text if len(text) <= 300 else text[:300] + "..."
        return cls(
            f"{quoted(path)} is damaged: {printable(text)}. Copy or download it again, "
            "or use an earlier save."
        )


class LimitError(FormatError):
    """A file's header is larger or deeper than any that Ranvier reads or writes."""


class UnknownClassError(FormatError):
    """A file holds an instance of a class that this process has not defined."""


class FileError(Error, OSError):
    """The operating system refused a read or a write. `errno` says why."""


class _PermissionError(FileError, PermissionError):
    """A `FileError` that `except PermissionError` catches too."""


class _FolderError(FileError, IsADirectoryError):
    """A `FileError` that `except IsADirectoryError` catches too."""


def quoted(path: StrPath) -> str:
    """A path as messages show it."""
    return f"'{printable(os.fspath(path))}'"


@contextmanager
def accessing(path: StrPath, verb: str) -> Iterator[None]:
    """Turn the operating system's errors into Ranvier's, naming `path` and the `verb` tried."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"The first argument must be a file's path, not a {type(path).__name__}.")
    failure = f"Cannot {verb} {quoted(path)}"
    if "\0" in os.fspath(path):
        raise MissingFileError(f"{failure}: a path cannot hold a null character.")
    try:
        yield
    except Error:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{failure}: {_what_is_missing(path)}") from error
    except MemoryError as error:
        raise AllocationError(f"{failure}: it needs more memory than there is.") from error
    except OSError as error:
        kinds = {PermissionError: _PermissionError, IsADirectoryError: _FolderError}
        kind = kinds.get(type(error), FileError)
        message = f"{failure}: {error.strerror or error}."
        raise kind(error.errno or errno.EIO, message) from error


def require_regular_file(path: StrPath) -> None:
    """Refuse anything else. A pipe could keep a read waiting, and a save would destroy it."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "it is a folder; name a file inside it")
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "it is not a regular file")


def beside(path: StrPath, name: str) -> Path:
    """The file that the one at `path` calls `name`, which must lie in its folder.

    Only the name is judged. A link may lead anywhere, as those in Hugging Face's cache do.
    """
    strictest = PureWindowsPath(name)  # It knows drives, and both kinds of slash.
    if strictest.anchor or ".." in strictest.parts:
        raise FormatError(
            f"{quoted(path)} names {quoted(name[:200])}, which is outside its folder. "
            "Put the files beside it, and list them by their names alone."
        )
    return Path(path).parent / name


def _what_is_missing(path: StrPath) -> str:
    folder, name = os.path.split(os.path.abspath(path))
    if not os.path.isdir(folder):
        return f"the folder {quoted(folder)} does not exist. Check the path, or make the folder."
    siblings = os.listdir(folder) if os.access(folder, os.R_OK) else []
    nearest = difflib.get_close_matches(name, set(siblings) - {name}, n=1)
    hint = f" Did you mean {quoted(nearest[0])}?" if nearest else ""
    return f"there is no such file in {quoted(folder)}.{hint}"


@contextmanager
def interpreting(path: StrPath) -> Iterator[None]:
    """Blame the file at `path` for whatever goes wrong while its contents are taken apart.

    Parsers raise a dozen kinds of exception on bad bytes. All become a `DamagedFileError`, but for
    Ranvier's own errors and those that are the machine's fault.
    """
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        # A seek to a nonsensical offset is EINVAL, and the file's fault.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise DamagedFileError.of(path, cause or type(error).__name__) from error
