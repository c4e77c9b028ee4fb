"""The few instructions that differ between x86-64 and AArch64."""

from ranvier.backends.native.compiler.ir import Function, Value
from ranvier.backends.native.target import Target
from ranvier.core.dtypes import int32, int64

_DEFAULT_MXCSR = 0x1F80  # Round to nearest, keep subnormals, raise nothing.


def enter_ieee_mode(function: Function, target: Target) -> Value:
    """Switch to IEEE arithmetic, whatever another library left set, and give the old mode."""
    if target.is_x86:
        slot = function.allocate(4)
        function.module.declare("void", "llvm.x86.sse.stmxcsr", ["ptr"])
        function.call("@llvm.x86.sse.stmxcsr", slot)
        previous = slot.load(int32)
    else:
        function.module.declare("i64", "llvm.aarch64.get.fpcr", [])
        previous = Value(function, function.result("call i64 @llvm.aarch64.get.fpcr()"), int64)
    set_mode(function, target, previous.like(_DEFAULT_MXCSR if target.is_x86 else 0))
    return previous


def set_mode(function: Function, target: Target, mode: Value) -> None:
    """Set this thread's floating-point control register."""
    if target.is_x86:
        slot = function.allocate(4)
        slot.store(mode)
        function.module.declare("void", "llvm.x86.sse.ldmxcsr", ["ptr"])
        function.call("@llvm.x86.sse.ldmxcsr", slot)
    else:
        function.module.declare("void", "llvm.aarch64.set.fpcr", ["i64"])
        function.call("@llvm.aarch64.set.fpcr", mode)


def pause(function: Function, target: Target) -> None:
    """Idle for a few dozen cycles, as a spinning thread should."""
    if target.is_x86:
        function.module.declare("void", "llvm.x86.sse2.pause", [])
        function.call("@llvm.x86.sse2.pause")
    else:
        function.module.declare("void", "llvm.aarch64.isb", ["i32"])
        function.call("@llvm.aarch64.isb", function.constant(15, int32))
