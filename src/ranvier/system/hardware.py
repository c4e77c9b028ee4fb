"""What the operating system tells of the processor and the memory."""

import ctypes
import itertools
import math
import os
import sys

if sys.platform == "win32":
    import sysconfig

    from ranvier.system import windows

_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}

# Linux's word of an ARM core's features, and its bit for dot products of bytes.
_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20
_PF_ARM_V82_DP = 43  # Windows' number for them.


def architecture() -> str:
    """The instructions that this process runs, such as "x86_64" or "aarch64"."""
    if sys.maxsize < 2**32:
        return "a 32-bit Python"
    if sys.platform == "win32":
        # `platform.machine` names the CPU, which may be an ARM that emulates this Python.
        machine = sysconfig.get_platform().removeprefix("win-")
    else:
        machine = os.uname().machine
    return _ALIASES.get(machine, machine)


def cpu_facts() -> list[str]:
    """The lines in which the system describes its cores, or none if it does not."""
    return _text("/proc/cpuinfo").splitlines()


def has_dot_product() -> bool:
    """Whether an ARM core has `sdot`."""
    if sys.platform == "win32":
        return bool(windows.library("kernel32").IsProcessorFeaturePresent(_PF_ARM_V82_DP))
    if sys.platform != "linux":
        return sys.platform == "darwin"  # Every Mac with an ARM core has it.
    read = ctypes.CDLL(None).getauxval
    read.argtypes, read.restype = [ctypes.c_ulong], ctypes.c_ulong
    return bool(read(_AT_HWCAP) & _HWCAP_ASIMDDP)


def memory_size() -> int:
    """The bytes of physical memory."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX, which starts with its own size.
        windows.call("GlobalMemoryStatusEx", status)
        return int(status[1])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def allowed_cores() -> int:
    """The cores on which this process may run."""
    if sys.platform == "win32":
        own, every = ctypes.c_size_t(), ctypes.c_size_t()
        masks = map(ctypes.byref, (own, every))
        windows.call("GetProcessAffinityMask", windows.THIS_PROCESS, *masks)
        if own.value != every.value:  # A mask has room for only 64 of a machine's cores.
            return own.value.bit_count()
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def usable_cores(root: str = "") -> int:
    """As many of the allowed cores as the CPU quota of a container can keep busy."""
    cores, groups, own = allowed_cores(), f"{root}/sys/fs/cgroup", {"/"}
    for membership in _text(f"{root}/proc/self/cgroup").split():
        # A group's quota binds those below it, so "0::/a/b" gives "/", "/a/" and "/a/b/".
        own.update(itertools.accumulate(f"{n}/" for n in membership.split(":", 2)[-1].split("/")))
    for path in own:
        version_1 = [f"{groups}/cpu/{path}cpu.cfs_{name}_us" for name in ("quota", "period")]
        limit = (_text(f"{groups}/{path}cpu.max") or " ".join(map(_text, version_1))).split()
        if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return cores


def _text(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
