"""A result depends on its arguments alone: not on the CPU, the vector width or other lanes."""

import ctypes
import re

import numpy as np
import pytest

from ranvier.backends.native.compiler import ir, machine
from ranvier.backends.native.compiler.elementary import FUNCTIONS
from ranvier.backends.native.library import Library
from ranvier.backends.native.target import make_target
from tests.backends.native.compiler.elementary.accuracy import arguments

# It has no vector wider than 128 bits, and on x86 no fused multiply-add.
OLDEST_CPU = "x86-64" if make_target(None, 1).is_x86 else "generic"


def module_for(compute, dtype, arity, lanes, has_fma=True):
    module = ir.Module(has_fma=has_fma)
    function = ir.Function(module)
    *sources, result = [function.pointer_parameter() for _ in range(arity + 1)]
    with function.loop(function.index_parameter(), step=lanes) as i:
        operands = [source.at(i, dtype).load(dtype, lanes) for source in sources]
        result.at(i, dtype).store(compute(*operands))
    module.define(function, "main", exported=True)
    return str(module)


def run(compute, operands, cpu, lanes):
    result, target = np.empty_like(operands[0]), make_target(cpu, threads=1)
    source = module_for(compute, result.dtype, len(operands), lanes, target.has_fma)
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
    compute = FUNCTIONS[name]
    assert run(compute, operands, OLDEST_CPU, lanes=1) == run(compute, operands, None, lanes=16)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cpu_without_fma_rounds_once_too(dtype):
    random, limits, count = np.random.default_rng(0), np.finfo(dtype), 1 << 17

    def numbers(span):
        """Those beside a power of two have products beside a tie."""
        near = 1 + random.integers(-4, 5, count) * limits.eps
        sizes = np.where(random.random(count) < 0.7, near, random.uniform(1, 2, count))
        sizes = np.ldexp(sizes * random.choice([-1, 1], count), random.integers(-span, span))
        odd = random.choice([0.0, -0.0, np.inf, np.nan, limits.smallest_subnormal], count)
        return np.where(random.random(count) < 0.05, odd, sizes).astype(dtype)

    with np.errstate(all="ignore"):
        span = random.choice([2, limits.nmant, limits.maxexp // 2 + 20, limits.maxexp], count)
        a, b, c = (numbers(span) for _ in range(3))
        c = np.where(random.random(count) < 0.2, -a * b, c)
    assert run(ir.fma, [a, b, c], OLDEST_CPU, lanes=4) == run(ir.fma, [a, b, c], None, lanes=4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_correctly_rounded_operations_are_called(name, dtype):
    source = module_for(
        FUNCTIONS[name], np.dtype(dtype), 2 if name in ("atan2", "pow") else 1, lanes=8
    )
    called = set(re.findall(r"declare .* @(?:llvm\.)?(\w+)", source))
    assert "fma" in called
    assert called <= {"fma", "fabs", "copysign", "rint", "sqrt"}
