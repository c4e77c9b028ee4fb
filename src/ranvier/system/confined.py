"""Running a script in a process that has little memory, and that a terminal's Ctrl-C passes by.

That process starts in this file, which imports nothing of Ranvier so that it starts quickly.
"""

import contextlib
import ctypes
import os
import runpy
import subprocess
import sys

if sys.platform == "win32":
    _APART = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
else:
    import resource

    _APART = 0

# The class of JOBOBJECT_EXTENDED_LIMIT_INFORMATION, its words, and JOB_OBJECT_LIMIT_PROCESS_MEMORY.
_LIMITS, _LIMITS_WORDS, _FLAGS_WORD, _MEMORY_WORD, _LIMITS_MEMORY = 9, 18, 2, 14, 0x100


def start(script: os.PathLike[str], most_bytes: int) -> subprocess.Popen[bytes]:
    """A process that runs `script` with this one's packages, and pipes for its input and output."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__, script, str(most_bytes)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,
        creationflags=_APART,
    )


def _limit_memory(most_bytes: int) -> None:
    if sys.platform == "win32":
        windows = runpy.run_path(os.path.join(os.path.dirname(__file__), "windows.py"))
        call, limits = windows["call"], (ctypes.c_uint64 * _LIMITS_WORDS)()
        limits[_FLAGS_WORD], limits[_MEMORY_WORD] = _LIMITS_MEMORY, most_bytes
        job = call("CreateJobObjectW", None, None)
        call("SetInformationJobObject", job, _LIMITS, limits, ctypes.sizeof(limits))
        call("AssignProcessToJobObject", job, windows["THIS_PROCESS"])
    else:
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))


if __name__ == "__main__":
    with contextlib.suppress(ValueError, OSError):  # There is a lower limit already.
        _limit_memory(int(sys.argv[2]))
    runpy.run_path(sys.argv[1], run_name="__main__")
