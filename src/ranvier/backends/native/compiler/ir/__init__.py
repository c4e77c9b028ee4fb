"""A small typed builder of LLVM IR: values with operators, pointers, loops and branches."""

from ranvier.backends.native.compiler.ir.function import Function, Module, Variable
from ranvier.backends.native.compiler.ir.memory import (
    SHUFFLED_STRIDE,
    Pointer,
    lanes_for,
    load_transposed,
    lookup,
)
from ranvier.backends.native.compiler.ir.values import (
    Index,
    Operand,
    Value,
    any_lane,
    bitcast,
    cast,
    copysign,
    floor,
    fma,
    maximum,
    minimum,
    rint,
    select,
    shuffle,
    sqrt,
)

__all__ = [
    "SHUFFLED_STRIDE",
    "Function",
    "Index",
    "Module",
    "Operand",
    "Pointer",
    "Value",
    "Variable",
    "any_lane",
    "bitcast",
    "cast",
    "copysign",
    "floor",
    "fma",
    "lanes_for",
    "load_transposed",
    "lookup",
    "maximum",
    "minimum",
    "rint",
    "select",
    "shuffle",
    "sqrt",
]
