"""Functions from functions: compilation, derivatives, batching and control flow.

Each transform traces its function to a graph, and interprets that graph with the rules of its
primitives. The result is ordinary operations, so transforms compose in any order.
"""

from ranvier.core import exports
from ranvier.transforms import attention_rules  # noqa: F401  It adds its rules.
from ranvier.transforms.compiling.jitted import eval_shape as eval_shape
from ranvier.transforms.compiling.jitted import jit as jit
from ranvier.transforms.compiling.jitted import make_graph as make_graph
from ranvier.transforms.control_flow.branches import cond as cond
from ranvier.transforms.control_flow.scans import scan as scan
from ranvier.transforms.control_flow.while_loops import while_loop as while_loop
from ranvier.transforms.custom import custom_jvp as custom_jvp
from ranvier.transforms.custom import custom_vjp as custom_vjp
from ranvier.transforms.derivatives import grad as grad
from ranvier.transforms.derivatives import jvp as jvp
from ranvier.transforms.derivatives import stop_gradient as stop_gradient
from ranvier.transforms.derivatives import value_and_grad as value_and_grad
from ranvier.transforms.derivatives import vjp as vjp
from ranvier.transforms.jacobians import hessian as hessian
from ranvier.transforms.jacobians import jacobian as jacobian
from ranvier.transforms.recompute import remat as remat
from ranvier.transforms.vectorize import vmap as vmap

exports.collect(globals())
