"""`custom_vjp`, and its derivative and batching rules.

The equation takes `(*consts, *arguments)` and holds up to three graphs. `body` is the function.
`forward` gives its results and then residuals. `backward` takes the residuals and a cotangent for
each result, and gives one for each argument.
"""

import contextvars
import functools
import inspect
from collections.abc import Sequence
from typing import Any

from ranvier.core import dtypes, passes, tracing, tree
from ranvier.core import primitives as p
from ranvier.core.errors import ArgumentError, ShapeError, UnsupportedError
from ranvier.core.graph import Equation, Graph
from ranvier.core.primitive import Bilinear, Primitive, Tangents
from ranvier.core.primitives import control
from ranvier.core.primitives.elementwise import Elementwise
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Structure, Tree
from ranvier.transforms import batching, graphs, reverse, staging
from ranvier.transforms.graphs import Mask
from ranvier.transforms.rules import RULES, Params, Pullback, Rules, dense, present
from ranvier.transforms.staging import Function, specs_of

# Rules often call their own function, whose rules are then traced in turn. Each level serves one
# more order of derivative, and a graph has to end somewhere.
_MAX_ORDER = 3

_being_traced = contextvars.ContextVar[tuple["custom_vjp", ...]]("custom_vjp", default=())


class custom_vjp:
    """`fn` with a derivative of your own, which `defvjp` sets.

    The arguments at `nondiff_argnums` may be any Python values, and have no derivative.

    >>> @rv.custom_vjp
    ... def reverse_gradient(x):
    ...     return x
    >>> reverse_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
    >>> rv.grad(reverse_gradient)(3.0).item()
    -1.0
    """

    def __init__(self, fn: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        staging.wraps("custom_vjp", fn)(self)
        self._fn = fn
        self._nondiff = sorted(nondiff_argnums)
        self._rules: tuple[Function, Function] | None = None

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Set the derivative.

        `fwd(*args)` gives `(result, residuals)`. `bwd(*nondiff_args, residuals, cotangent)` gives
        a tuple with a cotangent, or None for zero, for each of the other arguments.
        """
        staging.require_function("defvjp", fwd)
        staging.require_function("defvjp", bwd)
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Tree:
        name = staging.name_of(self._fn)
        if self._rules is None:
            raise ArgumentError(f"{name} has no derivative yet. Call {name}.defvjp(fwd, bwd).")
        args = self._by_position(args, kwargs)
        fixed = {place: args[place] for place in self._nondiff}
        others = tuple([arg for place, arg in enumerate(args) if place not in fixed])
        operands, structure = staging.flatten(others, "args")

        def call(fn: Function, *others: Tree) -> Tree:
            remaining = iter(others)
            return fn(*[fixed[i] if i in fixed else next(remaining) for i in range(len(args))])

        if not tracing.is_tracing():
            result = call(self._fn, *structure.unflatten(operands))
            leaves, returned = staging.flatten(result, "result")
            return returned.unflatten(leaves)
        specs = specs_of(operands)
        body = staging.stage(functools.partial(call, self._fn), structure, specs, operands)
        traces = [tracing.Traced(body.graph, body.captured)]
        params: dict[str, Any] = {"name": name}
        enclosing = _being_traced.get()
        if enclosing.count(self) < _MAX_ORDER:
            fwd = functools.partial(call, self._rules[0])
            bwd = functools.partial(self._rules[1], *fixed.values())
            token = _being_traced.set((*enclosing, self))
            try:
                forward, params["backward"] = _trace_rules(fwd, bwd, body, structure, operands)
            finally:
                _being_traced.reset(token)
            traces.append(forward)
        consts, shared = graphs.share_captures(traces)
        params.update(zip(("body", "forward"), shared, strict=False), consts=len(consts))
        return body.structure.unflatten(control.custom_vjp.bind(consts + operands, params))

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All the arguments, defaults included, since `bwd` answers for them by position."""
        if kwargs or getattr(self._fn, "__defaults__", None):
            bound = inspect.signature(self._fn).bind(*args, **kwargs)
            bound.apply_defaults()
            if keywords := kwargs.keys() & bound.kwargs.keys():
                raise ArgumentError(
                    f"custom_vjp needs arguments that have a position, and {min(keywords)!r} has "
                    "none. Make it positional, and list it in nondiff_argnums if it is a setting."
                )
            args = bound.args
        if not all(0 <= place < len(args) for place in self._nondiff):
            raise ArgumentError(
                f"nondiff_argnums={tuple(self._nondiff)} must count from 0 among the "
                f"{len(args)} arguments of {staging.name_of(self._fn)}."
            )
        return args


def _trace_rules(
    fwd: Function, bwd: Function, body: staging.Staged, structure: Structure, operands: list[Tensor]
) -> tuple[tracing.Traced, Graph]:
    """The forward and backward graphs. The residuals are whatever the backward one captures."""
    specs, backward = body.graph.output_specs, []

    def forward(*arguments: Tensor) -> list[Tensor]:
        pair = fwd(*structure.unflatten(arguments))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ShapeError(
                "The fwd of a custom_vjp must return a pair (result, residuals), not "
                f"{staging.outline(tree.flatten(pair)[1])}."
            )
        results = staging.flatten_like(pair[0], "fwd's result", body.structure, specs, "result")

        def pull(*seeds: Tensor) -> list[Tensor]:
            found = bwd(pair[1], body.structure.unflatten(seeds))
            return _checked_cotangents(found, structure, specs_of(operands))

        graph, residuals = tracing.trace(pull, specs)
        backward.append(graph)
        return results + residuals

    return tracing.trace(forward, specs_of(operands), operands), backward[0]


def _checked_cotangents(found: Tree, structure: Structure, specs: list[Spec]) -> list[Tensor]:
    """The leaves of what `bwd` returned, where None stands for zeros in a whole subtree."""
    given, prefix = tree.flatten(
        tuple(found) if isinstance(found, list) else found, lambda part: part is None
    )
    try:
        parts = prefix.flatten_up_to(structure.unflatten(specs)) if prefix.num_children else None
    except ValueError:
        parts = None
    if parts is None or any(
        slope is not None and not isinstance(part, Spec)
        for slope, part in zip(given, parts, strict=True)
    ):
        raise ShapeError(
            "The bwd of a custom_vjp must return a tuple with a cotangent for each argument, "
            f"{staging.outline(structure)}, not {staging.outline(prefix)}."
        )
    leaves = [
        slope if slope is not None and dtypes.is_inexact(spec.dtype) else p.filled(0, spec)
        for slope, part in zip(given, parts, strict=True)
        for spec in tree.leaves(part)
    ]
    return staging.flatten_like(structure.unflatten(leaves), "bwd()", structure, specs, "args")


def _run_forward(
    operands: Sequence[Tensor], active: Mask, params: Params
) -> tuple[list[Tensor], list[Tensor]]:
    """The results and the residuals, once it is certain that the rules can give the derivative."""
    name, body, consts = params["name"], params["body"], params["consts"]
    if "forward" not in params:
        raise UnsupportedError(
            f"The rules of {name} call {name} itself, so its derivatives go only to order "
            f"{_MAX_ORDER}. Call the undecorated function in the rules to go further."
        )
    closed_over = [*active[:consts], *[False] * (len(operands) - consts)]
    if any(graphs.reached_outputs(body, closed_over, graphs.differentiably)):
        raise UnsupportedError(
            f"{name} has a custom_vjp, which gives no derivative for a value that it closes over "
            "or takes in nondiff_argnums. Pass that value as an ordinary argument, or through "
            "rv.stop_gradient."
        )
    results, residuals = graphs.cut(
        tracing.evaluate(params["forward"], operands), len(body.outputs)
    )
    return results, residuals


def _is_linear(equation: Equation, linear: Mask) -> bool:
    primitive = equation.primitive
    if primitive is p.mul or isinstance(primitive, Bilinear):
        return not all(linear)
    if primitive is p.div:
        return not linear[1]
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
        results, residuals = _run_forward(primals, present(tangents), params)
        backward = _without_custom_rules(params["backward"])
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
        results, residuals = _run_forward(operands, active, params)

        def pullback(cotangents: Tangents) -> Tangents:
            seeds = dense(cotangents, results, [True] * len(results))
            slopes = tracing.evaluate(params["backward"], residuals + seeds)
            return [*[None] * params["consts"], *slopes]

        return results, pullback

    def batch(
        self, operands: Sequence[Tensor], batched: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Mask]:
        size, count = batching.size_of(operands, batched), len(params["body"].outputs)
        everywhere = [True] * count

        def widened(graph: Graph, specs: Sequence[Spec], mask: Mask, wanted: Mask) -> Graph:
            return _closed(lambda *xs: batching.run_to(graph, xs, mask, size, wanted), specs)

        updated = {
            **params,
            "body": widened(params["body"], specs_of(operands), batched, everywhere),
        }
        if "forward" in params:
            saved = graphs.reached_outputs(params["forward"], batched, graphs.always)[count:]
            forward = widened(params["forward"], specs_of(operands), batched, everywhere + saved)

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


def _without_custom_rules(graph: Graph) -> Graph:
    """`graph` with calls replaced by their bodies, and without effects, so that it transposes."""

    def inline(graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(graph.inputs, arguments, strict=True))
        for equation in passes.needed_equations(graph.equations, graph.outputs, effects=False):
            primitive, inputs, outputs, params, _ = equation
            operands = [values[var] for var in inputs]
            with tracing.replaying(equation):
                if isinstance(primitive, control.Call):
                    results = inline(params["body"], operands)
                else:
                    results = primitive.bind(operands, params)
            values.update(zip(outputs, results, strict=True))
        return [values[var] for var in graph.outputs]

    return _closed(lambda *arguments: inline(graph, arguments), graph.input_specs)


RULES[control.custom_vjp] = _CustomRules()
