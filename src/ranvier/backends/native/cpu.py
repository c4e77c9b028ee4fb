"""The CPU that this process runs on, by LLVM's names for it and for its features.

LLVM's answer is kept on disk, under what LLVM itself reads to find it. So a process whose code is
all on disk does not load LLVM, and machines that share a cache never take each other's answer.
"""

import ctypes
import functools
from typing import NamedTuple

from ranvier.backends.native import disk, pairs_check
from ranvier.backends.native.library import Library
from ranvier.core import lazy
from ranvier.core.errors import BackendError
from ranvier.system import hardware

# A function that runs CPUID on an array of eax, ebx, ecx and edx. /proc/cpuinfo would not do:
# under an emulator, such as Valgrind or QEMU, it has features that the process cannot use.
# The array comes in rdx, which is the second argument on Windows and the third elsewhere.
_CPUID = bytes.fromhex(
    "53 4989d0 "  # push rbx; mov r8, rdx
    "418b00 418b4808 "  # mov eax, [r8]; mov ecx, [r8 + 8]
    "0fa2 "  # cpuid
    "418900 41895804 41894808 4189500c "  # mov [r8], eax; and ebx, ecx and edx after it
    "5b c3"  # pop rbx; ret
)
# The leaves and subleaves with the maker, the model, the features, and the registers that the
# system has enabled.
_LEAVES = ((0, 0), (1, 0), (7, 0), (7, 1), (0xD, 0), (0x80000001, 0))


class Cpu(NamedTuple):
    """A processor. `features` says of each that LLVM can detect whether it is there."""

    architecture: str
    name: str
    features: dict[str, bool]


@functools.cache
def host_cpu() -> Cpu:
    """This process's CPU."""
    architecture = hardware.architecture()
    if architecture not in ("x86_64", "aarch64"):
        raise BackendError(
            f"The native backend compiles for x86-64 and AArch64, and this is {architecture}. "
            "Set RANVIER_BACKEND to numpy or xla."
        )
    signature = _x86_signature() if architecture == "x86_64" else _arm_signature()
    entry = disk.cached(("CPU", signature), _ask_llvm)[0] if signature else _ask_llvm()
    cpu = Cpu(architecture, **entry.facts)
    if architecture == "aarch64":  # LLVM does not report this feature on every system.
        return cpu._replace(features={**cpu.features, "dotprod": hardware.has_dot_product()})
    return cpu


def _ask_llvm() -> disk.Entry:
    with lazy.importing():
        import llvmlite.binding as llvm

    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # Some systems do not tell, and then the CPU's name has to do.
        features = {}
    if features.get("avx512bf16"):
        features["avx512bf16"] = pairs_check.follows_definition(pairs_check.run_instruction())
    return disk.Entry(b"", {"name": str(llvm.get_host_cpu_name()), "features": features})


def _x86_signature() -> list[str]:
    library = Library(disk.Entry(_CPUID, {"exports": {"cpuid": 0}, "imports": {}}))
    cpuid = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library.addresses["cpuid"])
    signature = []
    for leaf, subleaf in _LEAVES:
        registers = (ctypes.c_uint32 * 4)(leaf, 0, subleaf, 0)
        cpuid(None, registers, registers)
        if leaf == 1:
            registers[1] = 0  # It has the number of the core that this ran on.
        signature.append(bytes(registers).hex())
    return signature


def _arm_signature() -> list[str]:
    """The models and features of the cores, or nothing on a system that does not list them."""
    return sorted({line for line in hardware.cpu_facts() if line.startswith(("CPU ", "Features"))})
