"""Between users' functions, which take and give trees, and graphs, which take and give lists."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ranvier.core import dtypes, intake, tracing, tree
from ranvier.core.arguments import whole_number
from ranvier.core.columns import TableTracer, TableType
from ranvier.core.conversion import scalar_type, to_tensor
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.graph import Graph
from ranvier.core.spec import Spec
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree

Function: TypeAlias = Callable[..., Any]

# What a trace knows of a leaf: a tensor's spec, a frame's, or the type of a Python scalar.
LeafType: TypeAlias = Spec | TableType | type


class Staged(NamedTuple):
    """A function's graph, which takes `captured` and then the leaves of the arguments."""

    graph: Graph
    captured: list[Tensor]
    structure: Structure

    @property
    def traced(self) -> tracing.Traced:
        """This without the structure of its result."""
        return tracing.Traced(self.graph, self.captured)

    def apply(self, operands: Sequence[Tensor]) -> Tree:
        """The function's result, by running or recording the graph one primitive at a time."""
        return self.structure.unflatten(tracing.evaluate(self.graph, [*self.captured, *operands]))


def stage(
    fn: Function,
    structure: Structure,
    types: Sequence[LeafType],
    values: Sequence[Tensor] = (),
    convert: Callable[[Any], Tensor] = to_tensor,
    record: tracing.Trace | None = None,
) -> Staged:
    """Trace `fn` on the tuple of arguments of `structure`. `convert` makes tensors of its results.

    Given the leaves' `values`, `fn` may branch on them. `record` is as in `tracing.trace`.
    """
    structures = []

    def flat(*tracers: tracing.Tracer) -> list[Tensor]:
        leaves = [_stand_in(tracer, kind) for tracer, kind in zip(tracers, types, strict=True)]
        results, returned = flatten(fn(*structure.unflatten(leaves)), "result", convert)
        structures.append(returned)
        return results

    specs = list(map(_spec_of, types))
    graph, captured = tracing.trace(flat, specs, values, record)
    return Staged(graph, captured, structures[0])


def leaf_type(leaf: object, operand: Tensor) -> LeafType:
    """What a trace knows of `leaf`, which has become `operand`."""
    if type(leaf) is np.ndarray:
        return operand.spec
    if kind := scalar_type(leaf):
        return kind
    columns = intake.columns_of(leaf)
    return TableType(operand.spec, columns) if columns else operand.spec


def _spec_of(kind: LeafType) -> Spec:
    if isinstance(kind, TableType):
        return kind.spec
    return kind if isinstance(kind, Spec) else Spec((), dtypes.WIDEST[kind])


def _stand_in(tracer: tracing.Tracer, kind: LeafType) -> Tensor:
    if isinstance(kind, TableType):
        return TableTracer(tracer, kind.columns)
    return tracer if isinstance(kind, Spec) else tracing.ScalarTracer(tracer.trace, tracer.variable)


def flatten(
    values: Tree, name: str, convert: Callable[[Any], Tensor] = to_tensor
) -> tuple[list[Tensor], Structure]:
    """The leaves of `values` as tensors, and its structure. Errors call the tree `name`."""
    leaves, structure = tree.flatten(values)
    converted: list[Tensor] = []
    try:
        for leaf in leaves:
            converted.append(convert(leaf))
    except DTypeError as error:
        raise not_a_tensor(leaf_name(name, structure, len(converted)), leaf) from error
    return converted, structure


def as_flag(value: object, name: str) -> Tensor:
    """`value` as a boolean scalar, which is true for any number but zero."""
    leaves, structure = flatten(value, name, to_operand)
    if not structure.is_leaf() or leaves[0].shape:
        found = leaves[0].spec if structure.is_leaf() else structure
        raise ShapeError(
            f"{name} must be a scalar, not {found}. Reduce it with rv.any or rv.all, or choose "
            "element by element with rv.where."
        )
    return to_tensor(leaves[0], dtypes.bool_)


def refill(
    structure: Structure, leaves: Sequence[Any], places: Iterable[int], new: Sequence[Any]
) -> Tree:
    """The tree of `structure` around `leaves`, but with `new` ones at `places`."""
    given = dict(zip(places, new, strict=True))
    return structure.unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)])


def flat_arguments(count: int) -> Structure:
    """The structure of `count` positional arguments that are all leaves."""
    return tree.flatten((0,) * count)[1]


def not_a_tensor(name: str, leaf: object, advice: str = "") -> DTypeError:
    """The error for a leaf that a graph cannot hold."""
    if intake.is_frame(leaf):
        try:
            intake.read(leaf, name)
        except DTypeError as error:  # It names the column.
            return error
    kind = type(leaf).__name__ + (f" of {leaf.dtype}" if hasattr(leaf, "dtype") else "")
    return DTypeError(
        f"{name} is a {kind}, but only tensors, numeric arrays and numbers can be traced, alone "
        f"or in tuples, lists, dicts and classes given to rv.tree.register_dataclass.{advice}"
    )


def to_operand(leaf: object) -> Tensor:
    """`leaf` as a tensor. A Python scalar keeps all its precision."""
    kind = scalar_type(leaf)
    return to_tensor(leaf, dtypes.WIDEST[kind] if kind else None)


def operands_of(values: Tree, name: str) -> tuple[list[Tensor], list[LeafType], Structure]:
    """The leaves of `values` as a graph's operands, their types, and the structure."""
    operands, structure = flatten(values, name, to_operand)
    pairs = zip(tree.leaves(values), operands, strict=True)
    return operands, [leaf_type(leaf, operand) for leaf, operand in pairs], structure


def adapt(leaf: object, spec: Spec) -> Tensor:
    """`leaf` as a tensor. A Python scalar takes the dtype of `spec`, if that is of its kind."""
    kind = scalar_type(leaf)
    fits = kind is not None and dtypes.promote_scalar(spec.dtype, kind) == spec.dtype
    return to_tensor(leaf, spec.dtype if fits else None)


def flatten_like(
    values: Tree, name: str, structure: Structure, specs: Sequence[Spec], model: str
) -> list[Tensor]:
    """The leaves of `values`, which must have the `structure` and `specs` of the tree `model`."""
    require_structure(name, tree.flatten(values)[1], model, structure)
    remaining = iter(specs)
    leaves, _ = flatten(values, name, lambda leaf: adapt(leaf, next(remaining)))
    require_specs(name, specs_of(leaves), model, specs, structure)
    return leaves


def require_structure(name: str, found: Structure, model: str, expected: Structure) -> None:
    """Raise unless the trees called `name` and `model` have one structure."""
    if found != expected:
        raise ShapeError(
            f"{name} has the structure {found}, but {model} has {expected}. "
            "Give them the same tuples, lists and keys."
        )


def require_specs(
    name: str, found: Sequence[Spec], model: str, expected: Sequence[Spec], structure: Structure
) -> None:
    """Raise unless the leaves of the trees called `name` and `model` have the same types."""
    for index, (one, other) in enumerate(zip(found, expected, strict=True)):
        require_spec(name, one, model, other, structure, index)


def require_spec(
    name: str, found: Spec, model: str, expected: Spec, structure: Structure, index: int
) -> None:
    """`require_specs` for one leaf."""
    if found is not expected:
        clash = (
            f"{leaf_name(name, structure, index)} is {found}, but "
            f"{leaf_name(model, structure, index)} is {expected}."
        )
        if found.shape != expected.shape:
            raise ShapeError(f"{clash} Give them one shape.")
        raise DTypeError(f"{clash} Give them one dtype with rv.astype.")


def common_size(
    user: str, tensors: dict[int, Tensor], name: Callable[[int], str], option: str, given: Any
) -> int:
    """The size of the first axis of `tensors`, which the `option` of `user` may give as well.

    `name` says what to call a tensor, from its key.
    """
    first_with = {x.shape[0]: key for key, x in reversed(tensors.items())}
    if given is not None:
        given = whole_number(f"{option} of {user}", given, least=0)
    sizes = {*first_with, given} - {None}
    if len(sizes) > 1:
        found = sorted([f"{name(key)} has {size}" for size, key in first_with.items()])
        found += [] if given is None else [f"{option} is {given}"]
        raise ShapeError(f"{user} goes along axes of one size, but {' and '.join(found)}.")
    if not sizes:
        raise ArgumentError(f"{user} has no tensor to go along. Give it one, or give {option}.")
    return int(sizes.pop())


def specs_of(tensors: Sequence[Tensor]) -> list[Spec]:
    """The spec of each tensor."""
    return [tensor.spec for tensor in tensors]


def leaf_name(name: str, structure: Structure, index: int) -> str:
    """How to reach a leaf of the tree called `name`, such as `args[0]['bias']`."""
    return name + "".join([f"[{key!r}]" for key in structure.paths()[index]])


def argument_name(structure: Structure, index: int) -> str:
    """How to reach a leaf of the tree `(args, kwargs)`."""
    group, *keys = structure.paths()[index]
    return ("args", "kwargs")[group] + "".join([f"[{key!r}]" for key in keys])


def require_callable(transform: str, fn: object) -> None:
    """Raise unless `fn` can be called."""
    if not callable(fn):
        raise DTypeError(
            f"{transform} takes a function, not a {type(fn).__name__}. "
            "Pass the function itself, without calling it."
        )


def name_of(fn: Function) -> str:
    """What to call `fn` in a message."""
    return getattr(fn, "__name__", type(fn).__name__)


def wraps(transform: str, fn: Function) -> Callable[[Function], Function]:
    """Check `fn`, and give its name, docstring and signature to the function that transforms it."""
    require_callable(transform, fn)
    return functools.wraps(fn, updated=())
