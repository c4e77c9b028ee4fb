"""Rewriting a graph into the primitives that the rest of the compiler knows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ranvier.backends.native import pairs
from ranvier.backends.native.compiler.schedule import attention, convolution, sorting, systems
from ranvier.backends.native.panels import panel_dot, panel_paired_dot
from ranvier.backends.native.quantized import in_integers
from ranvier.core import dtypes, passes, tracing
from ranvier.core import primitives as p
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.primitive import Primitive
from ranvier.core.primitives import control
from ranvier.core.primitives.attention import Attention, attention_grad
from ranvier.core.primitives.elementwise import Elementwise
from ranvier.core.tensor import Tensor

_CONTROL = ("scan", "while", "cond", "barrier")
_VIEWS = ("reshape", "permute", "broadcast")
_MOVES = frozenset(
    {"full", "iota", "broadcast", "reshape", "permute", "slice", "pad", "concatenate", "split"}
    | {"windows", "gather", "scatter", "select", "convert", "bitcast", "check_index"}
)
_COMBINES = frozenset(
    {"reduce", "cumulative", "overlap_add", "argsort", "top_k"}
    | {"dot", "conv", "conv_image_grad", "conv_kernel_grad", "panel_dot", "panel_conv"}
    | {"quantized_product", "panel_quantized", "paired_dot", "panel_paired_dot"}
    | {"winograd_kernel", "winograd_conv", "winograd_kernel_grad"}
)
_SOLVES = {"factor_slabs", "substitute_slabs", *[each.name for each in systems.REWRITES]}
_WITH_KERNELS = _MOVES | _COMBINES | _SOLVES


def has_kernel(primitive: Primitive) -> bool:
    """Whether the compiler generates code for `primitive`, given real operands."""
    return isinstance(primitive, Elementwise) or primitive.name in _WITH_KERNELS


def runs_on_host(equation: Equation) -> bool:
    """Whether NumPy computes `equation`: it has complex numbers, or no kernel."""
    if equation.primitive.name in _CONTROL:
        return False
    is_complex = any(dtypes.is_complex(v.spec.dtype) for v in equation.inputs + equation.outputs)
    return is_complex or not has_kernel(equation.primitive)


def simplify(graph: Graph, in_words: bool = False) -> Graph:
    """`graph` with calls inlined, half types widened, rewrites applied and nothing done twice.

    With `in_words`, the factors of bfloat16 products stay narrow, for the CPU's own instruction.
    """
    traced = tracing.trace(lambda *inputs: _rewrite(graph, inputs, in_words), graph.input_specs)
    return passes.merge_duplicates(traced.graph)


def _rewrite(graph: Graph, inputs: Sequence[Tensor], in_words: bool) -> list[Tensor]:
    values = dict(zip(graph.inputs, inputs, strict=True))
    transposed = _wanted_transposed(graph)
    # NumPy is asked for an equation by its types, so those that it runs must keep them.
    compiled = (e for e in graph.equations if e.primitive is p.convert and not runs_on_host(e))
    converted = {e.outputs[0]: e.inputs[0] for e in compiled}
    is_differentiated = any(e.primitive is attention_grad for e in graph.equations)
    views = {e.outputs[0]: e for e in graph.equations if e.primitive.name in _VIEWS}

    def factor(var: Var) -> Tensor:
        """A product and its gradients see a factor through other views, but share one copy."""
        later = []
        while var in views:
            later.append(views[var])
            (var,) = views[var].inputs
        x = pairs.flushed(values[var], in_words)
        for view in reversed(later):
            x = view.primitive(x, **view.params)
        return x

    for equation in graph.equations:
        operands = [values[var] for var in equation.inputs]
        with tracing.replaying(equation):
            if pairs.is_paired(equation):
                operands = [*map(factor, equation.inputs)]
            if equation.primitive is p.dot and equation.outputs[0] in transposed:
                # The same products in the same order, made in the layout that their user wants.
                swapped = [p.matrix_transpose(operand) for operand in reversed(operands)]
                results = [p.matrix_transpose(*_rewrite_one(equation, swapped, in_words))]
            elif _gathers_few(equation) and equation.inputs[0] in converted:
                rows = p.gather(values[converted[equation.inputs[0]]], *operands[1:])
                results = [p.cast(rows, operands[0].dtype)]
            elif isinstance(equation.primitive, Attention):
                body = attention.in_blocks(
                    equation.primitive, operands, equation.params, is_differentiated
                )
                results = _rewrite(body, operands, in_words)
            else:
                results = _rewrite_one(equation, operands, in_words)
        values.update(zip(equation.outputs, results, strict=True))
    return [values[var] for var in graph.outputs]


def _gathers_few(equation: Equation) -> bool:
    """Whether it picks so little that converting that costs less than converting its source."""
    primitive, inputs, outputs, _, _ = equation
    return primitive is p.gather and 2 * outputs[0].spec.size < inputs[0].spec.size


def _wanted_transposed(graph: Graph) -> set[Var]:
    """The real values whose every use is to move their second-to-last axis to the end."""
    wanted: set[Var] = set()
    plain = set(graph.outputs)
    for equation in graph.equations:
        axes = equation.params["axes"] if equation.primitive is p.permute else ()
        is_wanted = axes[-1:] == (len(axes) - 2,) and not runs_on_host(equation)
        (wanted if is_wanted else plain).update(equation.inputs)
    return wanted - plain


def _rewrite_one(equation: Equation, operands: list[Tensor], in_words: bool) -> list[Tensor]:
    primitive, params = equation.primitive, equation.params
    if isinstance(primitive, control.Call):
        return _rewrite(params["body"], operands, in_words)
    if primitive is p.stop_gradient:
        return operands
    if primitive.name in _CONTROL:
        nested = {name: simplify(g, in_words) for name, g in params.items() if isinstance(g, Graph)}
        return primitive.bind(operands, {**params, **nested})
    if primitive.name in _MOVES or runs_on_host(equation):
        return primitive.bind(operands, params)
    if primitive in systems.REWRITES:
        return systems.REWRITES[primitive](*operands, **params)
    if pairs.is_paired(equation):
        return [pairs.in_pairs(*operands)]
    if primitive in (panel_dot, panel_paired_dot):  # Their kernels widen the panels.
        return primitive.bind(operands, params)
    wide = [p.cast(x, dtypes.float32) if dtypes.is_half(x.dtype) else x for x in operands]
    return [p.cast(_apply(primitive, wide, params), equation.outputs[0].spec.dtype)]


def _apply(primitive: Primitive, operands: Sequence[Tensor], params: Mapping[str, Any]) -> Tensor:
    return _REWRITES.get(primitive, primitive)(*operands, **params)


_REWRITES: dict[Primitive, Callable[..., Tensor]] = {
    **sorting.REWRITES,
    **convolution.REWRITES,
    p.quantized_product: in_integers,
}
