"""The CPU that code is compiled for, and the number of threads it may use."""

import functools
import os
from typing import NamedTuple

from ranvier.backends.native.cpu import host_cpu
from ranvier.core.errors import ArgumentError, BackendError, unknown_name
from ranvier.system.hardware import usable_cores

MAX_THREADS = 256
LINE_BYTES = 64  # Of a cache.

_AVX2 = "avx avx2 fma f16c bmi bmi2"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
_VNNI = f"{_AVX512} avx512vnni"

# LLVM aborts the process on a name it does not know, so only these and the host's are passed on.
# Each group of names comes with the features that the host needs to stand in for them.
_CPUS = {
    "x86_64": {
        "x86-64": "",
        "x86-64-v2 nehalem westmere": "sse4.2",
        "sandybridge ivybridge": "avx",
        "x86-64-v3 haswell broadwell skylake alderlake znver1 znver2 znver3": _AVX2,
        "x86-64-v4 skylake-avx512": _AVX512,
        "cascadelake": _VNNI,
        "icelake-client icelake-server znver4": f"{_VNNI} avx512vbmi2",
        "znver5": f"{_VNNI} avx512vp2intersect",
        "sapphirerapids emeraldrapids graniterapids": f"{_VNNI} avx512fp16",
    },
    "aarch64": {
        "generic cortex-a53 cortex-a57 cortex-a72": "",
        "cortex-a76 neoverse-n1": "lse dotprod",
    },
}


class Target(NamedTuple):
    """What the generated code depends on, besides the graph. None of it changes a result."""

    architecture: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    threads: int

    @property
    def is_x86(self) -> bool:
        """Whether this is x86-64, and not AArch64."""
        return self.architecture == "x86_64"

    @property
    def masks_are_slow(self) -> bool:
        """Whether a masked load is microcode, which takes ten cycles on the first Zen."""
        return self.cpu == "znver1"

    @property
    def has_fma(self) -> bool:
        """Whether one instruction multiplies and adds, with one rounding."""
        return not self.is_x86 or self.has("fma")

    @property
    def has_vnni(self) -> bool:
        """Whether one instruction sums products of unsigned and signed bytes, in whole vectors."""
        return self.has("avx512vnni") or (self.has("avxvnni") and self.vector_bytes <= 32)

    @property
    def sums_pairs(self) -> bool:
        """Whether `vdpbf16ps` multiplies bfloat16. Cores with AMX run it slower than two FMAs."""
        return self.has("avx512bf16") and not self.has("amx-bf16")

    def has(self, feature: str) -> bool:
        """Whether code may use the instructions that LLVM knows by this name."""
        return f"+{feature}" in self.features.split(",")


@functools.cache
def current_target() -> Target:
    """The target that `RANVIER_CPU` and `RANVIER_THREADS` choose. They are read once."""
    return make_target(os.environ.get("RANVIER_CPU") or None, _thread_count())


def make_target(cpu: str | None, threads: int) -> Target:
    """The target for an LLVM CPU name, or for the host if it is None."""
    architecture, host, features = host_cpu()
    if cpu is None or cpu == host:
        cpu, usable = host, {name for name, present in features.items() if present}
    else:
        needs = {n: wanted for names, wanted in _CPUS[architecture].items() for n in names.split()}
        if cpu not in needs:
            raise unknown_name("RANVIER_CPU", cpu, {*needs, host})
        usable = set(needs[cpu].split())
        if missing := sorted(name for name in usable if not features.get(name)):
            raise BackendError(
                f"RANVIER_CPU={cpu} needs {', '.join(missing)}, which this {host} lacks. "
                "Name an older CPU, or unset the variable."
            )
        if cpu in ("znver4", "znver5") and features.get("avx512bf16"):
            usable.add("avx512bf16")
    # Whatever the name implies, LLVM is told not to use a feature that the host lacks.
    flags = [f"+{name}" for name in sorted(usable)]
    flags += [f"-{name}" for name, present in sorted(features.items()) if not present]
    if architecture == "aarch64":
        flags.append("+reserve-x18")  # macOS and Windows keep this register for themselves.
    vector_bytes = 64 if "avx512vl" in usable else 32 if "avx" in usable else 16
    registers = 32 if vector_bytes == 64 or architecture == "aarch64" else 16
    return Target(architecture, cpu, ",".join(flags), vector_bytes, registers, threads)


def _thread_count() -> int:
    setting = os.environ.get("RANVIER_THREADS")
    if not setting:
        return min(usable_cores(), MAX_THREADS)
    if not (setting.isdecimal() and 1 <= int(setting) <= MAX_THREADS):
        raise ArgumentError(
            f"RANVIER_THREADS is {setting!r}. Set it to a number from 1 to {MAX_THREADS}, "
            "or unset it to use every core."
        )
    return int(setting)
