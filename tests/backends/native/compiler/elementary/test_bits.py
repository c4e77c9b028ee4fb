"""A result depends on its arguments alone: not on the CPU, the vector width or other lanes."""

import ctypes
import platform
import re

import numpy as np
import pytest

from ranvier.backends.native.compiler import ir, machine
from ranvier.backends.native.compiler.elementary import FUNCTIONS
from ranvier.backends.native.system.library import Library
from ranvier.backends.native.target import make_target
from tests.backends.native.compiler.elementary.accuracy import arguments

# It has no vector wider than 128 bits, and on x86 no fused multiply-add.
OLDEST_CPU = "x86-64" if platform.machine() == "x86_64" else "generic"


def module_for(name, dtype, arity, lanes):
    module = ir.Module()
    function = ir.Function(module)
    *sources, result = [function.pointer_parameter() for _ in range(arity + 1)]
    with function.loop(function.index_parameter(), step=lanes) as i:
        operands = [source.at(i, dtype).load(dtype, lanes) for source in sources]
        result.at(i, dtype).store(FUNCTIONS[name](*operands))
    module.define(function, "main", exported=True)
    return str(module)


def run(name, operands, cpu, lanes):
    result, target = np.empty_like(operands[0]), make_target(cpu, threads=1)
    source = module_for(name, result.dtype, len(operands), lanes)
    library = Library(machine.assemble(source, target))
    pointers = [x.ctypes.data for x in (*operands, result)]
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(pointers), ctypes.c_int64)
    signature(library.addresses["main"])(*pointers, result.size)
    return np.where(np.isnan(result), np.nan, result).tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_scalars_on_the_oldest_cpu_equal_vectors_on_this_one(name, dtype):
    operands = arguments(name, dtype, 1024)
    order = np.random.default_rng(0).permutation(operands[0].size)
    operands = [x[order] for x in operands]
    assert run(name, operands, OLDEST_CPU, lanes=1) == run(name, operands, None, lanes=16)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_correctly_rounded_operations_are_called(name, dtype):
    source = module_for(name, np.dtype(dtype), 2 if name in ("atan2", "pow") else 1, lanes=8)
    called = set(re.findall(r"declare .* @(?:llvm\.)?(\w+)", source))
    assert "fma" in called
    assert called <= {"fma", "fabs", "copysign", "rint", "sqrt"}
