"""Derivatives through `eigh` and `svd` where values repeat: right, or else NaN.

The tangent rules hold the vectors of a repeated value still within the space that they span. That
is right for a function of that space, and for one of the values alone. It misses a term if the
function uses both a repeated value and its vector, as `V @ diag(f(w)) @ V.mT` does, and there is no
derivative if it uses only some of the vectors. The numbers that reach a rule do not tell these
apart, so the graph is asked which values and vectors it uses.
"""

from collections.abc import Sequence
from itertools import compress

from ranvier.core import dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.graph import Equation, Graph, Var
from ranvier.core.primitives import matrices
from ranvier.core.tensor import Tensor
from ranvier.transforms import graphs

# For each result after the values, the axis that counts its vectors.
_VECTOR_AXES = {"eigh": (-1,), "svd": (-1, -2)}


def guarded(graph: Graph, active: Sequence[bool]) -> Graph:
    """`graph` with the same results, and a derivative of NaN wherever the rules' would be wrong.

    The derivative is with respect to the `active` inputs.
    """
    factorizations = [step for step in graph.equations if step.primitive.name in _VECTOR_AXES]
    if all(len(step.outputs) == 1 for step in factorizations):
        return graph

    moving = set(compress(graph.inputs, active))
    origins = {
        step.outputs[0]: moving & graphs.upstream(graph, step.inputs, graphs.differentiably)
        for step in factorizations
    }

    def apply(step: Equation, operands: list[Tensor]) -> list[Tensor]:
        results = step.primitive.bind(operands, step.params)
        if step.primitive.name in _VECTOR_AXES and len(results) > 1 and results[0].size:
            # The values may come from another call, on a matrix that moves with this one.
            own = step.outputs[0]
            alike = [v for v in origins if v.spec is own.spec and origins[v] & origins[own]]
            return _guard(graph, step, alike, results)
        return results

    return tracing.trace(lambda *xs: tracing.interpret(graph, xs, apply), graph.input_specs).graph


def _guard(
    graph: Graph, step: Equation, alike: Sequence[Var], results: list[Tensor]
) -> list[Tensor]:
    values, *vectors = results
    count, last = values.shape[-1], values.ndim - 1
    pairs = zip(step.outputs[1:], _VECTOR_AXES[step.primitive.name], strict=True)
    spans = [_used(graph, var, axis) for var, axis in pairs]
    if not any(spans):
        return results
    has_left, has_right = _mask(spans[0], count), _mask(spans[-1], count)
    has_vector = has_left | has_right
    has_value = _mask([span for var in alike for span in _used(graph, var, -1)], count)

    fixed = p.stop_gradient(values)
    are_tied = matrices.ties(fixed) & (matrices.diagonal_numbers(count, count) != 0)
    matters = matrices.as_column(has_vector) & (has_value | ~has_vector)
    is_wrong = p.reduce(are_tied & matters, op="max", axes=(last + 1,))
    if step.primitive.name == "svd":
        # A zero's longer vector may turn into the null space, and a complex pair by any phase.
        rows, columns = step.inputs[0].spec.shape[-2:]
        is_zero = fixed <= matrices.rounding_of(fixed)
        if rows != columns:
            is_wrong |= is_zero & (has_left if rows > columns else has_right)
        elif dtypes.is_complex(vectors[0].dtype):
            is_wrong |= is_zero & has_left & has_right
    is_wrong = matrices.as_column(p.reduce(is_wrong, op="max", axes=(last,)))

    # One, with a slope of NaN in either mode: that of the root is infinite, and meets a zero.
    zero = p.masked(is_wrong, 0 * p.slice_axis(values, last, 0, 1), 1)
    one = matrices.as_column(p.masked(is_wrong, 1 + p.sqrt(zero), 1))
    return [values, *[vector * one for vector in vectors]]


def _used(graph: Graph, var: Var, axis: int) -> list[range]:
    """The places along `axis` of `var` that `graph` reads."""
    whole = range(var.spec.shape[axis])
    spans = [whole] if var in graph.outputs else []
    for step in graph.equations:
        if var in step.inputs and step.primitive is p.slice_:
            start, gap, size = (step.params[name][axis] for name in ("start", "step", "shape"))
            spans.append(whole[start :: gap or 1][:size])
        elif var in step.inputs:
            spans.append(whole)
    return spans


def _mask(spans: Sequence[range], count: int) -> Tensor:
    places = p.count_to(count)
    mask = places < 0
    for span in dict.fromkeys(filter(None, spans)):
        mask |= (
            (places >= min(span)) & (places <= max(span)) & ((places - span[0]) % span.step == 0)
        )
    return mask
