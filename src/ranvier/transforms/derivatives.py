"""Gradients, and products of a Jacobian with a vector on either side."""

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any, TypeAlias

from ranvier.core import dtypes, primitives, tracing, tree
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.primitive import Tangents
from ranvier.core.spec import Spec
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import forward, graphs, reverse, staging
from ranvier.transforms.differentiated_trace import DifferentiatedTrace
from ranvier.transforms.staging import Function, Staged, specs_of

Argnums: TypeAlias = int | Sequence[int]


def grad(fn: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The function that gives the gradient of `fn`, whose result is one real number.

    The gradient is a tree like argument `argnums`, or a tuple of them if that is a sequence. With
    `has_aux`, `fn` gives `(number, aux)` and this gives `(gradient, aux)`.

    >>> rv.grad(lambda x: x * x * x)(2.0).item()
    12.0
    """
    both = value_and_grad(fn, argnums, has_aux)

    @staging.wraps("grad", fn)
    def gradient(*args: Any, **kwargs: Any) -> Tree:
        value, slope = both(*args, **kwargs)
        return (slope, value[1]) if has_aux else slope

    return gradient


def value_and_grad(fn: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `grad`, but the function gives `(result of fn, gradient)` for the work of one call.

    >>> value, slope = rv.value_and_grad(lambda x: x * x)(3.0)
    >>> value.item(), slope.item()
    (9.0, 6.0)
    """

    @staging.wraps("grad", fn)
    def both(*args: Any, **kwargs: Any) -> tuple[Tree, Tree]:
        partial, chosen = focus(fn, argnums, args, kwargs)
        primals, structure = staging.flatten(chosen, "argument")
        require_inexact(primals, structure)
        staged = _stage(partial, tree.flatten((chosen,))[1], primals, has_aux)
        graph, fixed = staged.graph, len(staged.captured)
        _require_real_scalar(_main(staged, has_aux), graph.output_specs)

        def sweeps() -> list[Tensor]:
            active = [False] * fixed + [True] * len(primals)
            seeded = [index == 0 for index in range(len(graph.outputs))]
            results, pullback = reverse.sweep(graph, staged.captured + primals, active, seeded)
            slopes = pullback(graphs.expand([primitives.filled(1, results[0].spec)], seeded))
            return results + _with_zeros(slopes[fixed:], primals)

        found = sweeps() if tracing.is_tracing() else tracing.evaluate(*tracing.trace(sweeps, []))
        results, slopes = graphs.cut(found, len(graph.outputs))
        return staged.structure.unflatten(results), structure.unflatten(slopes)

    return both


def jvp(
    fn: Function, primals: Sequence[Tree], tangents: Sequence[Tree], has_aux: bool = False
) -> tuple[Any, ...]:
    """`fn(*primals)` and its derivative in the direction `tangents`, by forward mode.

    With `has_aux`, `fn` gives `(result, aux)` and `aux` comes third. Integers have no derivative:
    their tangents are ignored going in and zero coming out, where JAX has a `float0` type.

    >>> value, slope = rv.jvp(lambda x: x * x, (3.0,), (1.0,))
    >>> value.item(), slope.item()
    (9.0, 6.0)
    """
    staging.require_callable("jvp", fn)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise DTypeError("jvp takes tuples of primals and tangents, as in jvp(fn, (x,), (dx,)).")
    inputs, structure = staging.flatten(tuple(primals), "primals")
    given = staging.flatten_like(
        tuple(tangents), "tangents", structure, specs_of(inputs), "primals"
    )
    staged = _stage(fn, structure, inputs, has_aux)
    moving = [tangent if dtypes.is_inexact(tangent.dtype) else None for tangent in given]
    results, moved = forward.push(
        staged.graph, staged.captured + inputs, [*[None] * len(staged.captured), *moving]
    )
    main = _main(staged, has_aux)
    count = main.num_leaves
    slopes = main.unflatten(_with_zeros(moved[:count], results[:count]))
    value = staged.structure.unflatten(results)
    return (value[0], slopes, value[1]) if has_aux else (value, slopes)


def vjp(fn: Function, *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn(*primals)`, and a function from a cotangent of that to a tuple of the primals'.

    With `has_aux`, `fn` gives `(result, aux)` and `aux` comes third. Integers have no derivative:
    their cotangents are ignored going in and zero coming out, where JAX has a `float0` type.

    >>> value, pullback = rv.vjp(lambda x, y: x * y, 2.0, 5.0)
    >>> [slope.item() for slope in pullback(1.0)]
    [5.0, 2.0]
    """
    staging.require_callable("vjp", fn)
    inputs, structure = staging.flatten(primals, "primals")
    staged = _stage(fn, structure, inputs, has_aux)
    main, fixed = _main(staged, has_aux), len(staged.captured)
    specs = staged.graph.output_specs[: main.num_leaves]
    active = [False] * fixed + [dtypes.is_inexact(x.dtype) for x in inputs]
    seeded = [dtypes.is_inexact(spec.dtype) for spec in specs]
    seeded += [False] * (len(staged.graph.outputs) - len(specs))
    sweeps = reverse.Sweeps(staged.graph, active, seeded)
    known = sweeps.given(staged.captured + inputs)
    saved = sweeps.residuals(sweeps.cotangents, known)
    found = graphs.compute(sweeps.forward, known, sweeps.outputs + saved)
    results, residuals = graphs.cut(found, len(sweeps.outputs))
    known.update(zip(saved, residuals, strict=True))

    def pullback(cotangent: Tree) -> Tree:
        seeds = staging.flatten_like(cotangent, "cotangent", main, specs, "result")
        slopes = sweeps.pull(known, list(compress(seeds, seeded)))
        return structure.unflatten(_with_zeros(slopes[fixed:], inputs))

    value = staged.structure.unflatten(results)
    return (value[0], pullback, value[1]) if has_aux else (value, pullback)


def stop_gradient(values: Tree) -> Tree:
    """The tree `values` unchanged, but with a derivative of zero.

    >>> rv.grad(lambda x: x * rv.stop_gradient(x))(3.0).item()
    3.0
    """
    leaves, structure = staging.flatten(values, "values")
    return structure.unflatten(map(primitives.stop_gradient, leaves))


def focus(
    fn: Function, argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Function, Tree]:
    """`fn` as a function of one tree, the arguments that `argnums` picks, and that tree."""
    is_single = not isinstance(argnums, Sequence)
    try:
        numbers = [operator.index(n) for n in ([argnums] if is_single else argnums)]  # type: ignore[union-attr, arg-type]
    except TypeError:
        raise DTypeError(f"argnums is an integer or a tuple of them, not {argnums!r}.") from None
    places = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
    if len(set(places)) != len(numbers):
        raise ArgumentError(
            f"argnums={argnums} must name distinct positional arguments, and "
            f"{staging.name_of(fn)} was called with {len(args)}. Pass them by position."
        )

    def partial(chosen: Tree) -> Tree:
        replaced = dict(zip(places, [chosen] if is_single else chosen, strict=True))
        return fn(*[replaced.get(place, arg) for place, arg in enumerate(args)], **kwargs)

    return partial, args[places[0]] if is_single else tuple([args[place] for place in places])


def require_inexact(primals: Sequence[Tensor], structure: Structure) -> None:
    """Raise unless a derivative can be taken with respect to each of `primals`."""
    for index, primal in enumerate(primals):
        if not dtypes.is_inexact(primal.dtype):
            raise DTypeError(
                f"Cannot differentiate with respect to "
                f"{staging.leaf_name('argument', structure, index)}, which is {primal.spec}. "
                "Make it floating (2.0 for 2, or rv.astype), or leave it out of argnums."
            )


def _stage(fn: Function, structure: Structure, primals: list[Tensor], has_aux: bool) -> Staged:
    staged = staging.stage(fn, structure, specs_of(primals), primals, record=DifferentiatedTrace())
    returned = staged.structure
    if has_aux and not returned.is_pair():
        raise ShapeError(
            f"With has_aux=True the function must return a pair (result, aux), not {returned}."
        )
    return staged


def _main(staged: Staged, has_aux: bool) -> Structure:
    """The structure of the result that is differentiated, whose leaves come first."""
    return staged.structure.child(0) if has_aux else staged.structure


def _require_real_scalar(structure: Structure, specs: Sequence[Spec]) -> None:
    if not structure.is_leaf():
        raise DTypeError(
            f"grad needs a function that returns one number, not {structure}. "
            "To return more, give (number, aux) and pass has_aux=True."
        )
    if specs[0].shape or not dtypes.is_floating(specs[0].dtype):
        raise DTypeError(
            f"grad needs a function that returns a real floating scalar, not {specs[0]}. "
            "Reduce the result with rv.sum or rv.mean, or use rv.jacobian or rv.vjp."
        )


def _with_zeros(tangents: Tangents, primals: Sequence[Tensor]) -> list[Tensor]:
    return list(map(primitives.or_zeros, tangents, specs_of(primals)))
