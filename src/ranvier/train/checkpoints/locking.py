"""Keeping a folder of checkpoints to one run at a time."""

import contextlib
import errno
import sys
from collections.abc import Callable, Generator
from pathlib import Path

import filelock

from ranvier.storage.errors import FileError, quoted

#: How long a lease must go unrenewed before its holder counts as dead.
LEASE_SECONDS = 20.0

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(folder: Path) -> Generator[Callable[[], None], None, None]:
    """Hold `folder`. This gives a function that raises if the hold has been lost since."""
    # The operating system holds this lock for the process, and drops it however that ends.
    lock = filelock.FileLock(folder / ".lock", thread_local=False, fallback_to_soft=False)
    lease = None
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise _in_use(folder, lock.lock_file) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        lease = _leased(folder)

    def require_held() -> None:
        if lease is not None and lease.compromise is not None:
            raise _in_use(folder, lease.lock_file)

    try:
        yield require_held
    finally:
        (lease or lock).release()


def _leased(folder: Path) -> filelock.SoftFileLease:
    """A file that a thread keeps renewing, for file systems with no locks. It needs no clocks to
    agree, since whoever wants it next watches it for a while."""
    lease = filelock.SoftFileLease(
        folder / ".lease", lease_duration=LEASE_SECONDS, thread_local=False
    )
    with contextlib.suppress(filelock.Timeout):
        lease.acquire(timeout=0)
        return lease
    print(
        f"Waiting {LEASE_SECONDS:g} s to see whether the lock {quoted(lease.lock_file)} is stale.",
        file=sys.stderr,
    )
    try:
        lease.acquire(timeout=1.5 * LEASE_SECONDS)
    except filelock.Timeout:
        raise _in_use(folder, lease.lock_file) from None
    return lease


def _in_use(folder: Path, lock: str) -> FileError:
    return FileError(
        errno.EBUSY,
        f"Another run is using the folder {quoted(folder)}, and holds the lock {quoted(lock)}. "
        "Wait for it to end, close it if it is an unfinished stream, or give each run a folder of "
        "its own.",
    )
