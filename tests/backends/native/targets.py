"""Running a function as code for a chosen CPU and thread count."""

import numpy as np

import ranvier as rv
from ranvier.backends.native.compiler import compile_graph
from ranvier.backends.native.runtime.executable import NativeExecutable
from ranvier.backends.native.target import make_target
from ranvier.core import tracing
from tests.backends.native.random_graphs import other_cpu

TARGETS = [make_target(cpu, threads) for cpu in (None, other_cpu()) for threads in (1, 3)]


def compiled_for(target, fn, *examples):
    """`fn`, for NumPy arrays like `examples`. It gives a list of arrays."""
    specs = [rv.asarray(x).spec for x in examples]
    graph, captured = tracing.trace(lambda *xs: rv.tree.leaves(fn(*xs)), specs)
    executable = NativeExecutable(graph, target, compile_graph(graph, target))
    return lambda *xs: [*map(np.asarray, executable([*captured, *map(rv.asarray, xs)], None))]
