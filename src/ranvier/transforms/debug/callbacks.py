"""Calling Python from a graph, each time that the graph runs."""

import builtins
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core import dtypes, tree
from ranvier.core.conversion import host_array
from ranvier.core.errors import ArgumentError, DTypeError, UnsupportedError
from ranvier.core.primitive import Tangents
from ranvier.core.primitives import control
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import batching, staging
from ranvier.transforms.graphs import Mask
from ranvier.transforms.rules import RULES, Params, Pullback, Rules
from ranvier.transforms.staging import Function


def callback(fn: Function, /, *args: Any, returns: Tree = None, **kwargs: Any) -> Tree:
    """Call `fn(*args, **kwargs)` when this point runs, with NumPy arrays in place of tensors.

    It is called once for each step of a loop and each lane of a `vmap`, in order. If `returns` is
    a tree of `Spec`s, `fn` must give arrays of those types, and this gives them as tensors.

    >>> seen = []
    >>> rv.jit(lambda x: rv.debug.callback(seen.append, x * 2))(rv.asarray([1, 2]))
    >>> seen
    [array([2, 4])]
    """
    staging.require_callable("callback", fn)
    leaves, structure = tree.flatten((args, kwargs))
    operands = {i: staging.to_operand(x) for i, x in enumerate(leaves) if isinstance(x, Tensor)}
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    places = list(operands)
    specs, returned = tree.flatten(returns)
    if not all(isinstance(spec, Spec) for spec in specs):
        raise DTypeError(f"returns must be a tree of rv.Spec(shape, dtype), not {returns!r}.")

    def on_host(*arrays: NDArray[Any]) -> list[NDArray[Any]]:
        args, kwargs = staging.refill(structure, others, places, arrays)
        result = fn(*args, **kwargs)
        if not specs:
            return []
        values, found = tree.flatten(result)
        staging.require_structure("The callback's result", found, "returns", returned)
        results = [host_array(x, spec.dtype) for x, spec in zip(values, specs, strict=True)]
        types = [Spec(array.shape, array.dtype) for array in results]
        staging.require_specs("The callback's result", types, "returns", specs, returned)
        return results

    handle = control.Handle(on_host)
    results = control.callback.bind([handle, *operands.values()], {"results": tuple(specs)})
    return returned.unflatten(results)


def print(template: str, /, *args: Any, **kwargs: Any) -> None:
    """Print `template.format(*args, **kwargs)` when this point runs, with the tensors' values.

    >>> _ = rv.jit(lambda x: rv.debug.print("x is {}", x))(rv.asarray([1, 2]))
    x is [1 2]
    """
    if not isinstance(template, str):
        raise DTypeError('debug.print takes a template first, as in rv.debug.print("{}", x).')
    # A mistake is easier to find now than when compiled code meets it.
    try:
        _FieldChecker().vformat(template, args, kwargs)
    except (IndexError, KeyError, ValueError) as error:
        raise ArgumentError(
            f"The template {template!r} does not fit {len(args)} positional arguments and the "
            f"keywords {sorted(kwargs)}: {error!r}."
        ) from None

    def show(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        args, kwargs = tree.map(_scalar_if_0d, (args, kwargs))
        builtins.print(template.format(*args, **kwargs))

    callback(show, args, kwargs)


class _FieldChecker(string.Formatter):
    """Finds the argument for each field, and formats none, since tracers have no values."""

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Any) -> tuple[str, str]:
        name = field_name.partition(".")[0].partition("[")[0]
        if name:
            self.get_value(int(name) if name.isdigit() else name, args, kwargs)
        return "", name

    def format_field(self, value: Any, format_spec: str) -> str:
        return ""


def _scalar_if_0d(leaf: Any) -> Any:
    return leaf[()] if isinstance(leaf, np.ndarray) and not leaf.ndim else leaf


def _no_derivative() -> UnsupportedError:
    return UnsupportedError(
        "The result of a callback has no derivative. Give it one with rv.custom_vjp, or pass its "
        "arguments through rv.stop_gradient."
    )


class _CallbackRules(Rules):
    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Params
    ) -> tuple[Sequence[Tensor], Tangents]:
        if any(dtypes.is_inexact(spec.dtype) for spec in params["results"]):
            raise _no_derivative()
        return control.callback.bind(primals, params), [None] * len(params["results"])

    def vjp(
        self, operands: Sequence[Tensor], active: Mask, seeded: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Pullback]:
        raise _no_derivative()

    def batch(
        self, operands: Sequence[Tensor], batched: Mask, params: Params
    ) -> tuple[Sequence[Tensor], Mask]:
        return batching.lane_by_lane(control.callback, operands, batched, params)


RULES[control.callback] = _CallbackRules()
