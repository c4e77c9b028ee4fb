"""What a figure was measured on."""

import os
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ranvier.bench.units import format_bytes


@dataclass(frozen=True)
class System:
    """The machine, and the versions of the installed packages that bear on speed."""

    os: str
    cpu: str
    cores: int
    memory: int | None
    versions: dict[str, str]

    def __str__(self) -> str:
        memory = "unknown" if self.memory is None else format_bytes(self.memory)
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return (
            f"OS: {self.os}\nCPU: {self.cpu}\nCores: {self.cores}\n"
            f"Memory: {memory}\nVersions: {versions}"
        )


def describe_system(packages: Iterable[str] = ()) -> System:
    """This machine, with the versions of Ranvier, what it computes with, and `packages`."""
    versions = {"Python": platform.python_version()}
    for name in ("ranvier", "numpy", "llvmlite", "jax", *packages):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    return System(system, _cpu_name(), _usable_cores(), _memory_size(), versions)


def _cpu_name() -> str:
    # On Linux, `platform.processor()` gives only the architecture.
    listing = Path("/proc/cpuinfo")
    if listing.exists():
        for line in listing.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _memory_size() -> int | None:
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
