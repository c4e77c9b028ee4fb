"""Counting the programs that reach the compiler's rarer paths, to show what a random run tested."""

import contextlib
from unittest import mock

from ranvier.backends.native import compiler
from ranvier.backends.native.compiler.emit.depthwise import is_depthwise
from ranvier.backends.native.compiler.emit.tiling import is_tiled
from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.partition.cost import has_few_rows
from ranvier.backends.native.compiler.schedule.program import Program, Region, walk


@contextlib.contextmanager
def recording():
    """Give a set, which gains the paths of each fused program that is compiled meanwhile."""
    found, schedule = set(), compiler.schedule

    def spy(*arguments, fused=True, **options):
        program = schedule(*arguments, fused=fused, **options)
        found.update(paths_of(program) if fused else ())
        return program

    with mock.patch.object(compiler, "schedule", spy):
        yield found


def paths_of(program):
    for each in walk(program.body):
        if isinstance(each, Region):
            yield from ["chunks on two axes"] * (len(each.grid) > 1)
            yield from ["chunks in pieces"] * (" times" in str(Program([each], [], [], [])))
            yield from (path for kernel in each.stages for path in _paths(kernel))
        elif isinstance(each, Kernel):
            yield from _paths(each)


def _paths(kernel):
    if not kernel.is_dot:
        return []
    kernel = kernel.arranged()
    reduction, is_plain = kernel.reduction, kernel.reduction.dots == 1
    has_epilogue = any(step.op == "load" for step in kernel.steps)
    is_narrow = any(factor.dtype.itemsize < 4 for factor in reduction.factors)
    paths = {
        "Winograd": not is_plain,
        "Winograd with an epilogue": not is_plain and has_epilogue,
        "depthwise": is_plain and not is_tiled(kernel) and is_depthwise(kernel),
        "padding in strips": kernel.padded,
        "Winograd in strips": kernel.padded and not is_plain,
        "narrow panels": is_narrow and reduction.streams,
        "int8 products": reduction.is_quantized,
        "bfloat16 by FMAs": reduction.is_odd_first,
        "bfloat16 in words": reduction.is_in_words,
        "few rows": is_plain and is_tiled(kernel) and has_few_rows(kernel),
    }
    return [path for path, is_reached in paths.items() if is_reached]
