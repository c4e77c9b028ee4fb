"""The time that a training step's products would take at this machine's peak rate in float32.

Products are counted as they are written, but for the masked half of causal attention. So a
contender that does fewer multiplications, or narrower ones, can pass the limit.
"""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import llvmlite.binding as llvm
from jax.extend.core import Jaxpr, jaxprs_in_params

from benchmarks.contenders import with_jax
from benchmarks.jobs import SIZES, Job
from benchmarks.worker import Figures, best_seconds
from ranvier.bench.system import describe_system

_CHAINS = 12  # Enough independent sums to hide the latency of two multipliers.
_ROUNDS = 2_000_000


def measure(job: str, size: str, budget: float) -> Figures:
    """The least time for one step."""
    peak = max(_peak_rate(lanes, budget / 3) for lanes in (4, 8, 16))
    return {"limit_s": multiply_adds(SIZES[size][job]) / peak}


def multiply_adds(job: Job) -> float:
    """Those of one step, counted in JAX's trace of the gradient."""
    x, y = (batches[0] for batches in job.stacked_batches())
    gradient = jax.grad(partial(with_jax.loss_of, job))
    traced = jax.make_jaxpr(gradient)(with_jax.initial_parameters(job), x, y, jax.random.key(0))
    return _count(traced.jaxpr, job.causal)


def _count(jaxpr: Jaxpr, causal: bool) -> float:
    total = 0.0
    for step in jaxpr.eqns:
        options = step.params
        if step.primitive.name == "dot_general":
            (summed, _), (heads, _) = options["dimension_numbers"]
            depth = math.prod(step.invars[0].aval.shape[axis] for axis in summed)
            total += step.outvars[0].aval.size * depth / (2 if causal and heads else 1)
        elif step.primitive.name == "conv_general_dilated":
            kernel = step.invars[1].aval
            depth = kernel.size / kernel.shape[options["dimension_numbers"].rhs_spec[0]]
            total += step.outvars[0].aval.size * depth / math.prod(options["lhs_dilation"])
        inner = sum(_count(body, causal) for body in jaxprs_in_params(options))
        total += inner * (options["length"] if step.primitive.name == "scan" else 1)
    return total


def _peak_rate(lanes: int, budget: float) -> float:
    """Multiply-adds a second on all cores, from a loop that keeps its vectors in registers."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_loop(lanes)), machine)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))
    cores = describe_system(()).cores
    zeros = [(ctypes.c_float * lanes)() for _ in range(cores)]
    with ThreadPoolExecutor(cores) as pool:
        best = best_seconds(lambda: list(pool.map(spin, zeros)), budget)
    return cores * _ROUNDS * _CHAINS * lanes / best


def _loop(lanes: int) -> str:
    vector, fma, chains = f"<{lanes} x float>", f"@llvm.fma.v{lanes}f32", range(_CHAINS)
    lines = [
        f"declare {vector} {fma}({vector}, {vector}, {vector})",
        "define void @spin(ptr %p) {",
        "start:",
        f"%x = load {vector}, ptr %p, align 4",
        *(f"%first{n} = load volatile {vector}, ptr %p, align 4" for n in chains),
        "br label %loop",
        "loop:",
        "%round = phi i64 [0, %start], [%next, %loop]",
        *(f"%old{n} = phi {vector} [%first{n}, %start], [%new{n}, %loop]" for n in chains),
        *(
            f"%new{n} = call {vector} {fma}({vector} %x, {vector} %x, {vector} %old{n})"
            for n in chains
        ),
        "%next = add i64 %round, 1",
        f"%done = icmp eq i64 %next, {_ROUNDS}",
        "br i1 %done, label %end, label %loop",
        "end:",
        *(f"store volatile {vector} %new{n}, ptr %p, align 4" for n in chains),
        "ret void",
        "}",
    ]
    return "\n".join(lines)
