"""The settings with which XLA compiles a graph. They depend on the graph, never on a clock."""

from ranvier.core import primitives
from ranvier.core.graph import Equation, Graph, nested_graphs

_ALWAYS: dict[str, str | bool] = {
    # Otherwise XLA skips the rounding between two operations on a half type.
    "xla_allow_excess_precision": False,
    # Otherwise a training loop copies its weights at every step, before it updates them.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # Otherwise a GPU's kernels are chosen by timing them, and some add in no fixed order.
    "xla_gpu_deterministic_ops": True,
}

# An operation on this many elements takes less time than handing it to a thread or a library.
# Wider vectors would be faster still, but with xla_cpu_prefer_vector_width=512 atan goes wrong.
_SMALL = 1 << 14
_FOR_SMALL_GRAPHS: dict[str, str | bool] = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
    # It judges a gather by the whole array, and so would divide a few rows among the threads.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


def compiler_options(graph: Graph) -> dict[str, str | bool]:
    """The options for `graph`. Accelerators ignore those for the CPU."""
    return _ALWAYS | _FOR_SMALL_GRAPHS if all(map(_is_small, graph.walk())) else _ALWAYS


def _is_small(equation: Equation) -> bool:
    if any(nested_graphs(equation.params)):
        return True  # Its own equations decide.
    read = () if equation.primitive is primitives.gather else equation.inputs
    return all(var.spec.size <= _SMALL for var in (*read, *equation.outputs))
