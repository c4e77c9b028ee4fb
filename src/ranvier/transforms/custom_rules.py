"""The derivative and batching rules of `custom_vjp` and `custom_jvp`, which share a primitive.

The equation takes `(*consts, *arguments)` and holds up to three graphs. `body` is the function.
`forward` gives its results and then residuals. `backward` takes the residuals and a cotangent for
each result, and gives one for each argument. A `custom_jvp` has `push` in place of those two. It
also takes a tangent for each argument, and gives the results and then their tangents.
"""

from collections.abc import Sequence
from itertools import compress

from ranvier.core import dtypes, passes, tracing
from ranvier.core import primitives as p
from ranvier.core.errors import UnsupportedError
from ranvier.core.graph import Equation, Graph
from ranvier.core.primitive import Bilinear, Primitive, Tangents, batch_size
from ranvier.core.primitives import control
from ranvier.core.primitives.elementwise import Elementwise
from ranvier.core.primitives.linalg import Solve
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.transforms import batching, graphs, reverse
from ranvier.transforms.graphs import Mask
from ranvier.transforms.rules import RULES, Params, Pullback, Rules, dense, present
from ranvier.transforms.staging import Function, specs_of

# Rules often call their own function, whose rules are then traced in turn. Each level serves one
# more order of derivative, and a graph has to end somewhere.
MAX_ORDER = 3


def _require_rules(active: Mask, params: Params) -> None:
    """Raise unless the rules can give the derivative by the `active` operands."""
    name, body, consts = params["name"], params["body"], params["consts"]
    if "forward" not in params and "push" not in params:
        raise UnsupportedError(
            f"The rules of {name} call {name} itself, so its derivatives go only to order "
            f"{MAX_ORDER}. Call the undecorated function in the rules to go further."
        )
    closed_over = [*active[:consts], *[False] * (len(active) - consts)]
    if any(graphs.reached_outputs(body, closed_over, graphs.differentiably)):
        raise UnsupportedError(
            f"{name} has its own rules, which give no derivative for a value that it closes over "
            "or takes in nondiff_argnums. Pass that value as an ordinary argument, or through "
            "rv.stop_gradient."
        )


def _run_forward(
    operands: Sequence[Tensor], active: Mask, params: Params
) -> tuple[list[Tensor], list[Tensor]]:
    """The results and the residuals."""
    _require_rules(active, params)
    outputs = tracing.evaluate(params["forward"], operands)
    results, residuals = graphs.cut(outputs, len(params["body"].outputs))
    return results, residuals


def _pushed(
    primals: Sequence[Tensor], tangents: Tangents, params: Params
) -> tuple[Sequence[Tensor], Tangents]:
    _require_rules(present(tangents), params)
    moving = [place >= params["consts"] for place in range(len(primals))]
    outputs = tracing.evaluate(params["push"], [*primals, *dense(tangents, primals, moving)])
    results, moved = graphs.cut(outputs, len(params["body"].outputs))
    return results, [x if dtypes.is_inexact(x.dtype) else None for x in moved]


def _pulled(
    operands: Sequence[Tensor], active: Mask, seeded: Mask, params: Params
) -> tuple[Sequence[Tensor], Pullback]:
    """`push` is linear in the tangents, so its pullback to them, at any point, is its transpose."""
    _require_rules(active, params)
    push, consts, count = params["push"], params["consts"], len(seeded)
    marked = [False] * len(operands) + list(active[consts:])
    linear = set(compress(push.inputs, marked))
    for equation in reverse.partition(push.equations, linear)[1]:
        is_plain = equation.primitive not in RULES
        if is_plain and not _is_linear(equation, graphs.among(equation.inputs, linear)):
            raise UnsupportedError(
                f"Reverse mode transposes the jvp of {params['name']}, and cannot, since it "
                f"applies {equation.primitive.name} to a tangent. Make it linear in the tangents."
            )
    zeros = [p.filled(0, x.spec) for x in operands[consts:]]
    outputs, pull = reverse.sweep(push, [*operands, *zeros], marked, [False] * count + [*seeded])

    def pullback(cotangents: Tangents) -> Tangents:
        return [*[None] * consts, *pull([*[None] * count, *cotangents])[len(operands) :]]

    return outputs[:count], pullback


def _is_linear(equation: Equation, linear: Mask) -> bool:
    primitive = equation.primitive
    if primitive is p.mul or isinstance(primitive, Bilinear):
        return not all(linear)
    if primitive is p.div:
        return not linear[1]
    if isinstance(primitive, Solve):
        return not linear[0]
    if isinstance(primitive, Elementwise):
        return primitive in (p.add, p.sub, p.neg, p.imag, p.complex_)
    return (
        type(primitive).transpose is not Primitive.transpose
        and equation.params.get("op", "add") in ("add", "set")
        and all(dtypes.is_inexact(var.spec.dtype) for var in equation.outputs)
    )


class _CustomRules(Rules):
    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Params
    ) -> tuple[Sequence[Tensor], Tangents]:
        """The backward rule is a linear map, and its transpose is the forward derivative."""
        if "push" in params:
            return _pushed(primals, tangents, params)
        results, residuals = _run_forward(primals, present(tangents), params)
        backward = _opened(params["backward"], len(residuals))
        saved, seeds = graphs.cut(backward.inputs, len(residuals))
        linear = set(seeds)
        fixed, dependent = reverse.partition(backward.equations, linear)
        for equation in dependent:
            if not _is_linear(equation, graphs.among(equation.inputs, linear)):
                raise UnsupportedError(
                    f"Forward mode transposes the bwd of {params['name']}, and cannot, since it "
                    f"applies {equation.primitive.name} to the cotangent. Use reverse mode."
                )
        wanted = [var for equation in dependent for var in equation.inputs if var not in linear]
        found = graphs.compute(fixed, dict(zip(saved, residuals, strict=True)), wanted)
        factors = dict(zip(wanted, found, strict=True))
        moving = tangents[params["consts"] :]
        totals = reverse.transpose(dependent, linear, backward.outputs, moving, factors.__getitem__)
        return results, [totals.get(v) if dtypes.is_inexact(v.spec.dtype) else None for v in seeds]

    def vjp(
        self, operands: Sequence[Tensor], active: Mask, seeded: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Pullback]:
        if "push" in params:
            return _pulled(operands, active, seeded, params)
        results, residuals = _run_forward(operands, active, params)

        def pullback(cotangents: Tangents) -> Tangents:
            seeds = dense(cotangents, results, [True] * len(results))
            slopes = tracing.evaluate(params["backward"], residuals + seeds)
            return [*[None] * params["consts"], *slopes]

        return results, pullback

    def batch(
        self, operands: Sequence[Tensor], batched: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Mask]:
        size, count = batch_size(operands, batched), len(params["body"].outputs)
        everywhere = [True] * count

        def for_batch(graph: Graph, specs: Sequence[Spec], mask: Mask, wanted: Mask) -> Graph:
            return _closed(lambda *xs: batching.run_to(graph, xs, mask, size, wanted), specs)

        updated = {
            **params,
            "body": for_batch(params["body"], specs_of(operands), batched, everywhere),
        }
        if "push" in params:
            first = params["consts"]
            twice = specs_of([*operands, *operands[first:]]), [*batched, *batched[first:]]
            updated["push"] = for_batch(params["push"], *twice, everywhere * 2)
        if "forward" in params:
            saved = graphs.reached_outputs(params["forward"], batched, graphs.always)[count:]
            forward = for_batch(params["forward"], specs_of(operands), batched, everywhere + saved)

            def backward(*inputs: Tensor) -> list[Tensor]:
                slopes = batching.run_to(params["backward"], inputs, saved + everywhere, size)
                pairs = zip(slopes, batched[params["consts"] :], strict=True)
                return [slope if has_axis else _sum_lanes(slope) for slope, has_axis in pairs]

            specs = forward.output_specs
            updated.update(
                forward=forward, backward=_closed(backward, specs[count:] + specs[:count])
            )
        return control.custom_vjp.bind(operands, updated), everywhere


def _sum_lanes(x: Tensor) -> Tensor:
    return p.reduce(x, op="max" if x.dtype == dtypes.bool_ else "add", axes=(0,))


def _closed(fn: Function, specs: Sequence[Spec]) -> Graph:
    graph, captured = tracing.trace(fn, specs)
    assert not captured, "Batching rules make their constants with primitives."
    return graph


def _opened(backward: Graph, residuals: int) -> Graph:
    """`backward` without effects, and with the body of each call that a cotangent goes through."""

    def inline(graph: Graph, arguments: Sequence[Tensor], linear: Mask) -> list[Tensor]:
        reached = graphs.downstream(graph, linear, graphs.always)

        def apply(equation: Equation, operands: list[Tensor]) -> list[Tensor]:
            mask = graphs.among(equation.inputs, reached)
            if isinstance(equation.primitive, control.Call) and any(mask):
                return inline(equation.params["body"], operands, mask)
            return equation.primitive.bind(operands, equation.params)

        quiet = passes.needed_equations(graph.equations, graph.outputs, effects=False)
        return tracing.interpret(Graph(graph.inputs, quiet, graph.outputs), arguments, apply)

    seeds = [index >= residuals for index in range(len(backward.inputs))]
    return _closed(lambda *arguments: inline(backward, arguments, seeds), backward.input_specs)


RULES[control.custom_vjp] = _CustomRules()
