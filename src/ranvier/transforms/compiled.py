"""`jit`, and the two ways to look at what it would trace."""

import functools
import sys
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ranvier.core import compilation, devices, dtypes, tracing, tree
from ranvier.core.backend import Executable, Interpreter
from ranvier.core.cache import BoundedCache
from ranvier.core.conversion import host_array, scalar_type
from ranvier.core.errors import ArgumentError, DTypeError
from ranvier.core.graph import Graph
from ranvier.core.profile import Profile
from ranvier.core.spec import Spec
from ranvier.core.structure import Structure
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.transforms import retraces, staging
from ranvier.transforms.reads import Reads, watching
from ranvier.transforms.retraces import Signature
from ranvier.transforms.staging import Function, LeafType, Staged
from ranvier.transforms.static import StaticArguments, snapshot
from ranvier.transforms.trimming import trim

Static: TypeAlias = int | str | Iterable[int | str]

_ARRAYS = frozenset({Tensor, np.ndarray})
_TRACES_KEPT = 64
_SCALAR_SPECS = {kind: Spec((), dtype) for kind, dtype in dtypes.WIDEST.items()}


class _Program(NamedTuple):
    """One trace of a function, and its executable on each device that it has run on."""

    staged: Staged
    reads: Reads
    executables: dict[str, Executable]


class Jitted:
    """A function that is traced once for each type of arguments, and then runs compiled."""

    def __init__(self, fn: Function, static: Static = (), backend: str | None = None) -> None:
        staging.wraps("jit", fn)(self)
        self._fn = fn
        self._static = StaticArguments(fn, static)
        self._backend = backend
        self._device: str | None = None
        self._programs: BoundedCache[Signature, _Program] = BoundedCache(_TRACES_KEPT)
        self._latest: tuple[Signature, _Program | None] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if tracing.state.trace is not None:
            program, leaves = self._prepare(args, kwargs, staging.to_operand)
            return program.staged.apply(leaves)
        borrowed: list[Tensor] = []
        program, leaves = self._prepare(args, kwargs, _host_operand, borrowed)
        graph, captured, structure = program.staged
        operands = captured + leaves
        executable, placement = self._executable(program, operands)
        if borrowed and isinstance(executable, Interpreter):
            # Its results may be views of its arguments, which the caller is free to change.
            for tensor in borrowed:
                tensor._buffer = host_array(tensor._buffer)
        results = executable(operands, placement)
        if program.reads.places and graph.has_effects:
            program.reads.settle()
        return structure.unflatten(results)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """How the backend runs the function on such arguments, which may be `Spec`s."""
        program, leaves = self._prepare(args, kwargs, _stand_in)
        return self._executable(program, program.staged.captured + leaves)[0].explain()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Run the function, and measure each of its kernels."""
        program, leaves = self._prepare(args, kwargs, _host_operand, [])
        operands = program.staged.captured + leaves
        return self._executable(program, operands)[0].profile(operands)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if it is a decorated function, as Python's own are. Traces never travel."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Jitted, (self._fn, self._static.given, self._backend)

    def __repr__(self) -> str:
        return f"jit({staging.name_of(self._fn)})"

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], convert: Function, *extra: Any
    ) -> tuple[_Program, list[Tensor]]:
        """The trace for these arguments, and their leaves as its operands. Every call runs this."""
        fixed: dict[int | str, Any] = {}
        settings: tuple[tuple[Any, Hashable], ...] = ()
        if self._static.places:
            args, kwargs, fixed = self._static.take(args, kwargs)
            settings = tuple([(place, snapshot(value)) for place, value in fixed.items()])
        if kwargs or not _ARRAYS.issuperset(map(type, args)):
            leaves, structure = tree.flatten((args, kwargs))
            labels = structure.labels()
        else:
            leaves, structure, labels = list(args), _flat_structure(len(args)), ()
        kinds: list[LeafType] = []
        for leaf in leaves:
            if type(leaf) is Tensor:
                kinds.append(leaf.spec)
                continue
            try:
                leaves[len(kinds)] = operand = convert(leaf, *extra)
            except DTypeError as error:
                name = staging.argument_name(structure, len(kinds))
                advice = " Name any other argument in static=."
                raise staging.not_a_tensor(name, leaf, advice) from error
            kinds.append(scalar_type(leaf) or operand.spec)
        signature = (structure, tuple(kinds), settings, tracing.state.records_lines, labels)
        # Most calls are like the one before, and comparing is quicker than hashing.
        latest = self._latest
        if latest and latest[1] and latest[0] == signature:
            program = latest[1]
        elif found := self._programs.get(signature):
            self._latest = signature, (program := found)
        else:
            return self._trace(signature, fixed), leaves
        if program.reads.places and (changed := program.reads.changed()):
            program = self._trace(signature, fixed, changed)
        return program, leaves

    def _trace(
        self, signature: Signature, fixed: dict[int | str, Any], changed: str | None = None
    ) -> _Program:
        if self._latest is not None:
            retraces.log(staging.name_of(self._fn), self._latest[0], signature, changed)
        self._latest = signature, None
        compilation.count("traces")
        # The trace is reused by other callers, so it must not take this one's labels.
        with tracing.named_scope(""), watching(self._fn, fixed, signature[0]) as reads:
            program = _Program(_stage(self._fn, signature[0], signature[1], fixed), reads, {})
        # Values of an enclosing trace mean nothing after it.
        if not any(isinstance(tensor, tracing.Tracer) for tensor in program.staged.captured):
            self._latest = signature, self._programs.put(signature, program)
        return program

    def _executable(
        self, program: _Program, operands: list[Tensor]
    ) -> tuple[Executable, str | None]:
        """The code for `operands`, which are moved to the backend if one was named."""
        if self._backend is None:
            placement = devices.common_placement(operands)
            device = placement or devices.default_device()
            placement = placement or devices.implied_placement(device)
        else:
            placement = device = self._device = self._device or devices.resolve(self._backend)
            for index, x in enumerate(operands):
                if x._placement not in (None, device):
                    operands[index] = devices.place(x, device)
        executable = program.executables.get(device)
        if executable is None:
            executable = compilation.executable_for(program.staged.graph, device)
            program.executables[device] = executable
        return executable, placement


def jit(fn: Function, static: Static = (), backend: str | None = None) -> Jitted:
    """`fn`, compiled on first use for each combination of shapes and dtypes.

    Arguments and results are trees of tensors, arrays and numbers. A new value of a number compiles
    nothing. `static` gives the positions or names of arguments that reach `fn` as Python values,
    and for each value of which it is traced again, as it is when a global or closure variable that
    it reads has changed. `backend` fixes where it runs.

    The result's `explain(*args)` says how the backend runs it, and `profile(*args)` times it.

    >>> scale = rv.jit(lambda x, factor: x * factor)
    >>> scale(rv.asarray([1.0, 2.0]), 3).tolist()
    [3.0, 6.0]
    """
    return Jitted(fn, static, backend)


def make_graph(fn: Function, static: Static = ()) -> Function:
    """The function that gives the `Graph` of `fn` for some arguments, which may be `Spec`s.

    >>> print(rv.make_graph(lambda x: -x)(rv.Spec((2,), rv.int32)))
    graph(v0: int32[2]):
      v1: int32[2] = neg(v0)
      return v1
    """
    chosen = StaticArguments(fn, static)

    @staging.wraps("make_graph", fn)
    def graph_of(*args: Any, **kwargs: Any) -> Graph:
        graph, captured, _ = _stage_abstractly(fn, *chosen.take(args, kwargs))
        return Graph(graph.inputs, graph.equations, graph.outputs, captured)

    return graph_of


def eval_shape(fn: Function, /, *args: Any, **kwargs: Any) -> Tree:
    """The result of `fn` as a tree of `Spec`s, with no arithmetic done. Arguments may be `Spec`s.

    >>> rv.eval_shape(lambda a, b: a @ b, rv.Spec((5, 3), rv.float32), rv.ones(3))
    float32[5]
    """
    staging.require_callable("eval_shape", fn)
    graph, _, structure = _stage_abstractly(fn, args, kwargs, {})
    return structure.unflatten(graph.output_specs)


def _stage_abstractly(
    fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any], fixed: dict[int | str, Any]
) -> Staged:
    leaves, structure = tree.flatten((args, kwargs))
    kinds: list[LeafType] = []
    for leaf in leaves:
        try:
            kinds.append(scalar_type(leaf) or _stand_in(leaf).spec)
        except DTypeError as error:
            raise staging.not_a_tensor(
                staging.argument_name(structure, len(kinds)), leaf
            ) from error
    return _stage(fn, structure, kinds, fixed)


def _stage(
    fn: Function, structure: Structure, kinds: Sequence[LeafType], fixed: dict[int | str, Any]
) -> Staged:
    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        return fn(
            *[fixed.get(place, arg) for place, arg in enumerate(args)],
            **{name: fixed.get(name, arg) for name, arg in kwargs.items()},
        )

    staged = staging.stage(call, structure, kinds)
    return staged._replace(graph=trim(staged.graph))


@functools.lru_cache(64)
def _flat_structure(count: int) -> Structure:
    """That of `count` positional arrays. Flattening them would take longer than a small call."""
    return tree.flatten(((0,) * count, {}))[1]


def _host_operand(leaf: Any, borrowed: list[Tensor]) -> Tensor:
    """`leaf` as an executable's argument. A plain array is not copied, and joins `borrowed`."""
    kind = type(leaf)
    if kind is np.ndarray and dtypes.is_supported(leaf.dtype):
        borrowed.append(Tensor(Spec(leaf.shape, leaf.dtype), leaf))
        return borrowed[-1]
    if spec := _SCALAR_SPECS.get(kind):
        try:
            return Tensor(spec, np.array(leaf, spec.dtype))
        except OverflowError:
            raise ArgumentError(
                f"The argument {leaf} does not fit int64. Pass it as a float or a NumPy uint64, "
                "or name it in static=."
            ) from None
    if isinstance(leaf, tracing.Tracer):
        raise tracing.leaked(leaf)
    if isinstance(leaf, Tensor):
        return leaf
    array = host_array(leaf)
    return Tensor(Spec(array.shape, array.dtype), array)


def _stand_in(leaf: Any) -> Tensor:
    """A tensor with the type and placement of `leaf`, whose data nobody will read."""
    if isinstance(leaf, Spec):
        return Tensor(leaf, None)
    return leaf if isinstance(leaf, Tensor) else _host_operand(leaf, [])
