"""`custom_vjp` and `custom_jvp`: functions whose derivative their author writes."""

import abc
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Sequence
from typing import Any

from ranvier.core import dtypes, tracing, tree
from ranvier.core import primitives as p
from ranvier.core.conversion import scalar_type, to_tensor
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.graph import Graph
from ranvier.core.primitives import control
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import graphs, staging
from ranvier.transforms.custom_rules import MAX_ORDER
from ranvier.transforms.staging import Function, specs_of

_being_traced = contextvars.ContextVar[tuple["_Custom", ...]]("custom", default=())


class _Custom(abc.ABC):
    """A function that a trace records together with the graphs of its rules."""

    _setter: str

    def __init__(self, fn: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        staging.wraps(type(self).__name__, fn)(self)
        self._fn = fn
        if not isinstance(nondiff_argnums, Sequence) or {*map(type, nondiff_argnums)} - {int}:
            raise DTypeError(f"nondiff_argnums is a tuple of positions, not {nondiff_argnums!r}.")
        self._nondiff = sorted(nondiff_argnums)
        self._rules: tuple[Function, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Tree:
        name = staging.name_of(self._fn)
        if not self._rules:
            raise ArgumentError(f"{name} has no derivative yet. Call {name}.{self._setter}.")
        call = _Arguments(self._by_position(args, kwargs), self._nondiff)
        operands = call.operands
        if not tracing.is_tracing():
            leaves, returned = staging.flatten(call.apply(self._fn, *operands), "result")
            return returned.unflatten(leaves)
        fn, arguments = (
            functools.partial(call.apply, self._fn),
            staging.flat_arguments(len(operands)),
        )
        body = staging.stage(fn, arguments, specs_of(operands), operands)
        traces = {"body": body.traced}
        params: dict[str, Any] = {"name": name}
        enclosing = _being_traced.get()
        if enclosing.count(self) < MAX_ORDER:
            token = _being_traced.set((*enclosing, self))
            try:
                traces |= self._traced_rules(body, call, params)
            finally:
                _being_traced.reset(token)
        consts, shared = graphs.share_captures(list(traces.values()))
        params.update(zip(traces, shared, strict=True), consts=len(consts))
        return body.structure.unflatten(control.custom_vjp.bind(consts + operands, params))

    @abc.abstractmethod
    def _traced_rules(
        self, body: staging.Staged, call: "_Arguments", params: dict[str, Any]
    ) -> dict[str, tracing.Traced]:
        """The graphs that take what the body takes, by name. Any other is put in `params`."""

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All the arguments, defaults included, since a rule answers for them by position."""
        if kwargs or getattr(self._fn, "__defaults__", None):
            bound = inspect.signature(self._fn).bind(*args, **kwargs)
            bound.apply_defaults()
            if keywords := kwargs.keys() & bound.kwargs.keys():
                raise ArgumentError(
                    f"{type(self).__name__} needs arguments that have a position, and "
                    f"{min(keywords)!r} has none. Make it positional, and list it in "
                    "nondiff_argnums if it is a setting."
                )
            args = bound.args
        if not all(0 <= place < len(args) for place in self._nondiff):
            raise ArgumentError(
                f"nondiff_argnums={tuple(self._nondiff)} must count from 0 among the "
                f"{len(args)} arguments of {staging.name_of(self._fn)}."
            )
        return args


class custom_vjp(_Custom):
    """`fn` with a derivative of your own, which `defvjp` sets.

    The arguments at `nondiff_argnums` may be any Python values, and have no derivative.

    >>> @rv.custom_vjp
    ... def reverse_gradient(x):
    ...     return x
    >>> reverse_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
    >>> rv.grad(reverse_gradient)(3.0).item()
    -1.0
    """

    _setter = "defvjp(fwd, bwd)"

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Set the derivative.

        `fwd(*args)` gives `(result, residuals)`. `bwd(*nondiff_args, residuals, cotangent)` gives
        a tuple with a cotangent, or None for zero, for each of the other arguments.
        """
        staging.require_callable("defvjp", fwd)
        staging.require_callable("defvjp", bwd)
        self._rules = fwd, bwd

    def _traced_rules(
        self, body: staging.Staged, call: "_Arguments", params: dict[str, Any]
    ) -> dict[str, tracing.Traced]:
        fwd, bwd = self._rules
        forward, params["backward"] = _trace_rules(fwd, bwd, body, call)
        return {"forward": forward}


class custom_jvp(_Custom):
    """`fn` with a forward derivative of your own, which `defjvp` sets. Reverse mode transposes it.

    The arguments at `nondiff_argnums` may be any Python values, and have no derivative.

    >>> @rv.custom_jvp
    ... def softplus(x):
    ...     return rv.log1p(rv.exp(x))
    >>> @softplus.defjvp
    ... def _(primals, tangents):
    ...     return softplus(*primals), rv.sigmoid(primals[0]) * tangents[0]
    >>> rv.grad(softplus)(100.0).item()
    1.0
    """

    _setter = "defjvp(rule)"

    def defjvp(self, jvp: Function) -> Function:
        """Set the derivative, and give `jvp` back, so that this can decorate it.

        `jvp(*nondiff_args, primals, tangents)` takes the other arguments as two tuples, and gives
        `(result, tangent)`. That tangent must be linear in `tangents`.
        """
        staging.require_callable("defjvp", jvp)
        self._rules = (jvp,)
        return jvp

    def defjvps(self, *jvps: Function | None) -> None:
        """Set the derivative as a sum of `jvp(tangent, result, *args)`, or None, by argument."""
        if self._nondiff:
            raise ArgumentError("defjvps cannot be used with nondiff_argnums. Use defjvp.")

        def summed(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Tree, Tree]:
            if len(jvps) != len(primals):
                raise ArgumentError(
                    f"defjvps got {len(jvps)} rules for {len(primals)} arguments. Give None for "
                    "one that has no derivative."
                )
            result = self(*primals)
            parts = [f(t, result, *primals) for f, t in zip(jvps, tangents, strict=True) if f]
            return result, tree.map(lambda x, *terms: sum(terms, _zero_like(x)), result, *parts)

        self.defjvp(summed)

    def _traced_rules(
        self, body: staging.Staged, call: "_Arguments", params: dict[str, Any]
    ) -> dict[str, tracing.Traced]:
        specs = body.graph.output_specs

        def push(*inputs: Tensor) -> list[Tensor]:
            primals, tangents = graphs.cut(inputs, len(call.operands))
            pair = self._rules[0](*call.fixed.values(), call.others(primals), call.moved(tangents))
            result, moved = _pair(pair, "The rule of a custom_jvp", "(result, tangent)")
            results = staging.flatten_like(result, "jvp's result", body.structure, specs, "result")
            return results + _tangents_of(results, moved, body.structure)

        return {"push": tracing.trace(push, specs_of(call.operands) * 2)}


class _Arguments:
    """The arguments of one call. Its `operands` are the tensors that may have a derivative."""

    def __init__(self, args: tuple[Any, ...], nondiff: Sequence[int]) -> None:
        self._count = len(args)
        self.fixed = {place: args[place] for place in nondiff}
        others = tuple([arg for place, arg in enumerate(args) if place not in self.fixed])
        self._leaves, self._structure = tree.flatten(others)
        self._places = [i for i, leaf in enumerate(self._leaves) if not scalar_type(leaf)]
        tensors, _ = staging.flatten(
            others, "args", lambda x: x if scalar_type(x) else to_tensor(x)
        )
        self.operands = [tensors[place] for place in self._places]

    def apply(self, fn: Function, *operands: Tensor) -> Tree:
        """`fn` on the arguments, with these operands."""
        others = iter(self.others(operands))
        return fn(*[self.fixed[i] if i in self.fixed else next(others) for i in range(self._count)])

    def others(self, operands: Sequence[Tensor]) -> Tree:
        """The tuple of the arguments that are not fixed, with these operands."""
        return staging.refill(self._structure, self._leaves, self._places, operands)

    def moved(self, tangents: Sequence[Tensor]) -> Tree:
        """A tree like `others`, with these tangents, and zero for each Python number."""
        return staging.refill(self._structure, [0.0] * len(self._leaves), self._places, tangents)

    def cotangents(self, found: Tree) -> list[Tensor]:
        """A cotangent for each operand from the result of `bwd`, in which None is a zero tree."""
        slopes = self._spread(tuple(found) if isinstance(found, list) else found)
        cotangents = []
        for place, x in zip(self._places, self.operands, strict=True):
            slope = slopes[place] if dtypes.is_inexact(x.dtype) else None
            cotangents.append(
                p.filled(0, x.spec) if slope is None else staging.adapt(slope, x.spec)
            )
            staging.require_spec(
                "bwd()", cotangents[-1].spec, "args", x.spec, self._structure, place
            )
        return cotangents

    def _spread(self, found: Tree) -> list[Any]:
        given, prefix = tree.flatten(found, lambda part: part is None)
        with contextlib.suppress(ValueError):
            parts = prefix.flatten_up_to(self._structure.unflatten(range(len(self._leaves))))
            pairs = list(zip(given, parts, strict=True))
            if type(found) is tuple and all(x is None or type(part) is int for x, part in pairs):
                return [slope for slope, part in pairs for _ in tree.leaves(part)]
        raise ShapeError(
            "The bwd of a custom_vjp must return a tuple with a cotangent for each argument, "
            f"{self._structure}, not {prefix}."
        )


def _trace_rules(
    fwd: Function, bwd: Function, body: staging.Staged, call: _Arguments
) -> tuple[tracing.Traced, Graph]:
    """The forward and backward graphs. The residuals are whatever the backward one captures."""
    specs, backward = body.graph.output_specs, []

    def forward(*arguments: Tensor) -> list[Tensor]:
        pair = _pair(call.apply(fwd, *arguments), "The fwd of a custom_vjp", "(result, residuals)")
        results = staging.flatten_like(pair[0], "fwd's result", body.structure, specs, "result")

        def pull(*seeds: Tensor) -> list[Tensor]:
            cotangent = body.structure.unflatten(seeds)
            return call.cotangents(bwd(*call.fixed.values(), pair[1], cotangent))

        graph, residuals = tracing.trace(pull, specs)
        backward.append(graph)
        return results + residuals

    return tracing.trace(forward, specs_of(call.operands), call.operands), backward[0]


def _pair(found: Any, rule: str, form: str) -> Sequence[Tree]:
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise ShapeError(f"{rule} must return a pair {form}, not {tree.flatten(found)[1]}.")
    return found


def _tangents_of(results: Sequence[Tensor], found: Tree, structure: Structure) -> list[Tensor]:
    """The leaves of a rule's tangent. Whatever it gives for an integer is ignored."""
    given, own = tree.flatten(found)
    staging.require_structure("jvp's tangent", own, "result", structure)
    tangents = [
        staging.adapt(tangent, x.spec) if dtypes.is_inexact(x.dtype) else _zero_like(x)
        for tangent, x in zip(given, results, strict=True)
    ]
    specs = specs_of(tangents), specs_of(results)
    staging.require_specs("jvp's tangent", specs[0], "result", specs[1], structure)
    return tangents


def _zero_like(x: Tensor) -> Tensor:
    return p.filled(0, x.spec)
