"""Functions from functions: compilation, derivatives, batching and control flow.

Each transform traces its function to a graph, and interprets that graph with the rules of its
primitives. The result is ordinary operations, so transforms compose in any order.
"""

from typing import TYPE_CHECKING

from ranvier.core.lazy import on_first_use
from ranvier.transforms.compiled import eval_shape, jit, make_graph
from ranvier.transforms.derivatives import grad, jvp, stop_gradient, value_and_grad, vjp
from ranvier.transforms.while_loops import while_loop

if TYPE_CHECKING:
    from ranvier.transforms.branches import cond
    from ranvier.transforms.custom import custom_vjp
    from ranvier.transforms.jacobians import hessian, jacobian
    from ranvier.transforms.recompute import remat
    from ranvier.transforms.scans import scan
    from ranvier.transforms.vectorize import vmap

__all__ = [
    "cond",
    "custom_vjp",
    "eval_shape",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "make_graph",
    "remat",
    "scan",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

_LAZY = {
    "branches": ("cond",),
    "custom": ("custom_vjp",),
    "jacobians": ("hessian", "jacobian"),
    "recompute": ("remat",),
    "scans": ("scan",),
    "vectorize": ("vmap",),
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.
    __getattr__, __dir__ = on_first_use(globals(), _LAZY)
