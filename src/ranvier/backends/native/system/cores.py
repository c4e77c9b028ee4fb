"""How many cores the operating system lets this process use."""

import itertools
import math
import os


def usable_cores(root: str = "") -> int:
    """The cores that this process may use, by its affinity and its container's CPU quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    groups, own = f"{root}/sys/fs/cgroup", {"/"}
    for membership in _words(f"{root}/proc/self/cgroup"):
        # A group's quota binds those below it, so "0::/a/b" gives "/", "/a/" and "/a/b/".
        own.update(itertools.accumulate(f"{n}/" for n in membership.split(":", 2)[-1].split("/")))
    for path in own:
        version_1 = [f"{groups}/cpu/{path}cpu.cfs_{name}_us" for name in ("quota", "period")]
        limit = _words(f"{groups}/{path}cpu.max") or [w for f in version_1 for w in _words(f)]
        if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return cores


def _words(path: str) -> list[str]:
    try:
        with open(path, errors="replace") as file:
            return file.read().split()
    except OSError:
        return []
