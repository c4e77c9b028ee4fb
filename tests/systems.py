"""What some tests need of the operating system. Linux has all of it."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile

import pytest

IS_WINDOWS = sys.platform == "win32"

# On Windows, `os.kill` ends a process at once, with the signal's number as its status.
SIGKILL = 9
KILLED = SIGKILL if IS_WINDOWS else -SIGKILL

# How one process asks another to stop, and how that one must have been started.
SIGTERM = signal.SIGBREAK if IS_WINDOWS else signal.SIGTERM
STOPPABLE = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP} if IS_WINDOWS else {}


def ask_to_stop(process):
    process.send_signal(signal.CTRL_BREAK_EVENT if IS_WINDOWS else signal.SIGTERM)


def _makes_links():
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError):
        os.symlink("absent", link := os.path.join(folder, "link"))
        return os.path.islink(link)
    return False


def needs_posix(what):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {what}.")


needs_fork = needs_posix("fork")
needs_links = pytest.mark.skipif(
    IS_WINDOWS and not _makes_links(), reason="Windows makes symbolic links only in Developer Mode."
)
needs_windows = pytest.mark.skipif(not IS_WINDOWS, reason="It is about what only Windows does.")
