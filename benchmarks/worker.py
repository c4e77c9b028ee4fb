"""The process in which one contender is measured. It imports nothing that the contender doesn't.

A measurement is a function that returns named figures, for each of which less is better. The end
of a name gives its unit: `_s` is seconds, `_bytes` is bytes, and anything else is a plain number.
"""

import ctypes
import importlib
import json
import sys
import time
from collections.abc import Callable

Figures = dict[str, float]


def seconds(call: Callable[[], object]) -> float:
    """How long one call takes."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def best_seconds(call: Callable[[], object], budget: float) -> float:
    """The shortest of as many calls as start within `budget` seconds."""
    deadline = time.perf_counter() + budget
    best = seconds(call)
    while time.perf_counter() < deadline:
        best = min(best, seconds(call))
    return best


def since_launch() -> float:
    """Seconds since just before the parent launched this process."""
    return time.time() - float(sys.argv[3])


def peak_memory() -> int:
    """The most resident bytes that this process has had."""
    if sys.platform == "win32":
        this_process, counters = ctypes.c_void_p(-1), (ctypes.c_uint64 * 9)()
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(this_process, counters, 72)
        return counters[1]  # PeakWorkingSetSize
    if sys.platform != "linux":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux `ru_maxrss` starts at the size of the parent.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


if __name__ == "__main__":
    module, function = sys.argv[1].split(":")
    measure = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    print(json.dumps(measure(**json.loads(sys.argv[2]))))
