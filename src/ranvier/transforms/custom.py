"""`custom_vjp`: a function whose derivative its author writes."""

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
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import graphs, staging
from ranvier.transforms.custom_rules import MAX_ORDER
from ranvier.transforms.staging import Function, specs_of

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
        if not isinstance(nondiff_argnums, Sequence) or {*map(type, nondiff_argnums)} - {int}:
            raise DTypeError(f"nondiff_argnums is a tuple of positions, not {nondiff_argnums!r}.")
        self._nondiff = sorted(nondiff_argnums)
        self._rules: tuple[Function, Function] | None = None

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Set the derivative.

        `fwd(*args)` gives `(result, residuals)`. `bwd(*nondiff_args, residuals, cotangent)` gives
        a tuple with a cotangent, or None for zero, for each of the other arguments.
        """
        staging.require_callable("defvjp", fwd)
        staging.require_callable("defvjp", bwd)
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Tree:
        name = staging.name_of(self._fn)
        if self._rules is None:
            raise ArgumentError(f"{name} has no derivative yet. Call {name}.defvjp(fwd, bwd).")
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
        traces = [tracing.Traced(body.graph, body.captured)]
        params: dict[str, Any] = {"name": name}
        enclosing = _being_traced.get()
        if enclosing.count(self) < MAX_ORDER:
            token = _being_traced.set((*enclosing, self))
            try:
                forward, params["backward"] = _trace_rules(*self._rules, body, call)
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
        others = iter(staging.refill(self._structure, self._leaves, self._places, operands))
        return fn(*[self.fixed[i] if i in self.fixed else next(others) for i in range(self._count)])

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
        pair = call.apply(fwd, *arguments)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ShapeError(
                "The fwd of a custom_vjp must return a pair (result, residuals), not "
                f"{tree.flatten(pair)[1]}."
            )
        results = staging.flatten_like(pair[0], "fwd's result", body.structure, specs, "result")

        def pull(*seeds: Tensor) -> list[Tensor]:
            cotangent = body.structure.unflatten(seeds)
            return call.cotangents(bwd(*call.fixed.values(), pair[1], cotangent))

        graph, residuals = tracing.trace(pull, specs)
        backward.append(graph)
        return results + residuals

    return tracing.trace(forward, specs_of(call.operands), call.operands), backward[0]
