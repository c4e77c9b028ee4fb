"""Adding one term of a dot to its sum, for each kind of term that `Reduction` describes."""

from ranvier.backends.native.compiler import ir
from ranvier.backends.native.compiler.ir import Value
from ranvier.backends.native.compiler.schedule.kernel import Reduction
from ranvier.core.dtypes import float32, uint32

_INSTRUCTION_LANES = (4, 8, 16)


def add_term(reduction: Reduction, a: Value, b: Value, total: Value) -> Value:
    """`total + a * b`. Only a target with the instruction for words is given words."""
    if not reduction.is_in_words:
        return ir.fma(a, b, total)
    if total.lanes in _INSTRUCTION_LANES:
        return vdpbf16ps(total, total.like(a), total.like(b))
    a, b = ir.bitcast(a, uint32), ir.bitcast(b, uint32)
    for halves in ((a & 0xFFFF0000, b & 0xFFFF0000), (a << 16, b << 16)):
        x, y = (ir.bitcast(half, float32) for half in halves)
        total = ir.fma(x, y, total)
    return total


def vdpbf16ps(total: Value, a: Value, b: Value) -> Value:
    """`total` plus the two products of bfloat16 in each lane."""
    function, halves = total.function, f"<{2 * total.lanes} x bfloat>"
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}"
    function.module.declare(total.type, name, [total.type, halves, halves])
    x, y = (function.pure(f"bitcast {words} to {halves}") for words in (a, b))
    return total.derive(f"call {total.type} @{name}({total}, {halves} {x}, {halves} {y})")
