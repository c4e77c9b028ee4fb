"""Which code this process runs, as a digest. Installs from git may share a version number."""

import contextlib
import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterator

from ranvier.core import lazy

_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_CODE = (".py", ".pyc", ".so", ".pyd")
_ZIP: str | None = getattr(__spec__.loader, "archive", None)
# The file that this module came out of. A frozen application keeps its modules in its executable.
_HOME = _ZIP or (sys.executable if hasattr(sys, "frozen") else os.path.abspath(__file__))


def _stamp() -> tuple[int, ...] | None:
    with contextlib.suppress(OSError):
        status = os.stat(_HOME)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


_IMPORTED_AT, _STAMP = time.time_ns(), _stamp()


@functools.cache
def code_digest(*packages: str) -> str:
    """A hash of the code of some of Ranvier's packages, such as "backends/native".

    Where that code is not known, because it cannot be read or has changed since the import, the
    hash is one that no other process has.
    """
    digest = hashlib.sha256()
    with contextlib.suppress(OSError):
        for name, content in sorted(_contents(packages)):
            digest.update(f"{name} {len(content)}\n".encode() + content)
        if is_intact(*packages):
            return digest.hexdigest()
    return os.urandom(32).hex()


def is_intact(*packages: str) -> bool:
    """Whether their files are as they were at the import. Modules load later, on first use."""
    if _STAMP is None or _stamp() != _STAMP:
        return False
    try:
        found = [os.stat(path) for path in _files(packages)]
    except OSError:
        return False
    # On Windows the first of these is when the file was made.
    changes = [moment for status in found for moment in (status.st_ctime_ns, status.st_mtime_ns)]
    # A time in the future comes from another machine's clock.
    now = time.time_ns()
    return not any(_IMPORTED_AT < changed <= now for changed in changes)


def _contents(packages: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    if _ZIP:
        with lazy.importing():
            import zipfile

        inside = os.path.relpath(_ROOT, _ZIP).replace(os.sep, "/")
        folders = tuple(f"{inside}/{package}/" for package in packages)
        with zipfile.ZipFile(_ZIP) as archive:
            for name in archive.namelist():
                if name.startswith(folders) and name.endswith(_CODE):
                    yield name.removeprefix(inside), archive.read(name)
    elif hasattr(sys, "frozen"):
        yield f"{_HOME} {_STAMP}", b""
    else:
        for path in _files(packages):
            with open(path, "rb", buffering=0) as file:
                yield path.removeprefix(_ROOT).replace(os.sep, "/"), file.read()


@functools.cache
def _files(packages: tuple[str, ...]) -> list[str]:
    paths: list[str] = []
    for package in packages:
        for folder, inner, names in os.walk(os.path.join(_ROOT, *package.split("/"))):
            inner[:] = set(inner) - {"__pycache__"}
            paths += [folder + os.sep + name for name in names if name.endswith(_CODE)]
    return paths
