"""What a figure was measured on."""

import platform
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata

from ranvier.bench.units import format_bytes
from ranvier.system import hardware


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
    return System(system, _cpu_name(), hardware.allowed_cores(), hardware.memory_size(), versions)


def _cpu_name() -> str:
    # On Linux, `platform.processor()` gives only the architecture.
    for line in hardware.cpu_facts():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
